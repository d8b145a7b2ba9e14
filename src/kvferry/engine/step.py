"""What the scheduler asks of the model in one step, and what comes back: plain data, no torch."""

import math
from collections.abc import Sequence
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
    """Tokens that are less likely than this share of the likeliest are dropped."""
    seed: int | None = None
    """With a seed, a draw depends only on it, the token's position and the logits."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that has been generated."""
    frequency_penalty: float = 0.0
    """The same, once for each time that it was generated."""
    repetition_penalty: float = 1.0
    """Scales down the logit of each token that is in the prompt or has been generated."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """(token, amount added to its logit)."""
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
    """Asks for the token that follows one sequence's last token in the step."""

    row: int
    """Which of the step's sequences, after which come its `handed`. Several draws may name one."""
    params: SamplingParams
    prompt: Sequence[int] = ()
    generated: Sequence[int] = ()
    """This and `prompt` are read only once the step before has ended."""
    banned: Sequence[int] = ()
    """Drawn only if the guide allows nothing else, such as the end of text before `min_tokens`."""
    guide: Guide | None = None


class Scoring(Struct, frozen=True):
    """Asks for the log-probabilities of the prompt tokens that follow a sequence's new tokens."""

    row: int
    targets: Sequence[int]
    """The token after each of its new tokens, as far as the prompt goes."""
    num_top: int


class Handed(Struct, frozen=True):
    """A sequence whose prompt another worker has run, so that only its first draw is left."""

    features: bytes
    """The input of the output head at its last token."""
    length: int


class Step(Struct, frozen=True, kw_only=True):
    """One forward pass over the new tokens of some sequences, in any order of long and short."""

    token_ids: NDArray[np.int32]
    """[num_tokens]: each sequence's new tokens, one sequence after another.

    `~i` stands for the token of the previous step's draw `i`, which may still be on the device.
    """
    starts: NDArray[np.int32]
    """[num_sequences]: the position of its first new token. The KV before that is in its pages."""
    counts: NDArray[np.int32]
    """[num_sequences]: how many new tokens it has, at least 1. The step writes their KV."""
    page_tables: tuple[NDArray[np.int32], ...]
    """Per layer group, [num_sequences, any width], indexed by position // tokens_per_page.

    Only entries for the new tokens and for `group.visible(start)` are read. A state group has
    one page a sequence, which holds its state before `starts`, and afterwards that after the step.
    """
    draws: tuple[Draw, ...] = ()
    handed: tuple[Handed, ...] = ()
    exports: tuple[int, ...] = ()
    """The sequences whose features another worker will draw from."""
    scorings: tuple[Scoring, ...] = ()


class Logprobs(Struct, frozen=True):
    """The model's own log-probabilities, before bias, penalties and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...]
    """(token, logprob), likeliest first."""


class Sample(Struct, frozen=True):
    """The answer to one `Draw`."""

    token: int
    logprobs: Logprobs | None = None


class Result(Struct, frozen=True):
    samples: Sequence[Sample] = ()
    features: Sequence[bytes] = ()
    """For each of the step's `exports`."""
    broken_rows: frozenset[int] = frozenset()
    """Those whose features or logits have a NaN or an infinity."""
    scores: Sequence[Scores] = ()
    """For each of the step's `scorings`."""


class Launched(Protocol):
    """A step whose forward pass is on its way. Call `draw` first, and `result` last."""

    def draw(self) -> None:
        """Queue the sampling. It must come before the next step is launched."""

    def has_ended(self) -> bool:
        """Whether `result` would return at once."""

    def result(self) -> Result:
        """Wait for the step to end."""
