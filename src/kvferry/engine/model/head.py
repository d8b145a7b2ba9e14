"""Separates a model from its output head, so that a decode worker can run the head alone.

What the rest of the model returns for a token is called the token's *features*. Usually they are
the last hidden state. If the model scales or caps its logits after the head, the head cannot be
separated, and the features are the logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvferry.engine.model.checks import run_isolated
from kvferry.engine.model.facts import ModelFacts

Head = Callable[[Tensor], Tensor]


def detach_head(module: Any, facts: ModelFacts, device: torch.device) -> Head:
    """Make the module return features, and return the function that turns them into logits."""
    if not isinstance(layer := module.get_output_embeddings(), nn.Module):
        return unchanged
    original: Head = layer.forward
    outputs: list[Tensor] = []

    def with_extremes(hidden: Tensor) -> Tensor:
        """Return fake logits so far apart that any cap, scale or mask would change them."""
        logits = original(hidden)
        ramp = torch.linspace(-1000, 1000, logits.shape[-1], device=device)
        outputs.append(ramp.to(logits.dtype).expand_as(logits))
        return outputs[-1].clone()

    layer.forward = with_extremes
    logits = run_isolated(module, facts, device)
    if len(outputs) == 1 and torch.equal(logits.float(), outputs[0][0].float()):
        layer.forward, dtype = unchanged, getattr(torch, facts.dtype)
        return lambda features: original(features.to(dtype))
    layer.forward = original
    return unchanged


def unchanged(features: Tensor) -> Tensor:
    return features
