"""The receiver's side of the protocol: it claims a ticket, copies the KV and verifies it.

    expect: Claim ─► Grant ─► receive: copy … ─► Done ─► confirmed by each source: received
      └─ cancel, Abort, a lost or silent source, a bad copy ─► Withdraw from all: failed

A failure is reported at once, but a copy that has started may go on writing. So the pages are
*quarantined*: they are released only when the hand-off's last copy has ended.
"""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.handoff import messages
from kvferry.handoff.fabric import Connection, Fabric, Stop, when_ended
from kvferry.handoff.intake import Intake, Leg, SourceRank, State
from kvferry.handoff.messages import Abort, Checksums, Claim, Done, Grant, Profile, ToReceiver
from kvferry.handoff.outcome import Cause, Failure, HandoffError, HandoffId, Receipt
from kvferry.handoff.source_links import SourceLinks
from kvferry.handoff.ticket import Endpoint, Ticket, model_digest
from kvferry.handoff.tracker import Side, Tracker
from kvferry.memory import Event, KVMemory
from kvferry.memory.arguments import warn
from kvferry.memory.grid import Grid, NoSuchPageError, whole_pages
from kvferry.memory.route import Route
from kvferry.memory.spans import Ints

_SLICE_S = 0.1
_MIN_SLICE_BYTES = 4 << 20
_MAX_SLICE_BYTES = 2 << 30


class _RunningCopy(Struct):
    """The slice that is being copied from one source rank."""

    leg: Leg
    started_at: float
    size_bytes: int
    stop: Stop


