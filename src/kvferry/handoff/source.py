"""The source's side of the protocol: it keeps pages under a lease, and grants them to receivers.

    offer ─► publish … ─► every receiving rank is Done ─► Commit: sent
      └─ cancel, Decline, Withdraw, a lost receiver, the end of a lease ─► Abort to all: failed

A source may take its pages back at any time, even during a copy. That is safe because the receiver
then gets no confirmation, and discards what it read.

With several ranks, a receiving rank links only to the source ranks that have its planes, so a
source rank may not hear from every receiver. The source ranks then commit in two phases. They send
each other what they know in `Standing` datagrams. A rank is *prepared* once it knows that every
receiver is done, and it commits once all source ranks are prepared.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.handoff import messages
from kvferry.handoff.fabric import Connection, Fabric, when_ended
from kvferry.handoff.messages import Abort, Claim, Commit, Profile, Standing, ToSource
from kvferry.handoff.offer import Offer, OpenClaim, PrefillChunk, ReceiverRank
from kvferry.handoff.outcome import Cause, Failure, HandoffId, Link, Payload
from kvferry.handoff.ticket import Ticket
from kvferry.handoff.tracker import Side, Tracker
from kvferry.memory import Event, KVMemory
from kvferry.memory.checksum import Words
from kvferry.memory.grid import Grid, NoSuchPageError, whole_pages
from kvferry.memory.page_sums import PageSums
from kvferry.memory.spans import Ints

MAX_REMEMBERED_TICKETS = 16384
_MAX_ENDED_BYTES = 32 << 20
"""The most payload data that is kept with the remembered tickets."""
PREFILL_TIMEOUT_LEASES = 10
"""An offer fails after this many times `lease_s` in which the engine calls neither `offer` nor
`publish` for any ticket, or in which the `after` event of one of its prefill chunks has not ended.
"""

_USED = Failure(Cause.BAD_TICKET, "the ticket has been used already")
_CLAIMED_BY_ANOTHER = Failure(Cause.BAD_TICKET, "another receiver has claimed the ticket")
_OTHER_PROMPT = Failure(Cause.BAD_TICKET, "the source and the receiver have different prompts")
_REPEAT_S, _URGENT_REPEAT_S = 1.0, 0.1
"""The time between two `Standing`s. The shorter applies once a receiver waits for its `Commit`."""


class Source:
    """The open offers of one rank. Every method is called with the tracker's lock held."""

    def __init__(
        self,
        profile: Profile,
        memory: KVMemory,
        grids: Sequence[Grid],
        fabric: Fabric,
        tracker: Tracker,
    ) -> None:
        self._profile = profile
        self._memory = memory
        self._grids = grids
        self._fabric = fabric
        self._tracker = tracker
        self._unit = whole_pages(grids)
        self._offers: dict[bytes, Offer] = {}
        self._by_handoff: dict[HandoffId, Offer] = {}
        self._ended: OrderedDict[bytes, Standing] = OrderedDict()
        """How the latest tickets ended, so that a late or repeated claim is refused at once."""
        self._ended_bytes = 0
        self._receivers: dict[Connection, ReceiverRank] = {}
        self._engine_active_at = fabric.now()

    @property
    def links(self) -> list[Link]:
        return [receiver.link for receiver in self._receivers.values() if receiver.link]

    def offer(self, ticket: Ticket) -> HandoffId:
        siblings = tuple(each for each in ticket.sources if each != self._profile.endpoint)
        self._fail_if_other_prompt(ticket.id, ticket.prompt_digest)
        if ending := self._ended.get(ticket.id):
            for sibling in siblings:
                self._fabric.send_standing(sibling, ending)
            return self._tracker.refuse(Side.SOURCE, ending.failure or _USED)
        offer = self._open(ticket.id)
        if offer.handoff is not None:
            raise ValueError("this ticket is on offer already")
        offer.handoff = handoff = self._tracker.new_id(Side.SOURCE)
        offer.num_tokens, offer.siblings = ticket.num_tokens, siblings
        offer.prompt_digest = ticket.prompt_digest
        offer.claimed_at = self._engine_active_at = self._fabric.now()
        self._by_handoff[handoff] = offer
        if not ticket.num_tokens:
            self._add_prefill_chunk(offer, [np.empty(0, np.int64) for _ in self._grids], 0, None)
        return handoff

    def publish(
        self,
        handoff: HandoffId,
        pages: list[Ints],
        num_tokens: int,
        after: Event | None,
        payload: Payload | None,
    ) -> None:
        self._engine_active_at = self._fabric.now()
        if (offer := self._by_handoff.get(handoff)) is None:
            return  # the hand-off has ended, though the engine may not have polled that yet
        total, start = offer.num_tokens, offer.published
        if num_tokens > total and any(grid.is_state for grid in self._grids):
            raise ValueError(
                f"the state after {num_tokens} tokens cannot be sent for a ticket of {total}: "
                "stop at the ticket's last token, or issue the ticket for every token computed"
            )
        end = total if num_tokens >= total else num_tokens - num_tokens % self._unit
        if end > start:
            for grid, before, now in zip(self._grids, offer.pages, pages, strict=False):
                parts = grid.needed(total, 0, start)
                if (grid.pages_of(before, parts) != grid.pages_of(now, parts)).any():
                    raise ValueError(f"the pages of the first {start} tokens have changed")
            try:
                self._tracker.pages.take(handoff, pages, total, range(end), is_written=False)
            except NoSuchPageError as error:
                self._fail(offer, Failure(Cause.COPY_FAILED, f"at the source, {error}"))
                return
        offer.payload = payload or offer.payload
        if end > start:
            self._add_prefill_chunk(offer, pages, end, after)
        elif payload is not None and offer.prefill_chunks:
            # Send the payload in a grant of no tokens.
            self._add_prefill_chunk(offer, offer.pages, start, None)

    def cancel(self, handoff: HandoffId) -> None:
        if offer := self._by_handoff.get(handoff):
            self._fail(offer, Failure(Cause.CANCELLED, "the source cancelled"))

    def decline(self, ticket_id: bytes, failure: Failure) -> None:
        if ticket_id not in self._ended:
            self._fail(self._open(ticket_id), failure)

    def close(self) -> None:
        for offer in list(self._offers.values()):
            self._end(offer, Failure(Cause.PEER_LOST, "the source is shutting down"))

    def heard_profile(self, connection: Connection, profile: Profile) -> None:
        self._receivers.setdefault(connection, ReceiverRank(connection, profile))

    def heard(self, connection: Connection, message: ToSource) -> None:
        if (receiver := self._receivers.get(connection)) is None:
            connection.close(f"the peer sent {type(message).__name__} before its profile")
        elif isinstance(message, Claim):
            self._claimed(receiver, message)
        elif isinstance(message, messages.Renew):
            for each in receiver.claims.values():
                each.renewed_at = self._fabric.now()
            connection.send(messages.Renewed())
        elif isinstance(message, messages.Decline):
            self.decline(message.ticket, message.failure)
        elif isinstance(message, messages.Linked):
            receiver.link = message.link
        elif (claim := receiver.claims.get(message.claim)) is None:
            return  # the hand-off has ended here
        elif isinstance(message, messages.Withdraw):
            self._fail(claim.offer, message.failure)
        else:
            claim.done = message
            claim.offer.done.add(receiver.profile.rank)
            self._advance(claim.offer, has_news=True)

    def heard_standing(self, standing: Standing) -> None:
        """Take in what another source rank knows of a ticket."""
        if ending := self._ended.get(standing.ticket):
            if not standing.has_ended:
                self._fabric.send_standing(standing.sender, ending)
            return
        offer = self._open(standing.ticket)
        if standing.failure is not None:
            self._end(offer, standing.failure)
        elif standing.num_receivers and offer.num_receivers not in (None, standing.num_receivers):
            self._fail(offer, _CLAIMED_BY_ANOTHER)
        else:
            offer.merge(standing, self._fabric.now())
            self._advance(offer)

    def lost(self, connection: Connection, reason: str) -> None:
        if receiver := self._receivers.pop(connection, None):
            detail = f"the receiver at {receiver.profile.endpoint.place} was lost: {reason}"
            for claim in list(receiver.claims.values()):
                self._fail(claim.offer, Failure(Cause.PEER_LOST, detail))

    def tick(self) -> None:
        """End the offers whose deadline has passed, and repeat `Standing`s that are due."""
        now, lease_s = self._fabric.now(), self._profile.lease_s
        too_early = now - PREFILL_TIMEOUT_LEASES * lease_s
        for offer in list(self._offers.values()):
            repeat_s = min(_URGENT_REPEAT_S if offer.done else _REPEAT_S, lease_s / 4)
            if late := offer.lease_expiry_reason(now, lease_s):
                detail = f"the {lease_s:g} s lease ran out: {late}"
                self._end(offer, Failure(Cause.LEASE_EXPIRED, detail))
            elif offer.published < offer.num_tokens and self._engine_active_at < too_early:
                self._end(offer, Failure(Cause.TIMEOUT, "the source's prefill made no progress"))
            elif any(
                c.checksums is None and c.published_at < too_early for c in offer.prefill_chunks
            ):
                self._end(offer, Failure(Cause.TIMEOUT, "the source's `after` event never ended"))
            elif offer.is_two_phase and now - offer.standing_sent_at >= repeat_s:
                self._send_to_siblings(offer, offer.standing(self._profile.endpoint))

    def _open(self, ticket_id: bytes) -> Offer:
        """The ticket's offer. A claim or a `Standing` may create it before the engine's `offer`."""
        if ticket_id not in self._offers:
            self._offers[ticket_id] = Offer(ticket_id, self._fabric.now())
        return self._offers[ticket_id]

    def _fail_if_other_prompt(self, ticket_id: bytes, prompt_digest: bytes) -> None:
        offer = self._offers.get(ticket_id)
        if offer and offer.prompt_digest not in (None, prompt_digest):
            self._fail(offer, _OTHER_PROMPT)

    def _claimed(self, receiver: ReceiverRank, message: Claim) -> None:
        """Refuse a receiving rank's claim, or attach it to the offer. Each rank may claim once."""
        rank, num_ranks = receiver.profile.rank, receiver.profile.num_ranks
        self._fail_if_other_prompt(message.ticket, message.prompt_digest)
        offer, refusal = self._offers.get(message.ticket), None
        if (planes := receiver.planes.get(message.planes)) is None:
            receiver.planes = {message.planes: (planes := self._read_planes(message))}
        if ending := self._ended.get(message.ticket):
            refusal = ending.failure or _USED
        elif offer is None and len(receiver.claims) >= MAX_REMEMBERED_TICKETS:
            refusal = Failure(Cause.BAD_TICKET, "the source knows no such ticket")
        elif not planes or rank >= num_ranks or message.claim in receiver.claims:
            refusal = Failure(Cause.CORRUPT, "the receiver's claim is malformed")
        elif offer and offer.has_other_receiver(rank, num_ranks):
            refusal = _CLAIMED_BY_ANOTHER
        if refusal is not None:
            receiver.connection.send(Abort(message.claim, refusal))
            return
        offer, now = offer or self._open(message.ticket), self._fabric.now()
        # A lone receiver that reads from every source rank has no other rank to agree with. If it
        # can see our lease in shared memory, it need not wait for `Commit`.
        lease = self._fabric.show_lease() if num_ranks == 1 and not message.is_partial else 0
        claim = OpenClaim(message.claim, receiver, offer, planes, now, lease)
        receiver.claims[claim.id] = claim
        offer.add_claim(claim, message, now)
        self._advance(offer)

    def _read_planes(self, message: Claim) -> list[tuple[int, Ints]]:
        """Decode the planes that a claim asks for. The list is empty if we lack any of them."""
        try:
            planes = [(grid, np.frombuffer(indices, np.int64)) for grid, indices in message.planes]
            is_ours = all(0 <= p.min() <= p.max() < len(self._grids[g].keys) for g, p in planes)
        except (ValueError, IndexError):
            return []
        return planes if is_ours else []

    def _add_prefill_chunk(
        self, offer: Offer, pages: list[Ints], end: int, after: Event | None
    ) -> None:
        spans = (grid.page_span(offer.published, end) for grid in self._grids)
        packed = [bytearray(each[span].data) for each, span in zip(pages, spans, strict=True)]
        chunk = PrefillChunk(offer.published, end, packed, self._fabric.now())
        offer.prefill_chunks.append(chunk)
        offer.pages = pages
        chunk.stop_waiting = when_ended(self._fabric, after, partial(self._written, offer, chunk))

    def _written(self, offer: Offer, chunk: PrefillChunk, error: Exception | None) -> None:
        """Called when a prefill chunk's `after` event ends.

        The grant is sent before the checksums are computed, so that the receiver's copy overlaps
        them.
        """
        if offer.has_ended:
            return
        offer.num_checksumming += 1
        try:
            self._memory.check()
        except KVFerryError as moved:
            error = moved
        checksums = []
        if error is None:
            chunk.is_written = True
            self._advance(offer)
            for index, grid in enumerate(self._grids if self._profile.checksum else ()):
                parts = grid.needed(offer.num_tokens, chunk.start, chunk.end)
                checksums.append(PageSums(self._memory, grid, offer.pages[index], parts))
        if rows := [each.rows for each in checksums if len(each.rows.runs)]:
            self._fabric.compute_checksums(
                rows, partial(self._checksummed, offer, chunk, checksums)
            )
        else:
            self._checksummed(offer, chunk, checksums, error or [])

    def _checksummed(
        self,
        offer: Offer,
        chunk: PrefillChunk,
        checksums: list[PageSums],
        computed: list[Words] | Exception,
    ) -> None:
        offer.num_checksumming -= 1
        if offer.has_ended:
            self._release(offer)
        elif isinstance(computed, Exception):
            detail = f"the source cannot read its pages: {computed}"
            self._fail(offer, Failure(Cause.COPY_FAILED, detail))
        else:
            for each in checksums:
                each.fill(computed.pop(0) if len(each.rows.runs) else None)
            chunk.checksums = checksums
            self._advance(offer)

    def _advance(self, offer: Offer, has_news: bool = False) -> None:
        """Send receivers what is ready, and commit if possible. All progress goes through here."""
        for claim in offer.claims:
            claim.send_ready()
        if not offer.is_prepared and offer.is_complete:
            offer.is_prepared = has_news = True
        awaited = offer.siblings if offer.is_two_phase else ()
        if offer.is_prepared and offer.prepared.issuperset(awaited):
            self._end(offer, None)
        elif has_news and offer.is_two_phase:
            self._send_to_siblings(offer, offer.standing(self._profile.endpoint))

    def _send_to_siblings(self, offer: Offer, standing: Standing) -> None:
        offer.standing_sent_at = self._fabric.now()
        for sibling in offer.siblings:
            self._fabric.send_standing(sibling, standing)

    def _fail(self, offer: Offer, failure: Failure) -> None:
        """Fail the offer, unless this rank is prepared: another rank may then have committed."""
        if not (offer.has_ended or offer.is_prepared):
            self._end(offer, failure)

    def _end(self, offer: Offer, failure: Failure | None) -> None:
        """Commit the offer, or abort it with `failure`, and tell receivers, siblings and engine."""
        offer.has_ended = True
        for claim in offer.claims:
            if claim.lease:
                self._fabric.end_lease(claim.lease)
            del claim.receiver.claims[claim.id]
            last = Abort(claim.id, failure) if failure else Commit(claim.id, offer.payload)
            claim.receiver.connection.send(last)
        if not offer.is_two_phase:
            offer.payload = None  # It can be megabytes, and only a sibling could still need it.
        ending = replace(offer.standing(self._profile.endpoint), failure=failure, has_ended=True)
        self._remember(ending)
        if failure or offer.is_two_phase:
            self._send_to_siblings(offer, ending)
        del self._offers[offer.ticket_id]
        if offer.handoff is not None:
            del self._by_handoff[offer.handoff]
            if failure:
                self._tracker.report_failed(offer.handoff, failure)
            else:
                self._tracker.report_sent(offer.handoff, offer.receipt())
        for chunk in offer.prefill_chunks:
            if chunk.stop_waiting is not None:
                chunk.stop_waiting()
            for checksums in () if failure else chunk.checksums or ():
                checksums.keep()
        offer.claims.clear()  # breaks a reference cycle, which would keep the checksums in memory
        self._release(offer)

    def _remember(self, ending: Standing) -> None:
        self._ended[ending.ticket] = ending
        self._ended_bytes += _payload_bytes(ending)
        # Forgetting an old ticket is safe: a claim for it waits for an offer that never comes, and
        # fails when the lease ends.
        while len(self._ended) > MAX_REMEMBERED_TICKETS or self._ended_bytes > _MAX_ENDED_BYTES:
            self._ended_bytes -= _payload_bytes(self._ended.popitem(last=False)[1])

    def _release(self, offer: Offer) -> None:
        """Release the pages of an offer that has ended, once no checksum kernel is reading them."""
        if offer.handoff is not None and not offer.num_checksumming:
            self._tracker.release(offer.handoff)


def _payload_bytes(standing: Standing) -> int:
    return len(standing.payload.data) if standing.payload else 0
