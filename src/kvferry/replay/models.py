"""The shape of a model's KV, from its config alone, whether or not the server can run the model.

Three sources are tried, the most exact first: the server's own inspection; what transformers' class
leaves in its cache after a pass without weights; and the usual fields of `config.json`.
"""

import contextlib
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import CONFIG_MAPPING

from kvferry.engine.model.facts import failing_as, inspect_model, read_config
from kvferry.errors import KVFerryError
from kvferry.memory import HOST, LayerGroup
from kvferry.replay.observed import Shape, kv_dtype, observe_shape

_MAX_LAYERS = 4096
_SYNONYMS = {
    "layers": ("num_hidden_layers", "num_layers", "n_layer", "n_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("head_dim", "kv_channels"),
}
_UNPLAIN_FIELD = re.compile(
    r"mamba|ssm|rwkv|conv|recurr|linear_att|state_size|hybrid|index_|compress|kv_shar|shared_kv"
    r"|block_configs|block_types|attn_type|attention_types|pattern|attention_chunk"
)
"""Fields that show layers to keep something other than K and V, or to differ from each other."""


def read_shape(name: str) -> Shape:
    """`name` is a hub name or a folder. Only the config is fetched, and no remote code is run."""
    try:
        return Shape(inspect_model(name, HOST).groups)
    except KVFerryError:
        if (saved := _saved_config(name)) is None:
            raise
    with failing_as(f"cannot tell the shape of the KV of model {name!r}"):
        if saved.get("model_type") in CONFIG_MAPPING:
            return observe_shape(read_config(name))
        caveat = (
            f"transformers has no class for {name}, so its sizes come from the usual fields of "
            "config.json: check them against the model's card"
        )
        return Shape(_stated_groups(saved), caveat)


def _saved_config(name: str) -> dict[str, Any] | None:
    """Read `config.json` from the folder, or from the hub's cache, where `inspect_model` put it."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        is_folder = Path(name).is_dir()
        path = (
            Path(name, "config.json") if is_folder else try_to_load_from_cache(name, "config.json")
        )
        if isinstance(path, str | Path):
            saved = json.loads(Path(path).read_bytes())
            return saved if isinstance(saved, dict) else None
    return None


def _stated_groups(saved: dict[str, Any]) -> tuple[LayerGroup, ...]:
    """Build layer groups from the usual fields of a config.

    Raises unless every layer keeps K and V, or a latent, because a guess at others would mislead.
    """
    nested = (saved.get(key) for key in ("text_config", "llm_config", "language_config"))
    text = next((each for each in nested if isinstance(each, dict)), saved)
    if unplain := [key for key, value in text.items() if value and _UNPLAIN_FIELD.search(key)]:
        raise ValueError(
            f"transformers has no class for it, and its {unplain[0]} shows that its "
            "layers are not all plain attention"
        )

    def field(*keys: str, default: int | None = None) -> int:
        value = next((text[key] for key in keys if text.get(key) is not None), default)
        if type(value) is not int or value < 1:
            raise ValueError(f"its config.json has no whole number above 0 for {keys[0]}")
        return value

    dtype = kv_dtype(*(each.get(key) for each in (saved, text) for key in ("dtype", "torch_dtype")))
    shape: dict[str, Any]
    if text.get("kv_lora_rank"):
        head_dim = field("kv_lora_rank") + field("qk_rope_head_dim")
        shape = {"num_heads": 1, "head_dim": head_dim, "num_buffers": 1}
    else:
        num_heads = field(*_SYNONYMS["heads"])
        is_stated = any(text.get(key) for key in _SYNONYMS["head_dim"])
        head_dim = field(*_SYNONYMS["head_dim" if is_stated else "width"])
        shape = {
            "num_heads": field(
                *_SYNONYMS["kv_heads"], default=1 if text.get("multi_query") else num_heads
            ),
            "head_dim": head_dim if is_stated else head_dim // num_heads,
        }
    if (num_layers := field(*_SYNONYMS["layers"])) > _MAX_LAYERS:
        raise ValueError(f"it states {num_layers:,} layers, and the limit is {_MAX_LAYERS:,}")
    slides = text.get("sliding_window") and text.get("use_sliding_window") is not False
    types = (
        text.get("layer_types")
        or ["sliding_attention" if slides else "full_attention"] * num_layers
    )
    by_window: dict[int | None, list[int]] = defaultdict(list)
    for number, kind in enumerate(types):
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"transformers has no class for it, and it has {kind} layers")
        by_window[field("sliding_window") if kind == "sliding_attention" else None].append(number)
    return tuple(
        LayerGroup(layers=tuple(layers), window=window, dtype=dtype, **shape)
        for window, layers in by_window.items()
    )
