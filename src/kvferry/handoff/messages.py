"""The hand-off's messages. `claim` is the receiver's own id for a hand-off."""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from kvferry.handoff.outcome import Failure, Link, Payload
from kvferry.handoff.ticket import MAX_RANKS, Endpoint, Id
from kvferry.memory import Device, PageLayout
from kvferry.memory.spans import MAX_ROW_BYTES
from kvferry.transport.messages import Message

Count = Annotated[int, Meta(ge=0, lt=1 << 60)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
NumRanks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]


class Probe(Struct, frozen=True, array_like=True):
    """Memory with a known checksum, which a peer reads to try a transport."""

    address: Count
    row_bytes: Annotated[int, Meta(gt=0, le=MAX_ROW_BYTES, multiple_of=4)]
    checksum: Count


class Profile(Message, frozen=True):
    """Who a transceiver is, and how its KV lies. Both ends of a link send it first."""

    model_id: str
    rank: Rank
    num_ranks: NumRanks
    endpoint: Endpoint
    device: Device
    layouts: tuple[PageLayout, ...]
    lease_s: Annotated[float, Meta(gt=0)]
    checksum: bool
    probe: Probe


class Claim(Message, frozen=True):
    """Pins a ticket to this receiving rank. From now on `Renew` extends its lease."""

    claim: Count
    ticket: Id
    prompt_digest: bytes
    """Two tickets that were made from one label have one id, even if their prompts differ."""
    planes: tuple[tuple[Count, bytes], ...]
    """Some of the source's grids, each with the indices of the planes wanted, as i64."""
    is_partial: bool
    """Whether this rank leaves out some source ranks, which then hear of it from the others."""


class Grant(Message, frozen=True):
    """Tokens from the last grant's end up to `end` may be copied. Lists follow the claim's."""

    claim: Count
    end: Count
    pages: tuple[bytearray, ...]
    """The pages that hold those tokens, as i64."""
    sums: tuple[bytes, ...]
    """The checksum of the claimed planes in each of those pages that decode attends to, as u32."""
    payload: Payload | None
    lease: Count
    """Unless 0, the source shows this number in shared memory while it holds the ticket."""


class Checksums(Message, frozen=True):
    """The sums of a grant that went without them, so that they were taken during its copy."""

    claim: Count
    sums: tuple[bytes, ...]


class Done(Message, frozen=True):
    """This rank has all that it wanted, from every source rank, and the checksums agree."""

    claim: Count
    start: Count
    size_bytes: Count
    seconds: float


class Commit(Message, frozen=True):
    """Every receiving rank was done while the ticket was still held."""

    claim: Count
    payload: Payload | None


class Abort(Message, frozen=True):
    """The hand-off has failed at the source."""

    claim: Count
    failure: Failure


class Withdraw(Message, frozen=True):
    """The hand-off has failed at the receiver."""

    claim: Count
    failure: Failure


class Decline(Message, frozen=True):
    """Nobody will fetch this ticket. It needs no claim."""

    ticket: Id
    failure: Failure


class Renew(Message, frozen=True):
    """Extends the lease of every claim on the link."""


class Renewed(Message, frozen=True):
    pass


class Linked(Message, frozen=True):
    """The receiver has chosen a transport, and will keep the link open."""

    link: Link


class Standing(Message, frozen=True):
    """What one source rank knows of a ticket. It goes to the others in a datagram.

    Each repeats all that came before, so it does not matter if some are lost, late or doubled.
    """

    ticket: Id
    sender: Endpoint
    num_receivers: NumRanks | None = None
    claimed: frozenset[Rank] = frozenset()
    done: frozenset[Rank] = frozenset()
    is_prepared: bool = False
    """The sender held the ticket until every receiver was done, and will no longer fail it."""
    payload: Payload | None = None
    failure: Failure | None = None
    has_ended: bool = False


ToSource: TypeAlias = Claim | Done | Withdraw | Decline | Renew | Linked
ToReceiver: TypeAlias = Grant | Checksums | Commit | Abort | Renewed
OnLink: TypeAlias = Profile | ToSource | ToReceiver
