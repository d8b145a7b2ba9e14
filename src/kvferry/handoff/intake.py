"""A receiver's state. An `Intake` is one hand-off, with a `Leg` for each `SourceRank` it reads."""

import enum
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from kvferry.handoff.fabric import Connection, Stop
from kvferry.handoff.messages import Checksums, Grant, Profile
from kvferry.handoff.outcome import Cause, Failure, HandoffError, HandoffId, Link, Payload
from kvferry.handoff.ticket import Endpoint, Ticket
from kvferry.memory.checksum import MASK
from kvferry.memory.grid import Grid, NoSuchPageError, TokenRuns
from kvferry.memory.route import Route, Stretch
from kvferry.memory.spans import Ints


class State(enum.Enum):
    """An intake goes through these in order, except that a failure leads straight to `ENDED`."""

    MEETING = enum.auto()
    """Waits for every source rank's layout, to learn which of them have our planes."""
    CLAIMED = enum.auto()
    """Waits for `receive`, for its `after` event, and for a transport to each source."""
    COPYING = enum.auto()
    """Waits for grants, and for their copies."""
    CONFIRMING = enum.auto()
    """Everything is copied and verified. Waits for `Commit` from each source."""
    ENDED = enum.auto()


@dataclass(eq=False)
class SourceRank:
    """A source rank at the other end of a link, and the hand-offs that depend on it."""

    endpoint: Endpoint
    connection: Connection
    profile: Profile | None = None
    grids: Sequence[Grid] = ()
    mismatch: Failure | None = None
    """Why we cannot receive from this rank, if its model or layout does not fit ours."""
    is_kept: bool = False
    """Whether the link stays open when idle. One dialled only to learn a layout is closed."""
    is_choosing: bool = False
    """Whether the choice of a transport has begun. `link` is its result."""
    link: Link | None = None
    meetings: list[Future[Link]] = field(default_factory=list)
    """The callers of `Transceiver.meet` that wait for `link`."""
    best_bytes_per_s: float = 0.0
    """The speed of the fastest copy so far, from which the size of a slice is chosen. The speed in
    `link` will not do, because the trial copy is too short to measure a GPU."""
    legs: "dict[int, Leg]" = field(default_factory=dict)
    waiting: "deque[Leg]" = field(default_factory=deque)
    """Legs with something to copy. They alternate, so a long prompt does not block short ones."""
    renewed_at: float = 0.0
    unanswered_since: float | None = None
    """When we sent the oldest profile or `Renew` that this rank has not answered, if any."""


@dataclass(eq=False)
class Intake:
    """One hand-off at one receiving rank, from `expect` until it ends."""

    handoff: HandoffId
    ticket: Ticket
    legs: "list[Leg]" = field(default_factory=list)
    state: State = State.MEETING
    pages: list[Ints] | None = None
    """Our pages for each grid. None until the engine calls `receive`."""
    start: int = 0
    stop_waiting: Stop | None = None
    """Cancels the wait for the `after` event."""
    is_writable: bool = False
    """Whether the engine has called `receive`, and its `after` event has ended."""
    has_grant: bool = False
    receive_called_at: float = 0.0
    started_at: float = 0.0
    payload: Payload | None = None


