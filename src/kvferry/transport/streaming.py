"""Moves a span through a socket.

Host pieces go straight between their memory and the socket. Rows and GPU memory go through two
staging slots, so that a kernel fills or empties one while the other is on the wire.

The work is a generator, which yields whenever it could give up its thread. Workers advance it for
as long as the socket keeps up, and the loop does any longer waiting.
"""

import asyncio
import ctypes
import errno
import select
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from kvferry.memory import Device, host
from kvferry.memory.checksum import Sums
from kvferry.memory.spans import Pieces, Span
from kvferry.transport.backend import Home
from kvferry.transport.handshake import LinkError, progress_within

IOV_MAX = 1024

_Steps: TypeAlias = Generator[bool, None, None]
"""Yields whether the socket would block."""

_TURN_S = 0.02
"""A stream keeps a worker this long before others get their turn."""
_PATIENCE_MS = 2
"""A worker waits this long for the socket, which is cheaper than going through the loop."""


class _MessageHeader(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint32),
        ("vectors", ctypes.c_void_p),
        ("num_vectors", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class SpanStream:
    """One side of one streamed copy. Both sides must be given the same `part_bytes`."""

    def __init__(
        self, sock: socket.socket, home: Home, device: Device, part_bytes: int, side: str
    ) -> None:
        self._socket = sock
        self._home = home
        self._device = device
        self._part_bytes = part_bytes
        self._side = side
        self._checksum = 0
        self._event = select.POLLIN

    async def send(self, span: Span) -> int:
        """Returns the checksum of what was sent."""
        self._event = select.POLLOUT
        if isinstance(span, Pieces) and not self._device.is_cuda:
            return await self._drive(self._pump(span))
        return await self._drive(self._pack(span))

    async def receive(self, span: Span | None, shape: Span) -> int:
        """Returns the checksum of what arrived. With no span, rows of that shape are not kept."""
        if isinstance(span, Pieces) and not self._device.is_cuda:
            return await self._drive(self._pump(span))
        return await self._drive(self._unpack(span, shape))

    async def _drive(self, steps: _Steps) -> int:
        loop = self._home.loop
        try:
            while await loop.socket_work(self._advance, steps):
                await self._until_ready()
        except BaseException:
            await loop.socket_work(steps.close)  # this waits for kernels that are still queued
            raise
        return self._checksum

    def _advance(self, steps: _Steps) -> bool:
        """Work for one turn, or until the socket keeps us waiting. Returns whether any is left."""
        poller, turn_end = select.poll(), time.monotonic() + _TURN_S
        poller.register(self._socket, self._event)
        for would_block in steps:
            if (would_block and not poller.poll(_PATIENCE_MS)) or time.monotonic() > turn_end:
                return True
        return False

    async def _until_ready(self) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        is_reading = self._event == select.POLLIN
        (loop.add_reader if is_reading else loop.add_writer)(self._socket, ready.set)
        try:
            async with progress_within(self._home.timeout_s):
                await ready.wait()
        finally:
            (loop.remove_reader if is_reading else loop.remove_writer)(self._socket)

    def _pack(self, span: Span) -> _Steps:
        with self._staging(span) as slots:
            filling: list[tuple[Sums, int, int]] = []
            for index, part in enumerate[Span](span.parts(self._part_bytes)):
                sums = self._home.gather(self._device, part, slots[index % 2], self._side)
                filling.append((sums, slots[index % 2], part.size_bytes))
                if len(filling) == (2 if self._device.is_cuda else 1):
                    yield from self._send_slot(*filling.pop(0))
            for slot in filling:
                yield from self._send_slot(*slot)

    def _send_slot(self, sums: Sums, address: int, size_bytes: int) -> _Steps:
        self._checksum += int(sums.wait()[0])
        yield from self._pump_slot(address, size_bytes)

    def _unpack(self, span: Span | None, shape: Span) -> _Steps:
        with self._staging(shape) as slots:
            emptying = Sums.of(0)
            for index, part in enumerate[Span]((span or shape).parts(self._part_bytes)):
                yield from self._pump_slot(slots[index % 2], part.size_bytes)
                self._checksum += int(emptying.wait()[0])
                packed = part.packed(slots[index % 2])
                emptying = self._home.scatter(self._device, span and part, packed, self._side)
            self._checksum += int(emptying.wait()[0])

    @contextmanager
    def _staging(self, span: Span) -> Iterator[tuple[int, int]]:
        copier, size = self._home.copier(self._device), min(self._part_bytes, span.size_bytes)
        # Host copies are synchronous, so one slot serves as both, and stays in the CPU's cache.
        distance = size + -size % 256 if self._device.is_cuda else 0
        buffer = copier.host_buffer(distance + size)
        try:
            yield buffer.ctypes.data, buffer.ctypes.data + distance
        finally:
            copier.synchronize()
            del buffer

    def _pump_slot(self, address: int, size_bytes: int) -> _Steps:
        vector = (ctypes.c_size_t * 2)(address, size_bytes)
        yield False  # only while bytes are still due, as the loop next waits for the socket
        while vector[1]:
            moved = self._call(ctypes.addressof(vector), 1)
            vector[0], vector[1] = vector[0] + moved, vector[1] - moved
            if vector[1]:
                yield not moved

    def _pump(self, pieces: Pieces) -> _Steps:
        """Send or receive registered host pieces with vectored calls, with no Python per piece."""
        vectors = np.column_stack((pieces.addresses, pieces.lengths))
        ends, done = np.cumsum(pieces.lengths), 0
        while done < ends[-1]:
            first = int(ends.searchsorted(done, "right"))
            left = ends[first] - done
            vectors[first] = vectors[first, 0] + vectors[first, 1] - left, left
            batch = vectors[first : first + IOV_MAX]
            with self._home.using(self._device, Pieces(*batch.T), self._side):
                moved = self._call(batch.ctypes.data, len(batch))
            done += moved
            if done < ends[-1]:
                yield not moved

    def _call(self, vectors: int, num_vectors: int) -> int:
        header = _MessageHeader(vectors=vectors, num_vectors=num_vectors)
        call = host.libc().recvmsg if self._event == select.POLLIN else host.libc().sendmsg
        moved: int = call(self._socket.fileno(), ctypes.byref(header), socket.MSG_NOSIGNAL)
        if moved > 0:
            return moved
        if moved == 0:
            raise LinkError("the peer closed the connection in mid-transfer")
        error = host.last_error()
        if error.errno in (errno.EAGAIN, errno.EINTR):
            return 0
        raise LinkError(f"the connection broke: {error}")
