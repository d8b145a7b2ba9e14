"""The source's side of the protocol: it holds pages under a lease, and grants them as written.

    offer ─► publish … ─► every rank is Done ─► Commit: sent
      └─ cancel, Decline, Abort, a lost receiver, the end of a lease ─► Abort to all: failed

A source may take its pages back from a reader at any time: that reader then never gets `Commit`.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from kvferry.handoff import messages
from kvferry.handoff.fabric import Fabric, Inbound, RunningSums
from kvferry.handoff.ledger import Ledger
from kvferry.handoff.messages import Abort, Commit, Grant, Profile, ToSource
from kvferry.handoff.outcome import Cause, Failure, HandoffId, Link, Payload, Receipt
from kvferry.handoff.rows import Grid, Pages, Runs, read_pages, whole_pages
from kvferry.handoff.ticket import Ticket
from kvferry.memory import Event
from kvferry.memory.checksum import MASK
from kvferry.memory.spans import Ints

MAX_REMEMBERED_TICKETS = 16384
PREFILL_PATIENCE = 10
"""For this many leases an engine may publish nothing, while it has offers that are incomplete."""

_USED = Failure(Cause.BAD_TICKET, "the ticket has been used already")


class _Summed(NamedTuple):
    group: int
    tokens: range
    running: RunningSums
    totals: RunningSums
    """The last column, copied ahead of a claim: its cells lie a memory page or more apart."""


@dataclass(eq=False)
class _Reader:
    connection: Inbound
    claims: "dict[int, _Claim]" = field(default_factory=dict)
    link: Link | None = None


@dataclass(eq=False)
class _Claim:
    id: int
    receiver: _Reader
    offer: "_Offer"
    lease_end: float
    planes: list[tuple[int, Ints]] | None = None
    start: int = 0
    granted: int = 0
    started_at: float = 0.0
    done_bytes: int | None = None


@dataclass(eq=False)
class _Offer:
    ticket_id: bytes
    lease_end: float
    """For the receiving ranks that have yet to claim."""
    handoff: HandoffId | None = None
    """None while a claim has outrun the engine's own `offer`."""
    num_tokens: int = 0
    num_ranks: int | None = None
    claims: dict[int, _Claim] = field(default_factory=dict)
    pages: list[Ints] = field(default_factory=list)
    payload: Payload | None = None
    published: int = 0
    ready: int = 0
    """Tokens that are written and summed."""
    sums: list[_Summed] = field(default_factory=list)
    num_summing: int = 0
    has_ended: bool = False


