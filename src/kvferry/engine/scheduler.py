"""Continuous batching over the cache manager and the transceiver. No I/O, threads or torch.

Why nothing waits for ever:

- A context-only request reserves all its pages before it has a ticket and is never preempted, so
  a receiver only ever waits for work that needs nothing more.
- A generation-init request holds nothing until it fits whole.
- Preemption takes the youngest, and any one request fits the cache alone, so the oldest finishes.
- A waiting request is overtaken freely while older ones have the room that it needs. Once it has
  waited for `patience_s`, it takes that room back from younger ones.
"""

import itertools
import logging
import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter

from msgspec import Struct

from kvferry.cache import CacheStats, KVCacheManager, SequenceState
from kvferry.engine.batch import Batch
from kvferry.engine.choice import TRANSITIONS, Choice, State, new_sequence
from kvferry.engine.holds import HandoffTotals, Holds, read_payload
from kvferry.engine.limits import SchedulerConfig, check
from kvferry.engine.request import (
    Failed,
    Issued,
    Order,
    Output,
    QueueFullError,
    Request,
    RequestId,
)
from kvferry.engine.step import Result, Sample, Step
from kvferry.handoff import Failure, Receipt
from kvferry.handoff.core import HandoffCore
from kvferry.memory import Event

logger = logging.getLogger(__name__)

_SENIORITY = attrgetter("seniority")
# Bounds the failed admissions in one step, however long the queue is.
_MAX_FAILURES = 16
_NOT_FINITE = (
    "the model gave NaN or infinite numbers: its weights may be damaged, or its activations may "
    "overflow this --dtype"
)


class SchedulerStats(Struct, frozen=True, kw_only=True):
    requests: int
    waiting: int
    preemptions: int
    open_handoffs: int
    quarantined_handoffs: int
    handoffs: HandoffTotals
    cache: CacheStats
    capacity_tokens: int
    max_request_tokens: int


