"""What a model's config says of it, and whether it can be served, without reading a weight."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from msgspec import Struct
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.utils import cached_file

from kvferry.errors import KVFerryError
from kvferry.memory import Device, LayerGroup

_DTYPES = ("float32", "bfloat16", "float16")
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# These choose their frequencies by the longest sequence in the batch, so KV could not be reused.
_BATCH_DEPENDENT_ROPE = {"dynamic", "longrope"}
# Keys of config.json that say how it was saved, not what the model computes.
_INCIDENTAL_KEYS = {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache"}


class ModelFacts(Struct, frozen=True, kw_only=True):
    """All that is needed to plan a model's memory and to check requests for it."""

    name: str
    """A hub name or a folder."""
    model_type: str
    config_digest: str
    dtype: str
    groups: tuple[LayerGroup, ...]
    max_length: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    weight_bytes: int
    token_activation_bytes: int

    def activation_bytes(self, max_step_tokens: int, max_batch_size: int) -> int:
        """An estimate, on the high side, of what a step needs beside the weights and the KV."""
        # Sampling with top-p holds about twelve float32 copies of the logits at its peak.
        sampling = max_batch_size * self.vocab_size * 4 * 16
        return (max_step_tokens + max_batch_size) * self.token_activation_bytes + sampling


def inspect_model(name: str, device: Device, dtype: str = "auto") -> ModelFacts:
    """Read a hub model's or a folder's config, or raise a `KVFerryError` that says why not."""
    _check_device(device)
    with failing_as(f"cannot read model {name!r}"):
        saved = _read_json(name, "config.json")
        if saved is None:
            raise KVFerryError(f"model {name!r} has no config.json, in a folder or on the hub")
        generation = _read_json(name, "generation_config.json") or {}
        config = read_config(name)
        if reason := _refusal(config):
            raise unsupported(name, reason)
        dtype = _choose_dtype(dtype, config)
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        item_bytes = getattr(torch, dtype).itemsize
        essence = {key: value for key, value in saved.items() if key not in _INCIDENTAL_KEYS}
        eos = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
        return ModelFacts(
            name=name,
            model_type=config.model_type,
            config_digest=hashlib.sha256(json.dumps(essence, sort_keys=True).encode()).hexdigest(),
            dtype=dtype,
            groups=_layer_groups(config, dtype),
            max_length=config.max_position_embeddings,
            vocab_size=config.vocab_size,
            eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
            weight_bytes=sum(weight.numel() for weight in skeleton.parameters()) * item_bytes,
            token_activation_bytes=_activation_width(config) * item_bytes,
        )


def read_config(name: str) -> Any:
    """The transformers config of a model whose config.json is already on this machine."""
    return AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)


def unsupported(name: str, reason: str) -> KVFerryError:
    return KVFerryError(f"model {name!r} is not supported: {reason}")


@contextlib.contextmanager
def failing_as(summary: str) -> Iterator[None]:
    """Turn whatever transformers raises for a bad model, of any type and length, into one line."""
    try:
        yield
    except KVFerryError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0] or type(error).__name__
        raise KVFerryError(f"{summary}: {first_line}") from error


def _check_device(device: Device) -> None:
    if device.is_cuda and device.index >= (count := torch.cuda.device_count()):
        raise KVFerryError(f"there is no {device}: torch sees {count} GPUs; try --device cpu")


def _read_json(name: str, filename: str) -> dict[str, Any] | None:
    """The hub is asked only for what the local cache knows nothing of, which keeps starts quick."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return json.loads(path.read_bytes()) if path.exists() else None
    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise KVFerryError(f"model {name!r} is not a folder")
    found = try_to_load_from_cache(name, filename) or cached_file(
        name, filename, _raise_exceptions_for_missing_entries=False
    )
    return json.loads(Path(found).read_bytes()) if isinstance(found, str) else None


def _refusal(config: Any) -> str | None:
    kind = config.model_type
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return f"{kind} is not a decoder-only language model"
    if config.get_text_config() is not config:
        return f"{kind} is multimodal"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return f"{kind} is an encoder"
    if getattr(config, "quantization_config", None):
        return "its weights are quantized"
    if getattr(config, "kv_lora_rank", None):
        return f"{kind} uses latent attention (MLA)"
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"it has layers of type {', '.join(sorted(others))}"
    if ropes := _rope_types(config) & _BATCH_DEPENDENT_ROPE:
        return f"its rope_type {ropes.pop()} makes a token's KV depend on the rest of the batch"
    if not MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].is_backend_compatible():
        return f"transformers' {kind} does not take a registered attention function"
    return None


def _rope_types(config: Any) -> set[str]:
    """The parameters are given once, or once for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return {part.get("rope_type", "") for part in (rope, *rope.values()) if isinstance(part, dict)}


def _choose_dtype(asked: str, config: Any) -> str:
    saved = str(config.dtype or torch.float32).removeprefix("torch.")
    dtype = saved if asked == "auto" else asked
    if dtype not in _DTYPES:
        raise KVFerryError(f"dtype {dtype!r} is not supported: use one of {', '.join(_DTYPES)}")
    return dtype


def _layer_groups(config: Any, dtype: str) -> tuple[LayerGroup, ...]:
    window = getattr(config, "sliding_window", None) or None
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = [window if kind == "sliding_attention" else None for kind in types]
    num_heads = config.num_attention_heads
    return tuple(
        LayerGroup(
            layers=tuple(layer for layer, its in enumerate(windows) if its == window),
            num_heads=getattr(config, "num_key_value_heads", None) or num_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // num_heads,
            dtype=dtype,
            window=window,
        )
        for window in dict.fromkeys(windows)
    )


def _activation_width(config: Any) -> int:
    """Elements alive for each token in a layer's widest part, its MLP, with room to fragment."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    experts = getattr(config, "num_experts_per_tok", None) or 1
    return int(6 * inner * experts + 12 * config.hidden_size)
