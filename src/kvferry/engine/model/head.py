"""Cuts a model before its output head, so that another worker can run the head alone.

What the rest of the model then returns for a token is called its features. Usually they are the
last hidden state. If a model scales or caps its logits after the head, they are the logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvferry.engine.model.checks import run_alone
from kvferry.engine.model.facts import ModelFacts

Head = Callable[[Tensor], Tensor]


def detach_head(module: Any, facts: ModelFacts, device: torch.device) -> Head:
    """Make the module return features, and return what turns those into logits."""
    if not isinstance(layer := module.get_output_embeddings(), nn.Module):
        return unchanged
    original: Head = layer.forward
    outputs: list[Tensor] = []

    def with_extremes(hidden: Tensor) -> Tensor:
        """Values so far apart that no cap, scale or mask could leave them as they are."""
        logits = original(hidden)
        ramp = torch.linspace(-1000, 1000, logits.shape[-1], device=device)
        outputs.append(ramp.to(logits.dtype).expand_as(logits))
        return outputs[-1].clone()

    layer.forward = with_extremes
    logits = run_alone(module, facts, device)
    if len(outputs) == 1 and torch.equal(logits.float(), outputs[0][0].float()):
        layer.forward, dtype = unchanged, getattr(torch, facts.dtype)
        return lambda features: original(features.to(dtype))
    layer.forward = original
    return unchanged


def unchanged(features: Tensor) -> Tensor:
    return features
