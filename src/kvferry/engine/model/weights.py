"""Gives a transformers model its weights: a copy of its own, or one that processes share.

The weights are a checkpoint's (load format `auto`), or the same random numbers in every process
and on every device (`dummy`).
"""

import contextlib
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from kvferry.engine.model.facts import ModelFacts, auto_class, read_config
from kvferry.engine.model.hooks import ATTENTION_NAME
from kvferry.engine.model.linears import merged_parameters
from kvferry.errors import KVFerryError
from kvferry.memory import Device, record_event
from kvferry.memory.shared import SharedTensors, allocate_like

LOAD_FORMATS = ("auto", "dummy")

_NOISE_PERIOD = 1_048_573  # a prime, so that no two rows of a weight start at one place in it


def with_own_weights(facts: ModelFacts, device: Device, load_format: str) -> nn.Module:
    if load_format != "dummy":
        return _read_checkpoint(facts).to(str(device))
    module = _build(facts, "cpu")
    for weight in module.parameters():
        weight.data = torch.empty_like(weight, device=str(device))
    _fill_with_noise(facts, dict(module.named_parameters()))
    return module.to(str(device))


def write_shared_weights(facts: ModelFacts, device: Device, load_format: str) -> SharedTensors:
    """Copy the weights from the host straight into shared memory, so the device has one copy."""
    is_dummy = load_format == "dummy"
    module = _build(facts, "cpu") if is_dummy else _read_checkpoint(facts)
    shared = allocate_like(_tensors(module), device, merged_parameters(module))
    targets = shared.map(writable=True)
    for name, buffer in module.named_buffers():
        targets[name].copy_(buffer)
    if is_dummy:
        _fill_with_noise(facts, {name: targets[name] for name, _ in module.named_parameters()})
    else:
        for name, weight in module.named_parameters():
            targets[name].copy_(weight)
    record_event(device).synchronize()
    return shared


def with_shared_weights(facts: ModelFacts, shared: SharedTensors) -> nn.Module:
    """Build the model on shared weights. They are read-only, and tied as in the writing process."""
    module, sources = _build(facts, "meta"), shared.map()
    blanks = _tensors(module)
    if _shapes(blanks) != _shapes(sources):
        raise KVFerryError(
            f"the config of {facts.name!r} no longer fits the weights that were loaded for it: "
            "start the server again"
        )
    parameters: dict[int, nn.Parameter] = {}
    for name, source in sources.items():
        if isinstance(blanks[name], nn.Parameter):
            _set(module, name, parameters.setdefault(id(source), nn.Parameter(source, False)))
        else:  # buffers are small, and a model may write to them
            _set(module, name, source.clone())
    return module


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, each under every name that it has."""
    return dict(
        [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]
    )


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _read_checkpoint(facts: ModelFacts) -> nn.Module:
    """Load the checkpoint on the host, from local files if they are there."""

    def load(*, local_files_only: bool) -> nn.Module:
        module, report = auto_class(read_config(facts.name)).from_pretrained(
            facts.name,
            local_files_only=local_files_only,
            output_loading_info=True,
            **_load_options(facts),
        )
        used = _without_unused(module, facts)
        if missing := sorted(used.state_dict().keys() & report["missing_keys"]):
            raise KVFerryError(
                f"model {facts.name!r} lacks {len(missing)} of its weights, first {missing[0]}"
            )
        return used

    with contextlib.suppress(OSError):
        return load(local_files_only=True)
    return load(local_files_only=False)


def _build(facts: ModelFacts, device_name: str) -> nn.Module:
    """Build the model with uninitialised parameters, which take no host memory until written."""
    config = read_config(facts.name)
    with torch.device(device_name), no_init_weights():
        module = auto_class(config).from_config(config, **_load_options(facts))
    module.tie_weights()
    return _without_unused(module, facts)


def _load_options(facts: ModelFacts) -> dict[str, Any]:
    return {
        "dtype": getattr(torch, facts.dtype),
        "attn_implementation": ATTENTION_NAME,
        "trust_remote_code": False,
    }


def _fill_with_noise(facts: ModelFacts, weights: dict[str, Tensor]) -> None:
    """Fill the weights with noise from the host, as torch's generators differ between devices."""
    spread = getattr(read_config(facts.name).get_text_config(), "initializer_range", 0.02)
    pattern = np.random.RandomState(0).normal(0, spread, _NOISE_PERIOD)
    device = next(iter(weights.values())).device
    noise = torch.from_numpy(pattern).to(getattr(torch, facts.dtype)).to(device)
    for name, weight in weights.items():
        if weight.dim() == 1 and name.endswith("weight"):  # a norm's scale
            weight.fill_(1)
            continue
        period = noise.roll(zlib.crc32(name.encode()) % _NOISE_PERIOD)
        flat, rest = weight.view(-1), weight.numel() % _NOISE_PERIOD
        flat[:rest] = period[:rest]
        flat[rest:].view(-1, _NOISE_PERIOD).copy_(period)


def _without_unused(module: nn.Module, facts: ModelFacts) -> nn.Module:
    for path in facts.structure.unused_paths:
        _set(module, path, None)
    return module


def _set(module: nn.Module, path: str, value: Tensor | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(module.get_submodule(parent), name, value)
