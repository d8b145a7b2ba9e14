"""The `tcp` transport, in which the memory's owner sends or receives the bytes on a socket.

It needs nothing installed. `local` also falls back to these streams for memory that it cannot map.
"""

import os
import socket
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.transport import frames, handshake, messages
from kvferry.transport.backend import Backend, Home, Peer, run_concurrently
from kvferry.transport.frames import FrameError
from kvferry.transport.geometry import TransferError
from kvferry.transport.handshake import LinkError, Place, Purpose, progress_within
from kvferry.transport.link import LinkSocket, expect
from kvferry.transport.loop import MAX_SOCKET_WORKERS
from kvferry.transport.messages import Ok, Refused, Stream
from kvferry.transport.streaming import SpanStream
from kvferry.transport.transfer import Copy

_HOST_PART_BYTES = 1 << 20
"""Small enough to stay in the CPU's cache between the kernel and the socket."""
_GPU_PART_BYTES = 8 << 20
_MIN_STRIPE_BYTES = 16 << 20


class StreamPeer(Peer):
    """Copies through stream connections.

    One connection moves only as much as one core can, so a large copy is striped over several.
    """

    def __init__(self, backend: Backend, link: LinkSocket, place: Place) -> None:
        super().__init__(backend, link, place)
        self._idle_streams: list[socket.socket] = []

    async def _copy(self, write: bool, copy: Copy) -> int:
        size_bytes, num_cores = copy.remote.size_bytes, len(os.sched_getaffinity(0))
        count = max(min(size_bytes // _MIN_STRIPE_BYTES, num_cores, MAX_SOCKET_WORKERS), 1)
        # Check the whole copy first. Otherwise the owner could refuse one stripe after the others
        # had already moved their bytes.
        if count > 1:
            await self._refresh_before_copy()
            self.geometry.check(copy.remote_device, copy.remote, "remote")
        parts = list(copy.parts(min(-(-size_bytes // count), messages.MAX_SPAN_BYTES)))
        return await run_concurrently(
            [self._stream(write, parts[at::count]) for at in range(count)]
        )

    async def _drop(self) -> None:
        while self._idle_streams:
            self._idle_streams.pop().close()

    async def _stream(self, write: bool, parts: Sequence[Copy]) -> int:
        home, checksum = self._home, 0
        sock = self._idle_streams.pop() if self._idle_streams else await self._dial()
        try:
            for part in parts:
                has_gpu = part.local_device.is_cuda or part.remote_device.is_cuda
                part_bytes = _GPU_PART_BYTES if has_gpu else _HOST_PART_BYTES
                span = messages.encode_span(part.remote)
                await _send(home, sock, Stream(write, part.remote_device, span, part_bytes))
                expect(await _receive(sock, home.timeout_s), Ok)
                stream = SpanStream(sock, home, part.local_device, "local", is_sending=write)
                checksum += await stream.move(part.local, part.remote, part_bytes)
                if write:
                    expect(await _receive(sock, home.timeout_s), Ok)
        except BaseException:
            sock.close()  # we may have left in the middle of an exchange
            raise
        self._idle_streams.append(sock)
        return checksum

    async def _dial(self) -> socket.socket:
        is_local = self.transport == "local"
        port = None if is_local else self._stream_port or self.place.port
        return await self._home.dial(replace(self.place, port=port), Purpose.STREAM, is_local)


class TcpBackend(Backend):
    name = "tcp"
    peer_type = StreamPeer


async def serve_streams(home: Home, sock: socket.socket) -> None:
    """Serve the owner's side of a stream connection, until the peer disconnects."""
    while True:
        try:
            request = expect(await _receive(sock, home.timeout_s, is_due=False), Stream)
            span = messages.decode_span(request.span)
            home.check_access(request.device, span, "remote", request.write)
        except TransferError as error:
            await _send(home, sock, Refused(str(error)))
            continue
        except FrameError as error:
            await _send(home, sock, Refused(str(error)))
            raise
        await _send(home, sock, Ok())
        stream = SpanStream(sock, home, request.device, "remote", is_sending=not request.write)
        try:
            await stream.move(span, span, request.part_bytes)
        except KVFerryError as error:
            # The peer would read a `Refused` as data now, so drop the connection instead.
            raise LinkError(str(error)) from error
        if request.write:
            await _send(home, sock, Ok())


async def _send(home: Home, sock: socket.socket, message: object) -> None:
    async with progress_within(home.timeout_s):
        await handshake.write(sock, frames.frame(message))


async def _receive(sock: socket.socket, timeout_s: float, is_due: bool = True) -> Any:
    """Read exactly one frame, and none of the data after it.

    Unless the frame `is_due`, the connection may stay idle for any time before it begins.
    """
    async with progress_within(timeout_s if is_due else None):
        length, _, _ = frames.read_header(await handshake.read(sock, frames.HEADER.size))
    try:
        async with progress_within(timeout_s):
            body = await handshake.read(sock, length)
    except LinkError as error:
        raise FrameError(f"truncated frame: {error}") from error
    return frames.decode(messages.ON_STREAM, body)
