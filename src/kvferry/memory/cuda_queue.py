"""Queues Triton kernels and their tables on a stream.

A GPU copies a gigabyte in half a millisecond, so every microsecond around a launch shows. Copies
therefore call the driver and the compiled kernel directly.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvferry.memory import cuda
from kvferry.memory.checksum import Sums
from kvferry.memory.device import Event
from kvferry.memory.spans import Ints

_MAX_TABLES = 16
_MIN_TABLE_SIZE = 8192
_CELLS_AT_ONCE = 256


class Table:
    """Numbers for a kernel: filled in pinned memory, then uploaded or read from there."""

    def __init__(self, size: int, index: int) -> None:
        self._pinned = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)
        self._on_device = torch.empty(size, dtype=torch.int64, device=f"cuda:{index}")
        self.numbers: Ints = self._pinned.numpy()
        self.host_address, self.address = self._pinned.data_ptr(), self._on_device.data_ptr()
        self.cell: NDArray[np.uint32] | None = None
        """Where its last use writes on the host: kept allocated, even if nobody waits for it."""
        self.last_use = torch.cuda.Event()
        torch.cuda.current_stream(index).synchronize()  # its last owner may have been that stream


class Queue:
    """Where launches go: a stream of its own on one GPU, or whichever is torch's current one."""

    def __init__(self, index: int, own_stream: bool) -> None:
        self._index = index
        self._own = torch.cuda.Stream(index, priority=-1) if own_stream else None
        self._tables: deque[Table] = deque()
        self._cells: list[NDArray[np.uint32]] = []
        self._compiled: dict[object, Any] = {}
        self._lock = threading.Lock()

    @property
    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._index) if self._own is None else self._own

    @contextmanager
    def table(self, size: int) -> Iterator[Table]:
        """A table that no queued work reads, for the launch inside."""
        with self._lock, cuda.context(self._index):
            table = None
            if self._tables and self._tables[0].last_use.query():
                table = self._tables.popleft()
            elif len(self._tables) == _MAX_TABLES:
                table = self._tables.popleft()
                table.last_use.synchronize()
            if table is None or len(table.numbers) < size:
                table = Table(max(2 * size, _MIN_TABLE_SIZE), self._index)
            try:
                yield table
            finally:
                table.last_use.record(self.stream)
                self._tables.append(table)

    def upload(self, table: Table, size: int) -> int:
        """Returns where the next launch finds the table's first `size` numbers on the GPU."""
        stream = self.stream.cuda_stream
        cuda.call("cuMemcpyHtoDAsync", table.address, table.host_address, 8 * size, stream)
        return table.address

    def launch(self, kernel: Any, programs: int, *args: int, **constants: object) -> None:
        stream = self.stream
        key = (kernel.fn, *constants.values())
        if known := self._compiled.get(key):  # skips Triton's inspection of the arguments
            known[programs, 1, 1](*args, *constants.values(), stream=stream.cuda_stream)
        else:
            with torch.cuda.stream(stream):
                self._compiled[key] = kernel[programs,](*args, **constants)

    def scratch(self, *shape: int) -> torch.Tensor:
        with torch.cuda.stream(self.stream):
            return torch.empty(shape, dtype=torch.int32, device=f"cuda:{self._index}")

    def download_first(self, table: Table) -> Sums:
        """The checksum that a kernel adds up in its table's first entry."""
        if not self._cells:
            cells = torch.empty(_CELLS_AT_ONCE, dtype=torch.int32, device="cpu", pin_memory=True)
            self._cells = list(cells.numpy().view(np.uint32).reshape(-1, 1))
        cell, stream = self._cells.pop(), self.stream
        cuda.call("cuMemcpyDtoHAsync", cell.ctypes.data, table.address, 4, stream.cuda_stream)
        table.cell = cell
        return Sums(stream.record_event(), cell)

    def download_running(self, sums: torch.Tensor) -> Sums:
        """The running totals of each line."""
        with torch.cuda.stream(self.stream):
            on_host = torch.empty(sums.shape, dtype=torch.int32, device="cpu", pin_memory=True)
            on_host.copy_(sums.cumsum(1, dtype=torch.int32), non_blocking=True)
        return Sums(self.record(), on_host.numpy().view(np.uint32))

    def record(self) -> Event:
        event: Event = self.stream.record_event()
        return event