class Source:
    def __init__(
        self,
        profile: Profile,
        grids: Sequence[Grid],
        fabric: Fabric,
        ledger: Ledger,
        checksum: bool,
    ) -> None:
        self._profile = profile
        self._grids = grids
        self._fabric = fabric
        self._ledger = ledger
        self._checksum = checksum
        self._offers: dict[bytes, _Offer] = {}
        self._by_handoff: dict[HandoffId, _Offer] = {}
        self._ended: OrderedDict[bytes, Failure] = OrderedDict()
        self._receivers: dict[Inbound, _Reader] = {}
        self._engine_seen_at = fabric.now()

    @property
    def links(self) -> list[Link]:
        return [receiver.link for receiver in self._receivers.values() if receiver.link]

    def offer(self, ticket: Ticket) -> HandoffId:
        offer = self._offers.get(ticket.id)
        if offer is not None and offer.handoff is not None:
            raise ValueError("this ticket is on offer already")
        if ticket.id in self._ended:
            return self._ledger.refuse(self._ended[ticket.id])
        handoff = self._ledger.mint()
        self._by_handoff[handoff] = offer = offer or self._open(ticket.id)
        offer.handoff, offer.num_tokens, offer.lease_end = handoff, ticket.num_tokens, self._lease()
        self._engine_seen_at = self._fabric.now()
        self._advance(offer)
        return handoff

    def publish(
        self,
        handoff: HandoffId,
        pages: Pages,
        num_tokens: int,
        after: Event | None,
        payload: Payload | None,
    ) -> None:
        self._engine_seen_at = self._fabric.now()
        if (offer := self._by_handoff.get(handoff)) is None:
            return  # it has failed, which the engine may not have heard yet
        end = min(num_tokens, offer.num_tokens)
        if end < offer.num_tokens:
            end -= end % whole_pages(self._grids)
        lists = read_pages(pages, self._grids)
        parts = []
        for group, grid in enumerate(self._grids):
            grid.check_pages(lists[group], grid.needed(offer.num_tokens, 0, end))
            parts += [(group, part) for part in grid.needed(offer.num_tokens, offer.published, end)]
        offer.payload = payload or offer.payload
        if end <= offer.published:
            return
        offer.pages, offer.published = lists, end
        offer.num_summing += 1
        if not self._checksum:
            parts = []
        rows = [
            self._grids[group].rows(slice(None), Runs.of(part, self._grids[group]), lists[group])
            for group, part in parts
        ]
        self._fabric.take_sums(rows, after, partial(self._summed, offer, parts, end))

    def cancel(self, handoff: HandoffId) -> None:
        if offer := self._by_handoff.get(handoff):
            self._fail(offer, Failure(Cause.CANCELLED, "the source cancelled"))

    def decline(self, ticket_id: bytes) -> None:
        failure = Failure(Cause.CANCELLED, "the ticket was declined")
        if offer := self._offers.get(ticket_id):
            self._fail(offer, failure)
        elif ticket_id not in self._ended:
            self._remember(ticket_id, failure)

    def close(self) -> None:
        for offer in list(self._offers.values()):
            self._fail(offer, Failure(Cause.PEER_LOST, "the source is shutting down"))

    def accepted(self, connection: Inbound) -> None:
        self._receivers[connection] = _Reader(connection)
        connection.send(self._profile)

    def heard(self, connection: Inbound, message: ToSource) -> None:
        receiver = self._receivers[connection]
        match message:
            case messages.Claim():
                self._claimed(receiver, message)
            case messages.Renew():
                for each in receiver.claims.values():
                    each.lease_end = self._lease()
                connection.send(messages.Renewed())
            case messages.Decline():
                self.decline(message.ticket)
            case messages.Linked():
                receiver.link = message.link
            case _ if claim := receiver.claims.get(message.claim):
                self._followed_up(claim, message)

    def lost(self, connection: Inbound) -> None:
        for claim in list(self._receivers.pop(connection).claims.values()):
            self._fail(claim.offer, Failure(Cause.PEER_LOST, "a receiver's connection was lost"))

    def tick(self) -> None:
        now, lease_s = self._fabric.now(), self._profile.lease_s
        is_engine_stuck = now - self._engine_seen_at > PREFILL_PATIENCE * lease_s
        for offer in list(self._offers.values()):
            lease_ends = [claim.lease_end for claim in offer.claims.values()]
            if offer.handoff is None or len(offer.claims) != offer.num_ranks:
                lease_ends.append(offer.lease_end)
            if now > min(lease_ends):
                self._fail(offer, Failure(Cause.LEASE_EXPIRED, f"the {lease_s:g} s lease ran out"))
            elif is_engine_stuck and offer.ready < offer.num_tokens:
                self._fail(offer, Failure(Cause.TIMEOUT, "the source's prefill made no progress"))

    def _lease(self) -> float:
        return self._fabric.now() + self._profile.lease_s

    def _open(self, ticket_id: bytes) -> _Offer:
        self._offers[ticket_id] = offer = _Offer(ticket_id, self._lease())
        return offer

    def _claimed(self, receiver: _Reader, message: messages.Claim) -> None:
        """Check and pin in one step, once for each receiving rank."""
        offer, refusal = self._offers.get(message.ticket), self._ended.get(message.ticket)
        if offer is None and len(receiver.claims) >= MAX_REMEMBERED_TICKETS:
            refusal = Failure(Cause.BAD_TICKET, "the source knows no such ticket")
        if message.rank >= message.num_ranks or message.claim in receiver.claims:
            refusal = Failure(Cause.CORRUPT, "the claim is malformed")
        if offer and (
            message.rank in offer.claims or offer.num_ranks not in (None, message.num_ranks)
        ):
            refusal = Failure(Cause.BAD_TICKET, "another receiver has claimed the ticket")
        if refusal is not None:
            receiver.connection.send(Abort(message.claim, refusal))
            return
        offer = offer or self._open(message.ticket)
        offer.num_ranks, offer.lease_end = message.num_ranks, self._lease()
        claim = _Claim(message.claim, receiver, offer, self._lease())
        offer.claims[message.rank] = receiver.claims[message.claim] = claim

    def _followed_up(self, claim: _Claim, message: messages.Want | messages.Done | Abort) -> None:
        if isinstance(message, Abort):
            self._fail(claim.offer, message.failure)
            return
        if isinstance(message, messages.Done):
            claim.done_bytes = message.size_bytes
        else:
            try:
                claim.planes = [self._read_planes(planes) for planes in message.planes]
            except (ValueError, IndexError):
                self._fail(claim.offer, Failure(Cause.CORRUPT, "the source has no such planes"))
                return
            claim.start = claim.granted = message.start
            claim.started_at = self._fabric.now()
        self._advance(claim.offer)

    def _read_planes(self, planes: messages.Planes) -> tuple[int, Ints]:
        indices = np.frombuffer(planes.indices, "<u4").astype(np.int64)
        if indices.max() >= len(self._grids[planes.group].keys):
            raise IndexError
        return planes.group, indices

    def _summed(
        self,
        offer: _Offer,
        parts: list[tuple[int, range]],
        end: int,
        result: list[RunningSums] | Failure,
    ) -> None:
        offer.num_summing -= 1
        if offer.has_ended:
            self._release(offer)
        elif isinstance(result, Failure):
            self._fail(offer, result)
        else:
            for where, sums in zip(parts, result, strict=True):
                offer.sums.append(_Summed(*where, sums, sums[:, -1].copy()))
            offer.ready = end
            self._advance(offer)

    def _advance(self, offer: _Offer) -> None:
        claims = offer.claims.values()
        for claim in claims:
            if claim.planes and claim.granted < offer.ready:
                self._grant(claim, claim.planes)
        is_complete = offer.handoff is not None and offer.ready == offer.num_tokens
        if is_complete and sum(c.done_bytes is not None for c in claims) == offer.num_ranks:
            self._commit(offer)

    def _grant(self, claim: _Claim, planes: list[tuple[int, Ints]]) -> None:
        offer, start, end = claim.offer, claim.granted, claim.offer.ready
        pages = tuple(
            group_pages[grid.page_span(start, end)].astype("<i4").tobytes()
            for grid, group_pages in zip(self._grids, offer.pages, strict=True)
        )
        checksum = _checksum_from(start, planes, offer.sums) if self._checksum else None
        if start == claim.start:
            claim.started_at = self._fabric.now()  # until now the KV was being computed
        claim.granted = end
        claim.receiver.connection.send(Grant(claim.id, end, pages, checksum))

    def _commit(self, offer: _Offer) -> None:
        claims = list(offer.claims.values())
        for claim in claims:
            claim.receiver.connection.send(Commit(claim.id, offer.payload))
        link = claims[0].receiver.link
        assert offer.handoff is not None
        self._ledger.progress.sent[offer.handoff] = Receipt(
            num_tokens=max(offer.num_tokens - min(claim.start for claim in claims), 0),
            size_bytes=sum(claim.done_bytes or 0 for claim in claims),
            seconds=self._fabric.now() - min(claim.started_at for claim in claims),
            transport=link.transport if link else "",
        )
        self._end(offer, _USED)

    def _fail(self, offer: _Offer, failure: Failure) -> None:
        if offer.has_ended:
            return
        for claim in offer.claims.values():
            claim.receiver.connection.send(Abort(claim.id, failure))
        if offer.handoff is not None:
            self._ledger.progress.failed[offer.handoff] = failure
        self._end(offer, failure)

    def _end(self, offer: _Offer, answer_to_latecomers: Failure) -> None:
        offer.has_ended = True
        for claim in offer.claims.values():
            del claim.receiver.claims[claim.id]
        offer.claims.clear()  # they point back at it, and would keep its sums until a collection
        del self._offers[offer.ticket_id]
        self._remember(offer.ticket_id, answer_to_latecomers)
        if offer.handoff is not None:
            del self._by_handoff[offer.handoff]
        self._release(offer)

    def _release(self, offer: _Offer) -> None:
        if offer.handoff is not None and not offer.num_summing:
            self._ledger.progress.released.append(offer.handoff)

    def _remember(self, ticket_id: bytes, answer: Failure) -> None:
        """A claim for a ticket that we have forgotten waits for an offer, until its lease ends."""
        self._ended[ticket_id] = answer
        if len(self._ended) > MAX_REMEMBERED_TICKETS:
            self._ended.popitem(last=False)


def _checksum_from(start: int, planes: list[tuple[int, Ints]], sums: list[_Summed]) -> int:
    """The checksum of some planes, from a token to the end of what is summed. Launches nothing."""
    total = 0
    for wanted_group, indices in planes:
        for group, part, running, totals in sums:
            if group == wanted_group and part.stop > start:
                total += int(totals[indices].sum())
                if start > part.start:
                    total -= int(running[indices, start - part.start - 1].sum())
    return total & MASK
