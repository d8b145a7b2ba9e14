"""Prompt scores: the logprobs that the model gives to a prompt's tokens, as compact records."""

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.void]
"""One record of `score_dtype` for each scored token. A prompt's first token has no score."""


def score_dtype(num_top: int) -> np.dtype[np.void]:
    """A token's logprob and rank (1 is likeliest), and the `num_top` likeliest at its position."""
    top = [("top_tokens", "<i4", (num_top,)), ("top_logprobs", "<f4", (num_top,))]
    return np.dtype([("logprob", "<f4"), ("rank", "<i4"), *top])


class PromptScores:
    """Collects a prompt's scores from its prefill steps. Record `i` belongs to token `i + 1`."""

    def __init__(self, prompt_tokens: int, num_top: int) -> None:
        self.num_top = num_top
        self.records: Scores = np.empty(prompt_tokens - 1, score_dtype(num_top))
        self.num_scored = 0

    @property
    def is_complete(self) -> bool:
        return self.num_scored == len(self.records)

    def add(self, start: int, records: Scores) -> None:
        """Store records from index `start` on. After a preemption, some may be written again."""
        self.records[start : start + len(records)] = records
        self.num_scored = max(self.num_scored, start + len(records))

    def adopt(self, data: bytes) -> None:
        """Use a prefill worker's records, unless their size shows that it scored differently."""
        if len(data) == self.records.nbytes:
            self.add(0, np.frombuffer(data, self.records.dtype))
