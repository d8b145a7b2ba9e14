"""Runs the gated delta rule and Mamba-2's scan as single kernels, on state that stays in its pages.

The torch versions copy the state out of its pages and then pass over it a dozen times. A mixer that
is changed here can be given `StatePages` in place of its state. Given a tensor, it runs as before.
The decode step of the convolution that precedes either recurrence also becomes one kernel.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvferry.engine.model.cuda.state import convolve_step, delta_rule, scan
from kvferry.engine.model.fusion import Trial
from kvferry.engine.model.rebinding import Forward, function_called, rebound
from kvferry.engine.model.recurrent import StatePages
from kvferry.engine.model.structure import StateTensor

_HEADS, _WIDTH = 2, 16  # the shape of a trial
_CONVOLUTION = "causal_conv1d_update"

_Recurrence = Callable[[Any], tuple[Tensor, Any]]
"""Takes a state, and returns the output and the next state."""
_Family = dict[str, tuple[Forward, Callable[[Forward, Trial], _Recurrence]]]
"""Maps the name of a transformers function to its replacement and a builder of its trial."""


def fuse_state_update(mixer: nn.Module, trial: Trial) -> bool:
    """Returns whether the mixer now takes `StatePages`."""
    recurrence = next(filter(None, (_fuse_family(mixer, each, trial) for each in _FAMILIES)), {})
    if replacements := _fuse_convolution(mixer, trial) | recurrence:
        mixer.forward = rebound(mixer, replacements)
    return bool(recurrence)


def _fuse_family(mixer: nn.Module, family: _Family, trial: Trial) -> dict[str, Forward]:
    fused: dict[str, Forward] = {}
    for name, (replacement, prepare_trial) in family.items():
        if (original := function_called(mixer, name)) is None:
            return {}
        fused[name] = partial(replacement, original)
        if not _agrees(prepare_trial(fused[name], trial), trial):
            return {}
    return fused


def _fuse_convolution(mixer: nn.Module, trial: Trial) -> dict[str, Forward]:
    if (original := function_called(mixer, _CONVOLUTION)) is None:
        return {}

    def fused(
        x: Tensor, state: Tensor, weight: Tensor, bias: Any = None, activation: Any = None
    ) -> Any:
        is_one_step = x.shape[2] == 1 and state.shape[1:] == weight.shape and state.is_contiguous()
        if is_one_step and state.dtype == x.dtype and activation in (None, "silu"):
            return convolve_step(x, state, weight, bias, activation is not None)
        return original(x, state, weight, bias, activation)

    x, state, weight = trial.probe(1, 1), trial.probe(1, 4), trial.probe(4).tanh()

    def run(function: Forward) -> tuple[Tensor, Tensor]:
        output = function(x, updated := state.clone(), weight, weight[:, 0].clone(), "silu")
        return output.flatten(1), updated

    return {_CONVOLUTION: fused} if trial.agree(lambda: run(original), lambda: run(fused)) else {}


def _delta_rule(
    original: Forward, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Any:
    if not isinstance(pages := options.get("initial_state"), StatePages):
        return original(query, key, value, **options)
    if options.get("use_qk_l2norm_in_kernel") and options["g"].shape == value.shape[:3]:
        return delta_rule(query, key, value, options["g"], options["beta"], pages), pages
    output, state = original(query, key, value, **options | {"initial_state": pages.read()})
    pages.write(state)
    return output, pages


def _scan(original: Forward, *inputs: Tensor, **options: Any) -> Any:
    if not isinstance(pages := options.get("initial_states"), StatePages):
        return original(*inputs, **options)
    x, dt, decay, b, c = inputs
    skip, dt_bias, limits = options["D"], options["dt_bias"], options.get("dt_limit")
    return scan(x, dt, decay, b, c, skip, dt_bias, limits or (0, math.inf), pages), pages


def _scan_step(original: Forward, state: Any, *inputs: Tensor, **options: Any) -> Any:
    """The caller repeats each head's parameters along its width, so only the first is used."""
    if not isinstance(state, StatePages):
        return original(state, *inputs, **options)
    x, dt, decay, b, c, skip = inputs
    x, dt, b, c = (each.unsqueeze(1) for each in (x, dt[..., 0], b, c))
    dt_bias = options["dt_bias"][:, 0]
    output = scan(x, dt, decay[:, 0, 0], b, c, skip[:, 0], dt_bias, (0, math.inf), state)[:, 0]
    return output if (gate := options.get("z")) is None else output * nn.functional.silu(gate)


def _try_delta_rule(rule: Forward, trial: Trial) -> _Recurrence:
    inputs = [trial.probe(1, _HEADS, _WIDTH).transpose(1, 2) for _ in range(3)]
    gates = trial.probe(1, _HEADS).float().sigmoid()
    options = {"g": -gates, "beta": gates, "use_qk_l2norm_in_kernel": True}
    return lambda state: rule(*inputs, initial_state=state, output_final_state=True, **options)


def _scan_probes(trial: Trial) -> list[Tensor]:
    """Test inputs: x, dt, B and C for three tokens, then each head's decay, skip and dt bias."""
    x, b, c = (trial.probe(1, _HEADS, _WIDTH).transpose(1, 2) for _ in range(3))
    decay, skip, dt_bias = torch.tensor([[-0.5, -0.1], [1, 2], [0.25, -1]], device=trial.device)
    return [x, trial.probe(1, _HEADS).tanh().float(), b, c, decay, skip, dt_bias]


def _try_scan(function: Forward, trial: Trial) -> _Recurrence:
    x, dt, b, c, decay, skip, dt_bias = _scan_probes(trial)
    options = {"D": skip, "dt_bias": dt_bias, "dt_softplus": True, "dt_limit": (0.5, 1.25)}
    options |= {"chunk_size": _WIDTH, "return_final_states": True}
    return lambda state: function(x, dt, decay, b, c, initial_states=state, **options)


def _try_scan_step(function: Forward, trial: Trial) -> _Recurrence:
    x, dt, b, c, *of_heads = _scan_probes(trial)
    dt, decay, skip, dt_bias = (
        each[..., None].expand(*each.shape, _WIDTH) for each in (dt[:, 1], *of_heads)
    )
    inputs = x[:, 1], dt, decay[..., None].expand(-1, -1, _WIDTH), b[:, 1], c[:, 1], skip
    return lambda state: (function(state, *inputs, dt_bias=dt_bias, dt_softplus=True), state)


def _agrees(run: _Recurrence, trial: Trial) -> bool:
    shape = (_HEADS, _WIDTH, _WIDTH)
    state = torch.linspace(-1, 1, math.prod(shape), device=trial.device).view(1, *shape)
    page = torch.zeros(1, dtype=torch.int64, device=trial.device)
    pages = StatePages(StateTensor("recurrent", 0, shape, "float32"), state.data_ptr(), 0, page)
    return trial.agree(
        lambda: tuple(each.flatten(1).float() for each in run(state.clone())),
        lambda: (run(pages)[0].flatten(1).float(), state.flatten(1)),
    )


_FAMILIES: tuple[_Family, ...] = (
    {
        "torch_recurrent_gated_delta_rule": (_delta_rule, _try_delta_rule),
        "torch_chunk_gated_delta_rule": (_delta_rule, _try_delta_rule),
    },
    {
        "mamba2_selective_state_update": (_scan_step, _try_scan_step),
        "mamba2_chunk_scan": (_scan, _try_scan),
    },
)
