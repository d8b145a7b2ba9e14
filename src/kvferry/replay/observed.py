"""Finds what a transformers model caches by running a few tokens on the meta device.

Tensors there have shapes and no values, so this takes no memory and little time. Unlike the
server's own inspection it checks nothing, and so it also works for models that the server refuses.
"""

import contextlib
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    DynamicCache,
)

from kvferry.engine.model.facts import auto_class
from kvferry.memory import Buffer, LayerGroup

_NUM_TOKENS = 7
_DTYPES = ("float32", "bfloat16", "float16")
_CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")

_Widths = dict[str, tuple[int, torch.dtype]]
"""For each buffer's role, its number of elements and their type."""


class Shape(NamedTuple):
    groups: tuple[LayerGroup, ...]
    caveat: str | None = None
    """A warning for the user, if the groups may be incomplete or are a guess."""


def kv_dtype(*stated: object) -> str:
    """The type of the KV: the first of `stated` that is set, or bfloat16 if that is quantized."""
    name = str(next(filter(None, stated), "float32")).removeprefix("torch.")
    return name if name in _DTYPES else "bfloat16"


def observe_shape(config: Any) -> Shape:
    """Build the model without weights, and measure its cache. Its code may raise anything."""
    text = config.get_text_config(decoder=True)
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or is_encoder or not any(type(config) in m for m in mappings):
        raise ValueError("it is not a decoder-only language model")
    for each in (config, text):
        vars(each).pop("quantization_config", None)
    # Of a multimodal model, only the text model keeps KV, and the rest may need an image to run.
    with torch.device("meta"), torch.no_grad(), _AnyValues():
        built = text if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING else config
        model = auto_class(built).from_config(
            built,
            dtype=getattr(torch, kv_dtype(config.dtype, text.dtype)),
            attn_implementation="eager",
            experts_implementation="batched_mm",
            trust_remote_code=False,
        )
        parameters = inspect.signature(model.eval().forward).parameters
        name = next((each for each in _CACHE_NAMES if each in parameters), "past_key_values")
        inputs = {"input_ids": torch.arange(_NUM_TOKENS)[None], "use_cache": True}
        with contextlib.suppress(Exception):  # A model with a cache class of its own refuses ours.
            model(**inputs, **{name: (cache := _WatchedCache(config))})
            if (shape := cache.shape()).groups:
                return shape
        return Shape(_groups_of_own_cache(model(**inputs).get(name)))


class _AnyValues(TorchFunctionMode):
    """Lets code branch on a tensor's values, which a meta tensor does not have."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and args[0].is_meta:
            return False
        return func(*args, **(kwargs or {}))


class _WatchedCache(DynamicCache):  # type: ignore[misc]
    """Notes what each layer adds for a token, before anything is trimmed or padded."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self._kv: dict[int, _Widths] = defaultdict(dict)
        self._streams: dict[int, _Widths] = defaultdict(dict)
        """The indexes and compressed KV of sparse attention, which never have a window."""

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *a: Any, **k: Any) -> Any:
        self._kv[layer_idx] = _token_widths(key_states, value_states)
        return super().update(key_states, value_states, layer_idx, *a, **k)

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> Any:
        method = super().update_compressed_states
        (call := inspect.signature(method).bind(*args, **kwargs)).apply_defaults()
        given, states = call.arguments, call.arguments["states"]
        width = math.ceil(math.prod(states.shape[2:]) / given["group_size"])
        self._streams[given["layer_idx"]][given["name"]] = width, states.dtype
        return method(*args, **kwargs)

    def shape(self) -> Shape:
        parts, num_unseen = [], 0
        for number, layer in enumerate(self.layers):
            states = {
                f"{kind}_{index}": (tensor.numel(), tensor.dtype)
                for kind in ("conv", "recurrent")
                for index, tensor in getattr(layer, f"{kind}_states", {}).items()
                if tensor is not None
            }
            kv, streams = self._kv[number], self._streams[number]
            window = getattr(layer, "sliding_window", None)
            parts += [
                _Part(number, kv, window and int(window)),
                _Part(number, streams),
                _Part(number, states, is_state=True),
            ]
            num_unseen += not (kv or streams or states or type(layer).__name__ == "DummyLayer")
        caveat = (
            f"{num_unseen} of the model's {len(self.layers)} layers leave nothing in transformers' "
            "cache, so any state that they keep elsewhere is not counted"
        )
        return Shape(_groups(parts), caveat if num_unseen else None)


class _Part(NamedTuple):
    """What one layer keeps for one lifetime."""

    layer: int
    widths: _Widths
    window: int | None = None
    is_state: bool = False


def _token_widths(keys: Tensor, values: Tensor) -> _Widths:
    tensors = {"k": keys} if values is keys else {"k": keys, "v": values}
    return {role: (each.numel() // each.shape[-2], each.dtype) for role, each in tensors.items()}


def _groups_of_own_cache(cache: Any) -> tuple[LayerGroup, ...]:
    """Measure a model's own cache class. Tensors outside its layers of K and V count as state.

    Raises if such a tensor seems to grow with the tokens.
    """
    parts = [
        _Part(number, _token_widths(layer.keys, layer.values))
        for number, layer in enumerate(getattr(cache, "layers", ()))
        if isinstance(layer.keys, Tensor) and layer.keys.numel()
    ]
    others = {k: v for k, v in getattr(cache, "__dict__", {"": cache}).items() if k != "layers"}
    states = [each for each in _tensors(others) if each.dim() > 1]
    if not (parts or states) or any(_NUM_TOKENS in each.shape for each in states):
        raise ValueError("it keeps no cache, or one of a kind that kvferry cannot measure")
    widths = {f"state_{at}": (each.numel(), each.dtype) for at, each in enumerate(states)}
    return _groups([*parts, _Part(0, widths, is_state=True)])


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _groups(parts: list[_Part]) -> tuple[LayerGroup, ...]:
    """Only sizes matter to a replay, so each buffer has one head, as wide as all the real ones."""
    alike: dict[tuple[tuple[Buffer, ...], int | None, bool], list[int]] = defaultdict(list)
    for part in parts:
        buffers = tuple(
            Buffer(role=role, num_heads=1, head_dim=width, dtype=str(dtype).removeprefix("torch."))
            for role, (width, dtype) in part.widths.items()
            if width
        )
        alike[buffers, part.window, part.is_state].append(part.layer)
    return tuple(
        LayerGroup(layers=tuple(layers), buffers=buffers, window=window, state=is_state)
        for (buffers, window, is_state), layers in alike.items()
        if buffers
    )
