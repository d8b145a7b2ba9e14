"""One hand-off at its receiver: what it is owed by each source rank, and what has landed."""

import enum
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvferry.handoff.fabric import Connection, Stop, Words
from kvferry.handoff.messages import Grant, Profile
from kvferry.handoff.outcome import Cause, Failure, HandoffError, HandoffId, Link, Payload
from kvferry.handoff.routes import Route
from kvferry.handoff.ticket import Endpoint, Ticket
from kvferry.memory import Device
from kvferry.memory.checksum import MASK
from kvferry.memory.grid import Grid, NoSuchPageError, Runs
from kvferry.memory.spans import Ints, Rows
from kvferry.transport.transfer import Copy


class State(enum.Enum):
    """In this order, except that any state can end at once in a failure."""

    MEETING = enum.auto()
    """Waits for every source rank's layout, to know which of them have our planes."""
    CLAIMED = enum.auto()
    """Waits for pages from the engine, for their event, and for a transport to each source."""
    COPYING = enum.auto()
    CONFIRMING = enum.auto()
    """All has landed and is verified. Waits for `Commit` from each source."""
    ENDED = enum.auto()


@dataclass(eq=False)
class SourceRank:
    """The other end of a link as the receiver sees it, and the hand-offs that depend on it."""

    endpoint: Endpoint
    connection: Connection
    profile: Profile | None = None
    grids: Sequence[Grid] = ()
    mismatch: Failure | None = None
    is_kept: bool = False
    """If not, the link is closed as soon as nothing waits on it."""
    is_choosing: bool = False
    link: Link | None = None
    meetings: list[Future[Link]] = field(default_factory=list)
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
    state: State = State.MEETING
    pages: list[Ints] | None = None
    start: int = 0
    stop_waiting: Stop | None = None
    is_writable: bool = False
    """Whether the engine has given its pages, and their event has ended."""
    started_at: float = 0.0
    payload: Payload | None = None


class _Granted(NamedTuple):
    route: Route
    start: int
    end: int
    pages: Ints
    sums: Words | None


@dataclass(eq=False)
class Leg:
    """The part of a hand-off that one source rank gives."""

    intake: Intake
    source: SourceRank
    routes: Sequence[Route] = ()
    granted: int | None = None
    lease: int = 0
    unplanned: list[_Granted] = field(default_factory=list)
    copies: deque[Copy] = field(default_factory=deque)
    is_copying: bool = False
    size_bytes: int = 0
    owed_checksum: int = 0
    landed_checksum: int = 0
    is_committed: bool = False

    @property
    def has_landed(self) -> bool:
        is_granted = self.granted == self.intake.ticket.num_tokens
        return is_granted and not (self.unplanned or self.copies or self.is_copying)

    def accept(self, grant: Grant, checksum: bool) -> None:
        """Check a grant. Pages are found by token position, and all must be there."""
        start, total, place = self.granted or 0, self.intake.ticket.num_tokens, self._place
        if checksum and grant.sums is None:
            raise HandoffError(
                Cause.MISMATCH, f"checksum is on at the receiver, but off at {place}"
            )
        try:
            if not self.routes or not start <= grant.end <= total:
                raise ValueError(f"it is for tokens {start} to {grant.end} of {total}")
            for index, route in enumerate(self.routes if start < grant.end else ()):
                pages = np.frombuffer(grant.pages[index], "<i8")
                parts = route.ours.needed(total, start, grant.end)
                route.theirs.check_pages(pages, parts, route.theirs.page_span(start, total).start)
                sums = np.frombuffer((grant.sums or ())[index], "<u4") if checksum else None
                self.unplanned.append(_Granted(route, start, grant.end, pages, sums))
        except (ValueError, IndexError, NoSuchPageError) as error:
            raise HandoffError(Cause.CORRUPT, f"the grant from {place} is wrong: {error}") from None
        self.granted, self.lease = grant.end, grant.lease
        self.intake.payload = grant.payload or self.intake.payload

    def plan(self, device: Device, slice_bytes: int) -> None:
        """Turn the grants so far into copies of the tokens that we lack."""
        intake, total = self.intake, self.intake.ticket.num_tokens
        assert intake.pages is not None
        assert self.source.profile is not None
        their_device = self.source.profile.device
        for granted in self.unplanned:
            route, start, end, _, sums = granted
            if not (parts := route.ours.needed(total, max(start, intake.start), end)):
                continue
            runs = Runs.of(parts, route.ours, route.theirs)
            ours = route.ours.rows(route.our_planes, runs, intake.pages[route.our_group])
            copy = Copy(device, ours, their_device, _their_rows(granted, runs))
            self.size_bytes += ours.size_bytes
            self.copies += copy.parts(slice_bytes) if ours.size_bytes > slice_bytes else [copy]
            if sums is not None and start < intake.start:
                # Sums are of whole pages. We read the rest of the first page, and only sum it.
                edges = Runs.of(route.ours.needed(total, start, end), route.theirs).first_tokens
                first = int(edges.searchsorted(parts[0].start, "right")) - 1
                sums = sums[first:]
                if head := range(edges[first], parts[0].start):
                    theirs = _their_rows(granted, Runs.of([head], route.theirs))
                    self.copies += Copy(device, None, their_device, theirs).parts(slice_bytes)
            self.owed_checksum += 0 if sums is None else sum(sums.tolist())
        self.unplanned.clear()

    def next_slice(self, slice_bytes: int) -> list[Copy]:
        plan = [self.copies.popleft()]
        while self.copies and _size_bytes(plan) + self.copies[0].remote.size_bytes <= slice_bytes:
            plan.append(self.copies.popleft())
        return plan

    def verify(self) -> None:
        if (self.owed_checksum - self.landed_checksum) & MASK:
            detail = f"the checksum of the KV from {self._place} does not agree"
            raise HandoffError(Cause.CORRUPT, detail)

    @property
    def _place(self) -> str:
        return f"the source at {self.source.endpoint.place}"


def _their_rows(granted: _Granted, runs: Runs) -> Rows:
    route, first_page = granted.route, granted.start // granted.route.theirs.layout.tokens_per_page
    return route.theirs.rows(route.their_planes, runs, granted.pages, first_page)


def _size_bytes(plan: Sequence[Copy]) -> int:
    return sum(copy.remote.size_bytes for copy in plan)
