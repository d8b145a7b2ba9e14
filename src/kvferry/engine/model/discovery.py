"""Finds a model's structure by watching one forward pass, which needs no weights.

Configs leave things out, and their fields differ from model to model. But every model uses
transformers' cache, masks and attention function in the same way, so those calls are observed.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from kvferry.engine.model.structure import AttentionCall, Mixer, StateTensor, Structure

DISCOVERY_NAME = "kvferry_discovery"
OWN_ATTENTION = "transformers' class for it does not take a registered attention function"

_NUM_TOKENS = 7
_IMPLEMENTED_OPTIONS = {"scaling", "sliding_window", "softcap", "s_aux"}
_IRRELEVANT_OPTIONS = {"position_ids", "cache_position", "use_cache", "logits_to_keep", "is_causal"}
_PLAIN_CACHE_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}

_current: ContextVar["_Observer"] = ContextVar("observer")


class Refusal(Exception):
    """The model does something that kvferry would serve wrongly. The message says what."""


def discover_structure(skeleton: Any) -> Structure:
    """`skeleton` must be on the meta device, with `DISCOVERY_NAME` as its attention function."""
    _give_zeros(skeleton)
    observer, tokens = _Observer(skeleton), torch.arange(_NUM_TOKENS)[None]
    parameters = inspect.signature(skeleton.forward).parameters
    if missing := [name for name in ("input_ids", "logits_to_keep") if name not in parameters]:
        raise Refusal(f"its forward pass takes no {missing[0]}")
    names = (name for name in ("cache", "cache_params") if name in parameters)
    cache = {next(names, "past_key_values"): observer.cache}
    token = _current.set(observer)
    try:
        with torch.inference_mode(), _WithoutProducts() as products:
            inputs = {"input_ids": tokens, "position_ids": tokens, "logits_to_keep": tokens[0]}
            skeleton.eval()(**inputs, use_cache=True, **cache)
    finally:
        _current.reset(token)
    return observer.structure(products.widths - {skeleton.config.get_text_config().vocab_size})


def _give_zeros(skeleton: nn.Module) -> None:
    """Replace each meta tensor with a single zero expanded to its shape, which takes no memory."""
    for module in skeleton.modules():
        for tensors in (module._parameters, module._buffers, vars(module)):
            for name, tensor in tensors.items():
                if isinstance(tensor, Tensor) and tensor.is_meta:
                    zeros: Any = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
                    tensors[name] = zeros


class _WithoutProducts(TorchFunctionMode):
    """Notes the widths of matrix products and skips them, as they would allocate the zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.widths: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) > 1:
            self.widths.add(len(args[1]))
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if func is torch.bmm and len(args) == 2:
            return args[0].new_zeros(*args[0].shape[:2], args[1].shape[2])
        return func(*args, **(kwargs or {}))


class _Call(NamedTuple):
    """A module's forward pass that is under way."""

    path: str
    arguments: dict[int | str, Any]


