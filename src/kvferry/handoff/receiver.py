"""The receiver's side of the protocol. It drives: it claims, renews, copies and verifies.

    expect: Claim ─► receive: Want ─► Grant, copy … ─► Done ─► Commit from all: received
      └─ cancel, Abort, a lost or silent source, a bad copy ─► Abort to all: failed

A failure is reported at once, but its pages are released only when its last copy has ended.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from kvferry.handoff import messages
from kvferry.handoff.fabric import Fabric, Outbound
from kvferry.handoff.intake import Intake, Leg, SourceRank, State
from kvferry.handoff.ledger import Ledger
from kvferry.handoff.messages import Abort, Claim, Commit, Done, Grant, Profile, ToReceiver
from kvferry.handoff.outcome import Cause, Failure, HandoffError, HandoffId, Link, Receipt
from kvferry.handoff.routes import Route, compare, find_routes
from kvferry.handoff.rows import Grid, Pages, make_grids, read_pages, whole_pages
from kvferry.handoff.ticket import Endpoint, Ticket, model_digest
from kvferry.memory import Event

RENEWALS_PER_LEASE = 4
_SLICE_S = 0.1
_MIN_SLICE_BYTES = 4 << 20
_MAX_SLICE_BYTES = 2 << 30


@dataclass(eq=False)
class _Flight:
    leg: Leg
    started_at: float
    size_bytes: int
    stop: Callable[[], None]


class Receiver:
    def __init__(
        self,
        profile: Profile,
        grids: Sequence[Grid],
        fabric: Fabric,
        ledger: Ledger,
        checksum: bool,
        timeout_s: float,
    ) -> None:
        self._profile = profile
        self._grids = grids
        self._fabric = fabric
        self._ledger = ledger
        self._checksum = checksum
        self._timeout_s = timeout_s
        self._intakes: dict[HandoffId, Intake] = {}
        self._sources: dict[Endpoint, SourceRank] = {}
        self._connections: dict[Outbound, SourceRank] = {}
        self._meetings: dict[SourceRank, Future[Link]] = {}
        self._routes: dict[tuple[Endpoint, ...], list[list[Route]]] = {}
        # One copy at a time for each source, across reconnections: a stalled source can keep one
        # hand-off's pages in quarantine, and no more.
        self._flights: dict[Endpoint, _Flight] = {}

    @property
    def links(self) -> list[Link]:
        return [source.link for source in self._sources.values() if source.link]

    def expect(self, ticket: Ticket) -> HandoffId:
        intake = Intake(self._ledger.mint(), ticket)
        self._intakes[intake.handoff] = intake
        claim = Claim(intake.handoff, ticket.id, self._profile.rank, self._profile.num_ranks)
        for endpoint in ticket.sources:
            source = self._linking(endpoint)
            if not source.legs:
                source.renewed_at = self._fabric.now()
            intake.legs.append(source.legs.setdefault(intake.handoff, Leg(intake, source)))
            source.connection.send(claim)
        return intake.handoff

    def receive(self, handoff: HandoffId, pages: Pages, start: int, after: Event | None) -> None:
        if (intake := self._intakes.get(handoff)) is None:
            return  # it has failed, which the engine may not have heard yet
        if intake.pages is not None:
            raise ValueError("this hand-off is being received already")
        total, unit = intake.ticket.num_tokens, whole_pages(self._grids)
        if not 0 <= start <= total or (start < total and start % unit):
            raise ValueError(f"start must be a multiple of {unit} from 0 to {total}, not {start}")
        lists = read_pages(pages, self._grids)
        for grid, group_pages in zip(self._grids, lists, strict=True):
            grid.check_pages(group_pages, grid.needed(total, start, total))
        intake.pages, intake.start, intake.after = lists, start, after
        intake.started_at = self._fabric.now()
        self._advance(intake)

    def cancel(self, handoff: HandoffId) -> None:
        if intake := self._intakes.get(handoff):
            self._fail(intake, Failure(Cause.CANCELLED, "the receiver cancelled"))

    def decline(self, ticket_id: bytes, endpoint: Endpoint) -> None:
        self._source(endpoint).connection.send(messages.Decline(ticket_id))

    def meet(self, endpoint: Endpoint) -> Future[Link]:
        source = self._linking(endpoint)
        meeting = self._meetings.setdefault(source, Future())
        self._met(source)
        return meeting

    def close(self) -> None:
        for connection in list(self._connections):
            self.lost(connection, Failure(Cause.CANCELLED, "the receiver is shutting down"))

    def heard(self, connection: Outbound, message: ToReceiver) -> None:
        if (source := self._connections.get(connection)) is None:
            return
        source.answer_due_since = None
        if isinstance(message, Profile):
            self._introduced(source, message)
        elif not isinstance(message, messages.Renewed) and (leg := source.legs.get(message.claim)):
            self._followed_up(leg, message)

    def linked(self, connection: Outbound, link: Link) -> None:
        if source := self._connections.get(connection):
            source.link, source.best_bytes_per_s = link, link.bytes_per_s
            connection.send(messages.Linked(link))
            self._met(source)

    def lost(self, connection: Outbound, failure: Failure) -> None:
        if (source := self._connections.pop(connection, None)) is None:
            return
        del self._sources[source.endpoint]
        self._routes = {
            to: routes for to, routes in self._routes.items() if source.endpoint not in to
        }
        self._fail_all(source, failure)
        if meeting := self._meetings.pop(source, None):
            meeting.set_exception(HandoffError(failure.cause, failure.detail))
        connection.close()

    def tick(self) -> None:
        now = self._fabric.now()
        for source in list(self._sources.values()):
            place, due_since = source.endpoint.place, source.answer_due_since
            if due_since is not None and now - due_since > self._timeout_s:
                detail = f"{place} has not answered for {self._timeout_s:g} s"
                self.lost(source.connection, Failure(Cause.TIMEOUT, detail))
                continue
            flight = self._flights.get(source.endpoint)
            if flight is not None and now - flight.started_at > self._timeout_s:
                failure = Failure(Cause.TIMEOUT, f"a copy from {place} has stalled")
                for leg in (flight.leg, *source.waiting):
                    self._fail(leg.intake, failure)
            lease_s = source.profile.lease_s if source.profile else self._profile.lease_s
            is_due = now - source.renewed_at >= min(lease_s, self._timeout_s) / RENEWALS_PER_LEASE
            if is_due and (source.legs or source in self._meetings):
                source.connection.send(messages.Renew())
                source.renewed_at = now
                source.answer_due_since = now if due_since is None else due_since

    def _source(self, endpoint: Endpoint) -> SourceRank:
        if endpoint not in self._sources:
            source = SourceRank(endpoint, self._fabric.dial(endpoint))
            source.answer_due_since = self._fabric.now()
            self._sources[endpoint] = self._connections[source.connection] = source
        return self._sources[endpoint]

    def _linking(self, endpoint: Endpoint) -> SourceRank:
        source = self._source(endpoint)
        if source.profile is not None and not source.wants_link:
            source.connection.choose_transport()
        source.wants_link = True
        return source

    def _introduced(self, source: SourceRank, profile: Profile) -> None:
        try:
            if source.profile is not None:
                raise ValueError("it came twice")
            source.grids = make_grids(profile.layouts)
            compare(self._profile, profile)
        except HandoffError as error:
            self.lost(source.connection, error.failure)
        except ValueError as error:
            self.lost(source.connection, Failure(Cause.MISMATCH, f"the source's layout: {error}"))
        else:
            source.profile = profile
            if source.wants_link:
                source.connection.choose_transport()

    def _met(self, source: SourceRank) -> None:
        if source.link is None:
            return
        if meeting := self._meetings.pop(source, None):
            meeting.set_result(source.link)
        for leg in list(source.legs.values()):
            self._advance(leg.intake)

    def _followed_up(self, leg: Leg, message: Grant | Commit | Abort) -> None:
        intake = leg.intake
        try:
            if isinstance(message, Abort):
                raise HandoffError(message.failure.cause, message.failure.detail)
            if isinstance(message, Grant):
                if not any(other.size_bytes for other in intake.legs):
                    intake.started_at = self._fabric.now()  # until now the KV was being computed
                is_idle = not leg.copies and not leg.is_copying
                leg.accept(message, self._profile.device, self._slice_bytes(leg.source))
                if is_idle and leg.copies:
                    leg.source.waiting.append(leg)
                    self._fly(leg.source.endpoint)
            elif intake.state is State.CONFIRMING:
                leg.is_committed, intake.payload = True, message.payload or intake.payload
            else:
                raise HandoffError(Cause.CORRUPT, "the source confirmed an incomplete hand-off")
        except HandoffError as error:
            self._fail(intake, error.failure)
        self._advance(intake)

    def _advance(self, intake: Intake) -> None:
        """Every forward transition of a hand-off."""
        legs = intake.legs
        try:
            is_linked = all(leg.source.link for leg in legs)
            if intake.state is State.CLAIMED and intake.pages is not None and is_linked:
                for leg, routes in zip(legs, self._routes_for(intake), strict=True):
                    leg.source.connection.send(leg.want(routes))
                for leg in legs:
                    leg.prepare()
                intake.state = State.COPYING
            if intake.state is State.COPYING and all(leg.has_landed for leg in legs):
                for leg in legs if self._checksum else ():
                    leg.verify()
                for leg in legs:
                    leg.source.connection.send(Done(intake.handoff, leg.size_bytes))
                intake.state = State.CONFIRMING
        except HandoffError as error:
            self._fail(intake, error.failure)
        if intake.state is State.CONFIRMING and all(leg.is_committed for leg in legs):
            transports = {leg.source.link.transport for leg in legs if leg.source.link}
            self._ledger.progress.received[intake.handoff] = Receipt(
                num_tokens=intake.ticket.num_tokens - intake.start,
                size_bytes=sum(leg.size_bytes for leg in legs),
                seconds=self._fabric.now() - intake.started_at,
                transport="+".join(sorted(transports)),
                payload=intake.payload,
            )
            self._end(intake)

    def _routes_for(self, intake: Intake) -> list[list[Route]]:
        ticket, sources = intake.ticket, [leg.source for leg in intake.legs]
        if ticket.model_digest != model_digest(self._profile.model_id):
            raise HandoffError(Cause.MISMATCH, "model_id differs from the ticket's")
        if ticket.sources not in self._routes:
            if any(s.profile and s.profile.num_ranks != len(sources) for s in sources):
                raise HandoffError(Cause.BAD_TICKET, "the ticket does not name every source rank")
            grids = [source.grids for source in sources]
            self._routes[ticket.sources] = find_routes(self._grids, grids, self._profile.rank)
        return self._routes[ticket.sources]

    def _slice_bytes(self, source: SourceRank) -> int:
        """A slice is the unit of progress, and of fairness between hand-offs."""
        size = int(source.best_bytes_per_s * min(_SLICE_S, self._timeout_s / 10))
        return max(_MIN_SLICE_BYTES, min(size, _MAX_SLICE_BYTES))

    def _fly(self, endpoint: Endpoint) -> None:
        source = self._sources.get(endpoint)
        if source is None or not source.waiting or endpoint in self._flights:
            return
        leg = source.waiting.popleft()
        leg.is_copying = True
        plan, started_at = leg.next_slice(self._slice_bytes(source)), self._fabric.now()
        stop = source.connection.copy(plan, leg.intake.after, partial(self._landed, leg))
        size_bytes = sum(copy.local.size_bytes for copy in plan)
        self._flights[endpoint] = _Flight(leg, started_at, size_bytes, stop)

    def _landed(self, leg: Leg, result: int | Failure) -> None:
        intake = leg.intake
        flight = self._flights.pop(leg.source.endpoint)
        leg.is_copying = False
        if intake.state is State.ENDED:
            self._release(intake)
        elif isinstance(result, Failure):
            self._fail(intake, result)
        else:
            leg.landed_checksum += result
            if (seconds := self._fabric.now() - flight.started_at) > 0:
                rate = flight.size_bytes / seconds
                leg.source.best_bytes_per_s = max(leg.source.best_bytes_per_s, rate)
            if leg.copies:
                leg.source.waiting.append(leg)
            self._advance(intake)
        self._fly(leg.source.endpoint)

    def _fail_all(self, source: SourceRank, failure: Failure) -> None:
        for leg in list(source.legs.values()):
            if not leg.is_committed:
                self._fail(leg.intake, failure)

    def _fail(self, intake: Intake, failure: Failure) -> None:
        if intake.state is State.ENDED:
            return
        for leg in intake.legs:
            leg.source.connection.send(Abort(intake.handoff, failure))
            if leg.is_copying:
                self._flights[leg.source.endpoint].stop()
            elif leg in leg.source.waiting:
                leg.source.waiting.remove(leg)
        self._ledger.progress.failed[intake.handoff] = failure
        self._end(intake)

    def _end(self, intake: Intake) -> None:
        intake.state = State.ENDED
        del self._intakes[intake.handoff]
        for leg in intake.legs:
            leg.source.legs.pop(intake.handoff, None)
        self._release(intake)

    def _release(self, intake: Intake) -> None:
        if not any(leg.is_copying for leg in intake.legs):
            self._ledger.progress.released.append(intake.handoff)
