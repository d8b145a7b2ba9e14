"""A pool on CUDA virtual memory."""

from typing import Any

import torch

from kvferry.memory import cuda
from kvferry.memory.device import Device
from kvferry.memory.pool import Pool
from kvferry.memory.views import byte_tensor


class CudaPool(Pool):
    """One address reservation, backed by one physical allocation per chunk."""

    def __init__(self, device: Device, reserved_bytes: int, chunk_size: int) -> None:
        self._handles: list[Any] = []
        with cuda.context(device.index):
            super().__init__(device, cuda.reserve(reserved_bytes), reserved_bytes, chunk_size)

    def tensor(self) -> torch.Tensor:
        self.check()
        # The tensor keeps the pool alive, so a pool whose tensor is in use is not seen as dropped.
        return byte_tensor(self.device, self.base, self.reserved_bytes, self)

    def _map(self, index: int) -> None:
        address = self.base + index * self.chunk_size
        with cuda.context(self.device.index):
            handle = cuda.create_chunk(self.device.index, self.chunk_size)
            try:
                cuda.map_chunk(handle, address, self.chunk_size, self.device.index)
            except BaseException:
                cuda.call("cuMemRelease", handle)
                raise
        self._handles.append(handle)

    def _unmap(self, chunks: range) -> None:
        with cuda.context(self.device.index):
            cuda.call("cuCtxSynchronize")  # a queued kernel would fault on an unmapped address
            for index in reversed(chunks):
                cuda.call("cuMemUnmap", self.base + index * self.chunk_size, self.chunk_size)
                cuda.call("cuMemRelease", self._handles.pop())

    def _export(self, index: int) -> int:
        with cuda.context(self.device.index):
            return cuda.export_chunk(self._handles[index])

    def _release(self) -> None:
        # Chunks remain only if unmapping failed. A second error here would hide that one.
        if self._handles:
            return
        with cuda.context(self.device.index):
            cuda.call("cuMemAddressFree", self.base, self.reserved_bytes)
