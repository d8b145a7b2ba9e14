"""Plain buffers that NIXL moves at full speed, whatever the pieces gathered into them were like."""

import asyncio

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import Device, cuda
from kvferry.transport.backend import Home
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.geometry import TransferError

NUM_SLOTS = 8


def slot_bytes(device: Device) -> int:
    """Two processes on one GPU take turns, so its parts are large. The host's fit in its cache."""
    return 64 << 20 if device.is_cuda else 4 << 20


class StagingSlots:
    """One registered buffer on each device that needs one, of a fixed size however many peers.

    A slot is taken for one part of a transfer, so any number of peers take turns on them.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._bases: dict[Device, int] = {}
        self._free: dict[Device, asyncio.LifoQueue[int]] = {}
        self._host_buffer: NDArray[np.uint8] | None = None
        self._making = asyncio.Lock()

    async def prepare(self, device: Device) -> None:
        async with self._making:
            if device not in self._free:
                await self._home.loop.work(self._make, device)

    async def take(self, device: Device, timeout_s: float) -> int:
        if device not in self._free:
            await self.prepare(device)
        try:
            async with asyncio.timeout(timeout_s):
                return await self._free[device].get()
        except TimeoutError:
            raise TransferError(f"all {NUM_SLOTS} staging slots are in use") from None

    def give_back(self, device: Device, slot: int) -> None:
        self._free[device].put_nowait(slot)

    def close(self) -> None:
        """Free the buffers, but not one that a stalled transfer may yet land in."""
        for device, free in self._free.items():
            if device.is_cuda and free.qsize() == NUM_SLOTS:
                with cuda.context(device.index):
                    cuda.call("cuMemFree", self._bases[device])

    def _make(self, device: Device) -> None:
        size_bytes = NUM_SLOTS * slot_bytes(device)
        if device not in self._bases and device.is_cuda:
            with cuda.context(device.index):
                self._bases[device] = int(cuda.call("cuMemAlloc", size_bytes))
        elif device not in self._bases:
            self._host_buffer = np.ones(size_bytes, np.uint8)
            self._bases[device] = self._host_buffer.ctypes.data
        base = self._bases[device]
        self._home.registry.add(MemoryDescs.on(device, [(base, size_bytes)]))
        free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in range(base, base + size_bytes, slot_bytes(device)):
            free.put_nowait(slot)
        self._free[device] = free
