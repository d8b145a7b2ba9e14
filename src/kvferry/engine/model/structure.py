"""Describes the KV and state that a model's layers keep, and arranges them in layer groups."""

import math
from typing import Literal

from msgspec import Struct

from kvferry.memory import Buffer, LayerGroup
from kvferry.memory.groups import ELEMENT_BYTES

_ROW_BYTES = 512


class AttentionCall(Struct, frozen=True):
    """One call of the attention function."""

    layer: int
    """The layer whose KV the call reads. Where layers share KV, this is the earlier layer."""
    num_heads: int
    key_dim: int
    value_dim: int
    window: int | None
    latent_path: str | None = None
    """With MLA, the name of the attention module. The value is then the start of the key."""


class StateTensor(Struct, frozen=True):
    """One tensor of a mixer's state, as transformers' cache names it."""

    kind: Literal["conv", "recurrent"]
    index: int
    shape: tuple[int, ...]
    """The shape for one sequence."""
    dtype: str

    @property
    def role(self) -> str:
        return f"{self.kind}_{self.index}" if self.index else self.kind

    def buffer(self) -> Buffer:
        """The state as a buffer. It is never sharded, so its heads are sized for copy kernels."""
        size = math.prod(self.shape)
        head_dim = math.gcd(size, _ROW_BYTES // ELEMENT_BYTES[self.dtype])
        num_rows = math.gcd(size // head_dim, 128)
        shape = {"num_heads": size // head_dim // num_rows, "head_dim": head_dim}
        return Buffer(role=self.role, dtype=self.dtype, num_rows=num_rows, **shape)


class Mixer(Struct, frozen=True):
    """One call of a module that mixes tokens through recurrent state."""

    path: str
    cache_argument: int | str
    """The position or the keyword under which the module takes transformers' cache."""
    layer: int
    states: tuple[StateTensor, ...]


class Structure(Struct, frozen=True):
    """The attention calls and mixers of a model, in the order of a forward pass."""

    attention_calls: tuple[AttentionCall, ...]
    mixers: tuple[Mixer, ...]
    unused_paths: tuple[str, ...]
    """Parts that text never reaches, such as a vision tower."""
    widest_linear: int
    """The largest output width of a linear layer, apart from the output head."""

    def groups(self, dtype: str) -> tuple[LayerGroup, ...]:
        kv: dict[tuple[object, ...], dict[int, AttentionCall]] = {}
        for each in self.attention_calls:
            shape = each.num_heads, each.key_dim, each.value_dim, bool(each.latent_path)
            kv.setdefault((*shape, each.window), {})[each.layer] = each
        by_layer: dict[int, tuple[StateTensor, ...]] = {}
        for mixer in self.mixers:
            by_layer[mixer.layer] = by_layer.get(mixer.layer, ()) + mixer.states
        recurrent: dict[tuple[Buffer, ...], list[int]] = {}
        for layer, states in by_layer.items():
            recurrent.setdefault(tuple(map(StateTensor.buffer, states)), []).append(layer)
        return (
            *(_kv_group(layers, dtype) for layers in kv.values()),
            *(LayerGroup(layers=tuple(n), buffers=b, state=True) for b, n in recurrent.items()),
        )


def _kv_group(calls: dict[int, AttentionCall], dtype: str) -> LayerGroup:
    layers, first = tuple(calls), next(iter(calls.values()))
    if first.latent_path or first.key_dim == first.value_dim:
        return LayerGroup(
            layers=layers,
            num_heads=first.num_heads,
            head_dim=first.key_dim,
            dtype=dtype,
            num_buffers=1 if first.latent_path else 2,
            window=first.window,
        )
    buffers = tuple(
        Buffer(role=role, num_heads=first.num_heads, head_dim=head_dim, dtype=dtype)
        for role, head_dim in (("k", first.key_dim), ("v", first.value_dim))
    )
    return LayerGroup(layers=layers, buffers=buffers, window=first.window)
