"""Staging buffers, through which rows pass between pages and the medium, a few planes at a time."""

import contextlib
import queue
from collections.abc import Callable, Iterator

import numpy as np

from kvferry.memory import Device, plain
from kvferry.memory.copier import Copier
from kvferry.memory.spans import Rows
from kvferry.store.format import Section

# On the host, a buffer is small enough to stay in the CPU's cache between the read and the copy.
# With a GPU, it is large enough to hide the cost of launching kernels.
_HOST_BUFFER_BYTES, _GPU_BUFFER_BYTES = 4 << 20, 16 << 20


class StagingBuffer:
    """A host buffer for one thread's reads and writes and, with a GPU, an equal device buffer.

    `address` is the buffer that is on the same device as the pages. A kernel could access pinned
    host memory directly, but it would then occupy the GPU, and delay the model, for as long as the
    bus takes. A plain copy between the two buffers needs no multiprocessor.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copier = Copier(device, own_stream=True)
        self._free: Callable[[], None] = lambda: None
        self._allocate(_GPU_BUFFER_BYTES if device.is_cuda else _HOST_BUFFER_BYTES)

    def batches(self, section: Section) -> Iterator[tuple[slice, memoryview]]:
        """Split a section into batches of planes that fit. Yields each with its host memory."""
        plane_bytes, num_planes = section.plane_bytes, section.num_planes
        if plane_bytes > len(self._host):
            self._allocate(plane_bytes)
        count = len(self._host) // plane_bytes
        for first in range(0, num_planes, count):
            end = min(first + count, num_planes)
            yield slice(first, end), self._host[: (end - first) * plane_bytes].data

    def upload(self, size_bytes: int) -> None:
        """Queue a copy from the host buffer to the device buffer, if there is one."""
        if self._device.is_cuda:
            self._copier.copy_range(self.address, self._host.ctypes.data, size_bytes)

    def download(self, size_bytes: int) -> None:
        """Copy the device buffer, if there is one, to the host buffer, and wait for that."""
        if self._device.is_cuda:
            self._copier.copy_range(self._host.ctypes.data, self.address, size_bytes).synchronize()

    def copy(self, target: Rows | None, source: Rows) -> int:
        """Copy rows, or with no target only read them. Returns their checksum."""
        return int(self._copier.copy_span(target, source).wait()[0])

    def warm_up(self, row_bytes: int) -> None:
        """Compile the kernels for rows of this size, so that no request waits for the compiler."""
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


class StagingBuffers:
    """One staging buffer for each of the store's threads, all allocated at the start."""

    def __init__(self, device: Device, count: int, row_sizes: set[int]) -> None:
        self._idle: queue.SimpleQueue[StagingBuffer] = queue.SimpleQueue()
        for _ in range(count):
            staging = StagingBuffer(device)
            for row_bytes in row_sizes:
                staging.warm_up(row_bytes)
            self._idle.put(staging)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[StagingBuffer]:
        """Wait for an idle buffer, and keep it for the caller until the `with` block ends."""
        staging = self._idle.get()
        try:
            yield staging
        finally:
            self._idle.put(staging)

    def close(self) -> None:
        """Free the device memory of the idle buffers. Call this only once every job has ended."""
        idle = []
        with contextlib.suppress(queue.Empty):
            while True:
                idle.append(self._idle.get_nowait())
        for staging in idle:
            staging.close()
            self._idle.put(staging)
