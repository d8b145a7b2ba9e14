"""Replaces chains of small operations with single kernels, without any code for a specific model.

Each operation costs microseconds however little it does, and together they take a fifth of a decode
step. A replacement is used only if it matches the original on test inputs. It falls back to the
original for any call whose tensors differ in kind from those inputs.
"""

import inspect
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kvferry.engine.model.rebinding import Forward, function_called, rebound
from kvferry.memory import Device

_ROTATION = "apply_rotary_pos_emb"


class FusedKernels(Protocol):
    """One device's fused kernels, which compute in float32.

    A call's inputs have the same dtype, and are contiguous in their last dimension.
    """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
        """Normalise the last dimension, and scale it by `weight + offset`."""

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """`silu(gate) * up`, each [1, num_tokens, width]."""

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotary position embedding that pairs the first half of a head with the second.

        Heads are [1, heads, num_tokens, head_dim], and angles [1, num_tokens, head_dim].
        """


def fused_kernels_for(device: Device, dtype: str) -> FusedKernels | None:
    """On the CPU only bfloat16 is fused, since float32 is chosen there for exactness, not speed."""
    if device.is_cuda:
        from kvferry.engine.model.cuda import fusion as on_gpu

        return on_gpu
    if dtype == "bfloat16":
        from kvferry.engine.model.cpu import fusion as on_cpu

        return on_cpu
    return None


class Trial:
    """Compares a replacement with the original on random inputs."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator().manual_seed(0)

    def probe(self, *shape: int) -> Tensor:
        """Three random tokens. A tiny one exposes an epsilon, and a large one exposes a clamp."""
        sizes = torch.tensor([1e-3, 1, 16])[:, None]
        noise = torch.randn(*shape[:-1], 3, shape[-1], generator=self._generator)
        return ((noise + 1) * sizes).to(self.device, self.dtype)  # at mean 0, LayerNorm = RMSNorm

    def agree(self, original: Forward, fused: Forward, *inputs: Tensor) -> bool:
        try:
            expected = original(*inputs)
        except (TypeError, ValueError, RuntimeError):  # it takes other arguments, or other shapes
            return False
        found = fused(*inputs)
        if type(found) is not type(expected):
            return False
        if isinstance(found, tuple):
            return len(found) == len(expected) and all(map(self._are_close, found, expected))
        return self._are_close(found, expected)

    def _are_close(self, found: Tensor, expected: Tensor) -> bool:
        """Compare each vector along the last dimension, allowing for a few rounding errors."""
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        tolerance = max(2 * torch.finfo(self.dtype).eps, 1e-5)
        errors = (found.float() - expected.float()).norm(dim=-1)
        return bool((errors <= tolerance * expected.float().norm(dim=-1)).all())


def fuse_operations(model: nn.Module, kernels: FusedKernels, trial: Trial) -> None:
    for module in model.modules():
        for fuse in (_fuse_norm, _fuse_gate, _fuse_rotation):
            if forward := fuse(module, kernels, trial):
                module.forward = forward


def _takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _fuse_norm(module: nn.Module, kernels: FusedKernels, trial: Trial) -> Forward | None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weight, original = getattr(module, "weight", None), module.forward
    if not eps or weight is None or weight.dim() != 1 or weight.dtype != trial.dtype:
        return None
    width = len(weight)

    def with_offset(offset: int) -> Forward:
        def fused(x: Tensor) -> Any:
            if x.dtype != trial.dtype or x.shape[-1] != width:
                return original(x)
            return kernels.rms_norm(x, weight, eps, offset)

        return fused

    def gated(x: Tensor, gate: Tensor | None = None) -> Any:
        if gate is None or gate.shape != x.shape or not x.dtype == gate.dtype == trial.dtype:
            return original(x, gate)
        normed = kernels.rms_norm(x, weight, eps, 0).view(1, -1, width)
        return kernels.silu_gate(gate.reshape(normed.shape), normed).view(x.shape)

    if len(inspect.signature(original).parameters) == 2:
        probes = trial.probe(1, width), trial.probe(1, width)
        return gated if trial.agree(original, gated, *probes) else None
    candidates = map(with_offset, (0, 1) if _takes_one_argument(module) else ())
    return next((f for f in candidates if trial.agree(original, f, trial.probe(1, width))), None)


def _fuse_gate(module: nn.Module, kernels: FusedKernels, trial: Trial) -> Forward | None:
    gate, up, down = (getattr(module, f"{name}_proj", None) for name in ("gate", "up", "down"))
    width, original = getattr(module, "hidden_size", None), module.forward
    if not (callable(gate) and callable(up) and callable(down) and width):
        return None

    def fused(x: Tensor) -> Any:
        if x.dtype != trial.dtype or x.shape[:-2] != (1,):
            return original(x)
        return down(kernels.silu_gate(gate(x), up(x)))

    agrees = _takes_one_argument(module) and trial.agree(original, fused, trial.probe(1, width))
    return fused if agrees else None


def _fuse_rotation(module: nn.Module, kernels: FusedKernels, trial: Trial) -> Forward | None:
    if (original := function_called(module, _ROTATION)) is None:
        return None

    def fused(*inputs: Any, **options: Any) -> Any:
        if len(inputs) == 4 and not options:
            query, key, cos, _ = inputs
            whole_heads = cos.shape == (1, *query.shape[2:]) == (1, *key.shape[2:])
            one_dtype = query.dtype == key.dtype == cos.dtype == trial.dtype
            if whole_heads and one_dtype and query.stride(3) == key.stride(3) == 1:
                return kernels.rotate(*inputs)
        return original(*inputs, **options)

    heads, angles = trial.probe(1, 3, 32), trial.probe(1, 32)
    if not trial.agree(original, fused, heads[:, :2], heads[:, 2:], angles.cos(), angles.sin()):
        return None
    return rebound(module, {_ROTATION: fused})
