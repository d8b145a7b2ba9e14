"""Builds a transformers model on a device, with its own weights or with seeded random ones."""

import contextlib
import hashlib
import logging
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from transformers.initialization import no_init_weights

from kvferry.engine.model.checks import check_model
from kvferry.engine.model.facts import ModelFacts, auto_class, failing_as, read_config, refusing
from kvferry.engine.model.fusion import Trial, fuse_operations, fused_kernels_for
from kvferry.engine.model.hooks import ATTENTION_NAME, Context, hook_mixer, using
from kvferry.engine.model.latent import absorb
from kvferry.engine.model.linears import replace_linears
from kvferry.errors import KVFerryError
from kvferry.memory import Device

_log = logging.getLogger(__name__)

_NOISE_PERIOD = 1_048_573  # a prime, so that no two rows of a weight start at one place in it
_FINGERPRINT_WORDS = 1 << 20


class Model(Struct, frozen=True):
    """A model that is ready to run, on one thread at a time."""

    module: torch.nn.Module
    facts: ModelFacts
    device: Device
    model_id: str
    """Equal wherever the config, the dtype and the weights are, whatever the path or the device."""

    def forward(
        self,
        token_ids: torch.Tensor,  # [num_tokens], sequences packed end to end
        positions: torch.Tensor,  # [num_tokens]
        wanted: torch.Tensor,  # indices of the tokens whose logits are returned
        context: Context,
    ) -> torch.Tensor:
        with using(context):
            output = self.module(
                input_ids=token_ids[None],
                position_ids=positions[None],
                logits_to_keep=wanted,
                use_cache=False,
            )
        logits: torch.Tensor = output.logits[0]
        return logits


@contextlib.contextmanager
def running_on(device: Device) -> Iterator[None]:
    """Triton launches on the calling thread's current device, wherever its arguments lie."""
    current = torch.cuda.device(device.index) if device.is_cuda else contextlib.nullcontext()
    with torch.inference_mode(), current:
        yield


def load_model(facts: ModelFacts, device: Device, load_format: str = "auto") -> Model:
    """Load the checkpoint (`auto`), or make the same random weights in every process (`dummy`)."""
    if load_format not in _LOADERS:
        raise ValueError(f"unknown load format {load_format!r}: use one of {list(_LOADERS)}")
    with failing_as(f"cannot load model {facts.name!r}"), running_on(device):
        module = _LOADERS[load_format](facts, torch.device(str(device)))
        module.eval().requires_grad_(False)
        identity = (facts.model_type, facts.dtype, facts.config_digest[:16], _fingerprint(module))
        with refusing(facts.name, facts.model_type):
            _adapt(module, facts, device)
            check_model(module, facts, torch.device(str(device)))
    if device.is_cuda:
        torch.cuda.empty_cache()  # the pools take their memory from the driver, not from torch
    return Model(module, facts, device, "/".join(identity))


def _adapt(module: torch.nn.Module, facts: ModelFacts, device: Device) -> None:
    """Only this model's modules change; transformers' classes and functions stay as they are."""
    latents = {each.latent_path: each for each in facts.structure.attenders if each.latent_path}
    for path, attender in latents.items():
        absorb(module.get_submodule(path), attender)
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
    """Imported here, because a build of torch for the CPU comes without Triton."""
    from kvferry.engine.model.state_fusion import fuse_state_update

    return fuse_state_update(mixer, trial)


def _load_checkpoint(facts: ModelFacts, device: torch.device) -> Any:
    def load(*, local_files_only: bool) -> Any:
        module, report = auto_class(read_config(facts.name)).from_pretrained(
            facts.name,
            dtype=getattr(torch, facts.dtype),
            attn_implementation=ATTENTION_NAME,
            local_files_only=local_files_only,
            trust_remote_code=False,
            output_loading_info=True,
        )
        _drop_unused(module, facts)
        if missing := sorted(module.state_dict().keys() & report["missing_keys"]):
            raise KVFerryError(
                f"model {facts.name!r} lacks {len(missing)} of its weights, first {missing[0]}"
            )
        return module.to(device)

    with contextlib.suppress(OSError):
        return load(local_files_only=True)
    return load(local_files_only=False)


def _make_dummy(facts: ModelFacts, device: torch.device) -> Any:
    """Repeats one block of the host's noise: torch's own generators differ between devices."""
    config, dtype = read_config(facts.name), getattr(torch, facts.dtype)
    with device, no_init_weights():
        module = auto_class(config).from_config(
            config, dtype=dtype, attn_implementation=ATTENTION_NAME, trust_remote_code=False
        )
    module.tie_weights()
    _drop_unused(module, facts)
    spread = getattr(config.get_text_config(), "initializer_range", 0.02)
    block = np.random.RandomState(0).normal(0, spread, _NOISE_PERIOD)
    noise = torch.from_numpy(block).to(dtype).to(device)
    for name, weight in module.named_parameters():
        if weight.dim() == 1 and name.endswith("weight"):  # a norm's scale
            weight.fill_(1)
            continue
        period = noise.roll(zlib.crc32(name.encode()) % _NOISE_PERIOD)
        flat, rest = weight.view(-1), weight.numel() % _NOISE_PERIOD
        flat[:rest] = period[:rest]
        flat[rest:].view(-1, _NOISE_PERIOD).copy_(period)
    return module


def _drop_unused(module: torch.nn.Module, facts: ModelFacts) -> None:
    for path in facts.structure.unused_paths:
        parent, _, name = path.rpartition(".")
        setattr(module.get_submodule(parent), name, None)


_LOADERS: dict[str, Callable[[ModelFacts, torch.device], Any]] = {
    "auto": _load_checkpoint,
    "dummy": _make_dummy,
}


def _fingerprint(module: torch.nn.Module) -> str:
    """Covers every bit of every weight, at the speed of the device that holds them.

    Each run of words is summed with odd random multipliers, modulo 2**64, and the sums are hashed.
    That catches mistakes; it does not stop someone who sets out to forge a match.
    """
    weights = [weight for _, weight in sorted(module.named_parameters())]
    odd = np.random.PCG64(0).random_raw(_FINGERPRINT_WORDS) | np.uint64(1)
    multipliers = torch.from_numpy(odd.view(np.int64)).to(weights[0].device)
    products = torch.empty_like(multipliers)
    sums = []
    for weight in weights:
        words = weight.reshape(-1).view(torch.int16 if weight.itemsize == 2 else torch.int32)
        for run in words.split(_FINGERPRINT_WORDS):
            sums.append(products[: len(run)].copy_(run).mul_(multipliers[: len(run)]).sum())
    return hashlib.sha256(torch.stack(sums).cpu().numpy().tobytes()).hexdigest()[:32]
