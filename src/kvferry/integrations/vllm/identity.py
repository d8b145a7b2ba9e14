"""Derives the model id, which two servers must share before one may use the other's KV.

The weights are hashed from the checkpoint's files, because each rank has only a shard of them.
"""

from __future__ import annotations

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from kvferry.errors import KVFerryError
from kvferry.integrations.vllm.sharding import has_drafter_kv

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt")
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
_PART_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_MAX_THREADS = 16


def identify_model(config: VllmConfig, weights_id: str | None) -> str:
    """Return an id that differs whenever a prompt's KV would, wherever the model's files are.

    `weights_id`, if given, takes the place of the hash of the weight files.
    """
    model = config.model_config
    if weights_id is None:
        is_dummy = config.load_config.load_format == "dummy"
        weights_id = "dummy" if is_dummy else hash_files(_weight_files(model, config))
    settings = json.dumps(_without_provenance(model.hf_config.to_dict()), default=str)
    # vLLM chooses LongRoPE's short or long factors by --max-model-len, for all positions alike.
    if "longrope" in settings:
        text = model.hf_text_config.to_dict()
        original = (text | (text.get("rope_parameters") or {})).get(_ORIGINAL_LENGTH)
        settings += str(model.max_model_len > original if original else model.max_model_len)
    precision = model.dtype, model.quantization or "unquantized", config.cache_config.cache_dtype
    digest = hashlib.sha256(settings.encode()).hexdigest()[:16]
    return "/".join(map(str, (model.architecture, *precision, digest, weights_id)))


def identify_media(config: VllmConfig) -> str | None:
    """Return text that differs whenever the server's settings would change an image's KV.

    vLLM's hash of an image leaves those out. Return None if vLLM does not hash media at all, which
    is when both its prefix cache and its processor's cache are off.
    """
    media = config.model_config.multimodal_config
    if not (config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)):
        return None
    return json.dumps(_media_settings(config), default=str, sort_keys=True)


def identify_for_store(
    config: VllmConfig, model_id: str, weights_id: str | None, vllm_version: str
) -> str:
    """Return the model's id in the store, which covers more than `model_id` does.

    Stored KV outlives upgrades and changes of configuration. So this id adds vLLM's minor release,
    which may change what the cache's bytes mean, the drafter, and further settings that affect KV.
    """
    model, drafter = config.model_config, config.speculative_config
    settings: list[object] = [model.disable_sliding_window, *_media_settings(config)]
    is_dummy = config.load_config.load_format == "dummy"
    if is_dummy:  # random weights depend on the sharding, and on the device's generator
        settings += [config.parallel_config.tensor_parallel_size, config.device_config.device_type]
    if has_drafter_kv(config) and drafter.draft_model_config:
        draft_model = drafter.draft_model_config
        settings += [drafter.method, config.num_prefill_lookahead_tokens, draft_model.quantization]
        if draft_model.model != model.model:
            settings.append(_without_provenance(draft_model.hf_config.to_dict()))
            if weights_id is None and not is_dummy:
                settings.append(hash_files(_weight_files(draft_model, config)))
    digest = hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()[:16]
    return f"{model_id}/vllm-{'.'.join(vllm_version.split('.')[:2])}/{digest}"


def _media_settings(config: VllmConfig) -> list[object]:
    media = config.model_config.multimodal_config
    return [getattr(media, name, None) or None for name in _MEDIA_SETTINGS]


def _without_provenance(value: object) -> object:
    """Return a config in a fixed order, without the fields that only say where it came from."""
    if not isinstance(value, dict):
        return value
    return sorted(
        (str(name), _without_provenance(each))
        for name, each in value.items()
        if name not in _PROVENANCE
    )


def _weight_files(model: ModelConfig, config: VllmConfig) -> list[Path]:
    name = model.model_weights or model.model
    if os.path.isfile(name):
        return [Path(name)]
    folder = name if os.path.isdir(name) else _cached_snapshot(name, model, config)
    for pattern in _WEIGHT_PATTERNS:
        if folder and (files := sorted(Path(folder).glob(pattern))):
            return files
    raise KVFerryError(
        f"found no weight files to identify {name!r} by: set weights_id in "
        "kv_connector_extra_config, to text that changes whenever the weights do"
    )


def _cached_snapshot(name: str, model: ModelConfig, config: VllmConfig) -> str | None:
    """Return the model's folder in the Hugging Face cache, or None.

    This asks for no files, since the hub's client fails if any that was asked for is missing.
    vLLM downloads only the weight files that it loads, and a repository may have others.
    """
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            name,
            revision=model.revision,
            cache_dir=config.load_config.download_dir,
            ignore_patterns="*",
            local_files_only=True,
        )
    except (OSError, ValueError):
        return None


def hash_files(files: list[Path]) -> str:
    """Hash the files' contents, but not their names, in parts on several threads."""
    parts = [(file, at) for file in files for at in range(0, file.stat().st_size, _PART_BYTES)]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as threads:
        digests = threads.map(lambda part: _hash_part(*part), parts)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def _hash_part(file: Path, offset: int) -> bytes:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        stream.seek(offset)
        for _ in range(_PART_BYTES // _READ_BYTES):
            digest.update(stream.read(_READ_BYTES))
    return digest.digest()