class Scheduler:
    """Call `schedule`, run the step, then `complete` or `abort`.

    A second step may be scheduled while the first runs, so that the device never waits for the
    host. Steps complete in order, and while two are in flight only `add` may come between.

    `fence` returns an event that ends once all the device work so far has.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: KVCacheManager,
        transceiver: HandoffCore,
        clock: Callable[[], float],
        fence: Callable[[], Event | None],
    ) -> None:
        self.config = config
        self.cache = cache
        self._clock = clock
        self._outputs: list[Output] = []
        self._holds = Holds(transceiver, cache, fence, self._outputs.append)
        self.source = self._holds.source
        self._ids = map(RequestId, itertools.count())
        self._requests: dict[RequestId, list[Choice]] = {}
        self._queues: dict[State, list[Choice]] = {state: [] for state in TRANSITIONS}
        self._batch = Batch(0, 0)
        self._in_flight: deque[Batch] = deque()
        self._preemptions = 0
        self.num_to_send = 0
        """The context-only requests that are still to be computed."""

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._holds or self._in_flight)

    def accept(self, request: Request, num_unqueued: int = 0) -> Choice:
        """Check a request, or raise `RefusedError` or `QueueFullError` and leave its ticket be.

        This changes no state of the scheduler's, so it may run beside any other method.
        """
        max_tokens = check(request, self.config, self.cache)
        if len(self._queues[State.WAITING]) + num_unqueued >= self.config.max_queue:
            raise QueueFullError(f"the queue is at its limit of {self.config.max_queue} prompts")
        sequence = new_sequence(request)
        return Choice(
            next(self._ids), request, max_tokens, self._clock(), sequence, request.sampling
        )

    def add(self, choice: Choice) -> None:
        """Queue what `accept` has returned."""
        if choice.request.send and choice.target == 1:
            self._outputs.append(Issued(choice.request_id, None, 0))
            return
        if choice.request.receives:
            self._holds.expect(choice)
        self._enter(choice)

    def cancel(self, request_id: RequestId, index: int | None = None) -> None:
        """End a request and its hand-off, or only one of its choices. Any state; idempotent."""
        for choice in list(self._requests.get(request_id, ())):
            if index in (None, choice.index):
                self._finish(choice)
        if request_id not in self._requests:
            self._holds.cancel(request_id)

    def schedule(self, may_decode: bool = True) -> Step | None:
        """The next step. None until a request, a hand-off, a load or a step's end brings news.

        Without `may_decode`, running choices that have had their first token sit this step out.
        """
        self._poll()
        if any(batch.must_end_first for batch in self._in_flight):
            return None
        # With no more rows than tokens, decoding sequences cannot starve a prefill beside them.
        max_rows = min(self.config.max_batch_size, self.config.max_batch_tokens)
        self._batch = batch = Batch(max_rows, self.config.max_batch_tokens)
        # If the oldest rows all have to preempt themselves, it is the turn of those behind them.
        while not batch.counts and (rows := self._runnable(may_decode)):
            rows = sorted(rows[:max_rows], key=lambda choice: choice.missing > 1)
            if not all(map(self._run, rows)):
                return None
        self._admit()
        if batch.counts:
            self._in_flight.append(batch)
            return batch.launch(self.cache)
        if self._queues[State.WAITING] and not self._num_admitted:
            self._holds.break_stalemate()
        return None

    def complete(self, result: Result) -> None:
        """The oldest step in flight has ended."""
        entries = self._in_flight[0].entries
        while entries:
            choice = next(iter(entries))
            row, count, draws, export = entries.pop(choice)
            if row in result.broken_rows:
                self._fail(Failed(choice.request_id, "not_finite", _NOT_FINITE))
                continue
            choice.tokens_in_flight -= count
            choice.draws_in_flight -= bool(draws)
            self.cache.commit(choice.sequence, choice.sequence.num_committed + count)
            if choice.is_ending:
                self._finish(choice)
            elif choice.request.send:
                self._send(choice, None if export is None else result.features[export])
            elif draws:
                forks = [self._fork(choice, index) for index in range(1, len(draws))]
                for each, draw in zip((choice, *forks), draws, strict=True):
                    self._append(each, result.samples[draw])
        self._in_flight.popleft()

    def abort(self, message: str) -> None:
        """The steps in flight failed. Their requests end, and nothing they wrote is kept."""
        choices = [choice for batch in self._in_flight for choice in batch.entries]
        for request_id in dict.fromkeys(choice.request_id for choice in choices):
            self._fail(Failed(request_id, "step_failed", message))
        self._in_flight.clear()

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs.copy()
        self._outputs.clear()
        return outputs

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            requests=len(self._requests),
            waiting=len({choice.request_id for choice in self._queues[State.WAITING]}),
            preemptions=self._preemptions,
            open_handoffs=len(self._holds),
            quarantined_handoffs=self._holds.num_quarantined,
            handoffs=self._holds.totals(),
            cache=self.cache.stats(),
            capacity_tokens=self.cache.max_tokens(),
            max_request_tokens=min(
                self.config.max_model_len, self.cache.max_tokens(self.config.max_batch_tokens) + 1
            ),
        )

    def _runnable(self, may_decode: bool) -> list[Choice]:
        running = self._queues[State.RUNNING]
        return [each for each in running if each.has_work and (may_decode or not each.has_drawn)]

    def _poll(self) -> None:
        for choice, outcome in self._holds.poll():
            self._handoff_ended(choice, outcome)
        self.cache.poll()
        for choice in list(self._queues[State.LOADING]):
            if choice.sequence.state is SequenceState.ACTIVE:
                self._begin(choice)
            elif choice.sequence.state is SequenceState.WAITING:
                self._move(choice, State.WAITING)

    def _handoff_ended(self, choice: Choice, outcome: Receipt | Failure) -> None:
        if isinstance(outcome, Receipt) and not choice.request.send:
            cached_there, choice.features = read_payload(outcome)
            cached = max(choice.cached_tokens or 0, cached_there)
            choice.cached_tokens = min(cached, choice.target - 1)
            self.cache.commit(choice.sequence, len(choice.sequence))
            self.cache.unpin(choice.sequence)
            self._move(choice, State.RUNNING)
        elif isinstance(outcome, Receipt) or choice.request.send:
            self._move(choice, State.DONE)  # nobody will read the rest of this prefill
        elif self.config.on_handoff_failure == "fail":
            self._move(choice, State.DONE)
            message = f"the KV hand-off failed ({outcome.cause}): {outcome.detail}"
            self._outputs.append(Failed(choice.request_id, "handoff_failed", message))
        else:
            logger.warning("hand-off failed (%s), recomputing: %r", outcome.cause, outcome.detail)
            self._holds.count_recompute()
            choice.sequence, choice.cached_tokens = new_sequence(choice.request), None
            self._move(choice, State.WAITING)

    def _run(self, choice: Choice) -> bool:
        """Put a running choice in the batch, preempting for its pages if need be.

        False if that has to wait for the step in flight, whose end may also free some pages.
        """
        batch = self._batch
        if batch.is_full or choice.state is not State.RUNNING:
            return True
        count = batch.room_for(choice)
        if count and (stop := self.cache.next_snapshot(choice.sequence)):
            count = min(count, stop - choice.position)
            # The state is copied when the step completes, so no later step may have changed it.
            batch.must_end_first |= choice.position + count == stop
        while choice.state is State.RUNNING:
            if self.cache.resize_context(choice.sequence, choice.position + count):
                batch.add(choice, count)
                break
            if self._in_flight:
                return False
            self._preempt(next(self._victims()))
        return True

    def _victims(self) -> Iterator[Choice]:
        """The choices that may be preempted, youngest first."""
        return (each for each in reversed(self._queues[State.RUNNING]) if not each.request.send)

    def _preempt(self, choice: Choice) -> None:
        self._preemptions += 1
        if not self.cache.suspend(choice.sequence):
            self.cache.free_resources(choice.sequence)
        self._move(choice, State.WAITING)

    def _admit(self) -> None:
        num_failures, least_failed = 0, math.inf
        for choice in list(self._queues[State.WAITING]):
            if num_failures == _MAX_FAILURES or self._num_admitted >= self.cache.config.index_slots:
                return
            if choice.state is not State.WAITING or choice.target >= least_failed:
                continue
            # A request that arrives by hand-off computes nothing yet, and so needs no budget.
            if self._batch.is_full and choice not in self._holds:
                num_failures += 1
            elif self._allocate(choice):
                self._admitted(choice)
            elif not self._can_ever_fit(choice):
                message = "the cache has been shrunk below what this request needs"
                self._fail(Failed(choice.request_id, "cache_too_small", message))
            elif not self._is_owed_room(choice):
                num_failures, least_failed = num_failures + 1, choice.target
            elif self._take_room_back(choice):
                self._admitted(choice)
            else:
                return

    def _is_owed_room(self, choice: Choice) -> bool:
        """Whether it has waited long, and would fit but for the requests that overtook it."""
        if self._clock() - choice.arrived_s < self.config.patience_s:
            return False
        admitted = (queue for state, queue in self._queues.items() if state is not State.WAITING)
        older = (c for c in itertools.chain(*admitted) if c.seniority < choice.seniority)
        held = sum(each.sequence.capacity + self.cache.tokens_per_page for each in older)
        return not held or held + choice.target <= self.cache.max_tokens()

    def _take_room_back(self, choice: Choice) -> bool:
        for victim in list(self._victims()):
            if victim.seniority < choice.seniority:
                break
            if self._in_flight:
                self._batch.must_end_first = True
                break
            self._preempt(victim)
            if self._allocate(choice):
                return True
        return False

    def _allocate(self, choice: Choice) -> bool:
        """Take an index slot and the pages for all that is missing, or nothing."""
        sequence = choice.sequence
        # Its first chunk might fit, and it would then preempt itself for ever.
        if choice not in self._holds and not self._can_ever_fit(choice):
            return False
        if sequence.state is SequenceState.SUSPENDED:
            room = min(choice.target, sequence.num_committed + self.config.max_batch_tokens)
            if self.cache.resume(sequence, room):
                return True
            # It took its whole prompt's pages before a shrink, and now fits only chunk by chunk.
            if sequence.capacity > room and not self.cache.can_hold(sequence.capacity):
                self.cache.free_resources(sequence)
        if sequence.state is SequenceState.SUSPENDED:  # else it starts anew
            return False
        if choice in self._holds:
            return self.cache.prepare_context(sequence, handoff=True, with_last_token=True)
        return self.cache.prepare_context(sequence, choice.target, self._step_tokens(choice))

    def _step_tokens(self, choice: Choice) -> int | None:
        """Only thanks to a window can a prompt fit chunk by chunk and yet not at once."""
        at_once = choice.request.send or self.cache.can_hold(choice.target)
        return None if at_once else self.config.max_batch_tokens

    def _can_ever_fit(self, choice: Choice) -> bool:
        return self.cache.can_hold(choice.target, self._step_tokens(choice))

    def _admitted(self, choice: Choice) -> None:
        if choice.sequence.state is SequenceState.LOADING:
            self._move(choice, State.LOADING)
            return
        self._begin(choice)
        self._run(choice)

    def _begin(self, choice: Choice) -> None:
        """Its pages are on the device."""
        if choice.cached_tokens is None:
            choice.cached_tokens = choice.sequence.num_cached
        if choice in self._holds:
            self._holds.receive(choice)
            self._move(choice, State.RECEIVING)
            return
        self._move(choice, State.RUNNING)
        if choice.request.send:
            self._send(choice)

    def _send(self, choice: Choice, features: bytes | None = None) -> None:
        """Let the receiver have what a context-only request has computed so far."""
        if choice not in self._holds:
            if features is None and choice.request.send is Order.CONTEXT_FIRST:
                return
            ticket = self._holds.offer(choice)
            self._outputs.append(Issued(choice.request_id, ticket, choice.cached_tokens or 0))
        if choice.sequence.num_committed:
            self._holds.publish(choice, features)
        if features is not None:
            self._end(choice)

    def _fork(self, parent: Choice, index: int) -> Choice:
        """With no room for a fork, the choice waits, and later finds the prompt in the cache."""
        sequence = self.cache.fork(parent.sequence)
        choice = parent.fork(index, sequence or new_sequence(parent.request))
        self._enter(choice)
        if sequence:
            self._move(choice, State.RUNNING)
        return choice

    def _append(self, choice: Choice, sample: Sample) -> None:
        token = choice.append(sample)
        self._outputs.append(token)
        if token.finish_reason:
            self._finish(choice)

    def _finish(self, choice: Choice) -> None:
        if choice.tokens_in_flight and not choice.request.send:
            choice.is_ending = True
        else:
            self._end(choice)

    def _fail(self, failed: Failed) -> None:
        for choice in list(self._requests.get(failed.request_id, ())):
            self._end(choice)
        self._holds.cancel(failed.request_id)
        self._outputs.append(failed)

    def _enter(self, choice: Choice) -> None:
        self._requests.setdefault(choice.request_id, []).append(choice)
        self.num_to_send += bool(choice.request.send)
        insort(self._queues[State.WAITING], choice, key=_SENIORITY)

    def _end(self, choice: Choice) -> None:
        if choice in self._holds:
            self._holds.take_over(choice)
        else:
            self.cache.free_resources(choice.sequence)
        self._move(choice, State.DONE)

    def _move(self, choice: Choice, state: State) -> None:
        if state is choice.state:
            return
        assert state in TRANSITIONS[choice.state], f"{choice.state} cannot become {state}"
        self._queues[choice.state].remove(choice)
        for batch in (self._batch, *self._in_flight):
            batch.drop(choice)
        choice.state = state
        if state is not State.DONE:
            insort(self._queues[state], choice, key=_SENIORITY)
            return
        self.num_to_send -= bool(choice.request.send)
        self._requests[choice.request_id].remove(choice)
        if not self._requests[choice.request_id]:
            del self._requests[choice.request_id]

    @property
    def _num_admitted(self) -> int:
        """Each of these has an index slot."""
        return sum(map(len, self._queues.values())) - len(self._queues[State.WAITING])
