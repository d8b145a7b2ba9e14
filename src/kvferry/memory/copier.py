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
    def copy_pieces(self, dst: Ints, src: Ints, lengths: Ints, shifts: Shifts) -> Event: ...

    def copy_rows(self, dst: Rows | None, src: Rows, shifts: Shifts) -> Sums:
        """Copy rows, or with no `dst` only read them. The first value is their checksum."""

    def run_sums(self, rows: Rows) -> Sums: ...

    def record(self) -> Event: ...

    def host_buffer(self, size_bytes: int) -> NDArray[np.uint8]: ...


class Copier:
    """Moves scattered memory, by address, with no Python for each piece or row.

    On the host a call returns when the copy has ended. On CUDA it is queued on the copier's own
    stream if it has one, else on torch's current stream, and can also reach pinned host memory.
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
        """On CUDA: one copy to or from pinned memory, by a copy engine and not by a kernel."""
        with self._queue.context:
            cuda.call("cuMemcpyAsync", dst, src, size_bytes, self._queue.stream)
        return self._queue.record()

    def copy_span(self, dst: Span | None, src: Span, shifts: Shifts = NO_SHIFTS) -> Sums:
        """Copy between spans of one shape. The first value is the checksum of rows, else 0.

        With no `dst`, rows are only read and summed.
        """
        if isinstance(src, Rows):
            assert not isinstance(dst, Pieces)
            return self._kernels.copy_rows(dst, src, shifts)
        assert isinstance(dst, Pieces)
        event = self._kernels.copy_pieces(dst.addresses, src.addresses, src.lengths, shifts)
        return Sums(event, _NO_CHECKSUM)

    def checksum(self, span: Span) -> int:
        """What `copy_span` would return for a span, without copying it."""
        if isinstance(span, Pieces):
            return 0
        return int(self._kernels.copy_rows(None, span, NO_SHIFTS).wait()[0])

    def run_sums(self, rows: Rows) -> Sums:
        """The checksum of each run of each plane, as `[run, plane]`."""
        return self._kernels.run_sums(rows)

    def for_routes(self, ours: AddressTable, theirs: AddressTable) -> "RouteCopiers":
        """On CUDA: a way to copy pages from one peer, on the same stream, that starts sooner."""
        from kvferry.memory.cuda_route import RouteCopiers

        return RouteCopiers(self._queue, ours, theirs)

    def wake(self) -> None:
        """On CUDA: queue an empty copy, because the first one after a pause starts late."""
        self._queue.wake()

    def host_buffer(self, size_bytes: int) -> NDArray[np.uint8]:
        """New host memory that this copier's kernels can reach."""
        return self._kernels.host_buffer(size_bytes)

    def synchronize(self) -> None:
        """Wait for everything that this copier has queued."""
        self._kernels.record().synchronize()
