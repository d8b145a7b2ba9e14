"""Continuous batching over the cache manager and the transceiver. No I/O, threads or torch.

Why nothing waits for ever:

- A context-only request reserves all its pages before it has a ticket and is never preempted, so
  a receiver only ever waits for work that needs nothing more.
- A generation-init request holds nothing until it fits whole.
- Preemption takes the youngest, and any one request fits the cache alone, so the oldest finishes.
- A waiting request can be overtaken only while it is young.
"""

import itertools
import logging
from bisect import insort
from collections.abc import Callable, Iterable
from operator import attrgetter

from msgspec import Struct

from kvferry.cache import CacheStats, KVCacheManager, SequenceState
from kvferry.engine.batch import Batch
from kvferry.engine.choice import TRANSITIONS, Choice, State, new_sequence
from kvferry.engine.holds import HandoffTotals, Holds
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
from kvferry.engine.step import Sample, Step
from kvferry.handoff import Failure, Receipt
from kvferry.handoff.core import HandoffCore
from kvferry.memory import Event

logger = logging.getLogger(__name__)

_SENIORITY = attrgetter("seniority")
# Bounds the failed admissions in one step, however long the queue is.
_MAX_OVERTAKEN = 16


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
    """Call `schedule`, run the step, then `complete` or `abort`. Only `add` may come between.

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
        self._preemptions = 0

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._holds)

    def add(self, request: Request) -> RequestId:
        """Queue a request, or raise `RefusedError` or `QueueFullError` and leave its ticket be."""
        max_tokens = check(request, self.config, self.cache)
        if len(self._queues[State.WAITING]) >= self.config.max_queue:
            raise QueueFullError(f"the queue is at its limit of {self.config.max_queue} prompts")
        request_id = next(self._ids)
        if request.send and len(request.prompt) == 1:
            self._outputs.append(Issued(request_id, None, 0))
            return request_id
        choice = Choice(
            request_id, request, max_tokens, self._clock(), new_sequence(request), request.sampling
        )
        if request.receives:
            self._holds.expect(choice)
        self._enter(choice)
        return request_id

    def cancel(self, request_id: RequestId, index: int | None = None) -> None:
        """End a request and its hand-off, or only one of its choices. Any state; idempotent."""
        for choice in list(self._requests.get(request_id, ())):
            if index in (None, choice.index):
                self._end(choice)
        if request_id not in self._requests:
            self._holds.cancel(request_id)

    def schedule(self) -> Step | None:
        """The next step, or None until a request, a hand-off or a load brings news."""
        self._poll()
        # With no more rows than tokens, decoding sequences cannot starve a prefill beside them.
        max_rows = min(self.config.max_batch_size, self.config.max_batch_tokens)
        self._batch = Batch(max_rows, self.config.max_batch_tokens)
        # If the oldest rows all have to preempt themselves, it is the turn of those behind them.
        while not self._batch.counts and (rows := self._queues[State.RUNNING][:max_rows]):
            for choice in sorted(rows, key=lambda choice: choice.missing > 1):
                self._run(choice)
        self._admit()
        if self._batch.counts:
            return self._batch.to_step(self.cache)
        if self._queues[State.WAITING] and not self._has_admitted():
            self._holds.break_stalemate()
        return None

    def complete(self, samples: Iterable[Sample]) -> None:
        """The step's KV is written, or its writes are enqueued before the next `fence`."""
        samples = iter(samples)
        for choice, count in list(self._batch.counts.items()):
            self.cache.commit(choice.sequence, choice.sequence.num_committed + count)
            if choice.request.send:
                self._send(choice)
            elif not choice.missing:
                forks = [self._fork(choice, index) for index in range(1, choice.num_draws)]
                for each in (choice, *forks):
                    self._append(each, next(samples))

    def abort(self, message: str) -> None:
        """The step failed. Its requests end, and nothing that it wrote is kept or sent."""
        for request_id in dict.fromkeys(choice.request_id for choice in self._batch.counts):
            self._fail(Failed(request_id, "step_failed", message))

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
            self.cache.commit(choice.sequence, len(choice.sequence) - 1)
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

    def _run(self, choice: Choice) -> None:
        """Put a running choice in the batch, preempting for its pages if need be."""
        if self._batch.is_full or choice.state is not State.RUNNING:
            return
        count = self._batch.room_for(choice)
        if count > 1 and (stop := self.cache.next_snapshot(choice.sequence)):
            count = min(count, stop - choice.sequence.num_committed)
        while choice.state is State.RUNNING:
            if self.cache.resize_context(choice.sequence, choice.sequence.num_committed + count):
                self._batch.add(choice, count)
                return
            running = reversed(self._queues[State.RUNNING])
            self._preempt(next(victim for victim in running if not victim.request.send))

    def _preempt(self, choice: Choice) -> None:
        self._preemptions += 1
        if not self.cache.suspend(choice.sequence):
            self.cache.free_resources(choice.sequence)
        self._move(choice, State.WAITING)

    def _admit(self) -> None:
        waiting, overtaken = self._queues[State.WAITING], 0
        aged_s = self._clock() - self.config.patience_s
        while overtaken < min(len(waiting), _MAX_OVERTAKEN):
            choice = waiting[overtaken]
            # A request that arrives by hand-off computes nothing yet, and so needs no budget.
            has_budget = choice in self._holds or not self._batch.is_full
            if has_budget and self._allocate(choice):
                self._admitted(choice)
            elif has_budget and not self._can_ever_fit(choice):
                message = "the cache has been shrunk below what this request needs"
                self._fail(Failed(choice.request_id, "cache_too_small", message))
                overtaken = 0
            elif choice.arrived_s <= aged_s:
                return
            else:
                overtaken += 1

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
            return self.cache.prepare_context(sequence, handoff=True)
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

    def _send(self, choice: Choice) -> None:
        """Let the receiver have what a context-only request has computed so far."""
        if choice not in self._holds:
            if choice.missing and choice.request.send is Order.CONTEXT_FIRST:
                return
            ticket = self._holds.offer(choice)
            self._outputs.append(Issued(choice.request_id, ticket, choice.cached_tokens or 0))
        if choice.sequence.num_committed:
            self._holds.publish(choice)
        if not choice.missing:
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
            self._end(choice)

    def _fail(self, failed: Failed) -> None:
        self.cancel(failed.request_id)
        self._outputs.append(failed)

    def _enter(self, choice: Choice) -> None:
        self._requests.setdefault(choice.request_id, []).append(choice)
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
        self._batch.counts.pop(choice, None)
        choice.state = state
        if state is not State.DONE:
            insort(self._queues[state], choice, key=_SENIORITY)
            return
        self._requests[choice.request_id].remove(choice)
        if not self._requests[choice.request_id]:
            del self._requests[choice.request_id]

    def _has_admitted(self) -> bool:
        return any(queue for state, queue in self._queues.items() if state is not State.WAITING)
