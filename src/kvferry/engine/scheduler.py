"""Decides what each step computes: continuous batching, admission and preemption.

The scheduler uses no I/O, threads or torch, so a simulation can drive it. It only decides.
`Lifecycle` carries out each change of a choice's state.

These rules ensure that no request waits for ever:

- A context-only request reserves all its pages before it gets a ticket, and is never preempted.
  So a receiver only waits for work that already has all the memory that it needs.
- A generation-init request holds no pages until its whole prompt fits.
- Preemption picks the youngest request, and every request fits in the cache on its own. So the
  oldest request always finishes.
- Younger requests may overtake one that is waiting for memory. Once that request has waited for
  `patience_s`, it preempts them, provided that older requests leave enough memory for it.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from kvferry.cache import KVCacheManager
from kvferry.engine.allocation import Allocator
from kvferry.engine.batch import Batch, Pipeline
from kvferry.engine.choice import Choice, State, new_sequence
from kvferry.engine.fetches import Fetches
from kvferry.engine.handoffs import Handoffs
from kvferry.engine.lifecycle import Lifecycle
from kvferry.engine.limits import SchedulerConfig, check
from kvferry.engine.request import Failed, Output, Prefix, QueueFullError, Request, RequestId
from kvferry.engine.saves import Saves
from kvferry.engine.speeds import Speeds
from kvferry.engine.stats import SchedulerStats
from kvferry.engine.step import Result, Step
from kvferry.handoff.core import HandoffCore
from kvferry.memory import Event
from kvferry.store import KVStore

# Admission stops after this many failures, so that a long queue does not slow every step.
_MAX_FAILURES = 16


class Scheduler:
    """Plans steps. The caller calls `schedule`, runs the step, then calls `complete` or `abort`.

    A second step may be scheduled while the first runs, so that the device never waits for the
    host. Steps complete in order. While two are in flight, the only other method that may change
    the scheduler is `add`.

    `record_event` returns an event that ends once all the device work queued so far has ended.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: KVCacheManager,
        transceiver: HandoffCore,
        clock: Callable[[], float],
        record_event: Callable[[], Event | None],
        store: KVStore | None = None,
    ) -> None:
        self.config = config
        self.cache = cache
        self._clock, self._store = clock, store
        self._ids = map(RequestId, itertools.count())
        self._outputs: list[Output] = []
        self._pipeline = Pipeline()
        self._speeds = Speeds(sum(group.token_bytes for group in cache.groups), clock)
        self._saves = saves = Saves(store, cache, record_event, clock)
        self._allocator = Allocator(cache, saves, config.max_batch_tokens)
        emit = self._outputs.append
        self._handoffs = handoffs = Handoffs(transceiver, cache, saves, record_event, emit)
        self._fetches = Fetches(store, cache, handoffs, self._speeds, record_event)
        self._lifecycle = Lifecycle(
            config, cache, self._pipeline, self._fetches, handoffs, saves, clock, emit
        )
        self.source = handoffs.source

    @property
    def is_idle(self) -> bool:
        has_transfers = self._handoffs or self._saves
        return not (self._lifecycle.num_requests or has_transfers or self._pipeline.in_flight)

    @property
    def needs_polling(self) -> bool:
        """Whether a transfer is under way whose end may not wake the caller."""
        return self.cache.busy or self._fetches.is_busy or bool(self._saves)

    @property
    def num_to_send(self) -> int:
        """The number of context-only requests that are still to be computed."""
        return self._lifecycle.num_to_send

    def accept(self, request: Request, num_unqueued: int = 0) -> Choice:
        """Check a request and return its first choice, which the caller then passes to `add`.

        `num_unqueued` counts the choices that were accepted but not yet added. This raises
        `RefusedError` or `QueueFullError` without claiming or declining the request's ticket.
        It changes no queue, so it may run concurrently with any other method.
        """
        max_tokens = check(request, self.config, self.cache)
        if len(self._lifecycle.waiting) + num_unqueued >= self.config.max_queue:
            raise QueueFullError(f"the queue is at its limit of {self.config.max_queue} prompts")
        sequence = new_sequence(request)
        return Choice(
            next(self._ids), request, max_tokens, self._clock(), sequence, request.sampling
        )

    def add(self, choice: Choice) -> None:
        """Queue a choice from `accept`, and claim its ticket if it has one."""
        self._lifecycle.add(choice)

    def lend(self, prompt: list[int], salt: str | None) -> Prefix | None:
        """Offer another worker the prompt's cached prefix, from any tier. None if there is none."""
        return self._handoffs.lend(next(self._ids), prompt, salt)

    def cancel(self, request_id: RequestId, index: int | None = None) -> None:
        """End a request and its hand-off, or only choice `index`, in any state. Idempotent."""
        self._lifecycle.cancel(request_id, index)

    def schedule(self, may_decode: bool = True) -> Step | None:
        """Plan the next step: first the running choices, then those that can be admitted.

        Returns None if nothing can run until a request arrives, or a transfer or a step ends.
        If `may_decode` is false, running choices that already have a first token are left out.
        """
        self._lifecycle.poll()
        pipeline = self._pipeline
        if pipeline.is_blocked:
            return None
        # With no more sequences than tokens, decoding cannot starve a prefill in the same batch.
        max_tokens = self.config.max_batch_tokens
        max_size = min(self.config.max_batch_size, max_tokens)
        pipeline.planned = batch = Batch(max_size, max_tokens, self.config.max_scored_tokens)
        # If all the oldest choices had to preempt themselves, try the ones behind them.
        while not batch.counts and (choices := self._runnable(may_decode)):
            choices = sorted(choices[:max_size], key=lambda choice: choice.num_missing > 1)
            if not all(map(self._add_to_batch, choices)):
                return None
        self._admit_waiting()
        if batch.counts:
            pipeline.in_flight.append(batch)
            self._speeds.note_launch(sum(batch.counts.values()))
            return batch.launch(self.cache)
        if self._lifecycle.waiting and not (self._lifecycle.num_admitted or self.needs_polling):
            self._handoffs.break_deadlock()
        return None

    def complete(self, result: Result) -> None:
        """Apply the result of the oldest step in flight."""
        self._lifecycle.apply(self._pipeline.in_flight[0], result)
        self._pipeline.in_flight.popleft()
        self._speeds.note_end()

    def abort(self, message: str) -> None:
        """Fail the requests of all steps in flight. No KV that those steps wrote is cached."""
        in_flight = self._pipeline.in_flight
        choices = [choice for batch in in_flight for choice in batch.entries]
        for request_id in dict.fromkeys(choice.request_id for choice in choices):
            self._lifecycle.fail(Failed(request_id, "step_failed", message))
        in_flight.clear()
        self._speeds.forget_launches()

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs.copy()
        self._outputs.clear()
        return outputs

    def stats(self) -> SchedulerStats:
        lifecycle = self._lifecycle
        return SchedulerStats(
            requests=lifecycle.num_requests,
            waiting=len({choice.request_id for choice in lifecycle.waiting}),
            preemptions=lifecycle.num_preemptions,
            open_handoffs=len(self._handoffs),
            quarantined_handoffs=self._handoffs.num_quarantined,
            handoffs=self._handoffs.totals(),
            prompt_tokens=dict(lifecycle.origins),
            store=self._store.stats() if self._store else None,
            cache=self.cache.stats(),
            capacity_tokens=self.cache.max_tokens(),
            max_request_tokens=min(
                self.config.max_model_len, self.cache.max_tokens(self.config.max_batch_tokens) + 1
            ),
        )

    # Running choices

    def _runnable(self, may_decode: bool) -> list[Choice]:
        running = self._lifecycle.running
        return [each for each in running if each.has_work and (may_decode or not each.has_drawn)]

    def _add_to_batch(self, choice: Choice) -> bool:
        """Put a running choice in the batch if it fits, preempting others for its pages if needed.

        Returns False if it needs a preemption while a step is in flight. Planning must then wait
        for that step, whose end may itself free enough pages.
        """
        batch = self._pipeline.planned
        if batch.is_full or choice.state is not State.RUNNING:
            return True
        count = batch.tokens_for(choice)
        if not count and choice.num_missing:
            return True  # The step has reached its limit of scored prompt tokens.
        if count and (stop := self.cache.next_snapshot(choice.sequence)):
            count = min(count, stop - choice.position)
            # The snapshot is taken when this step completes, so no later step may have started.
            batch.must_end_first |= choice.position + count == stop
        while choice.state is State.RUNNING:
            if self.cache.resize_context(choice.sequence, choice.position + count):
                batch.add(choice, count)
                break
            if self._saves.cancel_oldest(ignore_grace=True):
                continue
            if self._pipeline.in_flight:
                return False
            self._lifecycle.preempt(next(self._victims()))
        return True

    def _victims(self) -> Iterator[Choice]:
        """The choices that may be preempted, youngest first."""
        return (each for each in reversed(self._lifecycle.running) if not each.request.send)

    # Waiting choices

    def _admit_waiting(self) -> None:
        """Admit waiting choices, oldest first. After one does not fit, try only shorter ones."""
        lifecycle, batch = self._lifecycle, self._pipeline.planned
        num_failures, shortest_failed = 0, math.inf
        for choice in list(lifecycle.waiting):
            has_free_slot = lifecycle.num_admitted < self.cache.config.index_slots
            if num_failures == _MAX_FAILURES or not has_free_slot:
                return
            if choice.state is not State.WAITING or choice.target >= shortest_failed:
                continue
            # A choice whose KV comes from elsewhere computes nothing yet, so it needs no budget.
            if not self._fetches.plan(choice) or (batch.is_full and not choice.num_incoming):
                num_failures += 1
            elif self._allocator.allocate(choice):
                self._admit(choice)
            elif not self._allocator.can_ever_fit(choice):
                message = "the cache has been shrunk below what this request needs"
                lifecycle.fail(Failed(choice.request_id, "cache_too_small", message))
            elif not self._may_preempt_younger(choice):
                num_failures, shortest_failed = num_failures + 1, choice.target
            elif self._allocate_by_preempting(choice):
                self._admit(choice)
            else:
                return

    def _admit(self, choice: Choice) -> None:
        self._lifecycle.admit(choice)
        self._add_to_batch(choice)

    def _may_preempt_younger(self, choice: Choice) -> bool:
        """Whether the choice has waited `patience_s`, and would fit beside the older choices."""
        if self._clock() - choice.arrived_s < self.config.patience_s:
            return False
        older = (each for each in self._lifecycle.admitted() if each.seniority < choice.seniority)
        held = sum(each.sequence.capacity + self.cache.tokens_per_page for each in older)
        return not held or held + choice.target <= self.cache.max_tokens()

    def _allocate_by_preempting(self, choice: Choice) -> bool:
        for victim in list(self._victims()):
            if victim.seniority < choice.seniority:
                break
            if self._pipeline.in_flight:
                # Let the steps in flight drain, so that a later `schedule` can preempt.
                self._pipeline.planned.must_end_first = True
                break
            self._lifecycle.preempt(victim)
            if self._allocator.allocate(choice):
                return True
        return False
