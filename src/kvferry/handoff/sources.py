"""A receiver's links to source ranks: it meets them, renews leases, and closes those not needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from kvferry.handoff import messages
from kvferry.handoff.compare import compare
from kvferry.handoff.fabric import Connection, Fabric
from kvferry.handoff.intake import SourceRank
from kvferry.handoff.messages import Profile
from kvferry.handoff.outcome import Cause, Failure, HandoffError, Link
from kvferry.handoff.ticket import Endpoint
from kvferry.memory.grid import Grid, make_grids
from kvferry.memory.route import Route, find_routes, shares_planes

RENEWALS_PER_LEASE = 4


class Sources:
    """`changed` is told of a source that has been met or linked, or with a failure, lost."""

    def __init__(
        self,
        profile: Profile,
        grids: Sequence[Grid],
        fabric: Fabric,
        timeout_s: float,
        changed: Callable[[SourceRank, Failure | None], None],
    ) -> None:
        self.by_connection: dict[Connection, SourceRank] = {}
        self.by_endpoint: dict[Endpoint, SourceRank] = {}
        self.routes: dict[tuple[Endpoint, ...], dict[Endpoint, list[Route]]] = {}
        """For the source ranks of a ticket, those that we read from and what we read."""
        self._shared: dict[Endpoint, SourceRank] = {}
        self._profile = profile
        self._grids = grids
        self._fabric = fabric
        self._timeout_s = timeout_s
        self._changed = changed

    def get(self, endpoint: Endpoint) -> SourceRank:
        if (source := self.by_endpoint.get(endpoint) or self._shared.get(endpoint)) is None:
            source = SourceRank(endpoint, self._fabric.dial(endpoint))
            source.connection.send(self._profile)
            source.answer_due_since = self._fabric.now()
            self.by_connection[source.connection] = source
        return self.by_endpoint.setdefault(endpoint, source)

    def meet(self, endpoint: Endpoint) -> Future[Link]:
        meeting: Future[Link] = Future()
        (source := self.get(endpoint)).meetings.append(meeting)
        self.advance(source)
        return meeting

    def find_routes(self, sources: Sequence[SourceRank]) -> dict[Endpoint, list[Route]] | None:
        """None until every one of a ticket's source ranks has given its layout."""
        if mismatch := next((each.mismatch for each in sources if each.mismatch), None):
            raise HandoffError(mismatch.cause, mismatch.detail)
        if not all(each.profile for each in sources):
            return None
        if any(each.profile and each.profile.num_ranks != len(sources) for each in sources):
            raise HandoffError(Cause.BAD_TICKET, "the ticket does not name every source rank")
        endpoints = tuple(each.endpoint for each in sources)
        try:  # where heads are replicated, receiving ranks start their search at different sources
            found = find_routes(self._grids, [each.grids for each in sources], self._profile.rank)
        except LookupError as error:
            raise HandoffError(Cause.MISMATCH, str(error)) from None
        self.routes[endpoints] = {
            at: some for at, some in zip(endpoints, found, strict=True) if some
        }
        return self.routes[endpoints]

    def advance(self, source: SourceRank) -> None:
        """Choose a transport if somebody needs one, and tell those who wait to `meet`."""
        is_wanted = source.meetings or any(leg.routes for leg in source.legs.values())
        if source.link or source.mismatch:
            self._end_meetings(source, source.mismatch)
        elif source.profile and is_wanted and not source.is_choosing:
            source.is_choosing = True
            source.is_kept |= shares_planes(self._grids, source.grids)
            chosen = partial(self._chosen, source)
            self._fabric.choose_transport(source.connection, source.profile, chosen)

    def introduced(self, connection: Connection, profile: Profile) -> None:
        inbound = SourceRank(profile.endpoint, connection, is_kept=True)
        source = self.by_connection.setdefault(connection, inbound)
        if source.profile is not None:
            self.drop(source, Failure(Cause.CORRUPT, "the source sent its profile twice"))
            return
        source.profile, source.answer_due_since = profile, None
        try:
            source.grids = make_grids(profile.layouts)
            compare(self._profile, profile)
        except HandoffError as error:
            source.mismatch = error.failure
        except ValueError as error:
            source.mismatch = Failure(Cause.MISMATCH, f"the source's layout: {error}")
        self._changed(source, None)
        self.advance(source)

    def share(self, connection: Connection) -> None:
        """The peer will keep the link that it dialled, so it can serve our direction too."""
        if source := self.by_connection.get(connection):
            self._shared[source.endpoint] = source

    def drop(self, source: SourceRank, failure: Failure) -> None:
        if self.by_connection.pop(source.connection, None) is None:
            return
        if self._shared.get(source.endpoint) is source:
            del self._shared[source.endpoint]
        self._end_meetings(source, failure)
        self._changed(source, failure)
        if self.by_endpoint.get(source.endpoint) is source:
            del self.by_endpoint[source.endpoint]
            self.routes = {
                to: ways for to, ways in self.routes.items() if source.endpoint not in ways
            }
        source.connection.close(failure.detail)

    def tick(self) -> None:
        now = self._fabric.now()
        for source in list(self.by_endpoint.values()):
            due_since, is_used = source.answer_due_since, source.legs or source.meetings
            lease_s = (source.profile or self._profile).lease_s
            is_due = now - source.renewed_at >= min(lease_s, self._timeout_s) / RENEWALS_PER_LEASE
            # If two ranks dial each other at once, the one with the greater life hangs up.
            is_spare = self._shared.get(source.endpoint, source) is not source
            is_spare = is_spare and self._profile.endpoint.life > source.endpoint.life
            if due_since is not None and now - due_since > self._timeout_s:
                detail = f"{source.endpoint.place} has not answered for {self._timeout_s:g} s"
                self.drop(source, Failure(Cause.TIMEOUT, f"the source at {detail}"))
            elif source.profile and not is_used and (is_spare or not source.is_kept):
                self.drop(source, Failure(Cause.CANCELLED, "the link is not needed"))
            elif is_due and is_used:
                source.connection.send(messages.Renew())
                source.renewed_at = now
                source.answer_due_since = now if due_since is None else due_since

    def _chosen(self, source: SourceRank, link: Link | Failure) -> None:
        if isinstance(link, Failure):
            self.drop(source, link)
        elif source.connection in self.by_connection:
            source.link, source.best_bytes_per_s = link, link.bytes_per_s
            if source.is_kept:
                source.connection.send(messages.Linked(link))
            self.advance(source)
            self._changed(source, None)

    def _end_meetings(self, source: SourceRank, failure: Failure | None) -> None:
        while source.meetings:
            if failure is not None:
                source.meetings.pop().set_exception(HandoffError(failure.cause, failure.detail))
            else:
                assert source.link is not None
                source.meetings.pop().set_result(source.link)
