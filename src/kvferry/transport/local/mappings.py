"""A peer's memory, mapped into this process."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeAlias

from kvferry.memory import Device, cuda, host
from kvferry.transport.geometry import Backing, TransferError

FetchFds: TypeAlias = Callable[[int, tuple[int, ...]], Iterator[int]]
"""Yields a descriptor for each chunk of the pool at a base, and closes them itself."""


class Mapping(ABC):
    """`size_bytes` from `address` show the backing's memory to kernels on `device`."""

    address: int

    def __init__(self, backing: Backing, device: Device) -> None:
        self._device = device
        self._chunk_size, self._reserved_bytes = _shape(backing)
        self._chunk_ids: list[int] = []

    @property
    def size_bytes(self) -> int:
        return len(self._chunk_ids) * self._chunk_size

    def keep(self, backing: Backing | None) -> bool:
        """Unmap the chunks that the backing no longer has. With none left, close, and say so."""
        current: tuple[int, ...] = ()
        if backing is not None and _shape(backing) == (self._chunk_size, self._reserved_bytes):
            current = backing.chunk_ids
        with cuda.context_for(self._device):
            while tuple(self._chunk_ids) != current[: len(self._chunk_ids)]:
                self._chunk_ids.pop()
                self._unmap_chunk(self.address + self.size_bytes)
            if not self._chunk_ids:
                self._release()
        return bool(self._chunk_ids)

    def extend(self, backing: Backing) -> None:
        """Map the chunks that the backing has gained."""
        return

    @abstractmethod
    def _unmap_chunk(self, address: int) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...


class HostPoolMapping(Mapping):
    """The pool's memfd, mapped whole. For a GPU's kernels its chunks are page-locked too."""

    def __init__(self, backing: Backing, device: Device, fetch_fds: FetchFds) -> None:
        super().__init__(backing, device)
        for fd in fetch_fds(backing.base, backing.chunk_ids[:1]):
            if not backing.size_bytes <= backing.reserved_bytes <= os.fstat(fd).st_size:
                raise TransferError("the pool is smaller than its owner says")
            self._file = mmap.mmap(fd, backing.reserved_bytes)
        self.address = host.address_of(self._file)

    def extend(self, backing: Backing) -> None:
        with cuda.context_for(self._device):
            for chunk_id in backing.chunk_ids[len(self._chunk_ids) :]:
                host.fault_in(self.address + self.size_bytes, self._chunk_size)
                if self._device.is_cuda:
                    cuda.pin(self.address + self.size_bytes, self._chunk_size)
                self._chunk_ids.append(chunk_id)

    def _unmap_chunk(self, address: int) -> None:
        if self._device.is_cuda:
            cuda.call("cuMemHostUnregister", address)

    def _release(self) -> None:
        self._file.close()


class CudaPoolMapping(Mapping):
    """The pool's chunks, imported into a reservation of our own."""

    def __init__(self, backing: Backing, device: Device, fetch_fds: FetchFds) -> None:
        super().__init__(backing, device)
        self._fetch_fds = fetch_fds
        with cuda.context_for(self._device):
            self.address = cuda.reserve(backing.reserved_bytes)

    def extend(self, backing: Backing) -> None:
        missing = backing.chunk_ids[len(self._chunk_ids) :]
        with cuda.context_for(self._device):
            for fd, chunk_id in zip(self._fetch_fds(backing.base, missing), missing, strict=True):
                handle = cuda.import_chunk(fd)
                try:
                    address = self.address + self.size_bytes
                    cuda.map_chunk(handle, address, self._chunk_size, self._device.index)
                finally:
                    cuda.call("cuMemRelease", handle)  # the mapping holds the memory from here on
                self._chunk_ids.append(chunk_id)

    def _unmap_chunk(self, address: int) -> None:
        cuda.call("cuMemUnmap", address, self._chunk_size)

    def _release(self) -> None:
        cuda.call("cuMemAddressFree", self.address, self._reserved_bytes)


class CudaIpcMapping(Mapping):
    """A `cudaMalloc` allocation, such as torch makes. With no handle, it is in this process."""

    def __init__(self, backing: Backing, device: Device, handle: bytes | None) -> None:
        super().__init__(backing, device)
        self._is_imported = handle is not None
        with cuda.context_for(self._device):
            self.address = backing.base if handle is None else cuda.open_ipc_handle(handle)
            try:
                if cuda.allocation_at(self.address)[1] < backing.size_bytes:
                    raise TransferError("the allocation is smaller than its owner says")
            except BaseException:
                self._unmap_chunk(self.address)
                raise
        self._chunk_ids.extend(backing.chunk_ids)

    def _unmap_chunk(self, address: int) -> None:
        if self._is_imported:
            cuda.call("cuIpcCloseMemHandle", address)

    def _release(self) -> None:
        return


def _shape(backing: Backing) -> tuple[int, int]:
    """The size of a chunk and of the reservation, which never change under one base."""
    return backing.chunk_size or backing.size_bytes, backing.reserved_bytes
