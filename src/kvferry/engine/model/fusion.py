"""Replaces chains of small operations by single kernels, knowing no model by name.

Each link of such a chain costs microseconds however little it does, and together they are a fifth
of a decode step. A replacement is kept only if it is seen to give the original's answers, and
passes to the original any call whose tensors are unlike the ones that it was tried on.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kvferry.engine.model.recurrent import StatePages
from kvferry.engine.model.structure import State
from kvferry.memory import Device

_ROTATION = "apply_rotary_pos_emb"
_DELTA_RULES = ("torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule")

_Forward = Callable[..., Any]


class FusedKernels(Protocol):
    """They compute in float32. Inputs share one dtype, and their last dimension is contiguous."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
        """Normalise the last dimension, and scale it by `weight + offset`."""

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """`silu(gate) * up`, each [1, num_tokens, width]."""

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotary position embedding that pairs the first half of a head with the second.

        Heads are [1, heads, num_tokens, head_dim], and angles [1, num_tokens, head_dim].
        """


def fused_kernels_for(device: Device, dtype: str) -> FusedKernels | None:
    """On the CPU only bfloat16 has them: float32 is for exactness there, not for speed."""
    if device.is_cuda:
        from kvferry.engine.model.cuda import fusion as on_gpu

        return on_gpu
    if dtype == "bfloat16":
        from kvferry.engine.model.cpu import fusion as on_cpu

        return on_cpu
    return None


def fuse_operations(model: nn.Module, kernels: FusedKernels, dtype: torch.dtype) -> None:
    trial = _Trial(dtype, next(model.parameters()).device)
    for module in model.modules():
        for fuse in (_fuse_norm, _fuse_gate, _fuse_rotation, _fuse_delta_rule):
            if forward := fuse(module, kernels, trial):
                module.forward = forward


class _Trial:
    """Tries a replacement against the original."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator().manual_seed(0)

    def probe(self, *shape: int) -> Tensor:
        """Three tokens: one so small that an epsilon shows, one so large that a clamp does."""
        sizes = torch.tensor([1e-3, 1, 16])[:, None]
        noise = torch.randn(*shape[:-1], 3, shape[-1], generator=self._generator)
        return ((noise + 1) * sizes).to(self.device, self.dtype)  # a mean of 0 hides a layer norm

    def agree(self, original: _Forward, fused: _Forward, *inputs: Tensor) -> bool:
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
        """Row by row, to within a few roundings."""
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        tolerance = max(2 * torch.finfo(self.dtype).eps, 1e-5)
        errors = (found.float() - expected.float()).norm(dim=-1)
        return bool((errors <= tolerance * expected.float().norm(dim=-1)).all())


def _takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _fuse_norm(module: nn.Module, kernels: FusedKernels, trial: _Trial) -> _Forward | None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weight, original = getattr(module, "weight", None), module.forward
    if not eps or weight is None or weight.dim() != 1 or weight.dtype != trial.dtype:
        return None
    width = len(weight)

    def with_offset(offset: int) -> _Forward:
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


def _fuse_gate(module: nn.Module, kernels: FusedKernels, trial: _Trial) -> _Forward | None:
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


def _fuse_rotation(module: nn.Module, kernels: FusedKernels, trial: _Trial) -> _Forward | None:
    if (original := _function_called(module, _ROTATION)) is None:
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
    return _rebound(module, {_ROTATION: fused})


def _fuse_delta_rule(module: nn.Module, _: FusedKernels, trial: _Trial) -> _Forward | None:
    """In torch the rule passes over its state a dozen times, after copying it out of its pages."""
    originals = {name: _function_called(module, name) for name in _DELTA_RULES}
    if trial.device.type != "cuda" or not all(originals.values()):
        return None
    from kvferry.engine.model.cuda.state import delta_rule

    def fuse(original: Any) -> _Forward:
        def fused(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
            if not isinstance(pages := options.get("initial_state"), StatePages):
                return original(query, key, value, **options)
            g, beta = options["g"], options["beta"]
            is_plain = options.get("use_qk_l2norm_in_kernel") and g.shape == value.shape[:3]
            if is_plain and pages.state.dtype == "float32":
                return delta_rule(query, key, value, g, beta, pages), pages
            output, state = original(query, key, value, **options | {"initial_state": pages.read()})
            pages.write(state)
            return output, pages

        return fused

    rules = {name: fuse(original) for name, original in originals.items()}
    if not all(_delta_rule_agrees(rule, trial) for rule in rules.values()):
        return None
    vars(module)["takes_state_pages"] = True
    return _rebound(module, rules)


def _delta_rule_agrees(rule: _Forward, trial: _Trial) -> bool:
    """The rule is the original when it is given a tensor, and ours when it is given pages."""
    query, key, value = (trial.probe(1, 2, 16).transpose(1, 2) for _ in range(3))
    gates = trial.probe(1, 2).float().sigmoid()
    options = {"g": -gates, "beta": gates, "use_qk_l2norm_in_kernel": True}
    state = torch.linspace(-1, 1, 512, device=trial.device).view(1, 2, 16, 16)
    expected = rule(
        query, key, value, initial_state=state.clone(), output_final_state=True, **options
    )
    page = torch.zeros(1, dtype=torch.int64, device=trial.device)
    pages = StatePages(State("recurrent", 0, (2, 16, 16), "float32"), state.data_ptr(), 0, page)
    output, _ = rule(query, key, value, initial_state=pages, output_final_state=True, **options)
    found = output.flatten(1), state.flatten(1)
    return trial.agree(lambda: tuple(each.flatten(1) for each in expected), lambda: found)


def _function_called(module: nn.Module, name: str) -> _Forward | None:
    """A global function that the module's own code calls."""
    forward = inspect.unwrap(type(module).forward)
    return forward.__globals__.get(name) if name in forward.__code__.co_names else None


def _rebound(module: nn.Module, functions: dict[str, _Forward]) -> _Forward:
    """The module's own code, made to see other global functions."""
    forward = inspect.unwrap(type(module).forward)
    names = forward.__globals__ | functions
    rebound = types.FunctionType(forward.__code__, names, closure=forward.__closure__)
    rebound.__defaults__, rebound.__kwdefaults__ = forward.__defaults__, forward.__kwdefaults__
    return types.MethodType(rebound, module)
