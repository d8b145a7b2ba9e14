"""Finds out a model's shape and limits, and whether it can be served, without reading weights."""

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
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from kvferry.engine.model.discovery import (
    DISCOVERY_NAME,
    OWN_ATTENTION,
    Refusal,
    discover_structure,
)
from kvferry.engine.model.structure import Structure
from kvferry.errors import KVFerryError
from kvferry.memory import Device, LayerGroup

_DTYPES = ("float32", "bfloat16", "float16")
_UNSTATED_LENGTH = 1 << 17
"""The context length of a model that has only recurrent layers and whose config gives none."""
# These RoPE types pick frequencies by the batch's longest sequence, so KV could not be reused.
_BATCH_DEPENDENT_ROPE = {"dynamic", "longrope"}
# Keys of config.json that say how it was saved, not what the model computes.
_INCIDENTAL_KEYS = {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache"}


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What is needed to plan a model's memory and to check requests, before the model is loaded."""

    name: str
    """A hub name or a folder."""
    model_type: str
    config_digest: str
    dtype: str
    structure: Structure
    groups: tuple[LayerGroup, ...]
    max_length: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    weight_bytes: int
    token_activation_bytes: int

    def activation_bytes(self, max_step_tokens: int, max_batch_size: int) -> int:
        """A generous estimate of the memory that a step needs beside the weights and the KV."""
        # Sampling with top-p holds about twelve float32 copies of the logits at its peak.
        sampling = max_batch_size * self.vocab_size * 4 * 16
        return (max_step_tokens + max_batch_size) * self.token_activation_bytes + sampling


def inspect_model(name: str, device: Device, dtype: str = "auto") -> ModelFacts:
    """Read a hub model's or a folder's config, or raise a `KVFerryError` that says why not."""
    _check_device(device)
    # Otherwise transformers buries a one-line error under a progress bar and a table of weights,
    # and advises installing kernels that kvferry replaces.
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    with failing_as(f"cannot read model {name!r}"):
        saved = _read_json(name, "config.json")
        if saved is None:
            raise KVFerryError(f"model {name!r} has no config.json, in a folder or on the hub")
        generation = _read_json(name, "generation_config.json") or {}
        config = read_config(name)
        text = config.get_text_config(decoder=True)
        with refusing(name, config.model_type):
            _check_config(config, text)
        dtype = _choose_dtype(dtype, config)
        with refusing(name, config.model_type):
            skeleton = _skeleton(config, dtype)
            sizes = {path: weight.numel() for path, weight in skeleton.named_parameters()}
            structure = discover_structure(skeleton)
            max_length = _max_length(text, structure)
        unused = tuple(f"{path}." for path in structure.unused_paths)
        num_weights = sum(size for path, size in sizes.items() if not path.startswith(unused))
        item_bytes = getattr(torch, dtype).itemsize
        relevant = {key: value for key, value in saved.items() if key not in _INCIDENTAL_KEYS}
        stated = (getattr(each, "eos_token_id", None) for each in (config, text))
        eos = generation.get("eos_token_id", next((e for e in stated if e is not None), None))
        return ModelFacts(
            name=name,
            model_type=config.model_type,
            config_digest=hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest(),
            dtype=dtype,
            structure=structure,
            groups=structure.groups(dtype),
            max_length=max_length,
            vocab_size=text.vocab_size,
            eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
            weight_bytes=num_weights * item_bytes,
            token_activation_bytes=_activation_width(text, structure) * item_bytes,
        )


def read_config(name: str) -> Any:
    """The transformers config of a model whose config.json is already on this machine."""
    return AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)


def auto_class(config: Any) -> Any:
    """A multimodal checkpoint needs the class that saved it, which knows its weights' names."""
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    is_saved_whole = multimodal and multimodal.__name__ in (config.architectures or ())
    if is_saved_whole or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


@contextlib.contextmanager
def failing_as(summary: str) -> Iterator[None]:
    """Turn any exception that transformers raises for a bad model into a one-line error."""
    try:
        yield
    except KVFerryError:
        raise
    except Exception as error:
        raise KVFerryError(f"{summary}: {_first_line(error)}") from error


@contextlib.contextmanager
def refusing(name: str, model_type: str) -> Iterator[None]:
    """Turn a `Refusal`, or a failure of the model's code, into an error that names its type."""
    try:
        yield
    except (KVFerryError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error)
        if not isinstance(error, Refusal):
            reason = f"its code fails when it is run on pages ({_first_line(error)})"
        raise KVFerryError(f"model {name!r} is not supported: {model_type}: {reason}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _check_device(device: Device) -> None:
    if device.is_cuda and device.index >= (count := torch.cuda.device_count()):
        raise KVFerryError(f"there is no {device}: torch sees {count} GPUs; try --device cpu")


def _read_json(name: str, filename: str) -> dict[str, Any] | None:
    """Read a model's JSON file, if it has it. For a quick start, try the local cache first."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return json.loads(path.read_bytes()) if path.exists() else None
    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise KVFerryError(f"model {name!r} is not a folder")
    found = try_to_load_from_cache(name, filename) or cached_file(
        name, filename, _raise_exceptions_for_missing_entries=False
    )
    return json.loads(Path(found).read_bytes()) if isinstance(found, str) else None


def _check_config(config: Any, text: Any) -> None:
    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or not any(type(config) in each for each in mappings):
        raise Refusal("it is not a decoder-only language model")
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise Refusal("it is an encoder")
    if any(getattr(each, "quantization_config", None) for each in (config, text)):
        raise Refusal("its weights are quantized")
    for rope in _ropes(text):
        if (kind := rope.get("rope_type")) in _BATCH_DEPENDENT_ROPE:
            raise Refusal(
                f"its rope_type {kind} makes a token's KV depend on the rest of the batch"
            )


def _skeleton(config: Any, dtype: str) -> Any:
    """Build the model without weights, for `discover_structure`."""
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(
                config,
                dtype=getattr(torch, dtype),
                attn_implementation=DISCOVERY_NAME,
                experts_implementation="eager",
                trust_remote_code=False,
            )
    except KeyError as error:  # the model looks its attention up in a table of its own
        raise Refusal(OWN_ATTENTION) if error.args == (DISCOVERY_NAME,) else error from None


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters, which a config gives either once or for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [part for part in (rope, *rope.values()) if isinstance(part, dict)]


def _max_length(config: Any, structure: Structure) -> int:
    """The context length. A config with YaRN may still state the length before the extension."""
    stated = getattr(config, "max_position_embeddings", None)
    if not stated and structure.attention_calls:
        raise Refusal("its config has no max_position_embeddings")
    extended = (
        int(
            (rope.get("factor") or 1)
            * (rope.get("original_max_position_embeddings") or stated or 0)
        )
        for rope in _ropes(config)
        if rope.get("rope_type") == "yarn"
    )
    return max([stated or _UNSTATED_LENGTH, *extended])


def _choose_dtype(asked: str, config: Any) -> str:
    saved = str(config.dtype or torch.float32).removeprefix("torch.")
    dtype = saved if asked == "auto" else asked
    if dtype not in _DTYPES:
        raise KVFerryError(f"dtype {dtype!r} is not supported: use one of {', '.join(_DTYPES)}")
    return dtype


def _activation_width(config: Any, structure: Structure) -> int:
    """The elements in use per token in the MLP, a layer's widest part, plus some to spare."""
    inner = structure.widest_linear or 4 * config.hidden_size
    experts = getattr(config, "num_experts_per_tok", None) or 1
    return int(6 * inner * experts + 12 * config.hidden_size)
