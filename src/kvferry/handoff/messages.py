"""The control protocol. The receiver dials, and `claim` is its own id for the hand-off."""

from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct

from kvferry.handoff.outcome import Failure, Link, Payload
from kvferry.handoff.ticket import MAX_RANKS, Id
from kvferry.memory import Device, PageLayout
from kvferry.transport.messages import MAX_ROW_BYTES

Count = Annotated[int, Meta(ge=0, lt=1 << 60)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
NumRanks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Profile(_Message, frozen=True):
    """Who a transceiver is, and how its KV lies. It is the source's first word on a connection."""

    model_id: str
    rank: Rank
    num_ranks: NumRanks
    device: Device
    layouts: tuple[PageLayout, ...]
    lease_s: Annotated[float, Meta(gt=0)]


class Claim(_Message, frozen=True):
    """Pins a ticket to this receiving rank. From now on `Renew` extends its lease."""

    claim: Count
    ticket: Id
    rank: Rank
    num_ranks: NumRanks


class Planes(Struct, frozen=True, array_like=True):
    """Some planes of one of the source's layer groups, by index, as little-endian int32."""

    group: Count
    indices: bytes


class Want(_Message, frozen=True):
    """The receiver has pages for these planes, from token `start` on."""

    claim: Count
    start: Count
    planes: tuple[Planes, ...]


class Grant(_Message, frozen=True):
    """Tokens from the last grant's end up to `end` may be copied."""

    claim: Count
    end: Count
    pages: tuple[bytes, ...]
    """For each layer group, the pages that hold those tokens, as little-endian int32."""
    checksum: Count | None


class Done(_Message, frozen=True):
    """This rank has all that it wanted, from every source rank, and the checksums agree."""

    claim: Count
    size_bytes: Count


class Commit(_Message, frozen=True):
    """Every receiving rank was done while the ticket was still held."""

    claim: Count
    payload: Payload | None


class Abort(_Message, frozen=True):
    """In either direction."""

    claim: Count
    failure: Failure


class Decline(_Message, frozen=True):
    """Nobody will fetch this ticket."""

    ticket: Id


class Renew(_Message, frozen=True):
    """Extends the lease of every claim on the connection."""


class Renewed(_Message, frozen=True):
    pass


class Linked(_Message, frozen=True):
    """The transport that the receiver has chosen."""

    link: Link


class Try(_Message, frozen=True):
    """Asks for a transfer agent to try. It travels on a connection of its own."""

    transport: Annotated[str, Meta(max_length=32)]


class Invitation(_Message, frozen=True):
    """The agent, and a probe with a known checksum to read from it."""

    agent_desc: bytes
    device: Device
    address: Count
    row_bytes: Annotated[int, Meta(gt=0, le=MAX_ROW_BYTES, multiple_of=4)]
    checksum: Count


class Unavailable(_Message, frozen=True):
    reason: str


ToSource: TypeAlias = Claim | Want | Done | Abort | Decline | Renew | Linked
ToReceiver: TypeAlias = Profile | Grant | Commit | Abort | Renewed

TO_SOURCE: "msgspec.msgpack.Decoder[ToSource | Try]" = msgspec.msgpack.Decoder(ToSource | Try)
TO_RECEIVER: "msgspec.msgpack.Decoder[ToReceiver | Invitation | Unavailable]" = (
    msgspec.msgpack.Decoder(ToReceiver | Invitation | Unavailable)
)
