"""One ticket at one source rank: who has claimed it, and what the other source ranks say of it."""

from dataclasses import dataclass, field

from kvferry.handoff.fabric import Connection, Stop
from kvferry.handoff.messages import Checksums, Done, Grant, Profile, Standing
from kvferry.handoff.outcome import HandoffId, Link, Payload, Receipt
from kvferry.handoff.ticket import Endpoint
from kvferry.memory.page_sums import PageSums
from kvferry.memory.spans import Ints


@dataclass(eq=False)
class Chunk:
    """The tokens that one `publish` adds."""

    start: int
    end: int
    pages: list[bytearray]
    """For each grid, as a `Grant` has them."""
    published_at: float
    stop_waiting: Stop | None = None
    is_written: bool = False
    sums: list[PageSums] | None = None
    """For each grid, once they are taken. It is empty if the checksum is off."""


@dataclass(eq=False)
class Reader:
    """A receiving rank, at the other end of a link."""

    connection: Connection
    profile: Profile
    pins: "dict[int, Pin]" = field(default_factory=dict)
    link: Link | None = None
    planes: dict[object, list[tuple[int, Ints]]] = field(default_factory=dict)
    """Those of its latest claim, by their form in the message. Most claims name the same."""


@dataclass(eq=False)
class Pin:
    """One receiving rank's claim."""

    claim: int
    reader: Reader
    offer: "Offer"
    planes: list[tuple[int, Ints]]
    renewed_at: float
    lease: int
    num_granted: int = 0
    num_summed: int = 0
    """How many of the offer's chunks it has had the pages of, and the sums."""
    done: Done | None = None

    def send_news(self) -> None:
        """Send what the receiver has not had yet, in the order of the chunks."""
        chunks, send = self.offer.chunks, self.reader.connection.send
        while self.num_summed < self.num_granted and (sums := self._next_sums()):
            send(Checksums(self.claim, sums))
        while self.num_granted < len(chunks) and (chunk := chunks[self.num_granted]).is_written:
            pages = tuple([chunk.pages[grid] for grid, _ in self.planes])
            sums = self._next_sums() if self.num_summed == self.num_granted else ()
            send(Grant(self.claim, chunk.end, pages, sums, self.offer.payload, self.lease))
            self.num_granted += 1

    def _next_sums(self) -> tuple[bytes, ...]:
        if not (sums := self.offer.chunks[self.num_summed].sums):
            return ()
        self.num_summed += 1
        return tuple([sums[grid].of_planes(planes) for grid, planes in self.planes])


@dataclass(eq=False)
class Offer:
    ticket_id: bytes
    claimed_at: float
    """When it was offered or last claimed. The ranks that have yet to claim have a lease more."""
    handoff: HandoffId | None = None
    """None while a claim has outrun the engine's own `offer`."""
    prompt_digest: bytes | None = None
    """From the engine's `offer` or from a claim, whichever came first."""
    num_tokens: int = 0
    pages: list[Ints] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    payload: Payload | None = None
    num_summing: int = 0
    pins: list[Pin] = field(default_factory=list)
    has_ended: bool = False

    num_receivers: int | None = None
    claimed: set[int] = field(default_factory=set)
    done: set[int] = field(default_factory=set)
    """Receiving ranks, whether we or another source rank heard it from them."""

    siblings: tuple[Endpoint, ...] = ()
    """The other source ranks."""
    is_conferring: bool = False
    """Whether some receiver leaves out a source rank, so that none of them knows all by itself."""
    heard_at: dict[Endpoint, float] = field(default_factory=dict)
    told_at: float = float("-inf")
    prepared: set[Endpoint] = field(default_factory=set)
    is_prepared: bool = False

    @property
    def published(self) -> int:
        return self.chunks[-1].end if self.chunks else 0

    @property
    def is_complete(self) -> bool:
        """Whether all is published here, and every receiving rank is done."""
        return (
            len(self.done) == self.num_receivers
            and bool(self.chunks)
            and self.published == self.num_tokens
            and all(chunk.sums is not None for chunk in self.chunks)
            and all(pin.done for pin in self.pins)
        )

    def standing(self, sender: Endpoint) -> Standing:
        ranks = self.num_receivers, frozenset(self.claimed), frozenset(self.done)
        return Standing(self.ticket_id, sender, *ranks, self.is_prepared, self.payload)

    def merge(self, standing: Standing, now: float) -> None:
        if not standing.claimed <= self.claimed:
            self.claimed_at = now
        self.is_conferring, self.heard_at[standing.sender] = True, now
        self.num_receivers = self.num_receivers or standing.num_receivers
        self.claimed |= standing.claimed
        self.done |= standing.done
        self.payload = self.payload or standing.payload
        if standing.is_prepared:
            self.prepared.add(standing.sender)

    def who_is_late(self, now: float, lease_s: float) -> str | None:
        """The party that has let the lease run out, if one has."""
        for pin in () if self.is_prepared else self.pins:
            if now - pin.renewed_at > lease_s:
                return f"the receiver at {pin.reader.profile.endpoint.place} did not renew it"
        for sibling in self.siblings if self.is_conferring else ():
            heard_at = self.heard_at.get(sibling, self.claimed_at)
            if sibling not in self.prepared and now - heard_at > lease_s:
                return f"no datagram came from the source rank at {sibling.place}"
        if now - self.claimed_at > lease_s:
            if self.handoff is None:
                return "the source never offered the ticket"
            if len(self.claimed) != self.num_receivers:
                return f"{'not every' if self.claimed else 'no'} receiver claimed the ticket"
        return None

    def receipt(self) -> Receipt:
        """Of what this rank sent, which is nothing if the receivers took its planes from others."""
        done = [pin.done for pin in self.pins if pin.done]
        return Receipt(
            num_tokens=max([0, *(self.num_tokens - each.start for each in done)]),
            size_bytes=sum(each.size_bytes for each in done),
            seconds=max([0.0, *(each.seconds for each in done)]),
            transport=next((p.reader.link.transport for p in self.pins if p.reader.link), ""),
        )
