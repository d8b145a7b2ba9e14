"""One interface to the copy kernels of the host and of CUDA."""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvferry.memory import cuda
from kvferry.memory.address_table import AddressTable
from kvferry.memory.checksum import Sums
from kvferry.memory.device import Device, Event
from kvferry.memory.spans import NO_SHIFTS, Ints, Pieces, Rows, Shifts, Span

if TYPE_CHECKING:
    from kvferry.memory.cuda_route import RouteCopiers

_NO_CHECKSUM = np.zeros(1, np.uint32)


class Kernels(Protocol):
    """What `Copier` needs from a device. The `host_kernels` module and `CudaKernels` provide it."""

    def copy_pieces(self, dst: Ints, src: Ints, lengths: Ints, shifts: Shifts) -> Event: ...

    def copy_rows(self, dst: Rows | None, src: Rows, shifts: Shifts) -> Sums:
        """Copy rows, or only read them if `dst` is None. `values[0]` is their checksum."""

    def run_sums(self, rows: Rows) -> Sums: ...

    def record(self) -> Event: ...

    def host_buffer(self, size_bytes: int) -> NDArray[np.uint8]: ...


class Copier:
    """Copies scattered memory by address, without running any Python for each piece or row.

    On the host, a call returns when the copy has ended. On CUDA, a call queues the copy on the
    copier's own stream if it has one, and otherwise on torch's current stream. A CUDA copier can
    also read and write pinned host memory.
    """

    def __init__(self, device: Device, own_stream: bool = False) -> None:
        self.device = device
        self._kernels: Kernels
        if device.is_cuda:
            from kvferry.memory.cuda_kernels import CudaKernels
            from kvferry.memory.cuda_queue import Queue

            self._queue = Queue(device.index, own_stream)
            self._kernels = CudaKernels(self._queue)
        else:
            from kvferry.memory import host_kernels

            self._kernels = host_kernels

    def copy(self, dst_addresses: ArrayLike, src_addresses: ArrayLike, lengths: ArrayLike) -> Event:
        """Copy `lengths[i]` bytes from `src_addresses[i]` to `dst_addresses[i]`."""
        dst, src, sizes = (np.asarray(a, np.int64) for a in (dst_addresses, src_addresses, lengths))
        if sizes.ndim != 1 or not dst.shape == src.shape == sizes.shape:
            raise ValueError(f"unequal lists: {dst.shape}, {src.shape} and {sizes.shape}")
        return self._kernels.copy_pieces(dst, src, sizes, NO_SHIFTS)

    def copy_range(self, dst: int, src: int, size_bytes: int) -> Event:
        """CUDA only: copy one range to or from pinned memory with a copy engine, not a kernel."""
        with self._queue.context:
            cuda.call("cuMemcpyAsync", dst, src, size_bytes, self._queue.stream)
        return self._queue.record()

    def copy_span(self, dst: Span | None, src: Span, shifts: Shifts = NO_SHIFTS) -> Sums:
        """Copy between two spans of the same shape.

        In the result, `values[0]` is the checksum for `Rows`, and 0 for `Pieces`. If `dst` is None,
        the rows are only read to compute their checksum.
        """
        if isinstance(src, Rows):
            assert not isinstance(dst, Pieces)
            return self._kernels.copy_rows(dst, src, shifts)
        assert isinstance(dst, Pieces)
        event = self._kernels.copy_pieces(dst.addresses, src.addresses, src.lengths, shifts)
        return Sums(event, _NO_CHECKSUM)

    def checksum(self, span: Span) -> int:
        """The checksum that `copy_span` would return for a span, computed without copying."""
        if isinstance(span, Pieces):
            return 0
        return int(self._kernels.copy_rows(None, span, NO_SHIFTS).wait()[0])

    def run_sums(self, rows: Rows) -> Sums:
        """A separate checksum for each token run of each plane, indexed `[token run, plane]`."""
        return self._kernels.run_sums(rows)

    def for_routes(self, ours: AddressTable, theirs: AddressTable) -> "RouteCopiers":
        """CUDA only: make low-latency copiers for one peer's pages, on this copier's stream."""
        from kvferry.memory.cuda_route import RouteCopiers

        return RouteCopiers(self._queue, ours, theirs)

    def wake(self) -> None:
        """CUDA only: queue an empty copy, because the first copy after a pause is slow to start."""
        self._queue.wake()

    def host_buffer(self, size_bytes: int) -> NDArray[np.uint8]:
        """Allocate host memory that this copier's kernels can access. On CUDA it is pinned."""
        return self._kernels.host_buffer(size_bytes)

    def synchronize(self) -> None:
        """Wait for everything that this copier has queued."""
        self._kernels.record().synchronize()
