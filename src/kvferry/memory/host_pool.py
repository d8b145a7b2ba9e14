"""A pool in host memory that other processes can map."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from kvferry.memory import cuda, host
from kvferry.memory.device import HOST, OutOfMemoryError
from kvferry.memory.pool import Pool

if TYPE_CHECKING:
    import torch


class HostPool(Pool):
    """One sparse memfd, mapped whole. Growing fills it in, and shrinking punches its tail out."""

    def __init__(self, reserved_bytes: int, chunk_size: int, pinned: bool = False) -> None:
        self._pinned = pinned
        self._fd = os.memfd_create("kvferry-pool")
        try:
            os.ftruncate(self._fd, reserved_bytes)
            self._mapping = mmap.mmap(self._fd, reserved_bytes)
        except (OSError, OverflowError) as error:
            os.close(self._fd)
            raise OutOfMemoryError(f"cannot reserve {reserved_bytes:,} bytes: {error}") from error
        with contextlib.suppress(OSError):  # not every kernel has huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        super().__init__(HOST, host.address_of(self._mapping), reserved_bytes, chunk_size)

    def tensor(self) -> torch.Tensor:
        import torch

        return torch.frombuffer(memoryview(self._mapping), dtype=torch.uint8)

    def lend(self, borrower: Hashable, chunk_ids: Iterable[int]) -> None:
        with self._lock:
            super().lend(borrower, chunk_ids)
            if not self._mapping.closed:
                self._punch(self.num_chunks)  # the peer may have faulted the tail back in

    def _grow(self, chunks: range) -> None:
        # The kernel does not refuse shared memory that it lacks: it kills a process.
        wanted, room = len(chunks) * self.chunk_size, host.free_host_bytes()
        if wanted > room:
            raise OutOfMemoryError(f"the pool needs {wanted:,} bytes; the host has {room:,}")
        super()._grow(chunks)

    def _map(self, index: int) -> None:
        address = self.base + index * self.chunk_size
        try:
            host.fault_in(address, self.chunk_size)
        except OSError as error:
            raise OutOfMemoryError(f"cannot grow the host pool: {error}") from error
        if self._pinned:
            with cuda.context(_current_gpu()):
                cuda.pin(address, self.chunk_size)

    def _unmap(self, chunks: range) -> None:
        if self._pinned:
            with cuda.context(_current_gpu()):
                cuda.call("cuCtxSynchronize")
                for index in chunks:
                    cuda.call("cuMemHostUnregister", self.base + index * self.chunk_size)
        self._punch(chunks.start)

    def _punch(self, first_chunk: int) -> None:
        offset = first_chunk * self.chunk_size
        host.advise(self.base + offset, self.reserved_bytes - offset, mmap.MADV_REMOVE)

    def _export(self, index: int) -> int:
        return os.dup(self._fd)

    def _release(self) -> None:
        os.close(self._fd)
        with contextlib.suppress(BufferError):  # a tensor still holds the addresses, now empty
            self._mapping.close()


def _current_gpu() -> int:
    import torch

    return torch.cuda.current_device()
