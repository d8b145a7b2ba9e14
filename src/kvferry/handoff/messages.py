"""The messages between transceivers. In all of them, `claim` is the receiver's hand-off id.

The names of these classes and their fields are part of the protocol: changing one needs a new
`PROTOCOL_VERSION`.
"""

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
    """A range of memory with a known checksum, which a peer reads to test a transport."""

    address: Count
    row_bytes: Annotated[int, Meta(gt=0, le=MAX_ROW_BYTES, multiple_of=4)]
    checksum: Count


class Profile(Message, frozen=True):
    """A transceiver's identity, settings and page layouts. Both ends of a link send it first."""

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
    """A receiving rank asks for a ticket's KV. From now on, its `Renew`s extend the lease."""

    claim: Count
    ticket: Id
    prompt_digest: bytes
    """Compared by the source, since tickets made from one label share an id whatever the prompt."""
    planes: tuple[tuple[Count, bytes], ...]
    """The source's grids to read from, each with the indices of the planes wanted, as int64."""
    is_partial: bool
    """Whether this rank skips some source ranks, which must then hear of it from their siblings."""


class Grant(Message, frozen=True):
    """The source lets the receiver copy the tokens from the previous grant's end up to `end`.

    `pages` and `sums` have one entry for each grid in `Claim.planes`, in the same order.
    """

    claim: Count
    end: Count
    pages: tuple[bytearray, ...]
    """The source's pages that hold those tokens, as int64."""
    sums: tuple[bytes, ...]
    """The checksum of the claimed planes in each of those pages that decode attends to, as uint32.
    Empty if checksums are off, or will follow in `Checksums`."""
    payload: Payload | None
    lease: Count
    """The number that the source shows in shared memory while it keeps the pages, or 0."""


class Checksums(Message, frozen=True):
    """The `sums` of the oldest grant that was sent before they had been computed."""

    claim: Count
    sums: tuple[bytes, ...]


class Done(Message, frozen=True):
    """A receiving rank has copied all that it needs from every source, and the checksums agree."""

    claim: Count
    start: Count
    size_bytes: Count
    seconds: float


class Commit(Message, frozen=True):
    """The source confirms that it kept the pages until every receiving rank was done."""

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
    """Nobody will fetch this ticket. The sender need not have claimed it."""

    ticket: Id
    failure: Failure


class Renew(Message, frozen=True):
    """Extends the lease of every claim on the link."""


class Renewed(Message, frozen=True):
    """The answer to `Renew`, which shows the receiver that the source is alive."""


class Linked(Message, frozen=True):
    """The receiver has chosen a transport, and will keep the link open."""

    link: Link


class Standing(Message, frozen=True):
    """What one source rank knows of a ticket, sent to the other source ranks in a datagram.

    Each one repeats everything in the earlier ones, so they may be lost, late or duplicated.
    """

    ticket: Id
    sender: Endpoint
    num_receivers: NumRanks | None = None
    claimed: frozenset[Rank] = frozenset()
    done: frozenset[Rank] = frozenset()
    is_prepared: bool = False
    """The sender kept its pages until every receiver was done, and promises not to fail now."""
    payload: Payload | None = None
    failure: Failure | None = None
    has_ended: bool = False


ToSource: TypeAlias = Claim | Done | Withdraw | Decline | Renew | Linked
ToReceiver: TypeAlias = Grant | Checksums | Commit | Abort | Renewed
OnLink: TypeAlias = Profile | ToSource | ToReceiver
