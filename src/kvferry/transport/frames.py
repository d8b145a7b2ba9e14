"""The framing of messages on a connection.

A frame is a little-endian header (u32 length, i32 call number, u16 number of file descriptors),
then one message in MessagePack. A request has a positive call number, and its reply has the
negative of that. A message that expects no reply has 0. The file descriptors themselves travel
beside the frame, which needs a Unix socket.
"""

import struct
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from kvferry.transport.handshake import LinkError

MAX_FRAME_BYTES = 32 << 20
MAX_FDS = 64
HEADER = struct.Struct("<IiH")

Decoder: TypeAlias = "msgspec.msgpack.Decoder[Any]"

_encode = msgspec.msgpack.Encoder().encode


class FrameError(LinkError):
    """The peer sent something that is not one of our messages."""


def frame(message: object, call: int = 0, num_fds: int = 0) -> bytes:
    body = _encode(message)
    return HEADER.pack(len(body), call, num_fds) + body


def read_header(data: bytes | bytearray) -> tuple[int, int, int]:
    """The length, call number and count of file descriptors in the header that starts `data`."""
    length, call, num_fds = HEADER.unpack_from(data)
    if length > MAX_FRAME_BYTES:
        raise FrameError(f"oversized frame: {length} bytes, the limit is {MAX_FRAME_BYTES}")
    return length, call, num_fds


def decode(decoder: Decoder, body: bytes | bytearray) -> Any:
    try:
        return decoder.decode(body)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise FrameError(f"malformed frame: {error}") from error


class FrameParser:
    """Splits incoming bytes into frames.

    It buffers only the bytes that have arrived, so a false length in a header allocates nothing.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Any, int, int]]:
        """Yield the message, call number and count of file descriptors of each completed frame."""
        unread = self._unread
        unread += data
        while len(unread) >= HEADER.size:
            length, call, num_fds = read_header(unread)
            if len(unread) < (end := HEADER.size + length):
                return
            body = unread[HEADER.size : end]
            del unread[:end]
            yield decode(self._decoder, body), call, num_fds

    def finish(self) -> None:
        """Call this when the connection has ended. Raises FrameError if it ended inside a frame."""
        if self._unread:
            raise FrameError(f"truncated frame: the peer left after {len(self._unread)} bytes")
