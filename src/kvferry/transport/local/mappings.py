"""A peer's memory, mapped into this process."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kvferry.memory import Device, cuda, host
from kvferry.transport.geometry import Backing, TransferError

Chunk = tuple[int, int]
"""Its id and its size."""


class Mapping(ABC):
    """`size_bytes` from `address` show a backing's memory to kernels on `device`."""

    def __init__(self, backing: Backing, device: Device) -> None:
        self.address = 0
        self.size_bytes = 0
        self._backing = backing
        self._device = device
        self._chunks: list[Chunk] = []

    def missing(self, backing: Backing) -> list[Chunk]:
        return _chunks(backing)[len(self._chunks) :]

    def extend(self, chunks: Sequence[Chunk], fds: Sequence[int], handle: bytes | None) -> None:
        """Map the next chunks, from what their owner has exported."""
        with cuda.context_for(self._device):
            for index, chunk in enumerate(chunks):
                self._map_chunk(chunk[1], fds[index] if index < len(fds) else -1, handle)
                self._chunks.append(chunk)
                self.size_bytes += chunk[1]

    def keep(self, backing: Backing | None) -> bool:
        """Unmap the chunks that the backing no longer has. With none left, close, and say so."""
        is_same = backing is not None and _shape(backing) == _shape(self._backing)
        current = _chunks(backing) if backing is not None and is_same else []
        with cuda.context_for(self._device):
            while self._chunks != current[: len(self._chunks)]:
                _, size = self._chunks.pop()
                self.size_bytes -= size
                self._unmap_chunk(size)
            if self.address and not self._chunks:
                self._release()
                self.address = 0
        return bool(self._chunks)

    @abstractmethod
    def _map_chunk(self, size: int, fd: int, handle: bytes | None) -> None:
        """At `address + size_bytes`. The first call sets `address`."""

    @abstractmethod
    def _unmap_chunk(self, size: int) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...


class HostPoolMapping(Mapping):
    """The pool's memfd, mapped whole. For a GPU's kernels its chunks are page-locked too."""

    def _map_chunk(self, size: int, fd: int, handle: bytes | None) -> None:
        if not self.address:
            if self._backing.reserved_bytes > os.fstat(fd).st_size:
                raise TransferError("the pool is smaller than its owner says")
            self._file = mmap.mmap(fd, self._backing.reserved_bytes)
            self.address = host.address_of(self._file)
        host.fault_in(self.address + self.size_bytes, size)
        if self._device.is_cuda:
            cuda.pin(self.address + self.size_bytes, size)

    def _unmap_chunk(self, size: int) -> None:
        if self._device.is_cuda:
            cuda.call("cuMemHostUnregister", self.address + self.size_bytes)

    def _release(self) -> None:
        self._file.close()


class VmmMapping(Mapping):
    """Chunks of CUDA virtual memory, imported into a reservation of our own."""

    def _map_chunk(self, size: int, fd: int, handle: bytes | None) -> None:
        self.address = self.address or cuda.reserve(self._backing.reserved_bytes)
        chunk = cuda.import_chunk(fd)
        try:
            cuda.map_chunk(chunk, self.address + self.size_bytes, size, self._device.index)
        finally:
            cuda.call("cuMemRelease", chunk)  # the mapping holds the memory from here on

    def _unmap_chunk(self, size: int) -> None:
        cuda.call("cuMemUnmap", self.address + self.size_bytes, size)

    def _release(self) -> None:
        cuda.call("cuMemAddressFree", self.address, self._backing.reserved_bytes)


class CudaIpcMapping(Mapping):
    """A `cudaMalloc` allocation, such as torch makes. With no handle, it is in this process."""

    def _map_chunk(self, size: int, fd: int, handle: bytes | None) -> None:
        self._is_imported = handle is not None
        if handle is None and self._backing.device != self._device:
            cuda.enable_peer_access(self._device.index, self._backing.device.index)
        self.address = self._backing.base if handle is None else cuda.open_ipc_handle(handle)
        if cuda.allocation_at(self.address)[1] < size:
            raise TransferError("the allocation is smaller than its owner says")

    def _unmap_chunk(self, size: int) -> None:
        return

    def _release(self) -> None:
        if self._is_imported:
            cuda.call("cuIpcCloseMemHandle", self.address)


def make_mapping(backing: Backing, device: Device) -> Mapping:
    if not backing.device.is_cuda:
        return HostPoolMapping(backing, device)
    return (CudaIpcMapping if backing.kind == "allocation" else VmmMapping)(backing, device)


def _chunks(backing: Backing) -> list[Chunk]:
    return list(zip(backing.chunk_ids, backing.chunk_sizes, strict=True))


def _shape(backing: Backing) -> tuple[object, ...]:
    """What never changes under one base."""
    return backing.device, backing.kind, backing.reserved_bytes
