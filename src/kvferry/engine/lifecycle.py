"""Moves each choice through its states, and keeps a queue for each state.

    add ─► WAITING ─admit─► [LOADING] ─poll─► [RECEIVING] ─poll─► RUNNING ─apply─► DONE
              ▲                                                      │
              └────────────────────────preempt───────────────────────┘

A choice skips LOADING if none of its pages is in a lower tier, and RECEIVING if no KV comes from
elsewhere. If its KV fails to arrive, it goes back to WAITING and computes that KV instead.
`cancel` and `fail` end a choice in any state. `choice.TRANSITIONS` lists every allowed move.

The scheduler decides which choice is admitted or preempted, and calls this module to do it.
"""

import itertools
import logging
from bisect import insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from kvferry.cache import KVCacheManager, SequenceState
from kvferry.engine.batch import Batch, Pipeline
from kvferry.engine.choice import TRANSITIONS, Choice, State, new_sequence
from kvferry.engine.fetches import Fetches
from kvferry.engine.handoffs import Handoffs, PrefillResult, can_hand_off
from kvferry.engine.limits import SchedulerConfig
from kvferry.engine.request import Failed, Issued, Output, RequestId, Scored
from kvferry.engine.saves import Saves
from kvferry.engine.stats import Origins
from kvferry.engine.step import Result, Sample
from kvferry.engine.timeline import Stage
from kvferry.handoff import Failure, Receipt

logger = logging.getLogger(__name__)

_SENIORITY = attrgetter("seniority")
_NOT_FINITE = (
    "the model gave NaN or infinite numbers: its weights may be damaged, or its activations may "
    "overflow this --dtype"
)