class _Observer:
    def __init__(self, skeleton: Any) -> None:
        self.cache = DynamicCache(config=skeleton.config)
        self._skeleton = skeleton
        self._stack: list[_Call] = []
        self._called: set[str] = set()
        self._masks: list[tuple[Tensor, Callable[..., Tensor], int | None]] = []
        self._cached_layers: list[int] = []
        self._expanded: tuple[Tensor, Tensor, int, int] | None = None
        self._attended: list[tuple[Tensor, Tensor, AttentionCall]] = []
        self._attending_paths: set[str] = set()
        self._paths_reading_length: set[str] = set()
        self._updates: dict[tuple[int, str, int], _Call] = {}
        self._check_cache_layers()
        for path, module in skeleton.named_modules():
            self._watch_module(path, module)
        self._watch_cache()

    def structure(self, widths: set[int]) -> Structure:
        mixers = self._mixers()
        # If KV was cached but never passed to our function, the model does its own attention.
        if self._cached_layers or not (self._attended or mixers):
            raise Refusal(OWN_ATTENTION)
        if self._paths_reading_length & {*self._attending_paths, *(mixer.path for mixer in mixers)}:
            raise Refusal(
                "its layers take a token's position from the length of the cache, as attention "
                "temperature does, and sequences that share a step have no one length"
            )
        towers = [
            path
            for path, module in self._skeleton.named_modules()
            if isinstance(module, PreTrainedModel)
            and not any(_is_within(called, path) for called in self._called)
        ]
        unused = [a for a in towers if not any(a != b and _is_within(a, b) for b in towers)]
        attention_calls = tuple(call for _, _, call in self._attended)
        return Structure(attention_calls, mixers, tuple(unused), max(widths, default=0))

    def mask(self, mask_function: Callable[..., Tensor], dtype: Any, window: int | None) -> Tensor:
        mask = torch.zeros(1, 1, _NUM_TOKENS, _NUM_TOKENS, dtype=dtype)
        self._masks.append((mask, mask_function, window))
        return mask

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        given = {name for name, each in options.items() if isinstance(each, Tensor) or each}
        if unknown := given - _IMPLEMENTED_OPTIONS - _IRRELEVANT_OPTIONS:
            raise Refusal(f"its attention takes {', '.join(sorted(unknown))}")
        shapes = {(x.dim(), len(x), x.shape[-2]) for x in (query, key, value)}
        if shapes != {(4, 1, _NUM_TOKENS)} or key.shape[1] != value.shape[1]:
            raise Refusal("its attention does not have one key and one value for each token")
        window, path = self._window(mask, options.get("sliding_window")), self._stack[-1].path
        earlier = next((each for k, v, each in self._attended if k is key and v is value), None)
        call = earlier or self._new_attention_call(key, value, window, path)
        if call.window != window:
            raise Refusal("layers that share their KV differ in their windows")
        self._attended.append((key, value, call))
        self._attending_paths.add(path)
        return query.new_zeros(1, _NUM_TOKENS, query.shape[1], value.shape[3])

    def _new_attention_call(
        self, key: Tensor, value: Tensor, window: int | None, path: str
    ) -> AttentionCall:
        layer = self._cached_layers.pop() if self._cached_layers else None
        if layer is None or any(each.layer == layer for _, _, each in self._attended):
            raise Refusal("its layers do not cache their KV and attend to it once each")
        call = AttentionCall(layer, key.shape[1], key.shape[3], value.shape[3], window)
        if self._expanded and self._expanded[0] is key and self._expanded[1] is value:
            rank, rope_dim = self._expanded[2:]
            shape = {"num_heads": 1, "key_dim": rank + rope_dim, "value_dim": rank}
            return replace(call, latent_path=path, **shape)
        return call

    def _window(self, mask: Any, stated: int | None) -> int | None:
        """Read the window from the mask, as transformers' eager attention obeys nothing else."""
        found = next((each for each in self._masks if each[0] is mask), None)
        if found is None:
            raise Refusal(
                f"its attention {'is not causal' if mask is None else 'has its own mask'}"
            )
        _, is_visible, window = found
        span, zero = min(window or 1 << 13, 1 << 20), torch.tensor(0)
        queries = torch.tensor([0, 2, span - 1, span, span + 1, 2 * span + 2])[:, None]
        keys = torch.arange(2 * span + 4)[None]
        try:
            visible = is_visible(zero, zero, queries, keys)
        except IndexError:  # the mask looks each token up, to see whether it is part of an image
            if stated != window:
                raise Refusal("its attention has its own mask") from None
            keys = torch.arange(_NUM_TOKENS)[None]
            visible = is_visible(zero, zero, queries := keys.T, keys)
        age = queries - keys
        if (visible & (age < 0)).any():
            raise Refusal("its attention is not causal")
        if (visible != ((age >= 0) & (age < (window or 1 << 30)))).any():
            raise Refusal("its attention is chunked, or otherwise neither full nor sliding")
        return window

    def _mixers(self) -> tuple[Mixer, ...]:
        """Find the mixers: the outermost modules among those that updated recurrent state."""
        calls = list(self._updates.values())
        mixers: dict[tuple[str, int], Mixer] = {}
        for (layer, kind, index), call in self._updates.items():
            path, arguments = min(
                (outer for outer in calls if _is_within(call.path, outer.path)),
                key=lambda outer: len(outer.path),
            )
            argument = next((name for name, each in arguments.items() if each is self.cache), None)
            first = next((each for each in arguments.values() if isinstance(each, Tensor)), None)
            attends = any(_is_within(each, path) for each in self._attending_paths)
            if argument is None or attends or first is None or first.shape[:2] != (1, _NUM_TOKENS):
                raise Refusal("its recurrent state is not kept by a module that does only that")
            tensor = getattr(self.cache.layers[layer], f"{kind}_states")[index]
            dtype = str(tensor.dtype).removeprefix("torch.")
            state = StateTensor(
                "conv" if kind == "conv" else "recurrent", index, tensor.shape[1:], dtype
            )
            mixer = mixers.get((path, layer)) or Mixer(path, argument, layer, ())
            mixers[path, layer] = replace(mixer, states=(*mixer.states, state))
        if len({path for path, _ in mixers}) < len(mixers):
            raise Refusal("one module keeps the recurrent state of several layers")
        return tuple(mixers.values())

    def _check_cache_layers(self) -> None:
        types = getattr(self._skeleton.config.get_text_config(), "layer_types", None)
        for index, layer in enumerate(self.cache.layers):
            if (name := type(layer).__name__) not in _PLAIN_CACHE_LAYERS:
                raise Refusal(f"it has layers of type {types[index] if types else name}")

    def _watch_module(self, path: str, module: Any) -> None:
        def enter(_: object, args: tuple[Any, ...], kwargs: dict[Any, Any]) -> None:
            self._called.add(path)
            self._stack.append(_Call(path, dict(enumerate(args)) | kwargs))

        def leave(*_: object) -> None:
            self._stack.pop()

        def expand_kv(latent: Tensor, rope: Tensor) -> Any:
            key, value = type(module).expand_kv(module, latent, rope)
            self._expanded = key, value, latent.shape[-1], rope.shape[-1]
            return key, value

        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave)
        if hasattr(module, "expand_kv") and isinstance(
            getattr(module, "kv_b_proj", None), nn.Linear
        ):
            module.expand_kv = expand_kv

    def _watch_cache(self) -> None:
        def watch(name: str, note: Callable[[dict[str, Any]], object]) -> None:
            method = getattr(self.cache, name)

            def watched(*args: Any, **kwargs: Any) -> Any:
                note(inspect.signature(method).bind(*args, **kwargs).arguments)
                return method(*args, **kwargs)

            setattr(self.cache, name, watched)

        def state_of(kind: str) -> Callable[[dict[str, Any]], object]:
            return lambda given: self._updates.setdefault(
                (given["layer_idx"], kind, given.get("state_idx", 0)), self._stack[-1]
            )

        watch("update", lambda given: self._cached_layers.append(given["layer_idx"]))
        watch("update_conv_state", state_of("conv"))
        watch("update_recurrent_state", state_of("recurrent"))
        watch("get_seq_length", lambda _: self._paths_reading_length.add(self._stack[-1].path))


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(query, key, value, attention_mask, options), None


def _mask(mask_function: Any, dtype: Any, local_size: int | None = None, **_: Any) -> Tensor:
    return _current.get().mask(mask_function, dtype, local_size)


AttentionInterface.register(DISCOVERY_NAME, _attention)
AttentionMaskInterface.register(DISCOVERY_NAME, _mask)
