"""The messages that move bytes. Either end of a link may ask, and the memory's owner answers."""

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
"""Of one message. An agent cuts larger transfers to fit."""
MAX_NOTIFICATION_BYTES = 1 << 16

Name = Annotated[str, Meta(max_length=256)]


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class WirePieces(Message, frozen=True):
    addresses: bytes
    lengths: bytes


class WireRows(Message, frozen=True):
    planes: bytes
    runs: bytes
    num_tokens: bytes
    token_stride: Annotated[int, Meta(ge=0, lt=1 << 31)]
    row_bytes: Annotated[int, Meta(gt=0, le=MAX_ROW_BYTES, multiple_of=WORD_BYTES)]


WireSpan: TypeAlias = WirePieces | WireRows


class Describe(Message, frozen=True):
    """Asks for the owner's geometry, and from now on for a `Changed` whenever it changes."""

    transport: Name
    known_generation: int
    staging_device: Device | None = None
    """Where the asker is about to borrow staging slots, so that the geometry includes them."""


class Described(Message, frozen=True):
    geometry: Geometry | None
    """None if the asker's is current."""
    backend: bytes = b""
    stream_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    """Where streams are dialled, if not on the link's port."""
    hazard: str = ""
    """Why some memory is not safe for NIXL, which touches it without looking first."""


class Changed(Message, frozen=True):
    transport: Name


class Notify(Message, frozen=True):
    sender: Name
    payload: Annotated[bytes, Meta(max_length=MAX_NOTIFICATION_BYTES)]


class ExportBoard(Message, frozen=True):
    """Asks for the shared page that shows the owner's generation and its leases."""

    transport: ClassVar[str] = "local"


class Export(Message, frozen=True):
    """Asks for a file descriptor for each of some chunks, or for an allocation's IPC handle."""

    transport: ClassVar[str] = "local"
    base: int
    chunk_ids: Annotated[tuple[int, ...], Meta(min_length=1, max_length=MAX_FDS)]


class Adopted(Message, frozen=True):
    """The asker has unmapped every chunk but these."""

    transport: ClassVar[str] = "local"
    chunk_ids: tuple[int, ...]


class Borrow(Message, frozen=True):
    """Asks for a staging slot: one that a span has been gathered into, or else one to write to."""

    transport: ClassVar[str] = "nixl"
    loan: int
    device: Device
    span: WireSpan | None


class Return(Message, frozen=True):
    """Gives a slot back, to be scattered into a span first if there is one."""

    transport: ClassVar[str] = "nixl"
    loan: int
    span: WireSpan | None


class Stream(Message, frozen=True):
    """On a stream connection. After `Ok` the bytes follow, and a write ends with a second `Ok`."""

    write: bool
    device: Device
    span: WireSpan
    part_bytes: Annotated[int, Meta(ge=MAX_ROW_BYTES, le=1 << 24)]


class Ok(Message, frozen=True):
    address: int = 0
    handle: bytes = b""


class Refused(Message, frozen=True):
    """Answers a request, or with no call number says why the sender is about to hang up."""

    reason: str


Request: TypeAlias = Describe | Changed | ExportBoard | Export | Adopted | Borrow | Return
"""What a transport answers. Each says which, and one with no call number gets no reply."""
OnLink: TypeAlias = Request | Notify | Ok | Refused | Described

ON_STREAM: Decoder = msgspec.msgpack.Decoder(Stream | Ok | Refused)


def encode_span(span: Span) -> WireSpan:
    if isinstance(span, Pieces):
        return WirePieces(_encode(span.addresses), _encode(span.lengths))
    arrays = _encode(span.planes), _encode(span.runs), _encode(span.num_tokens)
    return WireRows(*arrays, span.token_stride, span.row_bytes)


def decode_span(wire: WireSpan) -> Span:
    """A span whose arithmetic cannot overflow. Its addresses have yet to be checked."""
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
            # Positions only key the checksum, which the owner's side has no use for.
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
