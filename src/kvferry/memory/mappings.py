"""Imports memory that was exported as file descriptors or as a CUDA IPC handle."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from kvferry.memory import cuda, host
from kvferry.memory.backing import Backing, Chunk
from kvferry.memory.device import Device


class Mapping:
    """A backing's first chunks, mapped into this process for the kernels of one device.

    The mapped range starts at `address` and is `size_bytes` long. It follows the owner's pool:
    `extend` maps new chunks at the end, and `keep` unmaps those that are gone.
    """

    def __init__(self, backing: Backing, device: Device, *, writable: bool = True) -> None:
        self.address = 0
        self.size_bytes = 0
        self._backing = backing
        self._device = device
        self._writable = writable
        self._chunks: list[Chunk] = []
        self._cleanups: list[ExitStack] = []
        """The calls that unmap each chunk. Those of the first also free the address range."""

    def missing(self, backing: Backing) -> list[Chunk]:
        """The backing's chunks that are not mapped yet."""
        return backing.chunks()[len(self._chunks) :]

    def extend(self, chunks: Sequence[Chunk], fds: Sequence[int], handle: bytes | None) -> None:
        """Map the next chunks, each from its file descriptor.

        A `cudaMalloc` allocation has an IPC `handle` instead, or None if it is our own.
        """
        if self._backing.kind != "allocation" and len(fds) != len(chunks):
            raise ValueError(f"{len(chunks)} chunks came with {len(fds)} file descriptors")
        for index, chunk in enumerate(chunks):
            with cuda.context_for(self._device), ExitStack() as undo:
                if self._backing.kind == "allocation":
                    self._open_allocation(undo, chunk.size_bytes, handle)
                elif self._backing.device.is_cuda:
                    self._map_gpu_chunk(undo, chunk.size_bytes, fds[index])
                else:
                    self._map_host_chunk(undo, chunk.size_bytes, fds[index])
                self._cleanups.append(undo.pop_all())
            self._chunks.append(chunk)
            self.size_bytes += chunk.size_bytes

    def keep(self, backing: Backing | None) -> bool:
        """Unmap the chunks that the backing no longer has. Returns whether any chunk is left."""
        is_same = backing is not None and _shape(backing) == _shape(self._backing)
        current = backing.chunks() if backing is not None and is_same else []
        while self._chunks != current[: len(self._chunks)]:
            self.size_bytes -= self._chunks.pop().size_bytes
            with cuda.context_for(self._device):
                self._cleanups.pop().close()
        return bool(self._chunks)

    def _map_host_chunk(self, undo: ExitStack, size: int, fd: int) -> None:
        """The first chunk maps the pool's whole memfd. For a GPU, each chunk is also pinned."""
        if not self._chunks:
            if (reserved := self._backing.reserved_bytes) > os.fstat(fd).st_size:
                raise ValueError("the pool is smaller than its owner says")
            self.address = host.map_file(fd, reserved, writable=self._writable)
            undo.callback(host.unmap, self.address, reserved)
        host.fault_in(address := self.address + self.size_bytes, size, writable=self._writable)
        if self._device.is_cuda:
            cuda.pin(address, size)
            undo.callback(cuda.call, "cuMemHostUnregister", address)

    def _map_gpu_chunk(self, undo: ExitStack, size: int, fd: int) -> None:
        if not self._chunks:
            self.address = cuda.reserve(reserved := self._backing.reserved_bytes)
            undo.callback(cuda.call, "cuMemAddressFree", self.address, reserved)
        chunk, address = cuda.import_chunk(fd), self.address + self.size_bytes
        try:
            cuda.map_chunk(chunk, address, size, self._device.index, writable=self._writable)
        finally:
            cuda.call("cuMemRelease", chunk)  # from here on the mapping keeps the memory alive
        undo.callback(cuda.call, "cuMemUnmap", address, size)

    def _open_allocation(self, undo: ExitStack, size: int, handle: bytes | None) -> None:
        self.address = self._backing.base if handle is None else cuda.open_ipc_handle(handle)
        if handle is not None:
            undo.callback(cuda.call, "cuIpcCloseMemHandle", self.address)
        elif self._backing.device != self._device:
            cuda.enable_peer_access(self._device.index, self._backing.device.index)
        if cuda.allocation_at(self.address)[1] < size:
            raise ValueError("the allocation is smaller than its owner says")


def _shape(backing: Backing) -> tuple[object, ...]:
    """The properties of a backing that resizing does not change."""
    return backing.device, backing.kind, backing.reserved_bytes
