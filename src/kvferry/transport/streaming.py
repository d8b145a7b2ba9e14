"""Moves a span through a socket.

Host pieces go straight between their memory and the socket. Rows and GPU memory go through two
staging slots, so that a kernel fills or empties one while the other is on the wire.
"""

import ctypes
import errno
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvferry.memory import Device, host
from kvferry.memory.checksum import Sums
from kvferry.memory.copier import Copier
from kvferry.memory.spans import Pieces, Span
from kvferry.transport.channel import Channel, ChannelError
from kvferry.transport.peer import Home

IOV_MAX = 1024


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

    def __init__(self, channel: Channel, home: Home, device: Device, part_bytes: int) -> None:
        self._channel = channel
        self._home = home
        self._device = device
        self._part_bytes = part_bytes

    def send(self, span: Span) -> int:
        """Returns the checksum of what was sent."""
        if isinstance(span, Pieces) and not self._device.is_cuda:
            self._pump(span, select.POLLOUT, registered=True)
            return 0
        checksum = 0
        with self._staging() as (copier, slots):
            filling: list[tuple[Sums, Pieces]] = []
            for index, part in enumerate(self._parts(span)):
                with self._home.registry.using(self._device, part, "local"):
                    sums = copier.copy_span(part.packed(slots[index % 2]), part)
                filling.append((sums, _one_piece(slots[index % 2], part.size_bytes)))
                if len(filling) == (2 if self._device.is_cuda else 1):
                    checksum += self._send_slot(*filling.pop(0))
            return checksum + sum(self._send_slot(*slot) for slot in filling)

    def receive(self, span: Span) -> int:
        """Returns the checksum of what landed."""
        if isinstance(span, Pieces) and not self._device.is_cuda:
            self._pump(span, select.POLLIN, registered=True)
            return 0
        checksum = 0
        with self._staging() as (copier, slots):
            emptying = Sums.of(0)
            for index, part in enumerate(self._parts(span)):
                self._pump(_one_piece(slots[index % 2], part.size_bytes), select.POLLIN)
                checksum += int(emptying.wait()[0])
                with self._home.registry.using(self._device, part, "local"):
                    emptying = copier.copy_span(part, part.packed(slots[index % 2]))
            return checksum + int(emptying.wait()[0])

    def _parts(self, span: Span) -> Iterator[Span]:
        return span.parts(self._part_bytes)

    def _send_slot(self, sums: Sums, slot: Pieces) -> int:
        checksum = int(sums.wait()[0])
        self._pump(slot, select.POLLOUT)
        return checksum

    @contextmanager
    def _staging(self) -> Iterator[tuple[Copier, tuple[int, int]]]:
        copier, size = self._home.copier(self._device), self._part_bytes
        buffer: object
        if self._device.is_cuda:
            import torch

            with torch.cuda.device(self._device.index):
                buffer = pinned = torch.empty(2 * size, dtype=torch.uint8, pin_memory=True)
            slots = pinned.data_ptr(), pinned.data_ptr() + size
        else:  # host copies are synchronous, so one slot serves as both, and stays in the cache
            buffer = plain = np.empty(size, np.uint8)
            slots = plain.ctypes.data, plain.ctypes.data
        try:
            yield copier, slots
        finally:
            copier.synchronize()
            del buffer

    def _pump(self, pieces: Pieces, event: int, registered: bool = False) -> None:
        """Send or receive host pieces with vectored calls, with no Python per piece."""
        vectors = np.column_stack((pieces.addresses, pieces.lengths))
        ends = np.cumsum(pieces.lengths)
        done = first = 0
        while done < ends[-1]:
            first = int(ends.searchsorted(done, "right"))
            left = ends[first] - done
            vectors[first] = vectors[first, 0] + vectors[first, 1] - left, left
            batch = vectors[first : first + IOV_MAX]
            if registered:
                with self._home.registry.using(self._device, Pieces(*batch.T), "local"):
                    moved = self._call(batch.ctypes.data, len(batch), event)
            else:
                moved = self._call(batch.ctypes.data, len(batch), event)
            if not moved:
                self._channel.await_ready(event)
            done += moved

    def _call(self, vectors: int, num_vectors: int, event: int) -> int:
        header = _MessageHeader(vectors=vectors, num_vectors=num_vectors)
        call = host.libc().recvmsg if event == select.POLLIN else host.libc().sendmsg
        moved: int = call(self._channel.socket.fileno(), ctypes.byref(header), socket.MSG_NOSIGNAL)
        if moved > 0:
            return moved
        if moved == 0:
            raise ChannelError("the peer closed the connection in mid-transfer")
        error = host.last_error()
        if error.errno in (errno.EAGAIN, errno.EINTR):
            return 0
        raise ChannelError(f"the connection broke: {error}")


def _one_piece(address: int, size_bytes: int) -> Pieces:
    return Pieces(np.array([address]), np.array([size_bytes]))
