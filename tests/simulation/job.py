"""One ticket's story across all its ranks, and what must be true of it at the end."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from kvferry.handoff import Cause, Failure, Prompt, Receipt, issue_ticket
from kvferry.handoff.messages import Abort, Claim, Commit, Done, Withdraw
from kvferry.handoff.ticket import Ticket
from tests.simulation.fabric import TICK_S
from tests.simulation.node import KEY
from tests.simulation.rank import MODEL_ID, Rank

PROMPT_S = 0.5
"""A few messages and a tick. It is far less than a lease, in the seeds that are held to it."""
REPEAT_S = 1.0
"""The longest that a source rank waits before it repeats a datagram."""


@dataclass(eq=False)
class Part:
    """A job at one rank."""

    job: "Job"
    rank: Rank
    is_source: bool
    handoff: int | None = None
    tables: list = field(default_factory=list)
    began_at: float = inf
    ended_at: float = inf
    outcome: Receipt | Failure | None = None
    is_released: bool = False
    is_cancelled: bool = False
    claimed: set = field(default_factory=set)
    """For a receiver, the fabrics that it has sent a claim to."""
    pinned: set = field(default_factory=set)
    """Those of them that have heard it."""
    done_at: float = inf
    committed: set = field(default_factory=set)
    """Those of them whose `Commit` it heard in time."""
    has_withdrawn: bool = False
    is_aborted: bool = False
    """Whether it had its failure from a source."""

    def __str__(self):
        return f"{self.rank.shard.name} ({'succeeded' if self.has_succeeded else self.outcome})"

    @property
    def has_failed(self):
        return isinstance(self.outcome, Failure)

    @property
    def has_succeeded(self):
        return isinstance(self.outcome, Receipt)


class Job:
    def __init__(self, clock, sources, receivers, kv, num_common, start, payload):
        self.kv, self.num_common, self.start, self.payload = kv, num_common, start, payload
        self.prompt = Prompt(range(len(kv)))
        self.ticket = issue_ticket(KEY, MODEL_ID, self.prompt, [s.core.endpoint for s in sources])
        self.id = Ticket.open(self.ticket, KEY).id
        self.sources = [Part(self, rank, True) for rank in sources]
        self.receivers = [Part(self, rank, False) for rank in receivers]
        self.parts = self.sources + self.receivers
        self.is_judged = False
        self._clock = clock
        self._doomed_at = inf
        self._must_fail = False
        self._is_excused = not all(part.rank.process.is_alive for part in self.parts)
        """Whether the news of a failure may have to wait for a lease to end."""
        self._has_lost_news = False
        self._conferring = set()
        self.prepared = set()
        self._origins = {}
        """For each failure, the source rank that first told of it."""

    def __str__(self):
        return "; ".join(map(str, self.parts))

    @property
    def is_over(self):
        return all(part.is_released or not part.rank.process.is_alive for part in self.parts)

    def note_message(self, kind, part, source, message):
        """A message between a receiving rank and the fabric of a source rank."""
        if isinstance(message, Claim):
            (part.claimed if kind == "sent" else part.pinned).add(source)
        elif isinstance(message, Done):
            part.done_at = min(part.done_at, self._clock.now)
        elif isinstance(message, Withdraw):
            part.has_withdrawn = True
        elif isinstance(message, Commit) and kind == "heard" and not part.has_withdrawn:
            part.committed.add(source)
        elif isinstance(message, Abort) and kind == "sent":
            self._origins.setdefault(message.failure, source)
        elif isinstance(message, Abort):
            part.is_aborted |= not part.has_withdrawn

    def note_datagram(self, kind, sender, standing):
        self._has_lost_news |= kind == "lost" and standing.failure is not None
        if not standing.has_ended:
            self._conferring.add(sender)
        if standing.is_prepared:
            self.prepared.add(sender)
        if standing.failure is not None:
            self._origins.setdefault(standing.failure, sender)

    def note_cancel(self, part):
        part.is_cancelled = True
        # A receiver that has said it is done can only send word, and the last `Done` may outrun it.
        if part.done_at == inf:
            self._must_fail |= any(each.done_at == inf for each in self.receivers)
        self.note_decline()

    def note_decline(self):
        self._doomed_at = min(self._doomed_at, self._clock.now)

    def note_loss(self, dead=None):
        """A link is cut, or a rank dies. Only a link that carries a claim makes that known."""
        is_claimed = all(part.claimed and part.claimed == part.pinned for part in self.receivers)
        is_copying = is_claimed and all(part.done_at == inf for part in self.receivers)
        is_linked = dead is None or any(
            dead is part.rank or dead.fabric in part.pinned for part in self.receivers
        )
        self._is_excused |= not (is_copying and is_linked) or self._failed_at() < inf
        if dead is not None and any(part.rank is dead for part in self.parts):
            self.note_decline()

    def check_agreement(self):
        """Ranks may disagree only once every receiving rank holds the right KV, and has said so."""
        gaps = Counter()
        if any(part.has_succeeded for part in self.parts):
            assert all(part.done_at < inf for part in self.receivers), (
                f"a rank succeeded though a receiver was never done: {self}"
            )
        if any(part.has_succeeded for part in self.receivers):
            assert not self._must_fail, f"a hand-off outlived a cancel: {self}"
            for part in (part for part in self.parts if part.has_failed):
                gap = self._gap_at_source(part) if part.is_source else self._gap_at_receiver(part)
                assert gap, f"the ranks disagree outside the known gaps, at {part}: {self}"
                gaps[gap] += 1
        return gaps

    def check_promptness(self):
        """Returns whether there was a failure whose spread could be timed."""
        if self._is_excused or self._failed_at() == inf:
            return False
        living = [part for part in self.parts if part.rank.process.is_alive]
        deadline = max([self._failed_at(), *(part.began_at for part in living)]) + PROMPT_S
        if self._has_lost_news:
            # A source rank asks the others again only once it knows that they must confer.
            deadline += 2 * (REPEAT_S + TICK_S)
            living = [p for p in living if not p.is_source or p.rank.fabric in self._conferring]
        may_commit = all(part.done_at <= deadline for part in self.receivers)
        for part in living:
            is_in_time = part.ended_at <= deadline or (may_commit and part.has_succeeded)
            assert is_in_time, f"a failure was slow to reach {part}: {self}"
        return True

    def _failed_at(self):
        return min([self._doomed_at, *(part.ended_at for part in self.parts if part.has_failed)])

    def _is_stranded(self, failure):
        """Whether it began at a prepared source rank that never heard the same of all others."""
        return self._origins.get(failure) in self.prepared and "no datagram" in failure.detail

    def _gap_at_receiver(self, part):
        if part.committed == part.claimed:
            return None
        if part.is_aborted:
            return "gap_between_sources" if self._is_stranded(part.outcome) else None
        if part.is_cancelled and part.outcome.detail == "the receiver cancelled":
            return "gap_cancel_after_done"
        if any(
            part.outcome.cause in (Cause.PEER_LOST, Cause.TIMEOUT)
            and f"source at {source.endpoint.place}" in part.outcome.detail
            for source in part.claimed - part.committed
        ):
            return "gap_commit_not_heard"
        return None

    def _gap_at_source(self, part):
        if self._is_stranded(part.outcome):
            return "gap_between_sources"
        [receiver, *others] = self.receivers
        if not others and part.rank.fabric in receiver.claimed - receiver.committed:
            return "gap_lease_seen"
        return None
