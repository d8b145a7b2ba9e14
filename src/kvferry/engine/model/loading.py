"""Builds a transformers model on a device, with its own weights or with seeded random ones."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator

import numpy as np
import torch
from msgspec import Struct

from kvferry.engine.model.checks import check_model
from kvferry.engine.model.facts import ModelFacts, failing_as, refusing
from kvferry.engine.model.fusion import Trial, fuse_operations, fused_kernels_for
from kvferry.engine.model.head import Head, detach_head, unchanged
from kvferry.engine.model.hooks import Context, hook_mixer, using
from kvferry.engine.model.last_mlp import trim_last_mlp
from kvferry.engine.model.latent import absorb
from kvferry.engine.model.linears import replace_linears
from kvferry.engine.model.weights import (
    LOAD_FORMATS,
    with_own_weights,
    with_shared_weights,
    write_shared_weights,
)
from kvferry.memory import Device
from kvferry.memory.shared import SharedTensors

_log = logging.getLogger(__name__)

_FINGERPRINT_WORDS = 1 << 20


class Model(Struct, frozen=True):
    """A model that is ready to run, on one thread at a time."""

    module: torch.nn.Module
    facts: ModelFacts
    device: Device
    model_id: str
    """Identifies the config, the dtype and the weights, whatever their path and device."""
    head: Head
    """Turns the features that `forward` returns into logits."""

    @property
    def features_are_logits(self) -> bool:
        return self.head is unchanged

    def forward(
        self,
        token_ids: torch.Tensor,  # [num_tokens], sequences packed end to end
        positions: torch.Tensor,  # [num_tokens]
        wanted: torch.Tensor,  # indices of the tokens whose features are returned
        context: Context,
    ) -> torch.Tensor:
        with using(context):
            output = self.module(
                input_ids=token_ids[None],
                position_ids=positions[None],
                logits_to_keep=wanted,
                use_cache=False,
            )
        features: torch.Tensor = output.logits[0]
        return features


@contextlib.contextmanager
def running_on(device: Device) -> Iterator[None]:
    """Enter inference mode and select the device: Triton launches on the thread's current one."""
    current = torch.cuda.device(device.index) if device.is_cuda else contextlib.nullcontext()
    with torch.inference_mode(), current:
        yield


@contextlib.contextmanager
def _loading(facts: ModelFacts, device: Device, load_format: str) -> Iterator[None]:
    if load_format not in LOAD_FORMATS:
        raise ValueError(f"unknown load format {load_format!r}: use one of {list(LOAD_FORMATS)}")
    with failing_as(f"cannot load model {facts.name!r}"), running_on(device):
        yield


def share_weights(facts: ModelFacts, device: Device, load_format: str = "auto") -> SharedTensors:
    """Load the weights into memory that any number of processes can give to `load_model`."""
    with _loading(facts, device, load_format):
        return write_shared_weights(facts, device, load_format)


def load_model(
    facts: ModelFacts,
    device: Device,
    load_format: str = "auto",
    shared: SharedTensors | None = None,
) -> Model:
    """Load the checkpoint (`auto`), or make the same random weights in every process (`dummy`).

    If `shared` is given, the model uses those weights instead. They must come from `share_weights`
    on the same device.
    """
    with _loading(facts, device, load_format):
        if shared is None:
            module = with_own_weights(facts, device, load_format)
        else:
            module = with_shared_weights(facts, shared)
        module.eval().requires_grad_(False)
        fingerprint = _fingerprint(_weights(module, load_format))
        identity = (facts.model_type, facts.dtype, facts.config_digest[:16], fingerprint)
        with refusing(facts.name, facts.model_type):
            _adapt(module, facts, device)
            check_model(module, facts, torch.device(str(device)))
            trim_last_mlp(module, facts, torch.device(str(device)))
            head = detach_head(module, facts, torch.device(str(device)))
    if device.is_cuda:
        torch.cuda.empty_cache()  # the pools take their memory from the driver, not from torch
    return Model(module, facts, device, "/".join(identity), head)


def _adapt(module: torch.nn.Module, facts: ModelFacts, device: Device) -> None:
    """Install hooks and faster kernels on this model's modules, not on transformers' classes."""
    calls = facts.structure.attention_calls
    latents = {call.latent_path: call for call in calls if call.latent_path}
    for path, call in latents.items():
        absorb(module.get_submodule(path), call)
    replace_linears(module)
    trial = Trial(getattr(torch, facts.dtype), torch.device(str(device)))
    if kernels := fused_kernels_for(device, facts.dtype):
        fuse_operations(module, kernels, trial)
    slow = set()
    for mixer in facts.structure.mixers:
        part = module.get_submodule(mixer.path)
        takes_pages = device.is_cuda and _fuse_state_update(part, trial)
        hook_mixer(part, mixer, takes_pages)
        if device.is_cuda and not takes_pages and any(s.kind == "recurrent" for s in mixer.states):
            slow.add(type(part).__name__)
    for name in sorted(slow):
        _log.warning("kvferry has no GPU kernel for %s, which will be slow", name)


def _fuse_state_update(mixer: torch.nn.Module, trial: Trial) -> bool:
    """The import is deferred, because torch's CPU build comes without Triton."""
    from kvferry.engine.model.state_fusion import fuse_state_update

    return fuse_state_update(mixer, trial)


def _weights(module: torch.nn.Module, load_format: str) -> list[torch.Tensor]:
    """The parameters, and the buffers that a checkpoint sets, such as DeepSeek-V3's router bias."""
    saved = () if load_format == "dummy" else module.state_dict()
    buffers = [each for name, each in sorted(module.named_buffers()) if name in saved]
    return [each for _, each in sorted(module.named_parameters())] + buffers


def _fingerprint(weights: list[torch.Tensor]) -> str:
    """Hash every bit of every weight, on the device that the weights are on.

    Each slice of a weight is summed with odd random multipliers, modulo 2**64, and the totals are
    hashed. That catches mistakes, but does not stop a deliberate forgery.
    """
    odd = np.random.PCG64(0).random_raw(_FINGERPRINT_WORDS) | np.uint64(1)
    multipliers = torch.from_numpy(odd.view(np.int64)).to(weights[0].device)
    products = torch.empty_like(multipliers)
    sums = []
    for weight in weights:
        word = {1: torch.int8, 2: torch.int16}.get(weight.itemsize, torch.int32)
        words = weight.reshape(-1).view(word)
        for part in words.split(_FINGERPRINT_WORDS):
            sums.append(products[: len(part)].copy_(part).mul_(multipliers[: len(part)]).sum())
    return hashlib.sha256(torch.stack(sums).cpu().numpy().tobytes()).hexdigest()[:32]
