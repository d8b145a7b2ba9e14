"""A choice: one of a request's `n` continuations, and the unit that the scheduler handles."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from kvferry.cache import Sequence
from kvferry.engine.constraints import Guide
from kvferry.engine.prompt_scores import PromptScores, Scores
from kvferry.engine.request import FinishReason, Request, RequestId, Token
from kvferry.engine.step import Draw, Sample, SamplingParams, Scoring
from kvferry.engine.timeline import Stage
from kvferry.handoff import Prompt


class State(Enum):
    WAITING = auto()
    """New or preempted, and without an index slot."""
    LOADING = auto()
    """Admitted. Its cached pages are being copied to the device from a lower tier."""
    RECEIVING = auto()
    """Admitted. A hand-off, or a load from the store, is writing its pages."""
    RUNNING = auto()
    DONE = auto()


TRANSITIONS = {
    State.WAITING: {State.LOADING, State.RECEIVING, State.RUNNING, State.DONE},
    State.LOADING: {State.WAITING, State.RECEIVING, State.RUNNING, State.DONE},
    State.RECEIVING: {State.WAITING, State.RUNNING, State.DONE},
    State.RUNNING: {State.WAITING, State.DONE},
}


@dataclass(eq=False, slots=True)
class Choice:
    """A request is one choice until its prompt is computed, and then forks into `n`."""

    request_id: RequestId
    request: Request
    max_tokens: int
    arrived_s: float
    sequence: Sequence
    sampling: SamplingParams
    index: int = 0
    state: State = State.WAITING
    generated: list[int] = field(default_factory=list)
    cached_tokens: int | None = None
    """The prompt tokens that were cached, here or elsewhere. None until the choice first runs."""
    num_incoming: int = 0
    """The length of the prefix whose KV is due from a prefill worker, a peer or the store."""
    target: int = field(init=False)
    """How many tokens need KV before it can draw or hand off: the prompt and all it generated."""
    features: bytes | None = None
    """The last prompt token's features, if a hand-off brought them. The first draw uses them."""
    tokens_in_flight: int = 0
    draws_in_flight: int = 0
    """Its tokens and draws in steps that are launched but not completed. `Batch` updates both."""
    last_draw: int = 0
    """The index of its latest draw in that step's `draws`."""
    is_ending: bool = False
    """The choice has stopped, but stays until its step in flight completes.

    That step changes the recurrent state, which can be cached only once the step is committed.
    """
    guide: Guide | None = None
    scores: PromptScores | None = None
    """The prompt's scores so far. Only a request's first choice has them, until its first token."""

    def __post_init__(self) -> None:
        request = self.request
        self.target = len(request.prompt)
        if request.constraint:
            self.guide = Guide(request.constraint)
        if request.prompt_logprobs is not None and not self.index:
            self.scores = PromptScores(self.target, request.prompt_logprobs)

    @property
    def has_unscored(self) -> bool:
        return self.scores is not None and not self.scores.is_complete

    @property
    def max_reusable(self) -> int | None:
        """The limit on its prefix hit: an unscored token must be computed even if it is cached."""
        return self.scores.num_scored if self.scores and self.has_unscored else None

    @property
    def seniority(self) -> tuple[int, int]:
        """A sort key. A choice with a lower key is admitted sooner and preempted later."""
        return self.request_id, self.index

    @property
    def position(self) -> int:
        """The position at which the choice's next step starts."""
        return self.sequence.num_committed + self.tokens_in_flight

    @property
    def num_missing(self) -> int:
        """How many more tokens must be computed before the next draw or the hand-off."""
        return self.target + self.draws_in_flight - self.position

    @property
    def has_work(self) -> bool:
        """Whether the choice needs another step after those in flight."""
        if self.request.send:
            return bool(self.num_missing) and not self.is_ending
        return len(self.generated) + self.draws_in_flight < self.max_tokens and not self.is_ending

    @property
    def has_drawn(self) -> bool:
        return bool(self.generated or self.draws_in_flight)

    @property
    def num_draws(self) -> int:
        """How many tokens its next draw yields. The first yields one for each of `n` choices."""
        if self.request.send:
            return 0
        return 1 if self.has_drawn else self.request.n

    def prompt(self, num_tokens: int | None = None) -> Prompt:
        """The prompt, or its first `num_tokens`, as the transceiver and the store take it."""
        end = len(self.request.prompt) if num_tokens is None else num_tokens
        # The sequence's array of tokens is much faster to read than the request's list.
        return Prompt(self.sequence.chain.tokens[:end], salt=self.request.salt)

    def tokens(self, count: int) -> list[int]:
        """The token ids for the choice's next step, as in `Step.token_ids`."""
        if self.draws_in_flight:
            return [~self.last_draw]
        prompt, start = self.request.prompt, self.position
        generated = slice(max(start - len(prompt), 0), max(start + count - len(prompt), 0))
        return prompt[start : start + count] + self.generated[generated]

    def draws(self, sequence_index: int) -> list[Draw]:
        """The choice's own draw, followed by one for each choice that will fork from it."""
        request, num_drawn = self.request, len(self.generated) + self.draws_in_flight
        banned = tuple(request.stop_tokens) if num_drawn < request.min_tokens else ()
        return [
            Draw(
                sequence_index,
                self._sampling(offset),
                request.prompt,
                self.generated,
                banned,
                self.guide,
            )
            for offset in range(self.num_draws)
        ]

    def scoring(self, sequence_index: int, count: int) -> Scoring | None:
        """What to score in the choice's next step, if anything."""
        if self.scores and self.has_unscored:
            start = self.position + 1
            if targets := self.request.prompt[start : start + count]:
                return Scoring(sequence_index, targets, self.scores.num_top)
        return None

    def take_scores(self) -> Scores | None:
        """Return the prompt's scores, if they were asked for, and stop keeping them."""
        scores, self.scores = self.scores, None
        return scores.records if scores else None

    def reset_sequence(self) -> None:
        """Start over with a sequence that has no pages and expects no KV."""
        self.sequence, self.num_incoming = new_sequence(self.request), 0

    def stop(self) -> None:
        """Generate nothing more. This sets `is_ending` if a step in flight must be waited for."""
        if self.guide:
            self.guide.has_ended = True
        self.is_ending = bool(self.tokens_in_flight) and not self.request.send

    def mark(self, stage: Stage, now_s: float) -> None:
        """Record that the request enters `stage`. Only its first choice is recorded."""
        if self.request.timeline and not self.index:
            self.request.timeline.begin(stage, now_s)

    def fork(self, index: int, sequence: Sequence) -> Choice:
        return Choice(
            self.request_id,
            self.request,
            self.max_tokens,
            self.arrived_s,
            sequence,
            self._sampling(index),
            index,
            cached_tokens=self.cached_tokens,
        )

    def append(self, sample: Sample) -> Token:
        self.generated.append(sample.token)
        self.sequence.extend([sample.token])
        self.target += 1
        reason: FinishReason | None = None
        if sample.token in self.request.stop_tokens:
            reason = "stop"
        elif len(self.generated) == self.max_tokens:
            reason = "length"
        usage = self.cached_tokens or 0, len(self.generated) == 1
        return Token(self.request_id, self.index, sample.token, sample.logprobs, reason, *usage)

    def _sampling(self, offset: int) -> SamplingParams:
        if not offset or self.sampling.seed is None:
            return self.sampling
        return replace(self.sampling, seed=self.sampling.seed + offset)


def new_sequence(request: Request) -> Sequence:
    return Sequence(request.prompt, salt=request.salt, priorities=request.priorities)
