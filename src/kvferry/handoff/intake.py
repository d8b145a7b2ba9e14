"""One hand-off at its receiver: what it is owed by each source rank, and what has landed."""

import enum
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvferry.handoff.fabric import Outbound
from kvferry.handoff.messages import Grant, Planes, Profile, Want
from kvferry.handoff.outcome import Cause, HandoffError, HandoffId, Link, Payload
from kvferry.handoff.routes import Route
from kvferry.handoff.rows import Grid, Runs
from kvferry.handoff.ticket import Endpoint, Ticket
from kvferry.memory import Device, Event
from kvferry.memory.checksum import MASK
from kvferry.memory.spans import Ints, Rows
from kvferry.transport.transfer import Copy


class State(enum.Enum):
    """In this order, except that any state can end at once in a failure."""

    CLAIMED = enum.auto()
    """Waits for pages from the engine, and for a link to every source rank."""
    COPYING = enum.auto()
    CONFIRMING = enum.auto()
    """All has landed and is verified. Waits for `Commit` from every source rank."""
    ENDED = enum.auto()


@dataclass(eq=False)
class SourceRank:
    """One connection to a source, and the hand-offs that depend on it."""

    endpoint: Endpoint
    connection: Outbound
    profile: Profile | None = None
    grids: Sequence[Grid] = ()
    wants_link: bool = False
    link: Link | None = None
    best_bytes_per_s: float = 0.0
    """The link's trial copy is too short to show what a GPU can do."""
    legs: "dict[int, Leg]" = field(default_factory=dict)
    waiting: "deque[Leg]" = field(default_factory=deque)
    """Legs with something to copy. They take turns, so a long prompt delays no short one."""
    renewed_at: float = 0.0
    answer_due_since: float | None = None


@dataclass(eq=False)
class Intake:
    handoff: HandoffId
    ticket: Ticket
    legs: "list[Leg]" = field(default_factory=list)
    state: State = State.CLAIMED
    pages: list[Ints] | None = None
    start: int = 0
    after: Event | None = None
    started_at: float = 0.0
    payload: Payload | None = None


@dataclass(eq=False)
class Leg:
    """The part of a hand-off that one source rank gives."""

    intake: Intake
    source: SourceRank
    routes: Sequence[Route] = ()
    granted: int = 0
    copies: deque[Copy] = field(default_factory=deque)
    is_copying: bool = False
    size_bytes: int = 0
    owed_checksum: int | None = 0
    landed_checksum: int = 0
    is_committed: bool = False
    _our_sides: dict[tuple[Route, range], tuple[Runs, Rows]] = field(default_factory=dict)

    @property
    def has_landed(self) -> bool:
        return self.granted == self.intake.ticket.num_tokens and not (
            self.copies or self.is_copying
        )

    def want(self, routes: Sequence[Route]) -> Want:
        intake = self.intake
        self.routes = routes
        self.granted = intake.start if routes else intake.ticket.num_tokens
        planes = (Planes(r.their_group, r.their_planes.astype("<u4").tobytes()) for r in routes)
        return Want(intake.handoff, intake.start, tuple(planes))

    def prepare(self) -> None:
        """While the source answers, work out our side of the likeliest grant: all that is left."""
        total = self.intake.ticket.num_tokens
        for route in self.routes:
            for part in route.ours.needed(total, self.granted, total):
                self._our_sides[route, part] = self._our_side(route, part)

    def _our_side(self, route: Route, part: range) -> tuple[Runs, Rows]:
        assert self.intake.pages is not None
        runs = Runs.of(part, route.ours, route.theirs)
        return runs, route.ours.rows(route.our_planes, runs, self.intake.pages[route.our_group])

    def accept(self, grant: Grant, device: Device, slice_bytes: int) -> None:
        """Turn a grant into copies. Pages are found by token position, and all must be there."""
        intake, start, total = self.intake, self.granted, self.intake.ticket.num_tokens
        if intake.state is not State.COPYING or not start < grant.end <= total:
            raise HandoffError(Cause.CORRUPT, f"the source granted tokens {start} to {grant.end}")
        assert self.source.profile is not None
        for route in self.routes:
            parts = route.ours.needed(total, start, grant.end)
            first_page = route.theirs.page_span(start, grant.end).start
            try:
                pages = np.frombuffer(grant.pages[route.their_group], "<i4").astype(np.int64)
                route.theirs.check_pages(pages, parts, first_page)
            except (ValueError, IndexError) as error:
                raise HandoffError(Cause.CORRUPT, f"the source's grant is short: {error}") from None
            for part in parts:
                prepared = self._our_sides.pop((route, part), None)
                runs, ours = prepared or self._our_side(route, part)
                theirs = route.theirs.rows(route.their_planes, runs, pages, first_page)
                self.size_bytes += ours.size_bytes
                for local, remote in zip(
                    ours.parts(slice_bytes), theirs.parts(slice_bytes), strict=True
                ):
                    self.copies.append(Copy(device, local, self.source.profile.device, remote))
        self.granted = grant.end
        if grant.checksum is None or self.owed_checksum is None:
            self.owed_checksum = None
        else:
            self.owed_checksum += grant.checksum

    def next_slice(self, slice_bytes: int) -> list[Copy]:
        plan = [self.copies.popleft()]
        room = slice_bytes - plan[0].local.size_bytes
        while self.copies and (room := room - self.copies[0].local.size_bytes) >= 0:
            plan.append(self.copies.popleft())
        return plan

    def verify(self) -> None:
        place = self.source.endpoint.place
        if self.owed_checksum is None:
            raise HandoffError(Cause.MISMATCH, f"checksum is on here, but off at {place}")
        if (self.owed_checksum - self.landed_checksum) & MASK:
            raise HandoffError(Cause.CORRUPT, f"the checksum of the KV from {place} does not agree")
