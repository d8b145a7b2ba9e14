"""Moves a span through a socket.

Host pieces go straight between their memory and the socket. Rows and GPU memory go through a
staging slot. A GPU has two slots, so that a kernel fills or empties one while the other is on the
wire.

The copy is a generator, which yields wherever it can be paused. A worker advances it for one time
slice. Between slices the loop waits for the socket, so a slow peer does not occupy a worker.
"""

import asyncio
import ctypes
import select
import socket
import time
from collections.abc import Callable, Generator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import Device, host
from kvferry.memory.checksum import Sums
from kvferry.memory.cross_memory import IOV_MAX, io_vectors
from kvferry.memory.spans import Pieces, Span
from kvferry.transport.backend import Home
from kvferry.transport.handshake import LinkError, progress_within

_Steps: TypeAlias = Generator[bool, None, None]
"""A copy in progress. It yields before each socket call, with True if the last one would have
blocked."""
_Slot: TypeAlias = NDArray[np.uint8]

_SLICE_S, _IDLE_SLICE_S = 0.01, 0.1
"""How long a stream keeps a worker: when other jobs are waiting for one, and when none is."""


class SpanStream:
    """One side of one streamed copy."""

    def __init__(
        self, sock: socket.socket, home: Home, device: Device, side: str, is_sending: bool
    ) -> None:
        self._socket = sock
        self._home = home
        self._device = device
        self._side = side
        self._is_sending = is_sending
        self._checksum = 0

    async def move(self, span: Span | None, shape: Span, part_bytes: int) -> int:
        """Send or receive a span, and return its checksum.

        If `span` is None, rows of the given `shape` are received only to compute their checksum.
        Both sides must use the same `part_bytes`.
        """
        if isinstance(span, Pieces) and not self._device.is_cuda:
            steps = self._direct(span)
        else:
            steps = self._staged(span, shape, part_bytes)
        try:
            while await self._home.loop.socket_work(self._advance, steps):
                await self._until_ready()
        except BaseException:
            # Closing the generator waits for its queued kernels, so it must run on a worker.
            await self._home.loop.socket_work(steps.close)
            raise
        return self._checksum

    def _advance(self, steps: _Steps) -> bool:
        """Advance the copy for one time slice. Returns whether any work is left."""
        loop, poller, started = self._home.loop, select.poll(), time.monotonic()
        poller.register(self._socket, select.POLLOUT if self._is_sending else select.POLLIN)
        for would_block in steps:
            # Within a slice, waiting for the socket here is cheaper than going back to the loop.
            while time.monotonic() - started < (_SLICE_S if loop.is_backed_up else _IDLE_SLICE_S):
                if not would_block or poller.poll(2):
                    break
            else:
                return True
        return False

    async def _until_ready(self) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        (loop.add_writer if self._is_sending else loop.add_reader)(self._socket, ready.set)
        try:
            async with progress_within(self._home.timeout_s):
                await ready.wait()
        finally:
            (loop.remove_writer if self._is_sending else loop.remove_reader)(self._socket)

    def _staged(self, span: Span | None, shape: Span, part_bytes: int) -> _Steps:
        home, device, size = self._home, self._device, min(part_bytes, shape.size_bytes)
        # Host copies are synchronous, so one slot serves, and stays in the CPU's cache.
        slots = [home.copier(device).host_buffer(size) for _ in range(1 + device.is_cuda)]
        queued: list[tuple[Sums, _Slot]] = []
        try:
            for index, part in enumerate[Span]((span or shape).parts(part_bytes)):
                slot = slots[index % len(slots)][: part.size_bytes]
                if self._is_sending:
                    sums = home.gather(device, part, slot.ctypes.data, self._side)
                else:
                    yield from self._pump_slot(slot)
                    packed = part.packed(slot.ctypes.data)
                    sums = home.scatter(device, span and part, packed, self._side)
                queued.append((sums, slot))
                if len(queued) == len(slots):
                    yield from self._finish(*queued.pop(0))
            for last in queued:
                yield from self._finish(*last)
        finally:
            home.copier(device).synchronize()  # the slots must outlive the kernels

    def _finish(self, sums: Sums, slot: _Slot) -> _Steps:
        """Wait for a slot's kernel, and send what it has gathered. The slot is then free."""
        self._checksum += int(sums.wait()[0])
        if self._is_sending:
            yield from self._pump_slot(slot)

    def _pump_slot(self, slot: _Slot) -> _Steps:
        """Send the whole slot, or fill it from the socket."""
        call = self._socket.send if self._is_sending else self._socket.recv_into
        return _pump(len(slot), lambda done: call(slot.data[done:]))

    def _direct(self, pieces: Pieces) -> _Steps:
        """Send or receive registered host pieces with vectored calls, with no Python per piece."""
        call = host.libc().writev if self._is_sending else host.libc().readv
        vectors, ends = io_vectors(pieces), np.cumsum(pieces.lengths)

        def move_some(done: int) -> int:
            first = int(ends.searchsorted(done, "right"))
            batch, left = vectors[first : first + IOV_MAX], ends[first] - done
            batch[0] = batch[0].sum() - left, left
            with self._home.registry.using(self._device, Pieces(*batch.T), self._side):
                moved = call(self._socket.fileno(), ctypes.c_void_p(batch.ctypes.data), len(batch))
                if moved < 0:
                    raise host.last_error()
            return int(moved)

        yield from _pump(pieces.size_bytes, move_some)


def _pump(size_bytes: int, move_some: Callable[[int], int]) -> _Steps:
    """Call `move_some` until `size_bytes` have moved.

    `move_some` takes the number of bytes moved so far, and returns how many more it has moved.
    """
    done, would_block = 0, False
    while done < size_bytes:
        yield would_block
        try:
            if not (moved := move_some(done)):
                raise LinkError("the peer closed the connection in mid-transfer")
            done, would_block = done + moved, False
        except BlockingIOError:
            would_block = True
        except OSError as error:
            raise LinkError(f"the connection broke: {error}") from error
