"""The transports' messages. Either end of a link may send a request about the other's memory.

A message's class name is its tag on the wire, so renaming a class changes the protocol.
"""

from typing import Annotated, ClassVar, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta, Struct

from kvferry.memory import Device
from kvferry.memory.checksum import WORD_BYTES
from kvferry.memory.spans import MAX_ADDRESS, MAX_ROW_BYTES, Ints, Pieces, Rows, Span
from kvferry.transport.frames import MAX_FDS, Decoder
from kvferry.transport.geometry import Geometry, TransferError

MAX_PIECES = 1 << 20
MAX_SPAN_BYTES = 1 << 36
"""The most bytes that one message's span may cover. Larger transfers are cut to fit."""
MAX_NOTIFICATION_BYTES = 1 << 16

Name = Annotated[str, Meta(max_length=256)]


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class WirePieces(Message, frozen=True):
    """`Pieces` on the wire. Each array is little-endian int64."""

    addresses: bytes
    lengths: bytes


class WireRows(Message, frozen=True):
    """`Rows` on the wire, without the fields that only the checksum needs."""

    planes: bytes
    runs: bytes
    num_tokens: bytes
    token_stride: Annotated[int, Meta(ge=0, lt=1 << 31)]
    row_bytes: Annotated[int, Meta(gt=0, le=MAX_ROW_BYTES, multiple_of=WORD_BYTES)]


WireSpan: TypeAlias = WirePieces | WireRows


class Describe(Message, frozen=True):
    """Asks for the owner's geometry, and subscribes to a `Changed` whenever it changes."""

    transport: Name
    known_generation: int
    staging_device: Device | None = None
    """A device on which the sender will reserve staging slots. The owner allocates them first, so
    that the geometry includes them."""


class Described(Message, frozen=True):
    """The reply to `Describe`."""

    geometry: Geometry | None
    """None if the geometry is still that of `known_generation`."""
    backend: bytes = b""
    """The transport's own data for this geometry. For `nixl` it is an encoded `Metadata`."""
    stream_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    """The port to dial for streams, or 0 for the link's port."""
    hazard: str = ""
    """If some registered memory is freed or read-only, says which. NIXL would crash on such memory,
    so the peer must use staging slots, for which the owner checks each part."""


class Changed(Message, frozen=True):
    """Tells a subscriber that the owner's geometry has changed."""

    transport: Name


class Notify(Message, frozen=True):
    """A user's notification, sent after the bytes of a transfer have arrived."""

    sender: Name
    payload: Annotated[bytes, Meta(max_length=MAX_NOTIFICATION_BYTES)]


class ExportBoard(Message, frozen=True):
    """Asks for a file descriptor for the owner's `Board`."""

    transport: ClassVar[str] = "local"


class Export(Message, frozen=True):
    """Asks for a file descriptor for each of some chunks, or for an allocation's IPC handle."""

    transport: ClassVar[str] = "local"
    base: int
    chunk_ids: Annotated[tuple[int, ...], Meta(min_length=1, max_length=MAX_FDS)]


class Adopted(Message, frozen=True):
    """Tells the owner that the sender has unmapped all its chunks except these."""

    transport: ClassVar[str] = "local"
    chunk_ids: tuple[int, ...]


class Borrow(Message, frozen=True):
    """Reserves one of the owner's staging slots. The reply is the slot's address.

    For a read, the owner first gathers `span` into the slot. For a write, `span` is None. The names
    `Borrow` and `loan` are fixed by the protocol, and do not mean a loan of a cached prefix.
    """

    transport: ClassVar[str] = "nixl"
    loan: int
    """An id for this reservation. The sender picks it, and repeats it in `Return`."""
    device: Device
    span: WireSpan | None


class Return(Message, frozen=True):
    """Releases a staging slot. For a write, the owner first scatters the slot into `span`."""

    transport: ClassVar[str] = "nixl"
    loan: int
    span: WireSpan | None


class Stream(Message, frozen=True):
    """Starts a copy on a stream connection.

    The owner replies `Ok`, and the bytes follow. After a write, the owner sends a second `Ok`.
    """

    write: bool
    device: Device
    span: WireSpan
    part_bytes: Annotated[int, Meta(ge=MAX_ROW_BYTES, le=1 << 24)]


class Ok(Message, frozen=True):
    """A successful reply. Only some requests use its fields."""

    address: int = 0
    handle: bytes = b""


class Refused(Message, frozen=True):
    """A failed reply. With no call number, it says why the sender is about to disconnect."""

    reason: str


Request: TypeAlias = Describe | Changed | ExportBoard | Export | Adopted | Borrow | Return
"""The messages that a `Backend` answers. Each has a `transport`, which selects the backend. A
request with no call number gets no reply."""
OnLink: TypeAlias = Request | Notify | Ok | Refused | Described

ON_STREAM: Decoder = msgspec.msgpack.Decoder(Stream | Ok | Refused)


def encode_span(span: Span) -> WireSpan:
    if isinstance(span, Pieces):
        return WirePieces(_encode(span.addresses), _encode(span.lengths))
    arrays = _encode(span.planes), _encode(span.runs), _encode(span.num_tokens)
    return WireRows(*arrays, span.token_stride, span.row_bytes)


def decode_span(wire: WireSpan) -> Span:
    """Decode an untrusted span, with limits that keep arithmetic on it from overflowing.

    The caller must still check that its addresses are in registered memory.
    """
    span: Span
    if isinstance(wire, WirePieces):
        addresses = _decode(wire.addresses, -(2**63), 2**63, "addresses")
        lengths = _decode(wire.lengths, 0, MAX_SPAN_BYTES, "lengths")
        span, is_paired = Pieces(addresses, lengths), len(addresses) == len(lengths)
    else:
        planes = _decode(wire.planes, 0, MAX_ADDRESS, "planes")
        runs = _decode(wire.runs, 0, MAX_ADDRESS, "runs")
        span = Rows(
            planes=planes,
            runs=runs,
            token_stride=wire.token_stride,
            row_bytes=wire.row_bytes,
            num_tokens=_decode(wire.num_tokens, 1, 1 << 28, "token counts"),
            # Only the checksum depends on these, and the owner does not use it.
            first_tokens=np.zeros_like(runs),
            plane_keys=np.zeros_like(planes),
        )
        is_paired = len(runs) == len(span.num_tokens)
    if not is_paired:
        raise TransferError("malformed span: its lists differ in length")
    if span.size_bytes > MAX_SPAN_BYTES:
        raise TransferError(f"a span of {span.size_bytes} bytes is over {MAX_SPAN_BYTES}")
    return span


def _encode(numbers: Ints) -> bytes:
    return numbers.astype("<i8", copy=False).tobytes()


def _decode(data: bytes, least: int, most: int, name: str) -> Ints:
    if len(data) % 8 or not 0 < len(data) // 8 <= MAX_PIECES:
        raise TransferError(f"malformed span: {len(data)} bytes of {name}")
    numbers = np.frombuffer(data, "<i8").astype(np.int64)
    if numbers.min() < least or numbers.max() > most:
        raise TransferError(f"malformed span: {name} must be from {least} to {most}")
    return numbers
