"""The interface between the scheduler and the model: a `Step` goes in, and a `Result` comes out.

Neither uses torch. A token's *features* are the input of the output head at that token, which is
usually the last hidden state.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvferry.engine.constraints import Guide
from kvferry.engine.prompt_scores import Scores


class SamplingParams(Struct, frozen=True, kw_only=True):
    """How a token is chosen: bias, penalties, temperature, min-p, top-k, then top-p."""

    temperature: float = 1.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    """Drop the tokens whose probability is below this fraction of the likeliest token's."""
    seed: int | None = None
    """With a seed, a draw depends only on it, the token's position and the logits."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that has been generated."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit once for each time that the token has been generated."""
    repetition_penalty: float = 1.0
    """Scales down the logit of each token that is in the prompt or has been generated."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of a token and the amount to add to its logit."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the chosen one. None reports nothing."""

    def __post_init__(self) -> None:
        amounts = (self.presence_penalty, self.frequency_penalty, *dict(self.logit_bias).values())
        rules = {
            "temperature must be finite and at least 0": 0 <= self.temperature < math.inf,
            "top_k must be at least 1": self.top_k is None or self.top_k >= 1,
            "top_p must be between 0 and 1": 0 <= self.top_p <= 1,
            "min_p must be between 0 and 1": 0 <= self.min_p <= 1,
            "repetition_penalty must be finite and above 0": 0 < self.repetition_penalty < math.inf,
            "penalties and logit_bias must be finite": all(map(math.isfinite, amounts)),
            "logprobs must be at least 0": self.logprobs is None or self.logprobs >= 0,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Draw(Struct, frozen=True):
    """A request to sample the token that follows one sequence's last token in the step."""

    sequence_index: int
    """Which of the step's sequences to draw for. Those in `Step.handed` follow the computed ones.

    With `n` above 1, several draws have the same sequence.
    """
    params: SamplingParams
    prompt: Sequence[int] = ()
    generated: Sequence[int] = ()
    """The choice's live list. It is read only after the previous step's token has been appended."""
    banned: Sequence[int] = ()
    """Tokens to avoid, such as stops before `min_tokens`, unless the guide allows nothing else."""
    guide: Guide | None = None


class Scoring(Struct, frozen=True):
    """A request for the logprobs of the prompt tokens that follow a sequence's new tokens."""

    sequence_index: int
    targets: Sequence[int]
    """For each new token of the sequence, the prompt token after it, as long as there is one."""
    num_top: int


class Handed(Struct, frozen=True):
    """A sequence whose prompt was handed off by a prefill worker, so it only needs a draw."""

    features: bytes
    """The features of the prompt's last token."""
    length: int


class Step(Struct, frozen=True, kw_only=True):
    """One forward pass over the new tokens of some sequences. Prefills and decodes may be mixed."""

    token_ids: NDArray[np.int32]
    """[num_tokens]: each sequence's new tokens, one sequence after another.

    A negative id `~i` stands for the token of the previous step's draw `i`, which may not have
    reached the host yet.
    """
    starts: NDArray[np.int32]
    """[num_sequences]: the position of each one's first new token. Earlier KV is in its pages."""
    counts: NDArray[np.int32]
    """[num_sequences]: each one's number of new tokens, at least 1. The step writes their KV."""
    page_tables: tuple[NDArray[np.int32], ...]
    """For each layer group, [num_sequences, any width], indexed by position // tokens_per_page.

    Only the entries for the new tokens and for `group.visible(start)` are read. A state group has
    one page for each sequence. It contains the state at `starts`, and the step updates it in place.
    """
    draws: tuple[Draw, ...] = ()
    handed: tuple[Handed, ...] = ()
    exports: tuple[int, ...] = ()
    """The indices of the sequences whose last token's features are returned, for a hand-off."""
    scorings: tuple[Scoring, ...] = ()


class Logprobs(Struct, frozen=True):
    """The model's own log-probabilities, before bias, penalties and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...]
    """Pairs of a token and its logprob, likeliest first."""


class Sample(Struct, frozen=True):
    """The answer to one `Draw`."""

    token: int
    logprobs: Logprobs | None = None


class Result(Struct, frozen=True):
    """What the model returns for a `Step`."""

    samples: Sequence[Sample] = ()
    """One for each of the step's `draws`."""
    features: Sequence[bytes] = ()
    """One for each of the step's `exports`."""
    broken_sequences: frozenset[int] = frozenset()
    """The indices of the sequences whose features or logits contain a NaN or an infinity."""
    scores: Sequence[Scores] = ()
    """One for each of the step's `scorings`."""


class StepHandle(Protocol):
    """A step whose forward pass has been launched. Call `draw` first, and `result` last."""

    def draw(self, before_masks: Callable[[], None] | None = None) -> None:
        """Queue the sampling on the device. Call this before launching the next step.

        If the step has grammars, `before_masks` is called just before their masks are computed.
        That takes milliseconds without the GIL, so it is the time to give other threads work.
        """

    def has_ended(self) -> bool:
        """Whether `result` would return at once."""

    def result(self) -> Result:
        """Wait for the step to end."""
