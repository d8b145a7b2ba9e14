"""`Geometry`: a snapshot of a node's registered memory, against which addresses are checked."""

from functools import cached_property
from operator import attrgetter

from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.address_table import AddressTable, touches
from kvferry.memory.backing import Backing, Offset
from kvferry.memory.spans import Span
from kvferry.transport.regions import VramRegionMap


class TransferError(KVFerryError):
    """One transfer failed. The agent and its connections can still be used."""


class Extent(Struct, frozen=True, array_like=True):
    device: Device
    start: Offset
    end: Offset


class Geometry(Struct, frozen=True, dict=True):
    """A node's registered memory at one moment. Peers receive it, and check their copies by it."""

    generation: int = 0
    """Increases with each registration, deregistration or pool resize."""
    extents: tuple[Extent, ...] = ()
    """The address ranges that transfers may use, with adjacent ranges merged."""
    backings: tuple[Backing, ...] = ()
    """The physical chunks behind those ranges. Host memory outside pools has none."""

    def __post_init__(self) -> None:
        end = 0
        for backing in sorted(self.backings, key=attrgetter("base")):
            if backing.base < end or not backing.size_bytes:
                raise ValueError(f"the memory at {backing.base:#x} is empty or has an overlap")
            end = backing.base + backing.size_bytes

    def check(self, device: Device, span: Span, side: str) -> None:
        """Raise TransferError unless the whole span is in registered memory."""
        outside = self.table_for(device).translate(span)
        if isinstance(outside, int):
            extents = span.extents()
            raise TransferError(
                f"{side} address {int(extents.addresses[outside]) % 2**64:#x} with length "
                f"{int(extents.lengths[outside]) % 2**64} on {device} is outside registered memory"
            )

    def table_for(self, device: Device) -> AddressTable:
        return self._tables.get(device, _NOTHING)

    def check_kept(self, before: "Geometry", device: Device, span: Span) -> None:
        """Raise TransferError if the span's memory has been freed or replaced since `before`."""
        self.check(device, span, "remote")
        kept = {chunk_id for backing in self.backings for chunk_id in backing.chunk_ids}
        for backing in before.backings:
            for chunk_id, start, size in backing.chunks() if backing.kind == "pool" else ():
                if chunk_id not in kept and touches(span, start, start + size):
                    raise TransferError(
                        f"remote memory at {start:#x} left its pool in mid-transfer"
                    )

    @cached_property
    def regions(self) -> VramRegionMap:
        """The chunk edges of all memory, host pools included.

        NIXL registers host pools by chunk too, so that growing one keeps its earlier registrations.
        """
        return VramRegionMap.of(self.backings)

    @cached_property
    def vram_regions(self) -> VramRegionMap:
        return VramRegionMap.of(each for each in self.backings if each.device.is_cuda)

    @cached_property
    def _tables(self) -> dict[Device, AddressTable]:
        return {
            device: AddressTable((e.start, e.end, 0) for e in self.extents if e.device == device)
            for device in {extent.device for extent in self.extents}
        }


_NOTHING = AddressTable(())
