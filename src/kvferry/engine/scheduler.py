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

from kvferry.cache import KVCacheManager, SequenceState
from kvferry.engine.batch import Batch
from kvferry.engine.choice import TRANSITIONS, Choice, State, new_sequence
from kvferry.engine.fetches import Fetches
from kvferry.engine.holds import Holds, PrefillResult, can_hand_off
from kvferry.engine.limits import SchedulerConfig, check
from kvferry.engine.request import (
    Failed,
    Issued,
    Order,
    Output,
    Prefix,
    QueueFullError,
    Request,
    RequestId,
    Scored,
)
from kvferry.engine.room import Room
from kvferry.engine.saves import Saves
from kvferry.engine.speeds import Speeds
from kvferry.engine.stats import Origins, SchedulerStats
from kvferry.engine.step import Result, Sample, Step
from kvferry.engine.trail import Stage
from kvferry.handoff import Failure, Receipt
from kvferry.handoff.core import HandoffCore
from kvferry.memory import Event
from kvferry.store import KVStore

logger = logging.getLogger(__name__)

_SENIORITY = attrgetter("seniority")
# Bounds the failed admissions in one step, however long the queue is.
_MAX_FAILURES = 16
_NOT_FINITE = (
    "the model gave NaN or infinite numbers: its weights may be damaged, or its activations may "
    "overflow this --dtype"
)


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
        store: KVStore | None = None,
    ) -> None:
        self.config = config
        self.cache = cache
        self._clock, self._fence, self._store = clock, fence, store
        self._outputs: list[Output] = []
        self._room = Room(cache, config.max_batch_tokens)
        self._speeds = Speeds(sum(group.token_bytes for group in cache.groups), clock)
        self._saves = Saves(store, cache, fence, clock)
        self._holds = Holds(transceiver, cache, fence, self._outputs.append, self._saves.free)
        self._fetches = Fetches(store, cache, self._holds, self._speeds)
        self._origins = Origins()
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
        return not (self._requests or self._holds or self._saves or self._in_flight)

    @property
    def needs_polling(self) -> bool:
        """Whether `schedule` may soon have work although nothing has announced it."""
        return self.cache.busy or self._fetches.is_busy or bool(self._saves)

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
        choice.may_fetch, choice.prefix = True, choice.request.prefix
        if choice.request.send and not can_hand_off(choice):
            self._fetches.drop(choice)
            self._outputs.append(Issued(choice.request_id, None, 0))
            return
        if choice.request.receives:
            choice.num_incoming = choice.target
            self._holds.expect(choice, choice.request.ticket)
        choice.mark(Stage.QUEUE, choice.arrived_s)
        self._enter(choice)

    def lend(self, prompt: list[int], salt: str | None) -> Prefix | None:
        """Offer another worker what the cache has of a prompt, in any tier."""
        return self._holds.lend(next(self._ids), prompt, salt)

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
        max_tokens = self.config.max_batch_tokens
        max_rows = min(self.config.max_batch_size, max_tokens)
        self._batch = batch = Batch(max_rows, max_tokens, self.config.max_scored_tokens)
        # If the oldest rows all have to preempt themselves, it is the turn of those behind them.
        while not batch.counts and (rows := self._runnable(may_decode)):
            rows = sorted(rows[:max_rows], key=lambda choice: choice.missing > 1)
            if not all(map(self._run, rows)):
                return None
        self._admit()
        if batch.counts:
            self._in_flight.append(batch)
            self._speeds.note_launch(sum(batch.counts.values()))
            return batch.launch(self.cache)
        if self._queues[State.WAITING] and not (self._num_admitted or self.needs_polling):
            self._holds.break_stalemate()
        return None

    def complete(self, result: Result) -> None:
        """The oldest step in flight has ended."""
        entries = self._in_flight[0].entries
        while entries:
            choice = next(iter(entries))
            row, count, draws, export, scoring = entries.pop(choice)
            if row in result.broken_rows:
                self._fail(Failed(choice.request_id, "not_finite", _NOT_FINITE))
                continue
            if choice.guide and (error := choice.guide.constraint.error):
                self._fail(Failed(choice.request_id, "constraint_failed", error))
                continue
            if choice.scores and scoring is not None:
                choice.scores.add(choice.sequence.num_committed, result.scores[scoring])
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
        self._speeds.note_end()

    def abort(self, message: str) -> None:
        """The steps in flight failed. Their requests end, and nothing they wrote is kept."""
        choices = [choice for batch in self._in_flight for choice in batch.entries]
        for request_id in dict.fromkeys(choice.request_id for choice in choices):
            self._fail(Failed(request_id, "step_failed", message))
        self._in_flight.clear()
        self._speeds.forget_launches()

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
            prompt_tokens=dict(self._origins),
            store=self._store.stats() if self._store else None,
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
        self.cache.poll()
        for choice, outcome in self._holds.poll():
            self._handoff_ended(choice, outcome)
        for choice, num_tokens in self._fetches.poll():
            if num_tokens == choice.num_incoming or num_tokens > choice.sequence.num_cached:
                self._start_running(choice, num_tokens, "store")
            else:
                self.cache.free_resources(choice.sequence)
                self._start_again(choice)
        self._saves.poll()
        for choice in list(self._queues[State.LOADING]):
            if choice.sequence.state is SequenceState.ACTIVE:
                self._begin(choice)
            elif choice.sequence.state is SequenceState.WAITING:
                self._move(choice, State.WAITING)

    def _handoff_ended(self, choice: Choice, outcome: Receipt | Failure) -> None:
        is_prefix = choice.num_incoming < choice.target
        if not choice.num_incoming:
            self._move(choice, State.DONE)  # nobody will read the rest of this prefill
        elif isinstance(outcome, Receipt) and is_prefix:
            self._speeds.note_fetch(outcome)
            self._start_running(choice, choice.num_incoming, "peer")
        elif isinstance(outcome, Receipt):
            self._take_over_from_prefill(choice, PrefillResult.of(outcome))
        elif is_prefix:
            self._start_again(choice)
        elif self.config.on_handoff_failure == "fail":
            self._fetches.drop(choice)
            self._move(choice, State.DONE)
            message = f"the KV hand-off failed ({outcome.cause}): {outcome.detail}"
            self._outputs.append(Failed(choice.request_id, "handoff_failed", message))
        else:
            self._recompute(choice, f"hand-off failed ({outcome.cause})", outcome.detail)

    def _take_over_from_prefill(self, choice: Choice, result: PrefillResult) -> None:
        if choice.scores:
            choice.scores.adopt(result.scores)
        if choice.has_unscored:
            self.cache.free_resources(choice.sequence)
            self._recompute(choice, "hand-off is incomplete", "prefill did not score the prompt")
            return
        choice.features = result.features
        self._start_running(choice, choice.target, "handoff")
        choice.cached_tokens = min(result.cached_tokens, choice.target - 1)

    def _recompute(self, choice: Choice, problem: str, detail: str) -> None:
        about = {"request_id": trail.client_id} if (trail := choice.request.trail) else None
        logger.warning("%s, recomputing: %r", problem, detail, extra=about)
        self._holds.count_recompute()
        self._start_again(choice)

    def _start_again(self, choice: Choice) -> None:
        """What was to arrive did not, and the pages that waited for it are no longer its own."""
        choice.sequence, choice.num_incoming = new_sequence(choice.request), 0
        self._move(choice, State.WAITING)

    def _run(self, choice: Choice) -> bool:
        """Put a running choice in the batch, preempting for its pages if need be.

        False if that has to wait for the step in flight, whose end may also free some pages.
        """
        batch = self._batch
        if batch.is_full or choice.state is not State.RUNNING:
            return True
        count = batch.room_for(choice)
        if not count and choice.missing:
            return True  # The step scores as many prompt tokens as it may.
        if count and (stop := self.cache.next_snapshot(choice.sequence)):
            count = min(count, stop - choice.position)
            # The state is copied when the step completes, so no later step may have changed it.
            batch.must_end_first |= choice.position + count == stop
        while choice.state is State.RUNNING:
            if self.cache.resize_context(choice.sequence, choice.position + count):
                batch.add(choice, count)
                break
            if self._saves.give_way(at_once=True):
                continue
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
            # A request whose KV comes from elsewhere computes nothing yet, and needs no budget.
            if not self._fetches.plan(choice) or (self._batch.is_full and not choice.num_incoming):
                num_failures += 1
            elif self._allocate(choice):
                self._admitted(choice)
            elif not self._room.can_ever_fit(choice):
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
        while not self._room.allocate(choice):
            if not self._saves.give_way(at_once=False):
                return False
        return True

    def _admitted(self, choice: Choice) -> None:
        if choice.sequence.state is SequenceState.LOADING:
            choice.mark(Stage.TIER_LOAD, self._clock())
            self._move(choice, State.LOADING)
            return
        self._begin(choice)
        self._run(choice)

    def _begin(self, choice: Choice) -> None:
        """Its pages are on the device."""
        if choice.num_incoming:
            now_s = self._clock()
            choice.mark(self._fetches.begin(choice, self._fence()), now_s)
            self._move(choice, State.RECEIVING)
        else:
            self._start_running(choice, choice.sequence.num_committed, "device")

    def _start_running(self, choice: Choice, num_tokens: int, origin: str) -> None:
        """It has the KV of `num_tokens`. What the cache did not have of that came from `origin`."""
        if choice.num_incoming:
            self.cache.commit(choice.sequence, num_tokens)
            self.cache.unpin(choice.sequence)
        choice.num_incoming, choice.may_fetch = 0, False
        if choice.cached_tokens is None:
            choice.cached_tokens = num_tokens
            self._origins.count(choice.sequence, choice.target, origin)
        is_prefill = num_tokens < choice.target and not choice.generated
        choice.mark(Stage.PREFILL if is_prefill else Stage.DECODE, self._clock())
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
            choice.mark(Stage.HANDOFF, self._clock())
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
        if not choice.generated:
            choice.mark(Stage.DECODE, self._clock())
            if choice.scores:
                self._outputs.append(Scored(choice.request_id, choice.scores.records))
                choice.scores = None
        token = choice.append(sample)
        self._outputs.append(token)
        if token.finish_reason:
            self._finish(choice)

    def _finish(self, choice: Choice) -> None:
        if choice.guide:
            choice.guide.has_ended = True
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
        self._fetches.drop(choice)
        if choice in self._holds:
            self._holds.take_over(choice)
        else:
            self._saves.free(choice.sequence, len(choice.request.prompt))
        self._move(choice, State.DONE)

    def _move(self, choice: Choice, state: State) -> None:
        if state is choice.state:
            return
        assert state in TRANSITIONS[choice.state], f"{choice.state} cannot become {state}"
        self._queues[choice.state].remove(choice)
        for batch in (self._batch, *self._in_flight):
            batch.drop(choice)
        choice.state = state
        if state is State.WAITING:
            choice.mark(Stage.QUEUE, self._clock())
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
