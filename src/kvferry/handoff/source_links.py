"""A receiver's links to source ranks.

It dials them, compares layouts, has a transport chosen, renews leases, and closes the links that
are silent or no longer needed. The hand-offs on those links are `receiver.py`'s job.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from kvferry.handoff import messages
from kvferry.handoff.compatibility import check_compatible
from kvferry.handoff.fabric import Connection, Fabric
from kvferry.handoff.intake import SourceRank
from kvferry.handoff.messages import Profile
from kvferry.handoff.outcome import Cause, Failure, HandoffError, Link
from kvferry.handoff.ticket import Endpoint
from kvferry.memory.grid import Grid, make_grids
from kvferry.memory.route import Route, find_routes, shares_planes

RENEWALS_PER_LEASE = 4


class SourceLinks:
    """The source ranks that one receiving rank is connected to.

    `changed(source, None)` is called when a source's profile arrives or its transport is chosen,
    and `changed(source, failure)` when its link is dropped.
    """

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
        """For the source ranks that a ticket names: those that we read from, and what we read."""
        self._shared: dict[Endpoint, SourceRank] = {}
        """Links that the peer dialled to receive from us, which we can use to receive from it."""
        self._profile = profile
        self._grids = grids
        self._fabric = fabric
        self._timeout_s = timeout_s
        self._changed = changed

    @property
    def links(self) -> list[Link]:
        return [each.link for each in self.by_endpoint.values() if each.link and each.is_kept]

    @property
    def is_dialling(self) -> bool:
        """Whether some peer has not sent its profile yet. This may be read without the lock."""
        return not all(each.profile for each in self.by_connection.copy().values())

    def get(self, endpoint: Endpoint) -> SourceRank:
        """The source rank at an endpoint, which is dialled if there is no link to it yet."""
        if (source := self.by_endpoint.get(endpoint) or self._shared.get(endpoint)) is None:
            source = SourceRank(endpoint, self._fabric.dial(endpoint))
            source.connection.send(self._profile)
            source.unanswered_since = self._fabric.now()
            self.by_connection[source.connection] = source
        return self.by_endpoint.setdefault(endpoint, source)

    def send(self, endpoint: Endpoint, message: messages.ToSource) -> None:
        self.get(endpoint).connection.send(message)

    def meet(self, endpoint: Endpoint) -> Future[Link]:
        meeting: Future[Link] = Future()
        (source := self.get(endpoint)).meetings.append(meeting)
        self.advance(source)
        return meeting

    def find_routes(self, sources: Sequence[SourceRank]) -> dict[Endpoint, list[Route]] | None:
        """Decide which planes come from which of a ticket's source ranks.

        Returns None until all of them have sent their layouts. Raises `HandoffError` if they cannot
        supply our planes.
        """
        if mismatch := next((each.mismatch for each in sources if each.mismatch), None):
            raise HandoffError(mismatch.cause, mismatch.detail)
        if not all(each.profile for each in sources):
            return None
        if any(each.profile and each.profile.num_ranks != len(sources) for each in sources):
            raise HandoffError(Cause.BAD_TICKET, "the ticket does not name every source rank")
        endpoints = tuple(each.endpoint for each in sources)
        # Each receiving rank starts its search at a different source, which spreads the reads of
        # replicated heads.
        try:
            found = find_routes(self._grids, [each.grids for each in sources], self._profile.rank)
        except LookupError as error:
            raise HandoffError(Cause.MISMATCH, str(error)) from None
        self.routes[endpoints] = {
            at: some for at, some in zip(endpoints, found, strict=True) if some
        }
        return self.routes[endpoints]

    def advance(self, source: SourceRank) -> None:
        """Start to choose a transport if one is needed, or answer callers that wait in `meet`."""
        is_wanted = source.meetings or any(leg.routes for leg in source.legs.values())
        if source.link or source.mismatch:
            self._end_meetings(source, source.mismatch)
        elif source.profile and is_wanted and not source.is_choosing:
            source.is_choosing = True
            source.is_kept |= shares_planes(self._grids, source.grids)
            chosen = partial(self._chosen, source)
            self._fabric.choose_transport(source.connection, source.profile, chosen)

    def heard_profile(self, connection: Connection, profile: Profile) -> None:
        inbound = SourceRank(profile.endpoint, connection, is_kept=True)
        source = self.by_connection.setdefault(connection, inbound)
        if source.profile is not None:
            self.drop(source, Failure(Cause.CORRUPT, "the source sent its profile twice"))
            return
        source.profile, source.unanswered_since = profile, None
        try:
            source.grids = make_grids(profile.layouts)
            check_compatible(self._profile, profile)
        except HandoffError as error:
            source.mismatch = error.failure
        except ValueError as error:
            source.mismatch = Failure(Cause.MISMATCH, f"the source's layout: {error}")
        self._changed(source, None)
        self.advance(source)

    def share(self, connection: Connection) -> None:
        """Note that the peer will keep the link that it dialled, so that we need not dial back."""
        if source := self.by_connection.get(connection):
            self._shared[source.endpoint] = source

    def lost(self, connection: Connection, reason: str) -> None:
        if source := self.by_connection.get(connection):
            detail = f"the source at {source.endpoint.place} was lost: {reason}"
            self.drop(source, Failure(Cause.PEER_LOST, detail))

    def close(self) -> None:
        """Close every link, which fails every hand-off that is being received."""
        for source in list(self.by_connection.values()):
            self.drop(source, Failure(Cause.CANCELLED, "the receiver is shutting down"))

    def drop(self, source: SourceRank, failure: Failure) -> None:
        """Close the link to a source, and fail whatever still depends on it."""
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
        """Renew leases, and drop the links that have timed out or are not needed."""
        now = self._fabric.now()
        for source in list(self.by_endpoint.values()):
            due_since, is_used = source.unanswered_since, source.legs or source.meetings
            lease_s = (source.profile or self._profile).lease_s
            is_due = now - source.renewed_at >= min(lease_s, self._timeout_s) / RENEWALS_PER_LEASE
            # Two ranks that dial each other at once get two links. The rank with the greater `life`
            # closes the one that it dialled.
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
                source.unanswered_since = now if due_since is None else due_since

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
