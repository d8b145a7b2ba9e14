"""The buffers through which an object's rows pass, a few planes at a time."""

import contextlib
import queue
from collections.abc import Callable, Iterator

import numpy as np

from kvferry.memory import Device, plain
from kvferry.memory.copier import Copier
from kvferry.memory.spans import Rows
from kvferry.store.format import Section

# On the host a piece stays in the CPU's cache between the read and the copy. On a GPU it is large
# enough to hide the cost of its launches.
_HOST_PIECE_BYTES, _GPU_PIECE_BYTES = 4 << 20, 16 << 20


class Staging:
    """One thread's buffer. With a GPU it has a twin there, at `address`.

    A kernel could reach the host's buffer itself, but would keep the model's kernels waiting for
    as long as the bus takes. A copy between the twins needs no multiprocessor.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copier = Copier(device, own_stream=True)
        self._free: Callable[[], None] = lambda: None
        self._allocate(_GPU_PIECE_BYTES if device.is_cuda else _HOST_PIECE_BYTES)

    def pieces(self, section: Section) -> Iterator[tuple[slice, memoryview]]:
        """Some planes at a time, with the part of the host's buffer that they take."""
        plane_bytes, num_planes = section.plane_bytes, section.num_planes
        if plane_bytes > len(self._host):
            self._allocate(plane_bytes)
        count = len(self._host) // plane_bytes
        for first in range(0, num_planes, count):
            end = min(first + count, num_planes)
            yield slice(first, end), self._host[: (end - first) * plane_bytes].data

    def upload(self, size_bytes: int) -> None:
        if self._device.is_cuda:
            self._copier.copy_range(self.address, self._host.ctypes.data, size_bytes)

    def download(self, size_bytes: int) -> None:
        if self._device.is_cuda:
            self._copier.copy_range(self._host.ctypes.data, self.address, size_bytes).synchronize()

    def copy(self, target: Rows | None, source: Rows) -> int:
        """Copy rows, or with no target only read them. Returns their checksum."""
        return int(self._copier.copy_span(target, source).wait()[0])

    def warm_up(self, row_bytes: int) -> None:
        """Compile the kernels for such rows, so that no request waits for that."""
        section = Section(np.zeros(1, "<i8").tobytes(), row_bytes, ((0, 1),))
        rows = section.rows(slice(None), self.address)
        self.copy(rows.packed(self.address + row_bytes), rows)
        self.copy(None, rows)

    def close(self) -> None:
        self._free()
        self._free = lambda: None

    def _allocate(self, size_bytes: int) -> None:
        self.close()
        self._host = self._copier.host_buffer(size_bytes)
        self.address: int = self._host.ctypes.data
        if self._device.is_cuda:
            self.address, self._free = plain.allocate(self._device, size_bytes)


class Stagings:
    """One for each thread of a pool, made before any is needed."""

    def __init__(self, device: Device, count: int, row_sizes: set[int]) -> None:
        self._idle: queue.SimpleQueue[Staging] = queue.SimpleQueue()
        for _ in range(count):
            staging = Staging(device)
            for row_bytes in row_sizes:
                staging.warm_up(row_bytes)
            self._idle.put(staging)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Staging]:
        staging = self._idle.get()
        try:
            yield staging
        finally:
            self._idle.put(staging)

    def close(self) -> None:
        """Call it once no job is open, since only a job's copies touch the GPU's buffers."""
        idle = []
        with contextlib.suppress(queue.Empty):
            while True:
                idle.append(self._idle.get_nowait())
        for staging in idle:
            staging.close()
            self._idle.put(staging)
