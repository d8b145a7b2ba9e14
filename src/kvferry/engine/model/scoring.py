"""Computes prompt scores, a slice of tokens at a time to bound the memory for logits."""

from collections.abc import Sequence

import numpy as np
import torch

from kvferry.engine.model.head import Head
from kvferry.engine.prompt_scores import Scores, score_dtype
from kvferry.engine.step import Scoring


class Scorer:
    """Queues the scoring of a step's prompt tokens, without waiting for the device.

    `features` has one row for each target of each scoring, in order.
    """

    def __init__(
        self, scorings: Sequence[Scoring], features: torch.Tensor, head: Head, slice_rows: int
    ) -> None:
        self._scorings = scorings
        num_top = max(each.num_top for each in scorings)
        targets = torch.tensor([token for each in scorings for token in each.targets])
        targets = targets.to(features.device, non_blocking=True)
        slices = [
            _score(head(rows), tokens[:, None], num_top)
            for rows, tokens in zip(
                features.split(slice_rows), targets.split(slice_rows), strict=True
            )
        ]
        columns = zip(*slices, strict=True)
        self._on_host = [torch.cat(each).to("cpu", non_blocking=True) for each in columns]

    def read(self) -> list[Scores]:
        """Return the records of each scoring. The caller must first wait for the device."""
        logprobs, ranks, top_logprobs, top_tokens = (each.numpy() for each in self._on_host)
        found, start = [], 0
        for scoring in self._scorings:
            rows = slice(start, start := start + len(scoring.targets))
            records = np.empty(len(scoring.targets), score_dtype(scoring.num_top))
            records["logprob"], records["rank"] = logprobs[rows], ranks[rows]
            records["top_tokens"] = top_tokens[rows, : scoring.num_top]
            records["top_logprobs"] = top_logprobs[rows, : scoring.num_top]
            found.append(records)
        return found


def _score(logits: torch.Tensor, targets: torch.Tensor, num_top: int) -> tuple[torch.Tensor, ...]:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    chosen = logprobs.gather(1, targets)
    ranks = (logprobs > chosen).sum(1, dtype=torch.int32) + 1
    return chosen.flatten(), ranks, *logprobs.topk(num_top)
