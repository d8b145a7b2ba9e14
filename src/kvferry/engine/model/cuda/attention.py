# mypy: disallow-untyped-defs=false, disallow-incomplete-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""Paged attention in Triton.

One kernel serves prefill and decode. Its rows are (token, query head) pairs that share a KV head,
so each page is read once for all of them. A prefill tile has rows enough for several programs. A
decode tile has few, so its keys are split between programs instead, and a second kernel joins them.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kvferry.engine.model.batch import NO_WINDOW, TILE_TOKENS, Batch, LayerPages

_LOG2_E = tl.constexpr(math.log2(math.e))
# Decode aims for this many programs: a few for each multiprocessor of a large GPU.
_DECODE_PROGRAMS = 512
_MIN_SPLITS, _MAX_SPLITS = 2, 32


class _Blocks(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


def _prefill_blocks(row_bytes: int) -> _Blocks:
    """Wide rows get small blocks, to fit in shared memory."""
    return _Blocks(64, 64, 4, 2) if row_bytes <= 256 else _Blocks(32, 16, 4, 2)


def _decode_blocks(row_bytes: int, share: int) -> _Blocks:
    return _Blocks(max(16, _power_of_2(share)), 64 if row_bytes <= 256 else 16, 4, 2)


def _power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class CudaKernels:
    """`Kernels` on a GPU. Launches depend on the batch's shapes alone, so they can be captured."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def attend(
        self,
        layer: LayerPages,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        softcap: float,
        sink_logits: torch.Tensor | None,
    ) -> torch.Tensor:
        batch = self._batch
        _, num_query_heads, num_tokens, head_dim = query.shape
        num_heads, item_bytes = key.shape[1], key.itemsize
        share, padded_dim = num_query_heads // num_heads, max(16, _power_of_2(head_dim))
        paging = {
            "pages": batch.pages,
            "key_base": layer.key_base,
            "value_base": layer.value_base,
            "GROUP": layer.group,
            "NUM_GROUPS": layer.num_groups,
            "TOKENS_PER_PAGE": layer.tokens_per_page,
            "PAGE_STRIDE": layer.page_stride // item_bytes,
            "HEAD_STRIDE": layer.head_stride // item_bytes,
            "TOKEN_STRIDE": layer.token_stride // item_bytes,
            "HEAD_DIM": head_dim,
            "PADDED_DIM": padded_dim,
        }
        _write_kv[(num_tokens,)](
            key, *key.stride()[1:3], value, *value.stride()[1:3], batch.positions,
            batch.table_starts, NUM_HEADS=num_heads, PADDED_HEADS=_power_of_2(num_heads), **paging,
        )  # fmt: skip

        def launch(tiles: torch.Tensor, parts: int, blocks: _Blocks, out: Any, sums: Any) -> None:
            _attend[(parts, num_heads, len(tiles))](
                query, *query.stride()[1:3], out, sums, tiles, sink_logits, scale,
                SOFTCAP=softcap, WINDOW=layer.window if layer.window < NO_WINDOW else 0,
                SINK_TOKENS=layer.sink_tokens, SHARE=share, ROWS=blocks.rows, KEYS=blocks.keys,
                num_warps=blocks.num_warps, num_stages=blocks.num_stages, **paging,
            )  # fmt: skip

        output = query.new_empty((1, num_tokens, num_query_heads, head_dim))
        if len(batch.prefill_tiles):
            blocks = _prefill_blocks(padded_dim * item_bytes)
            row_blocks = math.ceil(TILE_TOKENS * share / blocks.rows)
            launch(batch.prefill_tiles, row_blocks, blocks, output, None)
        if num_tiles := len(batch.decode_tiles):
            splits = min(max(_DECODE_PROGRAMS // (num_tiles * num_heads), _MIN_SPLITS), _MAX_SPLITS)
            shape = (num_tiles, num_query_heads, splits)
            partials = query.new_empty((*shape, head_dim), dtype=torch.float32)
            log_sums = query.new_empty(shape, dtype=torch.float32)
            blocks = _decode_blocks(padded_dim * item_bytes, share)
            launch(batch.decode_tiles, splits, blocks, partials, log_sums)
            _join_splits[(num_query_heads, num_tiles)](
                output, partials, log_sums, batch.decode_tiles, splits,
                MAX_SPLITS=_MAX_SPLITS, HEAD_DIM=head_dim, PADDED_DIM=padded_dim,
            )  # fmt: skip
        return output


@triton.jit
def _pointer(address, like):
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _write_kv(
    key, key_head_stride, key_token_stride, value, value_head_stride, value_token_stride,
    positions, table_starts, pages, key_base, value_base,
    GROUP: tl.constexpr, NUM_GROUPS: tl.constexpr, TOKENS_PER_PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    NUM_HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS).to(tl.int64)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < NUM_HEADS) & (dims < HEAD_DIM)
    k = tl.load(key + token * key_token_stride + heads * key_head_stride + dims, real)
    v = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, real)

    position = tl.load(positions + token)
    table = pages + tl.load(table_starts + token) + GROUP
    page = tl.load(table + position // TOKENS_PER_PAGE * NUM_GROUPS)
    at = page * PAGE_STRIDE + position % TOKENS_PER_PAGE * TOKEN_STRIDE + heads * HEAD_STRIDE + dims
    if page >= 0:
        tl.store(_pointer(key_base, key) + at, k, real)
        tl.store(_pointer(value_base, key) + at, v, real)


@triton.jit
def _attend(
    query, query_head_stride, query_token_stride, output, log_sums, tiles, sink_logits, scale,
    pages, key_base, value_base,
    GROUP: tl.constexpr, NUM_GROUPS: tl.constexpr, TOKENS_PER_PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, SINK_TOKENS: tl.constexpr,
    SHARE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """SHARE query heads use each KV head. With `log_sums`, `output` takes one result per split."""
    part, head, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_token = tl.load(tiles + 4 * tile)
    count = tl.load(tiles + 4 * tile + 1).to(tl.int32)
    first_position = tl.load(tiles + 4 * tile + 2).to(tl.int32)
    table = pages + tl.load(tiles + 4 * tile + 3) + GROUP
    if log_sums is None:
        first_row, split, splits = part * ROWS, 0, 1
    else:
        first_row, split, splits = 0, part, tl.num_programs(0)
    if first_row >= count * SHARE:
        return

    rows = first_row + tl.arange(0, ROWS)
    tokens, query_heads = first_token + rows // SHARE, (head * SHARE + rows % SHARE).to(tl.int64)
    positions = first_position + rows // SHARE
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real_rows = rows < count * SHARE
    real = real_rows[:, None] & (dims < HEAD_DIM)
    query_rows = query + tokens * query_token_stride + query_heads * query_head_stride
    q = tl.load(query_rows[:, None] + dims, real, other=0.0)

    # The keys to visit are the blocks of the sink tokens, then those of [start, end).
    end = first_position + tl.minimum((first_row + ROWS - 1) // SHARE + 1, count)
    sink_blocks: tl.constexpr = (SINK_TOKENS + KEYS - 1) // KEYS
    start, skipped_blocks = 0, 0
    if WINDOW:
        start = tl.maximum(first_position + first_row // SHARE - WINDOW + 1, 0)
        skipped_blocks = tl.maximum(start // KEYS - sink_blocks, 0)
    num_blocks = tl.cdiv(end, KEYS) - skipped_blocks
    split_blocks = tl.cdiv(num_blocks, splits)

    # Online softmax, in base 2. The maximum starts finite, so that no infinities are subtracted.
    maximum = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    if sink_logits is not None:
        maximum = tl.load(sink_logits + query_heads).to(tl.float32) * _LOG2_E
        total += tl.where(split == 0, 1.0, 0.0)
    head_keys = _pointer(key_base, query) + head.to(tl.int64) * HEAD_STRIDE
    head_values = _pointer(value_base, query) + head.to(tl.int64) * HEAD_STRIDE

    for block in range(split * split_blocks, tl.minimum((split + 1) * split_blocks, num_blocks)):
        keys = (block + tl.where(block < sink_blocks, 0, skipped_blocks)) * KEYS + tl.arange(
            0, KEYS
        )
        # Rows outside these were never written, and one NaN there would spoil the products.
        needed = keys < end
        visible = keys[None, :] <= positions[:, None]
        if WINDOW:
            needed &= (keys >= start) | (keys < SINK_TOKENS)
            visible &= (keys[None, :] > positions[:, None] - WINDOW) | (keys[None, :] < SINK_TOKENS)
        page = tl.load(table + keys // TOKENS_PER_PAGE * NUM_GROUPS, needed, other=-1)
        at = (page * PAGE_STRIDE + keys % TOKENS_PER_PAGE * TOKEN_STRIDE)[:, None] + dims
        present = (page >= 0)[:, None] & (dims < HEAD_DIM)
        k = tl.load(head_keys + at, present, other=0.0)
        v = tl.load(head_values + at, present, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        scores = tl.where(visible, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        decay = tl.exp2(maximum - new_maximum)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        maximum = new_maximum

    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    num_query_heads = tl.num_programs(1) * SHARE
    if log_sums is None:
        slots = tokens * num_query_heads + query_heads
    else:
        slots = (tile * num_query_heads + query_heads) * splits + split
        tl.store(log_sums + slots, maximum + tl.log2(total), real_rows)
    tl.store(output + slots[:, None] * HEAD_DIM + dims, weighted / total[:, None], real)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    output, partials, log_sums, tiles, splits,
    MAX_SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    query_head, tile, num_query_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    dims = tl.arange(0, PADDED_DIM)
    real = tl.arange(0, MAX_SPLITS) < splits
    slots = (tile * num_query_heads + query_head) * splits + tl.arange(0, MAX_SPLITS)
    logs = tl.load(log_sums + slots, real, other=float("-inf"))
    at = slots[:, None] * HEAD_DIM + dims[None, :]
    results = tl.load(partials + at, real[:, None] & (dims[None, :] < HEAD_DIM), other=0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    slot = tl.load(tiles + 4 * tile) * num_query_heads + query_head
    tl.store(output + slot * HEAD_DIM + dims, joined, dims < HEAD_DIM)