@dataclass(eq=False)
class Leg:
    """The part of a hand-off that comes from one source rank."""

    intake: Intake
    source: SourceRank
    routes: Sequence[Route] = ()
    granted: int | None = None
    """How many tokens the source has granted. None before its first grant."""
    lease: int = 0
    """The number that the source shows in shared memory while it keeps the pages, or 0."""
    unplanned: list[tuple[Route, int, int, Ints]] = field(default_factory=list)
    """Grants not yet turned into copies, as (route, first token, end, the source's pages)."""
    copies: deque[Stretch] = field(default_factory=deque)
    is_copying: bool = False
    size_bytes: int = 0
    page_checksums: list[memoryview] = field(default_factory=list)
    """For each grant and route, the source's checksum of each page."""
    num_skipped: list[int] = field(default_factory=list)
    """For each grant and route, how many of those pages we do not read, as we have their tokens."""
    expected_checksum: int = 0
    num_added: int = 0
    """How many entries of `page_checksums` have been added to `expected_checksum`."""
    copied_checksum: int = 0
    is_committed: bool = False

    def is_copied(self, checksum: bool) -> bool:
        """Whether every token is copied and, if `checksum` is on, the source's checksums are in."""
        if self.unplanned or self.copies or self.is_copying:
            return False
        has_checksums = not checksum or self.num_added == len(self.num_skipped)
        return has_checksums and self.granted == self.intake.ticket.num_tokens

    def accept(self, message: Grant | Checksums) -> None:
        """Record a grant or its checksums. Raises `HandoffError` if a grant lacks any page."""
        start, total = self.granted or 0, self.intake.ticket.num_tokens
        try:
            self.page_checksums += [memoryview(each).cast("I") for each in message.sums]
            if isinstance(message, Checksums):
                return
            if not self.routes or not start <= message.end <= total:
                raise ValueError(f"it is for tokens {start} to {message.end} of {total}")
            for route, packed in zip(self.routes, message.pages, strict=True):
                pages, parts = (
                    np.frombuffer(packed, np.int64),
                    route.ours.needed(total, start, message.end),
                )
                route.theirs.check_pages(pages, parts, _first_page(route, start))
                self.unplanned.append((route, start, message.end, pages))
        except (ValueError, TypeError, NoSuchPageError) as error:
            detail = f"the grant from {self._place} is wrong: {error}"
            raise HandoffError(Cause.CORRUPT, detail) from None
        self.granted, self.lease = message.end, message.lease
        self.intake.payload = message.payload or self.intake.payload

    def plan(self, slice_bytes: int, checksum: bool) -> None:
        """Turn the grants so far into copies of the tokens that we lack."""
        intake, total = self.intake, self.intake.ticket.num_tokens
        assert intake.pages is not None
        for route, start, end, pages in self.unplanned:
            theirs, step = (pages, _first_page(route, start)), slice_bytes // route.token_bytes or 1
            ours = intake.pages[route.our_grid]
            parts = route.ours.needed(total, start, end, intake.start)
            for part in parts:
                self.size_bytes += len(part) * route.token_bytes
                for first in range(0, len(part), step):
                    self.copies.append(Stretch(route, part[first : first + step], ours, *theirs))
            self.num_skipped.append(0 if parts else len(pages) + 1)
            if parts and checksum and start < intake.start:
                # The source's checksums cover whole pages, but our first token may lie inside one.
                # Read the start of that page too, for its checksum alone, and write it nowhere.
                granted = route.ours.needed(total, start, end)
                edges = TokenRuns.of(granted, route.theirs).first_tokens
                self.num_skipped[-1] = first = int(edges.searchsorted(parts[0].start, "right")) - 1
                if head := range(edges[first], parts[0].start):
                    self.copies.append(Stretch(route, head, None, *theirs))
        self.unplanned.clear()

    def next_slice(self, slice_bytes: int) -> tuple[list[Stretch], int]:
        """Remove about `slice_bytes` of copies from the queue, and return them with their size."""
        plan: list[Stretch] = []
        size_bytes = 0
        while self.copies:
            more = len(self.copies[0].tokens) * self.copies[0].route.token_bytes
            if plan and size_bytes + more > slice_bytes:
                break
            plan.append(self.copies.popleft())
            size_bytes += more
        return plan, size_bytes

    def add_source_checksums(self) -> None:
        """Add up the source's checksums of the planned pages.

        This is called while the copy runs, so that little is left to do when it ends.
        """
        while self.num_added < min(len(self.page_checksums), len(self.num_skipped)):
            self.expected_checksum += sum(
                self.page_checksums[self.num_added][self.num_skipped[self.num_added] :]
            )
            self.num_added += 1

    def verify(self) -> None:
        if (self.expected_checksum - self.copied_checksum) & MASK:
            detail = f"the checksum of the KV from {self._place} does not agree"
            raise HandoffError(Cause.CORRUPT, detail)

    @property
    def _place(self) -> str:
        return f"the source at {self.source.endpoint.place}"


def _first_page(route: Route, start: int) -> int:
    """The index, within the sequence, of the source's page that holds token `start`."""
    return 0 if route.theirs.is_state else start // route.theirs.rows_per_page
