"""One interface to the copy kernels of the host and of CUDA."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from kvferry.memory.checksum import MASK
from kvferry.memory.device import Device, EndedEvent, Event, record_event
from kvferry.memory.spans import Pieces, Rows, Span

if TYPE_CHECKING:
    import torch


class Sums(Struct, frozen=True, eq=False):
    """Checksums that a kernel is taking. `values` may be read once `event` has ended."""

    event: Event
    values: NDArray[np.uint32]

    @classmethod
    def of(cls, checksum: int) -> Sums:
        """One checksum that is already known."""
        return cls(EndedEvent(), np.array([checksum & MASK], np.uint32))

    def wait(self) -> NDArray[np.uint32]:
        self.event.synchronize()
        return self.values


class Copier:
    """Moves scattered memory, by address, in one kernel launch a call.

    On the host a call returns when the copy has ended. On CUDA it is queued on the copier's own
    stream if it has one, else on torch's current stream, and can also reach pinned host memory.
    """

    def __init__(self, device: Device, own_stream: bool = False) -> None:
        self.device = device
        self._stream: torch.cuda.Stream | None = None
        if device.is_cuda:
            import torch

            from kvferry.memory import cuda_kernels

            self._cuda = cuda_kernels
            self._torch_device = torch.device(str(device))
            if own_stream:
                self._stream = torch.cuda.Stream(device.index, priority=-1)
        else:
            from kvferry.memory import host_kernels

            self._host = host_kernels

    def copy(self, dst_addresses: ArrayLike, src_addresses: ArrayLike, lengths: ArrayLike) -> Event:
        """Copy `lengths[i]` bytes from `src_addresses[i]` to `dst_addresses[i]`."""
        dst, src, sizes = (np.asarray(a, np.int64) for a in (dst_addresses, src_addresses, lengths))
        if sizes.ndim != 1 or not dst.shape == src.shape == sizes.shape:
            raise ValueError(f"unequal lists: {dst.shape}, {src.shape} and {sizes.shape}")
        if not self.device.is_cuda:
            self._host.copy_pieces(dst, src, sizes)
            return EndedEvent()
        with self._queueing():
            self._cuda.copy_pieces(dst, src, sizes, self._torch_device)
            return record_event(self.device)

    def copy_span(self, dst: Span, src: Span) -> Sums:
        """Copy between spans of one shape. The first value is the checksum of rows, else 0."""
        if isinstance(dst, Rows) and isinstance(src, Rows):
            return self._copy_rows(dst, src)
        assert isinstance(dst, Pieces)
        assert isinstance(src, Pieces)
        return Sums(self.copy(dst.addresses, src.addresses, src.lengths), np.zeros(1, np.uint32))

    def checksum(self, span: Span) -> int:
        """What `copy_span` would return for a span, without copying it."""
        return int(self._copy_rows(None, span).wait()[0]) if isinstance(span, Rows) else 0

    def running_sums(self, rows: Rows) -> Sums:
        """For each plane and token, the checksum of the plane's rows up to and with that token."""
        if not self.device.is_cuda:
            return Sums(EndedEvent(), self._host.running_sums(rows))
        with self._queueing():
            return self._pending(self._cuda.running_sums(rows, self._torch_device))

    def synchronize(self) -> None:
        """Wait for everything that this copier has queued."""
        if self.device.is_cuda:
            with self._queueing():
                record_event(self.device).synchronize()

    def _copy_rows(self, dst: Rows | None, src: Rows) -> Sums:
        if not self.device.is_cuda:
            return Sums.of(self._host.copy_rows(dst, src))
        with self._queueing():
            return self._pending(self._cuda.copy_rows(dst, src, self._torch_device))

    def _pending(self, sums: torch.Tensor) -> Sums:
        return Sums(record_event(self.device), sums.numpy().view(np.uint32))

    @contextmanager
    def _queueing(self) -> Iterator[None]:
        import torch

        stream = nullcontext() if self._stream is None else self._stream
        with torch.cuda.device(self.device.index), stream:
            yield
