"""Staging slots: contiguous buffers that NIXL moves at full speed, however small the pieces."""

import asyncio
from collections.abc import Callable

from kvferry.memory import Device, plain
from kvferry.transport.backend import Home
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.geometry import TransferError

NUM_SLOTS = 8
_GAP_BYTES = 4096
"""Unregistered space at both ends of the buffer, so that a transfer which overruns adjacent
registered memory is refused."""


def slot_bytes(device: Device) -> int:
    """The size of a slot.

    Slots are large because each part costs two round trips, and because two processes on one GPU
    also pay for a context switch.
    """
    return 64 << 20 if device.is_cuda else 16 << 20


class StagingSlots:
    """`NUM_SLOTS` slots on each device, allocated and registered when they are first needed.

    A slot is reserved for only one part of a transfer, so any number of peers can share the slots.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._free: dict[Device, asyncio.LifoQueue[int]] = {}
        self._releases: dict[Device, Callable[[], object]] = {}
        self._making = asyncio.Lock()

    async def prepare(self, device: Device) -> None:
        async with self._making:
            if device not in self._free:
                await self._home.loop.work(self._make, device)

    async def take(self, device: Device, timeout_s: float) -> int:
        """Reserve a slot and return its address, waiting up to `timeout_s` for a free one."""
        await self.prepare(device)
        try:
            async with asyncio.timeout(timeout_s):
                return await self._free[device].get()
        except TimeoutError:
            raise TransferError(f"all {NUM_SLOTS} staging slots are in use") from None

    def give_back(self, device: Device, slot: int) -> None:
        self._free[device].put_nowait(slot)

    def close(self) -> None:
        """Free the buffers, except one that a stalled transfer may still write to."""
        for device, free in self._free.items():
            if free.qsize() == NUM_SLOTS:
                self._releases[device]()

    def _make(self, device: Device) -> None:
        registry, size_bytes = self._home.registry, NUM_SLOTS * slot_bytes(device)
        if device.is_cuda and all(each.device != device for each in registry.geometry.extents):
            raise TransferError(f"{device} is outside registered memory")
        start, release = plain.allocate(device, size_bytes + 2 * _GAP_BYTES)
        base = start + _GAP_BYTES
        try:
            registry.add(MemoryDescs.on(device, [(base, size_bytes)]))
        except BaseException:
            release()
            raise
        free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in range(base, base + size_bytes, slot_bytes(device)):
            free.put_nowait(slot)
        self._releases[device], self._free[device] = release, free
