"""Replaces chains of small operations by single kernels, knowing no model by name.

On a GPU each link of such a chain costs about 2 µs however little it does, and together they are
a fifth of a decode step. A replacement is kept only if it is seen to give the original's answers.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kvferry.engine.model import fusion_kernels

_ROTATION = "apply_rotary_pos_emb"


def fuse_operations(model: nn.Module, dtype: torch.dtype) -> None:
    """Only this model's modules change; transformers' classes and functions stay as they are."""
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(0)

    def probe(*shape: int) -> torch.Tensor:
        """Three tokens: one so small that an epsilon shows, one so large that a clamp does."""
        sizes = torch.tensor([1e-3, 1, 16])[:, None]
        noise = torch.randn(*shape[:-1], 3, shape[-1], generator=generator)
        return ((noise + 1) * sizes).to(device, dtype)  # a mean of 0 would hide a layer norm

    for module in model.modules():
        for fuse in (_fuse_norm, _fuse_gate, _fuse_rotation):
            if forward := fuse(module, probe):
                module.forward = forward


_Probe = Callable[..., torch.Tensor]
_Forward = Callable[..., Any]


def _agree(original: _Forward, fused: _Forward, *inputs: torch.Tensor) -> bool:
    try:
        expected = original(*inputs)
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments, or other shapes
        return False
    found = fused(*inputs)
    if type(found) is not type(expected):
        return False
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    return all(_are_close(*pair) for pair in pairs)


def _are_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Row by row, to within a few roundings."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = max(2 * torch.finfo(found.dtype).eps, 1e-5)
    errors = (found.float() - expected.float()).norm(dim=-1)
    return bool((errors <= tolerance * expected.float().norm(dim=-1)).all())


def _takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _fuse_norm(module: nn.Module, probe: _Probe) -> _Forward | None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weight = getattr(module, "weight", None)
    if not eps or weight is None or weight.dim() != 1 or not _takes_one_argument(module):
        return None
    for offset in (0, 1):
        fused = functools.partial(fusion_kernels.rms_norm, weight=weight, eps=eps, offset=offset)
        if _agree(module, fused, probe(1, len(weight))):
            return fused
    return None


def _fuse_gate(module: nn.Module, probe: _Probe) -> _Forward | None:
    gate, up, down = (getattr(module, f"{name}_proj", None) for name in ("gate", "up", "down"))
    width = getattr(module, "hidden_size", None)
    if not (callable(gate) and callable(up) and callable(down) and width):
        return None

    def fused(x: torch.Tensor) -> Any:
        return down(fusion_kernels.silu_gate(gate(x), up(x)))

    return fused if _takes_one_argument(module) and _agree(module, fused, probe(1, width)) else None


def _fuse_rotation(module: nn.Module, probe: _Probe) -> _Forward | None:
    """The rotation is a global function, so the module's own code is rebound to see another."""
    forward = inspect.unwrap(type(module).forward)
    if _ROTATION not in forward.__code__.co_names or _ROTATION not in forward.__globals__:
        return None
    original = forward.__globals__[_ROTATION]
    inputs = (probe(1, 2, 32), probe(1, 1, 32), probe(1, 32).cos(), probe(1, 32).sin())
    if not _agree(original, fusion_kernels.rotate, *inputs):
        return None
    names = forward.__globals__ | {_ROTATION: functools.partial(_rotate, original)}
    rebound = types.FunctionType(
        forward.__code__, names, None, forward.__defaults__, forward.__closure__
    )
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return types.MethodType(rebound, module)


def _rotate(original: _Forward, *inputs: Any, **options: Any) -> Any:
    """Calls unlike the probe, such as those that turn only part of a head, go to the original."""
    if len(inputs) == 4 and not options:
        query, key, cos, _ = inputs
        alike = query.dtype == key.dtype == cos.dtype and query.stride(-1) == key.stride(-1) == 1
        if alike and cos.shape == (1, *query.shape[2:]) == (1, *key.shape[2:]):
            return fusion_kernels.rotate(*inputs)
    return original(*inputs, **options)
