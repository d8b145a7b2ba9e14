"""A step in the form that the kernels read: index arrays, built once and used by every layer."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvferry.engine.step import Step
from kvferry.memory import NO_PAGE, KVMemory

TILE_TOKENS = 64
"""Attention works on tiles. A tile is at most this many consecutive new tokens of one sequence."""
NO_WINDOW = 1 << 30


class LayerPages(NamedTuple):
    """The addresses and strides of one layer's KV, in bytes, and its window."""

    key_base: int
    value_base: int
    """Equal to `key_base` if the layer keeps a latent."""
    page_stride: int
    key_head_stride: int
    key_token_stride: int
    value_head_stride: int
    value_token_stride: int
    tokens_per_page: int
    group: int
    num_groups: int
    window: int
    sink_tokens: int


def locate_layers(memory: KVMemory) -> dict[int, LayerPages]:
    """Locate each attention layer's KV, by layer number. Recurrent state is left out."""
    layers = {}
    for number, layout in enumerate(memory.layouts):
        group, last = layout.group, layout.group.num_buffers - 1
        for index, layer in enumerate(() if group.state else group.layers):
            layers[layer] = LayerPages(
                layout.bases[group.num_buffers * index],
                layout.bases[group.num_buffers * index + last],
                *layout.strides(0),
                *layout.strides(last)[1:],
                tokens_per_page=layout.tokens_per_page,
                group=number,
                num_groups=len(memory.layouts),
                window=min(group.window or NO_WINDOW, NO_WINDOW),
                sink_tokens=group.sink_tokens,
            )
    return layers


class DeviceBatch(NamedTuple):
    """A step's index arrays on the device. They are views of one int64 tensor, uploaded at once.

    A token's page is `pages[table_start + position // tokens_per_page * num_groups + group]`.
    Kernels neither write nor read `NO_PAGE`, so padding and warm-up touch no KV. A state group's
    one page is repeated at every position. A padding tile has no tokens.
    """

    token_ids: torch.Tensor  # [num_tokens]
    positions: torch.Tensor  # [num_tokens]
    table_starts: torch.Tensor  # [num_tokens]
    wanted: torch.Tensor  # each sequence's last token, then those that predict a scored token
    num_decoding: torch.Tensor  # [1]: the decode tiles that are not padding
    decode_tiles: torch.Tensor  # [n, 4]: first token, count (1), its position, its table start
    prefill_tiles: torch.Tensor  # [n, 4]: the same, for sequences with several new tokens
    pages: torch.Tensor  # last, so that the others stay in place as sequences grow
    prefill_spans: tuple[slice, ...]  # on the host: the tokens of each sequence that has several


class Shape(NamedTuple):
    """The sizes that a step is padded to, so that one CUDA graph serves many steps."""

    num_tokens: int
    num_sequences: int
    num_decode_tiles: int
    num_prefill_tiles: int


class PackedBatch(NamedTuple):
    """A `DeviceBatch` on the host, before its upload."""

    buffer: torch.Tensor
    sections: tuple[tuple[int, tuple[int, ...]], ...]
    """(offset, shape) of each of the batch's tensors."""
    prefill_spans: tuple[slice, ...]

    @classmethod
    def of(cls, step: Step, tokens_per_page: int, shape: Shape | None = None) -> Self:
        arrays = _index_arrays(step, tokens_per_page)
        tokens, wanted, decoding, prefilling = shape or (0, 0, 0, 0)
        lengths = tokens, tokens, tokens, wanted, 0, decoding, prefilling, 0
        shapes = [(max(n, len(a)), *a.shape[1:]) for n, a in zip(lengths, arrays, strict=True)]
        # Sections start at multiples of 16 bytes, or Triton would compile for each alignment.
        offsets = np.cumsum(
            [0] + [math.prod(each) + math.prod(each) % 2 for each in shapes]
        ).tolist()
        buffer = np.zeros(offsets.pop(), np.int64)
        for offset, array in zip(offsets, arrays, strict=True):
            buffer[offset : offset + array.size] = array.ravel()
        long = step.counts > 1
        ends = step.counts.cumsum()[long]
        spans = tuple(map(slice, (ends - step.counts[long]).tolist(), ends.tolist()))
        return cls(torch.from_numpy(buffer), tuple(zip(offsets, shapes, strict=True)), spans)

    def view(self, buffer: torch.Tensor) -> DeviceBatch:
        """The batch as views of `buffer`, into which the caller copies `self.buffer`."""
        *fixed, (pages_at, _) = self.sections
        tensors = (buffer[at:][: math.prod(shape)].view(shape) for at, shape in fixed)
        # `pages` takes all the rest, since a CUDA graph keeps this view for steps with more pages.
        return DeviceBatch._make([*tensors, buffer[pages_at:], self.prefill_spans])


def pageless_step(counts: list[int], num_groups: int) -> Step:
    """A step that runs every kernel that a real one would, but touches no page."""
    table = np.full((len(counts), max(counts)), NO_PAGE, np.int32)
    return Step(
        token_ids=np.zeros(sum(counts), np.int32),
        starts=np.zeros(len(counts), np.int32),
        counts=np.array(counts, np.int32),
        page_tables=(table,) * num_groups,
    )


def _index_arrays(step: Step, tokens_per_page: int) -> list[NDArray[np.integer]]:
    """`DeviceBatch`'s tensors, in order. Padding has table start 0, where `NO_PAGE` is put."""
    counts = step.counts
    ends = counts.cumsum()
    sequence_of = np.arange(len(counts)).repeat(counts)
    offsets = np.arange(ends[-1]) - (ends - counts)[sequence_of]
    positions = step.starts[sequence_of] + offsets

    num_pages = (step.starts + counts - 1) // tokens_per_page + 1
    width = num_pages.max()
    used = np.arange(width) < num_pages[:, None]
    tables = (np.broadcast_to(table[:, :width], used.shape) for table in step.page_tables)
    pages = np.stack([table[used] for table in tables], axis=1)
    table_starts = ((num_pages.cumsum() - num_pages + 1) * len(step.page_tables))[sequence_of]

    # A sequence's last tiles read the most KV, so the kernel ends sooner if they start first.
    firsts = np.flatnonzero(offsets % TILE_TOKENS == 0)[::-1]
    sizes = np.minimum(ends[sequence_of[firsts]] - firsts, TILE_TOKENS)
    tiles = np.stack([firsts, sizes, positions[firsts], table_starts[firsts]], axis=1)
    decoding = counts[sequence_of[firsts]] == 1
    scored = [
        (ends - counts)[each.sequence_index] + np.arange(len(each.targets))
        for each in step.scorings
    ]
    return [
        step.token_ids,
        positions,
        table_starts,
        np.concatenate([ends - 1, *scored]),
        decoding.sum(keepdims=True),
        tiles[decoding],
        tiles[~decoding],
        np.concatenate([np.full(len(step.page_tables), NO_PAGE), pages.ravel()]),
    ]
