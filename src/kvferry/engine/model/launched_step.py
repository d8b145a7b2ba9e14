"""The second half of a step: sampling from its features, and reading the `Result` back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from kvferry.engine.model.loading import Model, running_on
from kvferry.engine.model.scoring import Scorer
from kvferry.engine.sampling import DrawnTokens
from kvferry.engine.step import Result, Step
from kvferry.memory import record_event


def select_features(features: torch.Tensor, indices: Sequence[int]) -> torch.Tensor:
    if list(indices) == list(range(len(indices))):
        return features[: len(indices)]
    return features[torch.tensor(indices).to(features.device, non_blocking=True)]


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

    def draw(self, before_masks: Callable[[], None] | None = None) -> None:
        step, features = self._step, self._features
        indices = [draw.sequence_index for draw in step.draws]
        with running_on(self._model.device):
            if indices:
                lengths = (step.starts + step.counts).tolist() + [h.length for h in step.handed]
                logits = self._model.head(select_features(features, indices))
                positions = [lengths[index] for index in indices]
                self._drawn = DrawnTokens(logits, step.draws, positions, before_masks)
                self._keep_drawn(self._drawn.tokens)
            # A sequence that draws nothing has no logits to check, but NaN KV must not be cached.
            if len(set(indices)) < len(features):
                self._is_finite = features.amax(1).isfinite().to("cpu", non_blocking=True)
            if step.exports:
                exported = select_features(features, step.exports)
                self._exported = exported.to("cpu", non_blocking=True)
            self._ended = record_event(self._model.device)

    def has_ended(self) -> bool:
        return self._ended.query()

    def result(self) -> Result:
        self._ended.synchronize()
        samples, broken_draws = self._drawn.read() if self._drawn else ([], [])
        broken = {self._step.draws[draw].sequence_index for draw in broken_draws}
        if self._is_finite is not None:
            broken |= {index for index, is_ok in enumerate(self._is_finite.tolist()) if not is_ok}
        exported = () if self._exported is None else self._exported.contiguous().view(torch.uint8)
        scores = self._scorer.read() if self._scorer else []
        for scoring, records in zip(self._step.scorings, scores, strict=True):
            if np.isnan(records["logprob"]).any():
                broken.add(scoring.sequence_index)
        features = [each.numpy().tobytes() for each in exported]
        return Result(samples, features, frozenset(broken), scores)
