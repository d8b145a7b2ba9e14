"""vLLM's cache tensors as a `KVMemory`, and its blocks as that memory's pages.

Every attention backend sees a layer as `[block, head, token, content]`, where the content is K
then V, an MLA latent, or sparse attention's index. The six layouts, from LBHNC to BHLNC, differ
only in their strides.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry.integrations.vllm.sharding import Sharding
from kvferry.integrations.vllm.states import Parts, state_as_a_whole, state_by_heads
from kvferry.integrations.vllm.tables import NULL_BLOCK, BlockTable
from kvferry.memory import KVMemory
from kvferry.memory.spans import Ints
from kvferry.memory.tensors import WatchedTensors

_LAYER_NUMBER = re.compile(r"\.(\d+)\b")


class _Layer(NamedTuple):
    parts: Parts
    opaque: list[str]
    """What a peer must have in common with us, beyond the shapes."""


class Blocks:
    def __init__(
        self, tables: Sequence[BlockTable], caches: Mapping[str, Any], sharding: Sharding
    ) -> None:
        """`caches` has a tensor for each attention layer, and several for each recurrent one."""
        self._tensors = [[caches[name] for name in table.specs] for table in tables]
        self._block_sizes = [table.block_size for table in tables]
        found = [
            (index, memory)
            for index, table in enumerate(tables)
            for memory in _describe(table, caches, sharding)
        ]
        self._layouts = [(index, layout) for index, memory in found for layout in memory.layouts]
        views: list[Any] = [view for _, memory in found for view in memory.owners]
        owners = WatchedTensors(views)
        layouts = tuple(layout for _, layout in self._layouts)
        self.memory = KVMemory(found[0][1].device, layouts, owners.extents(), owners)
        self._is_state = [table.lifetime == "state" for table in tables]
        self.has_state = any(self._is_state)

    def pages(self, blocks: Sequence[Sequence[int]]) -> list[Ints]:
        """From a list for each of vLLM's tables, one for each of the memory's layer groups.

        A kernel that cannot take vLLM's block size sees each block as several smaller ones.
        """
        pages = []
        for index, layout in self._layouts:
            count = 1 if layout.group.state else self._block_sizes[index] // layout.tokens_per_page
            firsts = np.array(blocks[index], np.int64) * count
            pages.append(np.add.outer(firsts, np.arange(count)).ravel())
        return pages

    def zero(self, blocks: Sequence[Sequence[int]]) -> None:
        """Blocks of attention layers, on the current stream."""
        views = [
            tensor.unflatten(0, (-1, size // tensor.shape[2]))[block].view(torch.uint8)
            for each, tensors, size in zip(blocks, self._tensors, self._block_sizes, strict=False)
            for block in each
            for tensor in tensors
        ]
        if views:
            torch._foreach_zero_(views)

    def zero_from(self, blocks: Sequence[Sequence[int]], token: int) -> None:
        """Of a request's blocks, those of attention layers that hold this token or later ones."""
        tables = zip(blocks, self._tensors, self._block_sizes, self._is_state, strict=True)
        for own, tensors, size, is_state in tables:
            chosen = [block for block in own[token // size :] if block != NULL_BLOCK]
            for tensor in tensors if chosen and not is_state else ():
                tensor.view(torch.uint8).unflatten(0, (-1, size // tensor.shape[2]))[chosen] = 0


def _describe(table: BlockTable, caches: Mapping[str, Any], sharding: Sharding) -> list[KVMemory]:
    """A layer's name gives its number, and the rest of the name gives the roles of its buffers."""
    is_state = table.lifetime == "state"
    alike: dict[tuple[str, str], dict[int, Parts]] = {}
    for name, spec in table.specs.items():
        layer = (_state_layer if is_state else _attention_layer)(name, spec, caches[name], sharding)
        number = int(found[1]) if (found := _LAYER_NUMBER.search(name)) else 0
        stem = re.sub(r"\W", "_", _LAYER_NUMBER.sub("", name, count=1))
        alike.setdefault((stem, ", ".join(layer.opaque)), {})[number] = layer.parts

    memories = []
    for (stem, opaque), layers in alike.items():
        entries = [layers.get(number, {}).items() for number in range(max(layers) + 1)]
        tensors = [{f"{stem}_{part}": view for part, (view, _) in each} for each in entries]
        heads = [{f"{stem}_{part}": head for part, (_, head) in each} for each in entries]
        memory = KVMemory.from_tensors(
            [] if is_state else tensors,
            states=tensors if is_state else None,
            windows=None if is_state else [table.window] * len(tensors),
            first_head=heads,
            opaque=opaque or None,
        )
        memories.append(memory)
    return memories


def _attention_layer(name: str, spec: Any, tensor: Tensor, sharding: Sharding) -> _Layer:
    num_heads, rank, size = tensor.shape[1], sharding.tp_rank, sharding.tp_size
    is_latent = type(spec).__name__ == "MLAAttentionSpec"
    total = 1 if is_latent else spec.max_tp_shards or sharding.total_heads
    # Scales that lie in a block, as an index's do, need not lie in the rows of their tokens.
    has_plain_rows = spec.state_content_bytes is None and (
        spec.dtype.is_floating_point or spec.kv_quant_mode.name == "FP8_PER_TENSOR"
    )
    opaque = [] if has_plain_rows else [f"blocks packed as {spec.kv_quant_mode.name}"]
    opaque += [sharding.packings[name]] if name in sharding.packings else []
    first_head = rank * num_heads
    if spec.num_head_slots is not None or (num_heads == 1 < size and total is None):
        opaque.append(_for_equal_ranks(sharding))
    elif total is not None and total < size:  # with too few heads, neighbours share one
        first_head = rank * total // size * num_heads
    return _Layer({"cache": (tensor, first_head)}, opaque)


def _state_layer(name: str, spec: Any, tensors: Sequence[Tensor], sharding: Sharding) -> _Layer:
    if spec.tp_replicated:
        return _Layer(state_as_a_whole(tensors, 0, sharding), [])
    if parts := state_by_heads(sharding.classes[name], tensors, sharding):
        return _Layer(parts, [])
    parts = state_as_a_whole(tensors, sharding.tp_rank, sharding)
    return _Layer(parts, [_for_equal_ranks(sharding)])


def _for_equal_ranks(sharding: Sharding) -> str:
    """Where a rank's part of the model is unknown, it can pair only with its exact counterpart."""
    return f"sharded for --tensor-parallel-size {sharding.tp_size}"
