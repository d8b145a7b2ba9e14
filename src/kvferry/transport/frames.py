"""How messages lie in a stream of bytes.

A frame is a little-endian header (u32 length, i32 call, u16 descriptors), then one message in
MessagePack. A request has a positive call number, and its reply the negative of that. A message
that expects no reply has 0. File descriptors travel beside the frame, on a Unix socket.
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
    """The length, call and number of descriptors of the frame at the start of `data`."""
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
    """Takes bytes as they arrive. It keeps only those, whatever length a header announces."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Any, int, int]]:
        """The message, call and number of descriptors of each frame that is now whole."""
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
        """The stream has ended."""
        if self._unread:
            raise FrameError(f"truncated frame: the peer left after {len(self._unread)} bytes")
