"""Runs a model's last MLP only for the tokens whose features are wanted.

Once the last layer has written its KV, nothing reads the other tokens again. For a model of 32
layers, that saves 2% of a prefill.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kvferry.engine.model.checks import run_isolated
from kvferry.engine.model.facts import ModelFacts
from kvferry.engine.model.hooks import current_context


def trim_last_mlp(module: nn.Module, facts: ModelFacts, device: torch.device) -> None:
    """Trim the last MLP, if it is called once and maps one tensor to another of the same shape."""
    mlps = [part for name, part in module.named_modules() if name.endswith(".mlp")]
    if not mlps:
        return
    mlp, original = mlps[-1], mlps[-1].forward
    calls: list[bool] = []

    def observed(*args: Any, **options: Any) -> Any:
        output = original(*args, **options)
        is_plain = len(args) == 1 and not options and isinstance(output, Tensor)
        calls.append(is_plain and output.shape == args[0].shape and output.shape[:-2] == (1,))
        return output

    def trimmed(x: Tensor) -> Any:
        wanted = current_context().tokens_still_needed()
        if wanted is None or 2 * len(wanted) > x.shape[1]:
            return original(x)
        output = original(x[:, wanted])
        return output.new_zeros(x.shape).index_copy_(1, wanted, output)

    mlp.forward = observed
    run_isolated(module, facts, device)
    mlp.forward = trimmed if calls == [True] else original
