"""Queues Triton kernels, and the tables of addresses that they read, on a CUDA stream.

A GPU copies a gigabyte in half a millisecond, so every microsecond of launch overhead matters.
Copies therefore call the driver and the compiled kernel directly. Each launch makes its GPU's
context current, so a thread that never chose a device does not open a context on GPU 0.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvferry.memory import cuda, triton_kernels
from kvferry.memory.device import EndedEvent, Event
from kvferry.memory.spans import Ints

_MAX_TABLES = 16
_MIN_TABLE_SIZE = 8192
_CELLS_AT_ONCE = 256
_WARP_THREADS = 32


class Table:
    """A kernel's input, as an int64 array in pinned memory with a twin on the GPU.

    The host fills `numbers`. The kernel reads either that array or its uploaded twin.
    """

    def __init__(self, size: int, index: int) -> None:
        self._pinned = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)
        self._on_device = torch.empty(size, dtype=torch.int64, device=f"cuda:{index}")
        self.numbers: Ints = self._pinned.numpy()
        self.host_address, self.address = self._pinned.data_ptr(), self._on_device.data_ptr()
        self.results: NDArray[np.uint32] | None = None
        """The host array that the last launch writes its checksums to. This reference keeps the
        array allocated even if the caller drops it without waiting."""
        self.last_use: Event = EndedEvent()


class _StreamEvent:
    """An `Event` that ends when the work that was already queued on a stream has ended."""

    def __init__(self, index: int, stream: int, spare_handles: deque[Any]) -> None:
        self._index = index
        self._spare_handles = spare_handles
        try:
            self._handle = spare_handles.pop()
        except IndexError:
            no_timing = cuda.api().CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._handle = cuda.call("cuEventCreate", int(no_timing))
        cuda.call("cuEventRecord", self._handle, stream)

    def query(self) -> bool:
        return cuda.has_ended(self._handle, self._index)

    def synchronize(self) -> None:
        with cuda.context(self._index):
            cuda.call("cuEventSynchronize", self._handle)

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._spare_handles.append(self._handle)


_spare_event_handles: dict[int, deque[Any]] = {}
"""Unused event handles, by GPU. They are reused because creating one costs as much as a launch."""


class Queue:
    """Launches kernels on one GPU, on either a stream of its own or torch's current stream.

    Several threads may launch at once. No lock is needed, because a table belongs to one launch at
    a time. Call every method except `record` and `wake` inside `with queue.context`.
    """

    def __init__(self, index: int, own_stream: bool) -> None:
        self.context = cuda.context(index)
        self._index = index
        with self.context:
            self._own = torch.cuda.Stream(index, priority=-1) if own_stream else None
        self._own_handle = None if self._own is None else self._own.cuda_stream
        self._tables: deque[Table] = deque()
        self._cells: deque[NDArray[np.uint32]] = deque()
        self._compiled: dict[object, Any] = {}
        self._empty_copy: tuple[Table, Callable[[int], None]] | None = None
        self._spare_handles = _spare_event_handles.setdefault(index, deque())

    def take_table(self, size: int) -> Table:
        """A table that no queued work reads. Hand it to `give_back` after the launch."""
        try:
            table = self._tables.popleft()
        except IndexError:
            return self.make_table(max(2 * size, _MIN_TABLE_SIZE))
        if not table.last_use.query():
            if len(self._tables) < _MAX_TABLES:
                self._tables.appendleft(table)
                return self.make_table(max(2 * size, _MIN_TABLE_SIZE))
            table.last_use.synchronize()
        return (
            table if size <= len(table.numbers) else self.make_table(max(2 * size, _MIN_TABLE_SIZE))
        )

    def make_table(self, size: int) -> Table:
        # Torch's allocator reuses memory only on the stream that it was allocated for. Allocating
        # on our stream means that no other stream can still be writing to the table.
        with torch.cuda.stream(self._own):
            return Table(size, self._index)

    def give_back(self, table: Table) -> Event:
        """Make a table available for reuse. Returns an event that ends when its launch does."""
        table.last_use = event = _StreamEvent(self._index, self.stream, self._spare_handles)
        self._tables.append(table)
        return event

    def upload(self, table: Table, size: int) -> int:
        """Queue a copy of the table's first `size` numbers to the GPU, and return their address."""
        cuda.call("cuMemcpyHtoDAsync", table.address, table.host_address, 8 * size, self.stream)
        return table.address

    def launch(self, kernel: Any, programs: int, *args: int, **constants: object) -> None:
        key = (kernel.fn, *constants.values())
        if known := self._compiled.get(key):  # skips Triton's inspection of the arguments
            constants.pop("num_warps", None)  # an option of the compiler, not a parameter
            known[programs, 1, 1](*args, *constants.values(), stream=self.stream)
        else:
            with torch.cuda.stream(self._own):
                self._compiled[key] = kernel[programs,](*args, **constants)

    def prepare(self, kernel: Any, *args: int, **constants: object) -> Callable[[int], None]:
        """Bind a kernel to its arguments, and return a launcher that bypasses Triton.

        The launcher takes the number of programs, and calls the driver directly.
        """
        self.launch(kernel, 0, *args, **constants)  # compiles and loads it
        known, api = self._compiled[kernel.fn, *constants.values()], cuda.api()
        # Triton gives its kernels further parameters, for scratch memory that ours do not use.
        values = np.array([*args, 0, 0, 0, 0], np.int64)
        pointers = values.ctypes.data + 8 * np.arange(len(values))
        block = _WARP_THREADS * known.metadata.num_warps, 1, 1, known.metadata.shared
        function, rest = api.CUfunction(known.function), (self.stream, pointers.ctypes.data, 0)

        def launch(programs: int, _kept: object = (values, pointers)) -> None:
            cuda.check(api.cuLaunchKernel(function, programs, 1, 1, *block, *rest))

        return launch

    def download(self, table: Table, address: int, count: int) -> NDArray[np.uint32]:
        """Queue a copy to the host of the checksums that a kernel leaves in a table."""
        table.results = results = self._next_cell() if count == 1 else _pinned_words(count)
        cuda.call("cuMemcpyDtoHAsync", results.ctypes.data, address, 4 * count, self.stream)
        return results

    def wake(self) -> None:
        """Make the three driver calls of a copy (upload, launch, download), but copy no bytes.

        After a pause the driver's code is out of the CPU's caches, and the GPU may have to switch
        to our context. Together that takes longer than copying a short prompt.
        """
        with self.context:
            if self._empty_copy is None:
                table = self.make_table(3)
                table.numbers[:] = 0
                arguments = triton_kernels.copy_pieces, table.address, 1
                self._empty_copy = table, self.prepare(*arguments, ALIGN=16, TILE=4096)
            table, launch = self._empty_copy
            self.upload(table, 3)
            launch(1)
            cuda.call("cuMemcpyDtoHAsync", table.host_address, table.address, 8, self.stream)

    def record(self) -> Event:
        with self.context:
            return _StreamEvent(self._index, self.stream, self._spare_handles)

    def pinned_bytes(self, size_bytes: int) -> NDArray[np.uint8]:
        return _pinned_words(-(-size_bytes // 4)).view(np.uint8)

    @property
    def stream(self) -> int:
        return self._own_handle or torch.cuda.current_stream(self._index).cuda_stream

    def _next_cell(self) -> NDArray[np.uint32]:
        """One pinned word for a checksum. Words are allocated many at a time."""
        try:
            return self._cells.pop()
        except IndexError:
            first, *others = _pinned_words(_CELLS_AT_ONCE).reshape(-1, 1)
            self._cells.extend(others)
            return np.asarray(first)


def _pinned_words(count: int) -> NDArray[np.uint32]:
    words = torch.empty(count, dtype=torch.int32, device="cpu", pin_memory=True)
    return words.numpy().view(np.uint32)
