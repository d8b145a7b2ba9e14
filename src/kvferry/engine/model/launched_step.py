"""The second half of a step: sampling from its features, and reading the `Result` back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from kvferry.engine.model.loading import Model, running_on
from kvferry.engine.model.scoring import Scorer
from kvferry.engine.sampling import DrawnTokens
from kvferry.engine.step import Result, Step
from kvferry.memory import record_event


def rows_of(features: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    if list(rows) == list(range(len(rows))):
        return features[: len(rows)]
    return features[torch.tensor(rows).to(features.device, non_blocking=True)]


class LaunchedStep:
    """Implements `StepHandle`. `keep_drawn` gets the drawn tokens while they are on the device."""

    def __init__(
        self,
        step: Step,
        features: torch.Tensor,
        scorer: Scorer | None,
        model: Model,
        keep_drawn: Callable[[torch.Tensor], None],
    ) -> None:
        self._step, self._features, self._model = step, features, model
        self._scorer, self._keep_drawn = scorer, keep_drawn
        self._drawn: DrawnTokens | None = None
        self._is_finite: torch.Tensor | None = None
        self._exported: torch.Tensor | None = None

    def draw(self) -> None:
        step, features = self._step, self._features
        rows = [draw.row for draw in step.draws]
        with running_on(self._model.device):
            if rows:
                lengths = (step.starts + step.counts).tolist() + [h.length for h in step.handed]
                logits = self._model.head(rows_of(features, rows))
                self._drawn = DrawnTokens(logits, step.draws, [lengths[row] for row in rows])
                self._keep_drawn(self._drawn.tokens)
            # A sequence that draws nothing has no logits to check, but NaN KV must not be cached.
            if len(set(rows)) < len(features):
                self._is_finite = features.amax(1).isfinite().to("cpu", non_blocking=True)
            if step.exports:
                self._exported = rows_of(features, step.exports).to("cpu", non_blocking=True)
            self._ended = record_event(self._model.device)

    def has_ended(self) -> bool:
        return self._ended.query()

    def result(self) -> Result:
        self._ended.synchronize()
        samples, broken_draws = self._drawn.read() if self._drawn else ([], [])
        broken = {self._step.draws[draw].row for draw in broken_draws}
        if self._is_finite is not None:
            broken |= {row for row, is_ok in enumerate(self._is_finite.tolist()) if not is_ok}
        exported = () if self._exported is None else self._exported.contiguous().view(torch.uint8)
        scores = self._scorer.read() if self._scorer else []
        for scoring, records in zip(self._step.scorings, scores, strict=True):
            if np.isnan(records["logprob"]).any():
                broken.add(scoring.row)
        features = [row.numpy().tobytes() for row in exported]
        return Result(samples, features, frozenset(broken), scores)
