"""Plain buffers that NIXL moves at full speed, whatever the pieces gathered into them were like."""

import threading
from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import Device, cuda
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.geometry import TransferError
from kvferry.transport.registry import Registry


def slot_bytes(device: Device) -> int:
    """Two processes on one GPU take turns, so its parts are large. The host's fit in its cache."""
    return 256 << 20 if device.is_cuda else 4 << 20


class Lanes:
    """Registered buffers of two slots each, made on demand: one fills while the other travels."""

    def __init__(self, registry: Registry, limit: int) -> None:
        self._registry = registry
        self._limit = limit
        self._free: defaultdict[Device, list[int]] = defaultdict(list)
        self._made: Counter[Device] = Counter()
        self._host_buffers: list[NDArray[np.uint8]] = []
        self._returned = threading.Condition()

    def take(self, device: Device, timeout_s: float) -> int:
        with self._returned:
            if not self._free[device] and self._made[device] != self._limit:
                self._free[device].append(self._make(device))
                self._made[device] += 1
            if not self._returned.wait_for(lambda: self._free[device], timeout_s):
                raise TransferError(f"all {self._limit} staging buffers are in use")
            return self._free[device].pop()

    def give_back(self, device: Device, lane: int) -> None:
        with self._returned:
            self._free[device].append(lane)
            self._returned.notify_all()

    def close(self) -> None:
        """Free the lanes that are not out. A stalled transfer may yet land in the others."""
        with self._returned:
            for device, lanes in self._free.items():
                while device.is_cuda and lanes:
                    with cuda.context(device.index):
                        cuda.call("cuMemFree", lanes.pop())

    def _make(self, device: Device) -> int:
        size_bytes = 2 * slot_bytes(device)
        if device.is_cuda:
            with cuda.context(device.index):
                lane = int(cuda.call("cuMemAlloc", size_bytes))
        else:
            self._host_buffers.append(np.ones(size_bytes, np.uint8))
            lane = self._host_buffers[-1].ctypes.data
        self._registry.add(MemoryDescs.on(device, [(lane, size_bytes)]))
        return lane
