"""One rank of a pretend engine whose model has every kind of buffer, and recurrent state."""

import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np
import torch

from kvferry.memory import NO_PAGE, Buffer, Device, KVMemory, LayerGroup, make_pool
from tests.handoff.ranks import Rank

CHUNK_BYTES = 2 << 20


class Kind(NamedTuple):
    """A buffer of the whole model. One that has a single head is replicated."""

    num_heads: int
    head_dim: int
    dtype: str
    num_rows: int = 1
    is_state: bool = False


KINDS = {
    "k": Kind(4, 48, "float8_e4m3fn"),
    "v": Kind(4, 32, "float8_e4m3fn"),
    "k_scales": Kind(4, 1, "float32"),
    "v_scales": Kind(4, 2, "float16"),
    "latent": Kind(1, 72, "bfloat16"),
    "index": Kind(1, 12, "uint8"),
    "conv": Kind(2, 6, "bfloat16", 3, is_state=True),
    "recurrent": Kind(8, 8, "float32", 37, is_state=True),
    "shift": Kind(1, 600, "float16", is_state=True),
}
QUANTIZED, SPARSE = ("k", "v", "k_scales", "v_scales"), ("latent", "index")
MIXER = "conv", "recurrent", "shift"
ROLES = [MIXER, QUANTIZED, SPARSE, QUANTIZED + MIXER, QUANTIZED, MIXER]
"""By layer."""
WINDOWS = {4: 19}


