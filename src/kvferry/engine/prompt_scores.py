"""The log-probabilities that the model gives to the tokens of a prompt, as compact records."""

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.void]
"""One record for each scored token, of `score_dtype`. A prompt's first token has no score."""


def score_dtype(num_top: int) -> np.dtype[np.void]:
    """A token's logprob and its rank from 1, then the likeliest tokens at its position."""
    top = [("top_tokens", "<i4", (num_top,)), ("top_logprobs", "<f4", (num_top,))]
    return np.dtype([("logprob", "<f4"), ("rank", "<i4"), *top])


class PromptScores:
    """Gathers a prompt's scores from the steps that run it. Record `i` is that of token `i + 1`."""

    def __init__(self, prompt_tokens: int, num_top: int) -> None:
        self.num_top = num_top
        self.records: Scores = np.empty(prompt_tokens - 1, score_dtype(num_top))
        self.num_scored = 0

    @property
    def is_complete(self) -> bool:
        return self.num_scored == len(self.records)

    def add(self, start: int, records: Scores) -> None:
        """After a preemption, a step may score tokens again."""
        self.records[start : start + len(records)] = records
        self.num_scored = max(self.num_scored, start + len(records))

    def adopt(self, data: bytes) -> None:
        """Take the records that a prefill worker made, unless it was asked for other ones."""
        if len(data) == self.records.nbytes:
            self.add(0, np.frombuffer(data, self.records.dtype))
