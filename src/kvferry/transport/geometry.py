"""A snapshot of the memory that an agent has registered, and the check of addresses against it."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.jit import compiled
from kvferry.memory.spans import Ints, Span
from kvferry.transport.regions import VramRegionInfo, VramRegionMap

MAX_ADDRESS = 2**60
"""Above every real address, and low enough that adding a few of them cannot overflow."""

Offset = Annotated[int, Meta(ge=0, le=MAX_ADDRESS)]


class TransferError(KVFerryError):
    """A transfer cannot be done. The agent and its connections are unharmed."""


class Extent(Struct, frozen=True, array_like=True):
    device: Device
    start: Offset
    end: Offset


class Backing(Struct, frozen=True, array_like=True):
    """The chunks that lie, one after another, under some registered memory.

    A `pool` is one of ours. `vmm` is CUDA virtual memory that other code has mapped. An
    `allocation` is from `cudaMalloc`, and counts as one chunk.
    """

    device: Device
    kind: Literal["pool", "vmm", "allocation"]
    base: Offset
    reserved_bytes: Offset
    chunk_ids: tuple[int, ...]
    """They change when the memory at these addresses does."""
    chunk_sizes: tuple[Annotated[int, Meta(gt=0, le=MAX_ADDRESS)], ...]

    def __post_init__(self) -> None:
        """A peer's backing says how much we map and touch, so its numbers must agree."""
        count = len(self.chunk_ids)
        if count != len(self.chunk_sizes):
            raise ValueError(f"{count} chunks have {len(self.chunk_sizes)} sizes")
        if self.size_bytes > self.reserved_bytes:
            raise ValueError(f"{self.size_bytes} bytes do not fit in {self.reserved_bytes}")
        if self.kind != "pool" and not self.device.is_cuda:
            raise ValueError("host memory that is no pool has no chunks")
        if self.kind == "allocation" and count != 1:
            raise ValueError(f"an allocation is one chunk, not {count}")

    @property
    def size_bytes(self) -> int:
        return sum(self.chunk_sizes)

    def regions(self) -> Iterator[VramRegionInfo]:
        base = self.base
        for size, alike in itertools.groupby(self.chunk_sizes):
            length = size * len(list(alike))
            yield VramRegionInfo(base, length, 0 if self.kind == "allocation" else size)
            base += length


class AddressTable:
    """Disjoint ranges, each with the distance to where this process sees it."""

    def __init__(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        self._ranges = sorted(ranges)
        self._table = np.array(self._ranges, np.int64).reshape(-1, 3).T.copy()

    def translate(self, span: Span) -> tuple[Span, int] | int:
        """A span, and a shift that takes it to our addresses.

        Or else the index of the span's first extent that lies in no one range.
        """
        hull = span.hull
        if hull and (index := bisect.bisect_right(self._ranges, hull[0], key=itemgetter(0))):
            _, end, distance = self._ranges[index - 1]
            if hull[1] <= end:
                return span, distance
        extents = span.extents()
        translated = np.empty(len(extents.addresses), np.int64)
        outside = _translate(extents.addresses, extents.lengths, self._table, translated)
        return outside if outside >= 0 else (span.moved(translated), 0)


class Geometry(Struct, frozen=True, dict=True):
    generation: int = 0
    extents: tuple[Extent, ...] = ()
    """What may be read and written, with neighbours merged."""
    backings: tuple[Backing, ...] = ()

    def __post_init__(self) -> None:
        end = 0
        for backing in sorted(self.backings, key=attrgetter("base")):
            if backing.base < end or not backing.size_bytes:
                raise ValueError(f"the memory at {backing.base:#x} is empty or has an overlap")
            end = backing.base + backing.size_bytes

    def check(self, device: Device, span: Span, side: str) -> None:
        """Refuse a span that strays from registered memory."""
        outside = self._tables.get(device, _NOTHING).translate(span)
        if isinstance(outside, int):
            extents = span.extents()
            raise TransferError(
                f"{side} address {int(extents.addresses[outside]) % 2**64:#x} with length "
                f"{int(extents.lengths[outside]) % 2**64} on {device} is outside registered memory"
            )

    @cached_property
    def vram_regions(self) -> VramRegionMap:
        return self._regions(cuda=True)

    @cached_property
    def dram_regions(self) -> VramRegionMap:
        """Host pools have chunks too, and growing one should not disturb the chunks it has."""
        return self._regions(cuda=False)

    def regions_on(self, device: Device) -> VramRegionMap:
        return self.vram_regions if device.is_cuda else self.dram_regions

    def _regions(self, cuda: bool) -> VramRegionMap:
        backings = (each for each in self.backings if each.device.is_cuda == cuda)
        return VramRegionMap(region for backing in backings for region in backing.regions())

    @cached_property
    def _tables(self) -> dict[Device, AddressTable]:
        return {
            device: AddressTable((e.start, e.end, 0) for e in self.extents if e.device == device)
            for device in {extent.device for extent in self.extents}
        }


_NOTHING = AddressTable(())


@compiled
def _translate(addresses: Ints, lengths: Ints, table: Ints, translated: Ints) -> int:
    start = end = distance = 0
    for piece in range(len(addresses)):
        address, length = addresses[piece], lengths[piece]
        if length and not start <= address < end:  # else the last piece's range still serves
            index = np.searchsorted(table[1], address, "right")
            if index == table.shape[1] or address < table[0, index]:
                return piece
            start, end, distance = table[0, index], table[1, index], table[2, index]
        if length and not 0 < length <= end - address:
            return piece
        translated[piece] = address + distance
    return -1