def layer_groups(layers=range(6), column=0, width=1, kinds=None, roles=None):
    """The groups of one of `width` tensor-parallel ranks, in the order of `from_tensors`."""
    kinds, roles, alike = KINDS | (kinds or {}), dict(enumerate(ROLES)) | (roles or {}), {}
    for is_state, layer in itertools.product((False, True), layers):
        buffers = tuple(
            Buffer(
                role=role,
                num_heads=max(kind.num_heads // width, 1),
                first_head=column * kind.num_heads // width,
                head_dim=kind.head_dim,
                dtype=kind.dtype,
                num_rows=kind.num_rows,
            )
            for role in roles[layer]
            if (kind := kinds[role]).is_state == is_state
        )
        if buffers:
            alike.setdefault((buffers, is_state, WINDOWS.get(layer)), []).append(layer)
    return [
        LayerGroup(layers=members, buffers=buffers, state=is_state, window=window)
        for (buffers, is_state, window), members in alike.items()
    ]


def shards(width=1, stages=(range(6),), **options):
    """Options for each rank."""
    places = list(itertools.product(stages, range(width)))
    return [
        {"layers": layers, "column": column, "width": width, "rank": rank, "num_ranks": len(places)}
        | options
        for rank, (layers, column) in enumerate(places)
    ]


def places(memory, tensors, pages, num_tokens, start, end, seed):
    """For each buffer: its words by [page, row], the indices of some rows, and their right values.

    The rows are those of tokens `start` to `end`, and of the state after `end` tokens.
    """
    for layout, group_pages in zip(memory.layouts, pages, strict=True):
        group, size = layout.group, layout.tokens_per_page
        tokens = [t for part in group.visible(num_tokens) for t in part if start <= t < end]
        for layer, buffer in itertools.product(group.layers, group.all_buffers):
            view = tensors[layer, buffer.role].view(torch.int32).transpose(1, 2)
            rows = np.arange(buffer.num_rows) if group.state else np.array(tokens, int)
            indices = np.zeros_like(rows) if group.state else rows // size
            where = np.array(group_pages, int)[indices], rows if group.state else rows % size
            name = [seed, layer, zlib.crc32(buffer.role.encode()), end * group.state]
            shape = rows.max(initial=0) + 1, view.shape[3]
            heads = [
                np.random.default_rng([*name, head]).integers(2**31, size=shape, dtype=np.int32)
                for head in buffer.heads
            ]
            yield view, where, torch.from_numpy(np.stack(heads, 1)[rows]).to(view.device)


def pool_tensors(memory):
    return {
        (layer, buffer.role): memory.tensor(layer, buffer.role)
        for group in (layout.group for layout in memory.layouts)
        for layer, buffer in itertools.product(group.layers, group.all_buffers)
    }


class HybridRank(Rank):
    """`storage` is our own `pool`, or the engine's tensors: `head-major`, `token-major` or `fused`.

    The buffers of a fused layer are views of one tensor of bytes, in which they take turns.
    """

    def __init__(
        self,
        *,
        layers=range(6),
        column=0,
        width=1,
        kinds=None,
        roles=None,
        storage="pool",
        tokens_per_page=16,
        num_pages=16,
        device="cpu",
        **options,
    ):
        self.num_pages, self.size, self.device = num_pages, tokens_per_page, Device.parse(device)
        self.shape, self.pools, self.sequences = (num_pages,), [], {}
        groups = layer_groups(layers, column, width, kinds, roles)
        if storage == "pool":
            self._make_pools(groups)
        else:
            self._make_tensors(groups, layers, storage)
        assert [layout.group for layout in self.memory.layouts] == groups
        self.tensors = {name: [tensor] for name, tensor in self.buffers.items()}
        self._start("model", options)

    def _make_pools(self, groups):
        for group in groups:
            num_chunks = -(-self.num_pages * group.page_bytes(self.size) // CHUNK_BYTES)
            self.pools.append(pool := make_pool(self.device, num_chunks * CHUNK_BYTES, CHUNK_BYTES))
            pool.resize(num_chunks)
        self.memory = KVMemory.from_pools(groups, self.pools, self.size)
        tensors = pool_tensors(self.memory)
        self.buffers = {name: tensor[: self.num_pages] for name, tensor in tensors.items()}

    def _make_tensors(self, groups, layers, storage):
        given = {is_state: dict.fromkeys(layers) for is_state in (False, True)}
        self.buffers = {}
        for group in groups:
            for layer in group.layers:
                given[group.state][layer] = tensors = dict(self._make_layer(group, storage))
                self.buffers |= {(layer, role): tensor for role, tensor in tensors.items()}
        self.memory = KVMemory.from_tensors(
            list(given[False].values()),
            states=list(given[True].values()),
            first_layer=layers[0],
            first_head={each.role: each.first_head for g in groups for each in g.buffers},
            windows=[WINDOWS.get(layer) for layer in layers],
        )

    def _make_layer(self, group, storage):
        def empty(*shape):
            return torch.empty(self.num_pages, *shape, dtype=torch.uint8, device=str(self.device))

        shapes = [(each.num_rows, each.num_heads, each.row_bytes) for each in group.buffers]
        sizes, num_tokens = list(map(math.prod, shapes)), 1 if group.state else self.size
        fused = empty(num_tokens, sum(sizes)).split(sizes, 2)
        for buffer, shape, size, part in zip(group.buffers, shapes, sizes, fused, strict=True):
            data = part if storage == "fused" else empty(num_tokens, size)
            data = data.view(self.num_pages, -1, *shape[1:]).transpose(1, 2)
            data = data.contiguous() if storage == "head-major" else data
            yield buffer.role, data.view(getattr(torch, buffer.dtype))

    def allocate(self, num_tokens):
        """Scattered pages, none behind a window, and one for each state group."""
        pages = []
        for layout, free in zip(self.memory.layouts, self.free, strict=True):
            used = {t // self.size for part in layout.group.visible(num_tokens) for t in part}
            count = 1 if layout.group.state else -(-num_tokens // self.size)
            pages.append([int(free.pop()) if n in used else NO_PAGE for n in range(count)])
        return pages

    def _places(self, pages, num_tokens, start, end, seed):
        return places(self.memory, self.buffers, pages, num_tokens, start, end, seed)

    def size_bytes(self, num_tokens, start=0):
        """What a hand-off must bring to this rank, going by the shapes of its tensors."""
        pages = [[0] * num_tokens] * len(self.memory.layouts)
        return sum(each[2].nbytes for each in self._places(pages, num_tokens, start, num_tokens, 0))