class Receiver:
    """The hand-offs that one rank is receiving. Every method is called with the tracker's lock."""

    def __init__(
        self,
        profile: Profile,
        memory: KVMemory,
        grids: Sequence[Grid],
        fabric: Fabric,
        tracker: Tracker,
        timeout_s: float,
    ) -> None:
        self.sources = SourceLinks(profile, grids, fabric, timeout_s, self._source_changed)
        self._model_digest = model_digest(profile.model_id)
        self._memory = memory
        self._start_unit = whole_pages(grids)
        self._fabric = fabric
        self._tracker = tracker
        self._checksum = profile.checksum
        self._timeout_s = timeout_s
        self._intakes: dict[HandoffId, Intake] = {}
        # Only one copy runs for each source, even if its link is lost and dialled again. So a
        # stalled source can keep at most one hand-off's pages in quarantine.
        self._running: dict[Endpoint, _RunningCopy] = {}

    def expect(self, ticket: Ticket) -> HandoffId:
        intake = Intake(self._tracker.new_id(Side.RECEIVER), ticket)
        self._intakes[intake.handoff] = intake
        for endpoint in self.sources.routes.get(ticket.sources) or ticket.sources:
            source = self.sources.get(endpoint)
            if not source.legs:
                source.renewed_at = self._fabric.now()
            intake.legs.append(source.legs.setdefault(intake.handoff, Leg(intake, source)))
        self._advance(intake)
        return intake.handoff

    def receive(
        self, handoff: HandoffId, pages: list[Ints], start: int, after: Event | None
    ) -> None:
        if (intake := self._intakes.get(handoff)) is None:
            if self._tracker.was_received(handoff):
                warn("this hand-off has been received already, so nothing more is copied")
            return  # the hand-off has ended, though the engine may not have polled that yet
        if intake.pages is not None:
            raise ValueError("this hand-off is being received already")
        total, unit = intake.ticket.num_tokens, self._start_unit
        if not 0 <= start <= total or (start < total and start % unit):
            raise ValueError(f"start must be a multiple of {unit} from 0 to {total}, not {start}")
        try:
            self._tracker.pages.take(handoff, pages, total, range(start, total), is_written=True)
        except NoSuchPageError as error:
            self._fail(intake, Failure(Cause.COPY_FAILED, f"at the receiver, {error}"))
            return
        intake.pages, intake.start = pages, start
        intake.receive_called_at = intake.started_at = self._fabric.now()
        intake.stop_waiting = when_ended(self._fabric, after, partial(self._writable, intake))

    def cancel(self, handoff: HandoffId, failure: Failure) -> None:
        if intake := self._intakes.get(handoff):
            self._fail(intake, failure)

    def heard(self, connection: Connection, message: ToReceiver) -> None:
        if (source := self.sources.by_connection.get(connection)) is None:
            return
        source.unanswered_since = None
        if isinstance(message, messages.Renewed) or not (leg := source.legs.get(message.claim)):
            return
        intake = leg.intake
        try:
            if isinstance(message, Abort):
                self._fail(intake, message.failure, is_known_to_a_source=True)
            elif isinstance(message, Checksums):
                leg.accept(message)
            elif isinstance(message, Grant):
                if not intake.has_grant:  # the wait for prefill is not part of the transfer's time
                    intake.has_grant, intake.started_at = True, self._fabric.now()
                leg.accept(message)
            elif intake.state is State.CONFIRMING:
                leg.is_committed, intake.payload = True, message.payload or intake.payload
            else:
                raise HandoffError(Cause.CORRUPT, "the source confirmed an incomplete hand-off")
        except HandoffError as error:
            self._fail(intake, error.failure)
        self._advance(intake)

    def tick(self) -> None:
        """Fail the hand-offs whose copy or `after` event has exceeded the timeout."""
        self.sources.tick()
        too_early = self._fabric.now() - self._timeout_s
        for endpoint, copy in list(self._running.items()):
            if copy.started_at < too_early:
                detail = f"a copy from the source at {endpoint.place} has stalled"
                source = self.sources.by_endpoint.get(endpoint)
                for leg in (copy.leg, *(source.waiting if source else ())):
                    self._fail(leg.intake, Failure(Cause.TIMEOUT, detail))
        for intake in list(self._intakes.values()):
            if intake.stop_waiting is not None and intake.receive_called_at < too_early:
                detail = f"the receiver's own `after` event has not ended in {self._timeout_s:g} s"
                self._fail(intake, Failure(Cause.TIMEOUT, detail))

    def _source_changed(self, source: SourceRank, failure: Failure | None) -> None:
        """Advance the hand-offs that wait for a source, or fail them if the source is lost."""
        for leg in list(source.legs.values()):
            if failure is None:
                self._advance(leg.intake)
            elif not leg.is_committed:
                self._fail(leg.intake, failure)

    def _writable(self, intake: Intake, error: Exception | None) -> None:
        """Called when the `after` event of `receive` ends."""
        intake.stop_waiting, intake.is_writable = None, error is None
        if error is not None:
            detail = f"the receiver's own `after` event raised: {error}"
            self._fail(intake, Failure(Cause.COPY_FAILED, detail))
        self._advance(intake)

    def _advance(self, intake: Intake) -> None:
        """Move a hand-off through as many states as it can go. All progress goes through here."""
        try:
            if intake.state is State.MEETING:
                known = self.sources.routes.get(intake.ticket.sources)
                if routes := known or self.sources.find_routes([leg.source for leg in intake.legs]):
                    self._claim(intake, routes)
            is_ready = intake.state is State.CLAIMED and intake.is_writable
            if is_ready and not [leg for leg in intake.legs if leg.source.link is None]:
                intake.state = State.COPYING
                if not intake.has_grant:
                    self._fabric.prepare_to_copy()
            if intake.state is State.COPYING:
                self._memory.check()
                is_copied = True
                for leg in intake.legs:
                    if leg.unplanned:
                        self._plan(leg)
                for leg in intake.legs:
                    leg.add_source_checksums()
                    is_copied &= leg.is_copied(self._checksum)
                if is_copied:
                    self._finish(intake)
            if intake.state is State.CONFIRMING:
                self._report_if_committed(intake)
        except HandoffError as error:
            self._fail(intake, error.failure)
        except KVFerryError as error:
            self._fail(intake, Failure(Cause.COPY_FAILED, f"at the receiver, {error}"))

    def _claim(self, intake: Intake, routes: dict[Endpoint, list[Route]]) -> None:
        """Send a claim to each source rank that has planes for us, and drop the other legs."""
        ticket = intake.ticket
        if ticket.model_digest != self._model_digest:
            raise HandoffError(Cause.MISMATCH, "the receiver's model_id differs from the ticket's")
        for leg in intake.legs:
            leg.routes = routes.get(leg.source.endpoint, ())
            if leg.routes:
                planes = tuple([route.packed_planes for route in leg.routes])
                is_partial = len(routes) < len(ticket.sources)
                claim = Claim(intake.handoff, ticket.id, ticket.prompt_digest, planes, is_partial)
                leg.source.connection.send(claim)
                if leg.source.link is None:
                    self.sources.advance(leg.source)
            else:
                del leg.source.legs[intake.handoff]
        intake.legs, intake.state = [leg for leg in intake.legs if leg.routes], State.CLAIMED

    def _plan(self, leg: Leg) -> None:
        """Turn a leg's new grants into copies, and queue the leg at its source."""
        is_idle = not leg.copies and not leg.is_copying
        leg.plan(self._slice_bytes(leg.source), self._checksum)
        if is_idle and leg.copies:
            leg.source.waiting.append(leg)
            self._start_next_copy(leg.source.endpoint)

    def _finish(self, intake: Intake) -> None:
        """Verify the checksums of a fully copied hand-off, and send `Done` to each source."""
        for leg in intake.legs if self._checksum else ():
            leg.verify()
        seconds = self._fabric.now() - intake.started_at
        for leg in intake.legs:
            # If the lease is still in shared memory after the last byte was read, the source kept
            # the pages throughout the copy. That is as good as its `Commit`.
            leg.is_committed = self._fabric.has_lease(leg.source.connection, leg.lease)
            leg.source.connection.send(Done(intake.handoff, intake.start, leg.size_bytes, seconds))
        intake.state = State.CONFIRMING

    def _report_if_committed(self, intake: Intake) -> None:
        size_bytes, transports = 0, set()
        for leg in intake.legs:
            if not leg.is_committed or leg.source.link is None:
                return
            size_bytes += leg.size_bytes
            transports.add(leg.source.link.transport)
        receipt = Receipt(
            num_tokens=intake.ticket.num_tokens - intake.start,
            size_bytes=size_bytes,
            seconds=self._fabric.now() - intake.started_at,
            transport="+".join(sorted(transports)),
            payload=intake.payload,
        )
        self._tracker.report_received(intake.handoff, receipt)
        self._end(intake)

    def _slice_bytes(self, source: SourceRank) -> int:
        """How much to copy from a source at once: what it can deliver in about `_SLICE_S`.

        Copies are cut into slices so that hand-offs from one source can alternate, and so that the
        timeout catches a stalled copy but not a long one.
        """
        size = int(source.best_bytes_per_s * min(_SLICE_S, self._timeout_s / 10))
        return max(_MIN_SLICE_BYTES, min(size, _MAX_SLICE_BYTES))

    def _start_next_copy(self, endpoint: Endpoint) -> None:
        """Copy one slice of the first waiting leg, unless a copy from this source is running."""
        source = self.sources.by_endpoint.get(endpoint)
        if source is None or not source.waiting or endpoint in self._running:
            return
        assert source.profile is not None
        leg, theirs = source.waiting.popleft(), source.profile.device
        leg.is_copying = True
        plan, size_bytes = leg.next_slice(self._slice_bytes(source))
        stop = self._fabric.copy(source.connection, theirs, plan, partial(self._copy_ended, leg))
        self._running[endpoint] = _RunningCopy(leg, self._fabric.now(), size_bytes, stop)

    def _copy_ended(self, leg: Leg, result: int | Exception) -> None:
        """Called with the checksum of a slice that was copied, or with the copy's error."""
        intake, source = leg.intake, leg.source
        copy = self._running.pop(source.endpoint)
        leg.is_copying = False
        if intake.state is State.ENDED:
            self._release(intake)
        elif isinstance(result, Exception):
            is_ours = str(result).startswith("local ")  # how a transport names our own memory
            way = "into the receiver" if is_ours else f"from the source at {source.endpoint.place}"
            self._fail(intake, Failure(Cause.COPY_FAILED, f"a copy {way} failed: {result}"))
        else:
            leg.copied_checksum += result
            if (seconds := self._fabric.now() - copy.started_at) > 0:
                source.best_bytes_per_s = max(source.best_bytes_per_s, copy.size_bytes / seconds)
            if leg.copies:
                source.waiting.append(leg)
            self._advance(intake)
        self._start_next_copy(source.endpoint)

    def _fail(self, intake: Intake, failure: Failure, is_known_to_a_source: bool = False) -> None:
        if intake.state is State.ENDED:
            return
        withdraw = messages.Withdraw(intake.handoff, failure)
        decline = messages.Decline(intake.ticket.id, failure)
        for leg in intake.legs:
            leg.source.connection.send(decline if intake.state is State.MEETING else withdraw)
            if leg.is_copying:
                self._running[leg.source.endpoint].stop()
            elif leg in leg.source.waiting:
                leg.source.waiting.remove(leg)
        # Source ranks normally pass a failure on to their siblings. A dead or stalled one cannot,
        # so we also tell the source ranks that we do not read from.
        if failure.cause in (Cause.PEER_LOST, Cause.TIMEOUT) and not is_known_to_a_source:
            linked = {leg.source.endpoint for leg in intake.legs}
            for endpoint in (each for each in intake.ticket.sources if each not in linked):
                self.sources.send(endpoint, decline)
        self._tracker.report_failed(intake.handoff, failure)
        self._end(intake)

    def _end(self, intake: Intake) -> None:
        intake.state = State.ENDED
        intake.payload = None  # Otherwise the cycle with its legs would keep this in memory.
        del self._intakes[intake.handoff]
        if intake.stop_waiting is not None:
            intake.stop_waiting()
        for leg in intake.legs:
            del leg.source.legs[intake.handoff]
        self._release(intake)

    def _release(self, intake: Intake) -> None:
        """Release the pages of a hand-off that has ended, once no copy is writing to them."""
        if not [leg for leg in intake.legs if leg.is_copying]:
            self._tracker.release(intake.handoff)
