"""The source's side of the protocol: it holds pages under a lease, and grants them as written.

    offer ─► publish … ─► every receiving rank is Done ─► Commit: sent
      └─ cancel, Decline, Withdraw, a lost receiver, the end of a lease ─► Abort to all: failed

A source may take its pages back from a reader at any time: that reader then is never confirmed.
Where some receiver has no link to some source rank, the source ranks commit in two phases. They
pool what they hear in `Standing`s, and each commits once all are prepared.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.handoff import messages
from kvferry.handoff.fabric import Connection, Fabric, when_ended
from kvferry.handoff.ledger import Ledger, Side
from kvferry.handoff.messages import Abort, Claim, Commit, Profile, Standing, ToSource
from kvferry.handoff.offer import Chunk, Offer, Pin, Reader
from kvferry.handoff.outcome import Cause, Failure, HandoffId, Link, Payload
from kvferry.handoff.ticket import Ticket
from kvferry.memory import Event, KVMemory
from kvferry.memory.checksum import Words
from kvferry.memory.grid import Grid, NoSuchPageError, whole_pages
from kvferry.memory.page_sums import PageSums
from kvferry.memory.spans import Ints

MAX_REMEMBERED_TICKETS = 16384
PREFILL_PATIENCE = 10
"""For this many leases an engine may publish nothing, or leave a publish's event unfinished."""

_USED = Failure(Cause.BAD_TICKET, "the ticket has been used already")
_TAKEN = Failure(Cause.BAD_TICKET, "another receiver has claimed the ticket")
_OTHER_PROMPT = Failure(Cause.BAD_TICKET, "the source and the receiver have different prompts")
_REPEAT_S, _URGENT_REPEAT_S = 1.0, 0.1
"""Between two `Standing`s. It is urgent once a receiver is waiting for its `Commit`."""


