"""A source rank's state for one ticket: what is published, who has claimed it, and who is done."""

from dataclasses import dataclass, field

from kvferry.handoff.fabric import Connection, Stop
from kvferry.handoff.messages import Checksums, Claim, Done, Grant, Profile, Standing
from kvferry.handoff.outcome import HandoffId, Link, Payload, Receipt
from kvferry.handoff.ticket import Endpoint
from kvferry.memory.page_sums import PageSums
from kvferry.memory.spans import Ints


@dataclass(eq=False)
class PrefillChunk:
    """The tokens that one `publish` adds."""

    start: int
    end: int
    pages: list[bytearray]
    """For each grid, the pages of these tokens, packed as a `Grant` carries them."""
    published_at: float
    stop_waiting: Stop | None = None
    """Cancels the wait for the `after` event."""
    is_written: bool = False
    checksums: list[PageSums] | None = None
    """One entry for each grid. None until they are computed, and empty if checksums are off."""


@dataclass(eq=False)
class ReceiverRank:
    """A receiving rank at the other end of a link, as the source sees it."""

    connection: Connection
    profile: Profile
    claims: "dict[int, OpenClaim]" = field(default_factory=dict)
    link: Link | None = None
    planes: dict[object, list[tuple[int, Ints]]] = field(default_factory=dict)
    """Caches the decoded planes of its latest claim, since most claims ask for the same ones."""


@dataclass(eq=False)
class OpenClaim:
    """One receiving rank's claim on an offer, from its `Claim` until `Commit` or `Abort`."""

    id: int
    """The receiver's id for the hand-off."""
    receiver: ReceiverRank
    offer: "Offer"
    planes: list[tuple[int, Ints]]
    """The grids that the receiver reads from, each with the indices of the planes that it wants."""
    renewed_at: float
    lease: int
    """The number shown in shared memory while the claim is open, or 0 if none is shown."""
    num_granted: int = 0
    """For how many prefill chunks the receiver has been sent the pages."""
    num_checksums_sent: int = 0
    """For how many prefill chunks it has been sent the checksums."""
    sent_payload: Payload | None = None
    """The payload that a grant has carried. It can be megabytes, so later grants leave it out."""
    done: Done | None = None

    def send_ready(self) -> None:
        """Send the grants and checksums that are ready, in the order of the prefill chunks."""
        chunks, send = self.offer.prefill_chunks, self.receiver.connection.send
        while self.num_checksums_sent < self.num_granted and (checksums := self._next_checksums()):
            send(Checksums(self.id, checksums))
        while self.num_granted < len(chunks) and (chunk := chunks[self.num_granted]).is_written:
            pages = tuple([chunk.pages[grid] for grid, _ in self.planes])
            checksums = (
                self._next_checksums() if self.num_checksums_sent == self.num_granted else ()
            )
            payload = None if self.offer.payload is self.sent_payload else self.offer.payload
            send(Grant(self.id, chunk.end, pages, checksums, payload, self.lease))
            self.sent_payload = self.offer.payload
            self.num_granted += 1

    def _next_checksums(self) -> tuple[bytes, ...]:
        if not (checksums := self.offer.prefill_chunks[self.num_checksums_sent].checksums):
            return ()
        self.num_checksums_sent += 1
        return tuple([checksums[grid].of_planes(planes) for grid, planes in self.planes])


@dataclass(eq=False)
class Offer:
    """One ticket at one source rank."""

    ticket_id: bytes
    claimed_at: float
    """When the ticket was offered or last claimed. The receiving ranks that have not claimed it
    must do so within `lease_s` of this."""
    handoff: HandoffId | None = None
    """None until the engine calls `offer`, which a claim may precede."""
    prompt_digest: bytes | None = None
    """From the engine's `offer` or from a claim, whichever came first."""
    num_tokens: int = 0
    pages: list[Ints] = field(default_factory=list)
    prefill_chunks: list[PrefillChunk] = field(default_factory=list)
    payload: Payload | None = None
    num_checksumming: int = 0
    """How many prefill chunks are being checksummed. The pages cannot be released until none is."""
    claims: list[OpenClaim] = field(default_factory=list)
    has_ended: bool = False

    num_receivers: int | None = None
    claimed: set[int] = field(default_factory=set)
    done: set[int] = field(default_factory=set)
    """The receiving ranks that have claimed and that are done, as heard here or by a sibling."""

    siblings: tuple[Endpoint, ...] = ()
    """The other source ranks."""
    is_two_phase: bool = False
    """Whether some receiver skips a source rank, so that the source ranks must agree to commit."""
    heard_at: dict[Endpoint, float] = field(default_factory=dict)
    """When each sibling's latest `Standing` arrived."""
    standing_sent_at: float = float("-inf")
    prepared: set[Endpoint] = field(default_factory=set)
    """The siblings that are prepared."""
    is_prepared: bool = False
    """Whether this rank has seen the offer complete, and so has promised not to fail it."""

    @property
    def published(self) -> int:
        """How many tokens have been published."""
        return self.prefill_chunks[-1].end if self.prefill_chunks else 0

    @property
    def is_complete(self) -> bool:
        """Whether this rank has published every token, and every receiving rank is done."""
        return (
            len(self.done) == self.num_receivers
            and bool(self.prefill_chunks)
            and self.published == self.num_tokens
            and all(chunk.checksums is not None for chunk in self.prefill_chunks)
            and all(claim.done for claim in self.claims)
        )

    def has_other_receiver(self, rank: int, num_ranks: int) -> bool:
        """Whether a claim from this rank would conflict with the claims so far."""
        return (
            self.num_receivers not in (None, num_ranks)
            or any(claim.receiver.profile.rank == rank for claim in self.claims)
            or rank in self.done
        )

    def add_claim(self, claim: OpenClaim, message: Claim, now: float) -> None:
        profile = claim.receiver.profile
        self.claims.append(claim)
        self.claimed.add(profile.rank)
        self.prompt_digest = message.prompt_digest
        self.num_receivers, self.claimed_at = profile.num_ranks, now
        self.is_two_phase |= message.is_partial

    def standing(self, sender: Endpoint) -> Standing:
        ranks = self.num_receivers, frozenset(self.claimed), frozenset(self.done)
        return Standing(self.ticket_id, sender, *ranks, self.is_prepared, self.payload)

    def merge(self, standing: Standing, now: float) -> None:
        """Add what a sibling knows to what this rank knows."""
        if not standing.claimed <= self.claimed:
            self.claimed_at = now
        self.is_two_phase, self.heard_at[standing.sender] = True, now
        self.num_receivers = self.num_receivers or standing.num_receivers
        self.claimed |= standing.claimed
        self.done |= standing.done
        self.payload = self.payload or standing.payload
        if standing.is_prepared:
            self.prepared.add(standing.sender)

    def lease_expiry_reason(self, now: float, lease_s: float) -> str | None:
        """Say who has let the lease run out, or return None if it still holds."""
        for claim in () if self.is_prepared else self.claims:
            if now - claim.renewed_at > lease_s:
                return f"the receiver at {claim.receiver.profile.endpoint.place} did not renew it"
        for sibling in self.siblings if self.is_two_phase else ():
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
        """What this rank sent: nothing, if the receivers read its planes from other ranks."""
        done = [claim.done for claim in self.claims if claim.done]
        return Receipt(
            num_tokens=max([0, *(self.num_tokens - each.start for each in done)]),
            size_bytes=sum(each.size_bytes for each in done),
            seconds=max([0.0, *(each.seconds for each in done)]),
            transport=next((p.receiver.link.transport for p in self.claims if p.receiver.link), ""),
        )
