"""A pool in host memory that other processes can map."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from kvferry.memory import cuda, host
from kvferry.memory.device import HOST, OutOfMemoryError
from kvferry.memory.pool import Pool
from kvferry.memory.views import byte_tensor

if TYPE_CHECKING:
    import torch


class HostPool(Pool):
    """A pool in one sparse memfd, all of which is mapped from the start.

    Growing faults pages in, and shrinking punches a hole at the end of the file.
    """

    def __init__(self, reserved_bytes: int, chunk_size: int, gpu: int | None = None) -> None:
        """With a `gpu`, chunks are registered as pinned memory in that GPU's context."""
        self._gpu = gpu
        self._fd = host.memory_file("kvferry-pool")
        try:
            os.ftruncate(self._fd, reserved_bytes)
            base = host.map_file(self._fd, reserved_bytes)
        except (OSError, OverflowError) as error:
            os.close(self._fd)
            raise OutOfMemoryError(f"cannot reserve {reserved_bytes:,} bytes: {error}") from error
        with contextlib.suppress(OSError):  # not every kernel has huge pages
            host.advise(base, reserved_bytes, host.MADV_HUGEPAGE)
        super().__init__(HOST, base, reserved_bytes, chunk_size)

    def tensor(self) -> torch.Tensor:
        self.check()
        # The tensor keeps the pool alive, and so the mapping.
        return byte_tensor(HOST, self.base, self.reserved_bytes, self)

    def record_exports(self, importer: Hashable, chunk_ids: Iterable[int]) -> None:
        with self._lock:
            super().record_exports(importer, chunk_ids)
            if self._lifetime.is_open:
                # A peer that read through an outdated mapping may have refilled freed chunks.
                self._punch(self.num_chunks)

    def _grow(self, chunks: range) -> None:
        host.require_host_bytes(len(chunks) * self.chunk_size, "the pool")
        super()._grow(chunks)

    def _map(self, index: int) -> None:
        address = self.base + index * self.chunk_size
        try:
            host.fault_in(address, self.chunk_size)
        except OSError as error:
            raise OutOfMemoryError(f"cannot grow the host pool: {error}") from error
        if self._gpu is not None:
            with cuda.context(self._gpu):
                cuda.pin(address, self.chunk_size)

    def _unmap(self, chunks: range) -> None:
        if self._gpu is not None:
            with cuda.context(self._gpu):
                cuda.call("cuCtxSynchronize")
                for index in chunks:
                    cuda.call("cuMemHostUnregister", self.base + index * self.chunk_size)
        self._punch(chunks.start)

    def _punch(self, first_chunk: int) -> None:
        """Return the memory of all chunks from `first_chunk` on to the system."""
        offset = first_chunk * self.chunk_size
        host.advise(self.base + offset, self.reserved_bytes - offset, host.MADV_REMOVE)

    def _export(self, index: int) -> int:
        return os.dup(self._fd)

    def _release(self) -> None:
        # The addresses stay valid, though empty, for as long as anything refers to the pool. So a
        # tensor or a copy that outlives `close` neither crashes nor reaches another pool's pages.
        try:
            host.detach_file(self._fd, self.base, self.reserved_bytes)
        finally:
            os.close(self._fd)
        weakref.finalize(self, host.unmap, self.base, self.reserved_bytes).atexit = False