class Lifecycle:
    """Owns the choices that have not ended. Other classes may read its queues, not change them."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: KVCacheManager,
        pipeline: Pipeline,
        fetches: Fetches,
        handoffs: Handoffs,
        saves: Saves,
        clock: Callable[[], float],
        emit: Callable[[Output], None],
    ) -> None:
        self._config, self._cache, self._pipeline = config, cache, pipeline
        self._fetches, self._handoffs, self._saves = fetches, handoffs, saves
        self._clock, self._emit = clock, emit
        self._requests: dict[RequestId, list[Choice]] = {}
        self._queues: dict[State, list[Choice]] = {state: [] for state in TRANSITIONS}
        """Each queue is sorted by seniority, oldest first."""
        self.waiting, self.running = self._queues[State.WAITING], self._queues[State.RUNNING]
        self.origins = Origins()
        self.num_preemptions = 0
        self.num_to_send = 0
        """The number of context-only requests that are still to be computed."""

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @property
    def num_admitted(self) -> int:
        """The number of choices that have an index slot."""
        return sum(map(len, self._queues.values())) - len(self.waiting)

    def admitted(self) -> Iterator[Choice]:
        return itertools.chain(
            *(each for each in self._queues.values() if each is not self.waiting)
        )

    # From arrival to RUNNING

    def add(self, choice: Choice) -> None:
        self._fetches.add(choice)
        if choice.request.send and not can_hand_off(choice):
            self._fetches.drop(choice)
            self._emit(Issued(choice.request_id, None, 0))
            return
        choice.mark(Stage.QUEUE, choice.arrived_s)
        self._enqueue(choice)

    def admit(self, choice: Choice) -> None:
        """Start a waiting choice that has just been given its index slot and pages."""
        if choice.sequence.state is SequenceState.LOADING:
            choice.mark(Stage.TIER_LOAD, self._clock())
            self._move(choice, State.LOADING)
        else:
            self._on_pages_ready(choice)

    def poll(self) -> None:
        """Advance the choices whose hand-off, fetch or load from a lower tier has ended."""
        self._cache.poll()
        for choice, outcome in self._handoffs.poll():
            self._on_handoff_ended(choice, outcome)
        for choice, num_tokens in self._fetches.poll():
            if num_tokens == choice.num_incoming or num_tokens > choice.sequence.num_cached:
                self._start_running(choice, num_tokens, "store")
            else:
                self._cache.free_resources(choice.sequence)
                self._restart(choice)
        self._saves.poll()
        for choice in list(self._queues[State.LOADING]):
            if choice.sequence.state is SequenceState.ACTIVE:
                self._on_pages_ready(choice)
            elif choice.sequence.state is SequenceState.WAITING:
                self._move(choice, State.WAITING)

    def _on_pages_ready(self, choice: Choice) -> None:
        """The choice's pages are on the device, so it can receive KV into them or compute."""
        if choice.num_incoming:
            now_s = self._clock()
            choice.mark(self._fetches.begin(choice), now_s)
            self._move(choice, State.RECEIVING)
        else:
            self._start_running(choice, choice.sequence.num_committed, "device")

    def _on_handoff_ended(self, choice: Choice, outcome: Receipt | Failure) -> None:
        is_sender, is_prefix = not choice.num_incoming, choice.num_incoming < choice.target
        if is_sender:
            self._move(choice, State.DONE)  # nobody will read the rest of this prefill
        elif isinstance(outcome, Receipt) and is_prefix:
            self._fetches.note_peer_fetch(outcome)
            self._start_running(choice, choice.num_incoming, "peer")
        elif isinstance(outcome, Receipt):
            self._continue_from_prefill(choice, PrefillResult.of(outcome))
        elif is_prefix:
            self._restart(choice)
        elif self._config.on_handoff_failure == "fail":
            self._fetches.drop(choice)
            self._move(choice, State.DONE)
            message = f"the KV hand-off failed ({outcome.cause}): {outcome.detail}"
            self._emit(Failed(choice.request_id, "handoff_failed", message))
        else:
            self._recompute(choice, f"hand-off failed ({outcome.cause})", outcome.detail)

    def _continue_from_prefill(self, choice: Choice, result: PrefillResult) -> None:
        if choice.scores:
            choice.scores.adopt(result.scores)
        if choice.has_unscored:
            self._cache.free_resources(choice.sequence)
            self._recompute(choice, "hand-off is incomplete", "prefill did not score the prompt")
            return
        choice.features = result.features
        self._start_running(choice, choice.target, "handoff")
        choice.cached_tokens = min(result.cached_tokens, choice.target - 1)

    def _recompute(self, choice: Choice, problem: str, detail: str) -> None:
        about = (
            {"request_id": timeline.client_id} if (timeline := choice.request.timeline) else None
        )
        logger.warning("%s, recomputing: %r", problem, detail, extra=about)
        self._handoffs.count_recompute()
        self._restart(choice)

    def _restart(self, choice: Choice) -> None:
        """Queue a choice again after its KV failed to arrive.

        Its old sequence must already have been freed, or detached, so that `Handoffs` owns it.
        """
        choice.reset_sequence()
        self._move(choice, State.WAITING)

    def _start_running(self, choice: Choice, num_tokens: int, origin: str) -> None:
        """The choice has KV for `num_tokens`. What was not in the cache came from `origin`."""
        self._fetches.finish(choice, num_tokens)
        if choice.cached_tokens is None:
            choice.cached_tokens = num_tokens
            self.origins.count(choice.sequence, choice.target, origin)
        is_prefill = num_tokens < choice.target and not choice.generated
        choice.mark(Stage.PREFILL if is_prefill else Stage.DECODE, self._clock())
        self._move(choice, State.RUNNING)
        if choice.request.send:
            self._handoffs.send(choice)

    # While RUNNING

    def apply(self, batch: Batch, result: Result) -> None:
        """Commit the KV that a step wrote, and hand it off or append the tokens that were drawn."""
        for choice, (sequence_index, count, draws, export, scoring) in batch.drain():
            if sequence_index in result.broken_sequences:
                self.fail(Failed(choice.request_id, "not_finite", _NOT_FINITE))
                continue
            if choice.guide and (error := choice.guide.constraint.error):
                self.fail(Failed(choice.request_id, "constraint_failed", error))
                continue
            if choice.scores and scoring is not None:
                choice.scores.add(choice.sequence.num_committed, result.scores[scoring])
            self._cache.commit(choice.sequence, choice.sequence.num_committed + count)
            if choice.is_ending:
                self._finish(choice)
            elif export is not None:
                self._handoffs.send(choice, result.features[export])
                choice.mark(Stage.HANDOFF, self._clock())
                self._end(choice)
            elif choice.request.send:
                self._handoffs.send(choice)
            elif draws:
                forks = [self._fork(choice, index) for index in range(1, len(draws))]
                for each, draw in zip((choice, *forks), draws, strict=True):
                    self._append(each, result.samples[draw])

    def preempt(self, choice: Choice) -> None:
        """Suspend the choice's pages to a lower tier if there is room there, or else free them."""
        self.num_preemptions += 1
        if not self._cache.suspend(choice.sequence):
            self._cache.free_resources(choice.sequence)
        self._move(choice, State.WAITING)

    def _fork(self, parent: Choice, index: int) -> Choice:
        """If the cache cannot fork now, the new choice waits and later gets a prefix hit."""
        sequence = self._cache.fork(parent.sequence)
        choice = parent.fork(index, sequence or new_sequence(parent.request))
        self._enqueue(choice)
        if sequence:
            self._move(choice, State.RUNNING)
        return choice

    def _append(self, choice: Choice, sample: Sample) -> None:
        if not choice.generated:
            choice.mark(Stage.DECODE, self._clock())
            if (scores := choice.take_scores()) is not None:
                self._emit(Scored(choice.request_id, scores))
        token = choice.append(sample)
        self._emit(token)
        if token.finish_reason:
            self._finish(choice)

    # Ending

    def cancel(self, request_id: RequestId, index: int | None) -> None:
        for choice in list(self._requests.get(request_id, ())):
            if index in (None, choice.index):
                self._finish(choice)
        if request_id not in self._requests:
            self._handoffs.cancel(request_id)

    def fail(self, failed: Failed) -> None:
        """End all of a request's choices at once, even those in a step in flight."""
        for choice in list(self._requests.get(failed.request_id, ())):
            self._end(choice)
        self._handoffs.cancel(failed.request_id)
        self._emit(failed)

    def _finish(self, choice: Choice) -> None:
        """End the choice now, or when its step in flight completes."""
        choice.stop()
        if not choice.is_ending:
            self._end(choice)

    def _end(self, choice: Choice) -> None:
        self._fetches.drop(choice)
        if choice in self._handoffs:
            self._handoffs.detach(choice)
        else:
            self._saves.free_and_save(choice.sequence, len(choice.request.prompt))
        self._move(choice, State.DONE)

    # The queues

    def _enqueue(self, choice: Choice) -> None:
        self._requests.setdefault(choice.request_id, []).append(choice)
        self.num_to_send += bool(choice.request.send)
        insort(self.waiting, choice, key=_SENIORITY)

    def _move(self, choice: Choice, state: State) -> None:
        if state is choice.state:
            return
        assert state in TRANSITIONS[choice.state], f"{choice.state} cannot become {state}"
        self._queues[choice.state].remove(choice)
        self._pipeline.drop(choice)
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
