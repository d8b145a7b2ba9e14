"""What transfer agents say to each other. The dialler asks, and the owner of the memory answers."""

from typing import Annotated, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta, Struct

from kvferry.memory import Device
from kvferry.memory.checksum import WORD_BYTES
from kvferry.memory.spans import Ints, Pieces, Rows, Span
from kvferry.transport.geometry import MAX_ADDRESS, Geometry, TransferError

MAX_PIECES = 1 << 20
MAX_SPAN_BYTES = 1 << 36
"""Of one message. An agent cuts larger transfers to fit."""
MAX_ROW_BYTES = 1 << 19
MAX_NOTIFICATION_BYTES = 1 << 16
MAX_FDS = 64

Name = Annotated[str, Meta(max_length=256)]


class Card(Struct, frozen=True):
    """The blob in an `AgentDesc`."""

    version: int
    backend: Name
    life: Annotated[bytes, Meta(min_length=16, max_length=16)]
    host: Name
    """Or, with no port, the name of a Unix socket."""
    port: int | None
    generation: int
    """Of the geometry that the `AgentDesc`'s regions come from."""


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class WirePieces(_Message, frozen=True):
    addresses: bytes
    lengths: bytes


class WireRows(_Message, frozen=True):
    planes: bytes
    runs: bytes
    num_tokens: bytes
    token_stride: Annotated[int, Meta(ge=0, lt=1 << 31)]
    row_bytes: Annotated[int, Meta(gt=0, le=MAX_ROW_BYTES, multiple_of=WORD_BYTES)]


WireSpan: TypeAlias = WirePieces | WireRows


class Hello(_Message, frozen=True):
    """Opens every channel. The owner sends `Changed` down a watching one, and nothing else."""

    name: Name
    borrower: Name
    watching: bool


class Describe(_Message, frozen=True):
    known_generation: int


class Notify(_Message, frozen=True):
    payload: Annotated[bytes, Meta(max_length=MAX_NOTIFICATION_BYTES)]


class Stream(_Message, frozen=True):
    """After `Ok` the bytes follow, unframed. A write ends with a second `Ok`."""

    write: bool
    device: Device
    span: WireSpan
    part_bytes: Annotated[int, Meta(ge=MAX_ROW_BYTES, le=1 << 24)]


class ExportCounter(_Message, frozen=True):
    """Asks for the page in which the owner keeps its geometry's generation."""


class Export(_Message, frozen=True):
    """Asks for a file descriptor per chunk of a pool, or for another allocation's IPC handle."""

    base: int
    chunk_ids: Annotated[tuple[int, ...], Meta(max_length=MAX_FDS)]


class Adopted(_Message, frozen=True):
    """The borrower has unmapped every chunk but these."""

    chunk_ids: tuple[int, ...]


class Borrow(_Message, frozen=True):
    """Asks for a staging lane, which is the dialler's until `Return`."""

    write: bool
    device: Device


class Stage(_Message, frozen=True):
    """Gather a span into a slot of the lane, or if it was borrowed to write, scatter from it."""

    slot: Annotated[int, Meta(ge=0, le=1)]
    span: WireSpan


class Return(_Message, frozen=True):
    pass


class Ok(_Message, frozen=True):
    address: int = 0
    handle: bytes = b""


class Refused(_Message, frozen=True):
    reason: str


class Described(_Message, frozen=True):
    geometry: Geometry | None
    """None if the dialler's is current."""
    backend: bytes = b""


class Changed(_Message, frozen=True):
    pass


Request: TypeAlias = (
    Hello | Describe | Notify | Stream | ExportCounter | Export | Adopted | Borrow | Stage | Return
)
Reply: TypeAlias = Ok | Refused | Described | Changed

REQUESTS: "msgspec.msgpack.Decoder[Request]" = msgspec.msgpack.Decoder(Request)
REPLIES: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)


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
