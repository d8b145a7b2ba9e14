"""One hand-off at its receiver: what it is owed by each source rank, and what has landed."""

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
from kvferry.memory.grid import Grid, NoSuchPageError, Runs
from kvferry.memory.route import Route, Stretch
from kvferry.memory.spans import Ints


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
    has_grant: bool = False
    asked_at: float = 0.0
    started_at: float = 0.0
    payload: Payload | None = None


@dataclass(eq=False)
class Leg:
    """The part of a hand-off that one source rank gives."""

    intake: Intake
    source: SourceRank
    routes: Sequence[Route] = ()
    granted: int | None = None
    lease: int = 0
    unplanned: list[tuple[Route, int, int, Ints]] = field(default_factory=list)
    """From each grant, for each route: its first token, its end, and the source's pages."""
    copies: deque[Stretch] = field(default_factory=deque)
    is_copying: bool = False
    size_bytes: int = 0
    page_sums: list[memoryview] = field(default_factory=list)
    num_skipped: list[int] = field(default_factory=list)
    """For each grant and route: the source's sums, and how many of them precede what we read."""
    owed_checksum: int = 0
    num_owed: int = 0
    """How many of `page_sums` are in `owed_checksum`."""
    landed_checksum: int = 0
    is_committed: bool = False

    def has_landed(self, checksum: bool) -> bool:
        if self.unplanned or self.copies or self.is_copying:
            return False
        has_sums = not checksum or self.num_owed == len(self.num_skipped)
        return has_sums and self.granted == self.intake.ticket.num_tokens

    def accept(self, message: Grant | Checksums) -> None:
        """Pages are found by the position of their tokens, and all must be there."""
        start, total = self.granted or 0, self.intake.ticket.num_tokens
        try:
            self.page_sums += [memoryview(each).cast("I") for each in message.sums]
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
                # Sums are of whole pages. We read the rest of the first page, and only sum it.
                edges = Runs.of(route.ours.needed(total, start, end), route.theirs).first_tokens
                self.num_skipped[-1] = first = int(edges.searchsorted(parts[0].start, "right")) - 1
                if head := range(edges[first], parts[0].start):
                    self.copies.append(Stretch(route, head, None, *theirs))
        self.unplanned.clear()

    def next_slice(self, slice_bytes: int) -> tuple[list[Stretch], int]:
        """The next copies, and their size."""
        plan: list[Stretch] = []
        size_bytes = 0
        while self.copies:
            more = len(self.copies[0].tokens) * self.copies[0].route.token_bytes
            if plan and size_bytes + more > slice_bytes:
                break
            plan.append(self.copies.popleft())
            size_bytes += more
        return plan, size_bytes

    def add_up(self) -> None:
        """Add the source's sums for what is planned. Call it while the copy runs."""
        while self.num_owed < min(len(self.page_sums), len(self.num_skipped)):
            self.owed_checksum += sum(
                self.page_sums[self.num_owed][self.num_skipped[self.num_owed] :]
            )
            self.num_owed += 1

    def verify(self) -> None:
        if (self.owed_checksum - self.landed_checksum) & MASK:
            detail = f"the checksum of the KV from {self._place} does not agree"
            raise HandoffError(Cause.CORRUPT, detail)

    @property
    def _place(self) -> str:
        return f"the source at {self.source.endpoint.place}"


def _first_page(route: Route, start: int) -> int:
    return 0 if route.theirs.is_state else start // route.theirs.rows_per_page
