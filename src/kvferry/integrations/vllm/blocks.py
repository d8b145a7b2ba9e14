"""Presents vLLM's cache tensors as a `KVMemory`, the only form in which kvferry reads KV.

Every attention backend sees a layer as `[block, head, token, content]`, where the content is K
then V, an MLA latent, or sparse attention's index. vLLM's six layouts, from LBHNC to BHLNC, differ
only in their strides.

kvferry addresses KV by layer, head and token, which is what lets two servers differ in layout,
block size and parallelism. A layer whose bytes cannot be addressed in that way is marked *opaque*.
Its blocks then move whole, and only to a peer whose layer has the same mark.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry.integrations.vllm.recurrent import Parts, state_as_a_whole, state_by_heads
from kvferry.integrations.vllm.sharding import Sharding
from kvferry.integrations.vllm.tables import NULL_BLOCK, BlockTable
from kvferry.memory import KVMemory
from kvferry.memory.spans import Ints
from kvferry.memory.tensors import WatchedTensors

_LAYER_NUMBER = re.compile(r"\.(\d+)\b")


class _Layer(NamedTuple):
    parts: Parts
    opaque: list[str]
    """Why the layer is opaque, if it is. Peers compare this text, so it must not be reworded."""


class Blocks:
    """One rank's KV cache: its `memory`, and the mapping from vLLM's block ids to its pages."""

    def __init__(
        self, tables: Sequence[BlockTable], caches: Mapping[str, Any], sharding: Sharding
    ) -> None:
        """`caches` maps a layer's name to its tensor, or for a recurrent layer to its tensors."""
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
        """Convert the block ids of each KV cache group to the pages of each of our layer groups.

        A page is a kernel block. If the attention kernel cannot use vLLM's block size, each block
        is several consecutive pages.
        """
        pages = []
        for index, layout in self._layouts:
            count = 1 if layout.group.state else self._block_sizes[index] // layout.tokens_per_page
            firsts = np.array(blocks[index], np.int64) * count
            pages.append(np.add.outer(firsts, np.arange(count)).ravel())
        return pages

    def zero(self, blocks: Sequence[Sequence[int]]) -> None:
        """Zero these blocks on the current stream. Only attention groups may list any."""
        views = [
            tensor.unflatten(0, (-1, size // tensor.shape[2]))[block].view(torch.uint8)
            for each, tensors, size in zip(blocks, self._tensors, self._block_sizes, strict=False)
            for block in each
            for tensor in tensors
        ]
        if views:
            torch._foreach_zero_(views)

    def zero_from(self, blocks: Sequence[Sequence[int]], token: int) -> None:
        """Zero a request's attention blocks, from the one that contains `token` to the last."""
        tables = zip(blocks, self._tensors, self._block_sizes, self._is_state, strict=True)
        for own, tensors, size, is_state in tables:
            chosen = [block for block in own[token // size :] if block != NULL_BLOCK]
            for tensor in tensors if chosen and not is_state else ():
                tensor.view(torch.uint8).unflatten(0, (-1, size // tensor.shape[2]))[chosen] = 0


def _describe(table: BlockTable, caches: Mapping[str, Any], sharding: Sharding) -> list[KVMemory]:
    """Return a `KVMemory` for each set of similar layers in one KV cache group.

    Two servers match their caches by vLLM's layer names. The first number in a name becomes the
    layer's index, and the rest of the name becomes the prefix of its buffers' names.
    """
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
    # A block may contain quantization scales, as sparse attention's index does. These need not lie
    # beside their tokens, so such a block cannot be split by token.
    has_plain_rows = spec.state_content_bytes is None and (
        spec.dtype.is_floating_point or spec.kv_quant_mode.name == "FP8_PER_TENSOR"
    )
    opaque = [] if has_plain_rows else [f"blocks packed as {spec.kv_quant_mode.name}"]
    opaque += [sharding.packings[name]] if name in sharding.packings else []
    first_head = rank * num_heads
    if spec.num_head_slots is not None or (num_heads == 1 < size and total is None):
        opaque.append(_same_tp_only(sharding))
    elif total is not None and total < size:  # neighbouring ranks replicate a head
        first_head = rank * total // size * num_heads
    return _Layer({"cache": (tensor, first_head)}, opaque)


def _state_layer(name: str, spec: Any, tensors: Sequence[Tensor], sharding: Sharding) -> _Layer:
    if spec.tp_replicated:
        return _Layer(state_as_a_whole(tensors, 0, sharding), [])
    if parts := state_by_heads(sharding.classes[name], tensors, sharding):
        return _Layer(parts, [])
    parts = state_as_a_whole(tensors, sharding.tp_rank, sharding)
    return _Layer(parts, [_same_tp_only(sharding)])


def _same_tp_only(sharding: Sharding) -> str:
    """Return the opaque mark for a layer whose sharding is unknown, so needs the same TP size."""
    return f"sharded for --tensor-parallel-size {sharding.tp_size}"