class Source:
    def __init__(
        self,
        profile: Profile,
        memory: KVMemory,
        grids: Sequence[Grid],
        fabric: Fabric,
        ledger: Ledger,
    ) -> None:
        self._profile = profile
        self._memory = memory
        self._grids = grids
        self._fabric = fabric
        self._ledger = ledger
        self._unit = whole_pages(grids)
        self._offers: dict[bytes, Offer] = {}
        self._by_handoff: dict[HandoffId, Offer] = {}
        self._ended: OrderedDict[bytes, Standing] = OrderedDict()
        self._readers: dict[Connection, Reader] = {}
        self._engine_seen_at = fabric.now()

    @property
    def links(self) -> list[Link]:
        return [reader.link for reader in self._readers.values() if reader.link]

    def offer(self, ticket: Ticket) -> HandoffId:
        siblings = tuple(each for each in ticket.sources if each != self._profile.endpoint)
        self._fail_if_other_prompt(ticket.id, ticket.prompt_digest)
        if ending := self._ended.get(ticket.id):
            for sibling in siblings:
                self._fabric.tell(sibling, ending)
            return self._ledger.refuse(Side.SOURCE, ending.failure or _USED)
        offer = self._open(ticket.id)
        if offer.handoff is not None:
            raise ValueError("this ticket is on offer already")
        offer.handoff = handoff = self._ledger.mint(Side.SOURCE)
        offer.num_tokens, offer.siblings = ticket.num_tokens, siblings
        offer.prompt_digest = ticket.prompt_digest
        offer.claimed_at = self._engine_seen_at = self._fabric.now()
        self._by_handoff[handoff] = offer
        if not ticket.num_tokens:
            self._add_chunk(offer, [np.empty(0, np.int64) for _ in self._grids], 0, None)
        return handoff

    def publish(
        self,
        handoff: HandoffId,
        pages: list[Ints],
        num_tokens: int,
        after: Event | None,
        payload: Payload | None,
    ) -> None:
        self._engine_seen_at = self._fabric.now()
        if (offer := self._by_handoff.get(handoff)) is None:
            return  # it has failed, which the engine may not have heard yet
        total, start = offer.num_tokens, offer.published
        if num_tokens > total and any(grid.is_state for grid in self._grids):
            raise ValueError(
                f"the state after {num_tokens} tokens cannot be sent for a ticket of {total}: "
                "stop at the ticket's last token, or issue the ticket for all that was run"
            )
        end = total if num_tokens >= total else num_tokens - num_tokens % self._unit
        if end > start:
            for grid, before, now in zip(self._grids, offer.pages, pages, strict=False):
                parts = grid.needed(total, 0, start)
                if (grid.pages_of(before, parts) != grid.pages_of(now, parts)).any():
                    raise ValueError(f"the pages of the first {start} tokens have changed")
            try:
                self._ledger.pages.take(handoff, pages, total, range(end), is_written=False)
            except NoSuchPageError as error:
                self._fail(offer, Failure(Cause.COPY_FAILED, f"at the source, {error}"))
                return
        offer.payload = payload or offer.payload
        if end > start:
            self._add_chunk(offer, pages, end, after)
        elif payload is not None and offer.chunks:  # a grant of no tokens carries it
            self._add_chunk(offer, offer.pages, start, None)

    def cancel(self, handoff: HandoffId) -> None:
        if offer := self._by_handoff.get(handoff):
            self._fail(offer, Failure(Cause.CANCELLED, "the source cancelled"))

    def decline(self, ticket_id: bytes, failure: Failure) -> None:
        if ticket_id not in self._ended:
            self._fail(self._open(ticket_id), failure)

    def close(self) -> None:
        for offer in list(self._offers.values()):
            self._end(offer, Failure(Cause.PEER_LOST, "the source is shutting down"))

    def introduced(self, connection: Connection, profile: Profile) -> None:
        self._readers.setdefault(connection, Reader(connection, profile))

    def heard(self, connection: Connection, message: ToSource) -> None:
        if (reader := self._readers.get(connection)) is None:
            connection.close(f"the peer sent {type(message).__name__} before its profile")
        elif isinstance(message, Claim):
            self._claimed(reader, message)
        elif isinstance(message, messages.Renew):
            for each in reader.pins.values():
                each.renewed_at = self._fabric.now()
            connection.send(messages.Renewed())
        elif isinstance(message, messages.Decline):
            self.decline(message.ticket, message.failure)
        elif isinstance(message, messages.Linked):
            reader.link = message.link
        elif (pin := reader.pins.get(message.claim)) is None:
            return  # the hand-off has ended here
        elif isinstance(message, messages.Withdraw):
            self._fail(pin.offer, message.failure)
        else:
            pin.done = message
            pin.offer.done.add(reader.profile.rank)
            self._advance(pin.offer, has_news=True)

    def told(self, standing: Standing) -> None:
        if ending := self._ended.get(standing.ticket):
            if not standing.has_ended:
                self._fabric.tell(standing.sender, ending)
            return
        offer = self._open(standing.ticket)
        if standing.failure is not None:
            self._end(offer, standing.failure)
        elif standing.num_receivers and offer.num_receivers not in (None, standing.num_receivers):
            self._fail(offer, _TAKEN)
        else:
            offer.merge(standing, self._fabric.now())
            self._advance(offer)

    def lost(self, connection: Connection, reason: str) -> None:
        if reader := self._readers.pop(connection, None):
            detail = f"the receiver at {reader.profile.endpoint.place} was lost: {reason}"
            for pin in list(reader.pins.values()):
                self._fail(pin.offer, Failure(Cause.PEER_LOST, detail))

    def tick(self) -> None:
        now, lease_s = self._fabric.now(), self._profile.lease_s
        too_early = now - PREFILL_PATIENCE * lease_s
        for offer in list(self._offers.values()):
            repeat_s = min(_URGENT_REPEAT_S if offer.done else _REPEAT_S, lease_s / 4)
            if late := offer.who_is_late(now, lease_s):
                detail = f"the {lease_s:g} s lease ran out: {late}"
                self._end(offer, Failure(Cause.LEASE_EXPIRED, detail))
            elif offer.published < offer.num_tokens and self._engine_seen_at < too_early:
                self._end(offer, Failure(Cause.TIMEOUT, "the source's prefill made no progress"))
            elif any(c.sums is None and c.published_at < too_early for c in offer.chunks):
                self._end(offer, Failure(Cause.TIMEOUT, "the source's `after` event never ended"))
            elif offer.is_conferring and now - offer.told_at >= repeat_s:
                self._tell(offer, offer.standing(self._profile.endpoint))

    def _open(self, ticket_id: bytes) -> Offer:
        if ticket_id not in self._offers:
            self._offers[ticket_id] = Offer(ticket_id, self._fabric.now())
        return self._offers[ticket_id]

    def _fail_if_other_prompt(self, ticket_id: bytes, prompt_digest: bytes) -> None:
        offer = self._offers.get(ticket_id)
        if offer and offer.prompt_digest not in (None, prompt_digest):
            self._fail(offer, _OTHER_PROMPT)

    def _claimed(self, reader: Reader, claim: Claim) -> None:
        """Check and pin in one step, once for each receiving rank."""
        rank, num_ranks = reader.profile.rank, reader.profile.num_ranks
        self._fail_if_other_prompt(claim.ticket, claim.prompt_digest)
        offer, refusal = self._offers.get(claim.ticket), None
        if (planes := reader.planes.get(claim.planes)) is None:
            reader.planes = {claim.planes: (planes := self._read_planes(claim))}
        if ending := self._ended.get(claim.ticket):
            refusal = ending.failure or _USED
        elif offer is None and len(reader.pins) >= MAX_REMEMBERED_TICKETS:
            refusal = Failure(Cause.BAD_TICKET, "the source knows no such ticket")
        elif not planes or rank >= num_ranks or claim.claim in reader.pins:
            refusal = Failure(Cause.CORRUPT, "the receiver's claim is malformed")
        elif offer and (
            offer.num_receivers not in (None, num_ranks)
            or any(pin.reader.profile.rank == rank for pin in offer.pins)
            or rank in offer.done
        ):
            refusal = _TAKEN
        if refusal is not None:
            reader.connection.send(Abort(claim.claim, refusal))
            return
        offer, now = offer or self._open(claim.ticket), self._fabric.now()
        # A receiver that has nobody to agree with needs no `Commit` if it can see our lease.
        lease = self._fabric.show_lease() if num_ranks == 1 and not claim.is_partial else 0
        reader.pins[claim.claim] = pin = Pin(claim.claim, reader, offer, planes, now, lease)
        offer.pins.append(pin)
        offer.claimed.add(rank)
        offer.prompt_digest = claim.prompt_digest
        offer.num_receivers, offer.claimed_at = num_ranks, now
        offer.is_conferring |= claim.is_partial
        self._advance(offer)

    def _read_planes(self, claim: Claim) -> list[tuple[int, Ints]]:
        """None of them, unless we have them all."""
        try:
            planes = [(grid, np.frombuffer(indices, np.int64)) for grid, indices in claim.planes]
            is_ours = all(0 <= p.min() <= p.max() < len(self._grids[g].keys) for g, p in planes)
        except (ValueError, IndexError):
            return []
        return planes if is_ours else []

    def _add_chunk(self, offer: Offer, pages: list[Ints], end: int, after: Event | None) -> None:
        spans = (grid.page_span(offer.published, end) for grid in self._grids)
        packed = [bytearray(each[span].data) for each, span in zip(pages, spans, strict=True)]
        offer.chunks.append(chunk := Chunk(offer.published, end, packed, self._fabric.now()))
        offer.pages = pages
        chunk.stop_waiting = when_ended(self._fabric, after, partial(self._written, offer, chunk))

    def _written(self, offer: Offer, chunk: Chunk, error: Exception | None) -> None:
        """Grant the chunk first, and then take its sums."""
        if offer.has_ended:
            return
        offer.num_summing += 1
        try:
            self._memory.check()
        except KVFerryError as moved:
            error = moved
        sums = []
        if error is None:
            chunk.is_written = True
            self._advance(offer)
            for index, grid in enumerate(self._grids if self._profile.checksum else ()):
                parts = grid.needed(offer.num_tokens, chunk.start, chunk.end)
                sums.append(PageSums(self._memory, grid, offer.pages[index], parts))
        if rows := [each.rows for each in sums if len(each.rows.runs)]:
            self._fabric.take_sums(rows, partial(self._summed, offer, chunk, sums))
        else:
            self._summed(offer, chunk, sums, error or [])

    def _summed(
        self, offer: Offer, chunk: Chunk, sums: list[PageSums], taken: list[Words] | Exception
    ) -> None:
        offer.num_summing -= 1
        if offer.has_ended:
            self._release(offer)
        elif isinstance(taken, Exception):
            detail = f"the source cannot read its pages: {taken}"
            self._fail(offer, Failure(Cause.COPY_FAILED, detail))
        else:
            for each in sums:
                each.fill(taken.pop(0) if len(each.rows.runs) else None)
            chunk.sums = sums
            self._advance(offer)

    def _advance(self, offer: Offer, has_news: bool = False) -> None:
        """Every forward transition of an offer."""
        for pin in offer.pins:
            pin.send_news()
        if not offer.is_prepared and offer.is_complete:
            offer.is_prepared = has_news = True
        awaited = offer.siblings if offer.is_conferring else ()
        if offer.is_prepared and offer.prepared.issuperset(awaited):
            self._end(offer, None)
        elif has_news and offer.is_conferring:
            self._tell(offer, offer.standing(self._profile.endpoint))

    def _tell(self, offer: Offer, standing: Standing) -> None:
        offer.told_at = self._fabric.now()
        for sibling in offer.siblings:
            self._fabric.tell(sibling, standing)

    def _fail(self, offer: Offer, failure: Failure) -> None:
        """Once this rank is prepared another may have committed, so it is too late to fail."""
        if not (offer.has_ended or offer.is_prepared):
            self._end(offer, failure)

    def _end(self, offer: Offer, failure: Failure | None) -> None:
        offer.has_ended = True
        for pin in offer.pins:
            if pin.lease:
                self._fabric.end_lease(pin.lease)
            del pin.reader.pins[pin.claim]
            last = Abort(pin.claim, failure) if failure else Commit(pin.claim, offer.payload)
            pin.reader.connection.send(last)
        # A claim for a ticket that we have forgotten waits for an offer, until its lease ends.
        ending = replace(offer.standing(self._profile.endpoint), failure=failure, has_ended=True)
        self._ended[offer.ticket_id] = ending
        if len(self._ended) > MAX_REMEMBERED_TICKETS:
            self._ended.popitem(last=False)
        if failure or offer.is_conferring:
            self._tell(offer, ending)
        del self._offers[offer.ticket_id]
        if offer.handoff is not None:
            del self._by_handoff[offer.handoff]
            if failure:
                self._ledger.progress.failed[offer.handoff] = failure
            else:
                self._ledger.progress.sent[offer.handoff] = offer.receipt()
        for chunk in offer.chunks:
            if chunk.stop_waiting is not None:
                chunk.stop_waiting()
            for sums in () if failure else chunk.sums or ():
                sums.keep()
        offer.pins.clear()  # they point back at it, and would keep its sums until a collection
        self._release(offer)

    def _release(self, offer: Offer) -> None:
        if offer.handoff is not None and not offer.num_summing:
            self._ledger.release(offer.handoff)
