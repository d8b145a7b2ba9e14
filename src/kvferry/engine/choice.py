"""One of a request's `n` continuations, as the scheduler sees it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from kvferry.cache import Sequence
from kvferry.engine.constraints import Guide
from kvferry.engine.prompt_scores import PromptScores
from kvferry.engine.request import FinishReason, Prefix, Request, RequestId, Token
from kvferry.engine.step import Draw, Sample, SamplingParams, Scoring
from kvferry.engine.trail import Stage


class State(Enum):
    WAITING = auto()
    """Holds nothing on the device: new, preempted or suspended."""
    LOADING = auto()
    """Admitted. Its pages are on their way up from a lower tier."""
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
    """The prompt's tokens that no worker computes for it. None until that is known."""
    num_incoming: int = 0
    """It is to get the prompt's KV up to here from a hand-off, a peer's cache or the store."""
    may_fetch: bool = False
    prefix: Prefix | None = None
    """Its request's, until that is claimed or declined."""
    target: int = field(init=False)
    """How many tokens must have KV before it can draw, or send."""
    features: bytes | None = None
    """From a hand-off: what its first tokens are drawn from."""
    tokens_in_flight: int = 0
    draws_in_flight: int = 0
    """In the steps that have been scheduled and have not completed."""
    last_draw: int = 0
    """The index of its latest draw among those of that step."""
    is_ending: bool = False
    """It ends with the step in flight, so that its recurrent state stays that of its tokens."""
    guide: Guide | None = None
    scores: PromptScores | None = None
    """Only a request's first choice has them, and only until it draws."""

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
        """A token that is still to be scored must run, even if its KV is cached."""
        return self.scores.num_scored if self.scores and self.has_unscored else None

    @property
    def seniority(self) -> tuple[int, int]:
        """Lower is admitted sooner and preempted later."""
        return self.request_id, self.index

    @property
    def position(self) -> int:
        """Where its next step starts."""
        return self.sequence.num_committed + self.tokens_in_flight

    @property
    def missing(self) -> int:
        return self.target + self.draws_in_flight - self.position

    @property
    def has_work(self) -> bool:
        """Whether it needs a step after those in flight."""
        if self.request.send:
            return bool(self.missing) and not self.is_ending
        return len(self.generated) + self.draws_in_flight < self.max_tokens and not self.is_ending

    @property
    def has_drawn(self) -> bool:
        return bool(self.generated or self.draws_in_flight)

    @property
    def num_draws(self) -> int:
        """How many tokens it draws once nothing is missing."""
        if self.request.send:
            return 0
        return 1 if self.has_drawn else self.request.n

    def tokens(self, count: int) -> list[int]:
        """Those of its next step."""
        if self.draws_in_flight:
            return [~self.last_draw]
        prompt, start = self.request.prompt, self.position
        generated = slice(max(start - len(prompt), 0), max(start + count - len(prompt), 0))
        return prompt[start : start + count] + self.generated[generated]

    def draws(self, row: int) -> list[Draw]:
        """Its own draw first, then those of the choices that will fork from it."""
        request, num_drawn = self.request, len(self.generated) + self.draws_in_flight
        banned = tuple(request.stop_tokens) if num_drawn < request.min_tokens else ()
        return [
            Draw(row, self._sampling(offset), request.prompt, self.generated, banned, self.guide)
            for offset in range(self.num_draws)
        ]

    def scoring(self, row: int, count: int) -> Scoring | None:
        """That of its next step."""
        if self.scores and self.has_unscored:
            start = self.position + 1
            if targets := self.request.prompt[start : start + count]:
                return Scoring(row, targets, self.scores.num_top)
        return None

    def mark(self, stage: Stage, now_s: float) -> None:
        """A request's trail follows its first choice."""
        if self.request.trail and not self.index:
            self.request.trail.begin(stage, now_s)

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
