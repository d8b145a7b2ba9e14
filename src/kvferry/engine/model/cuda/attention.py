# mypy: disallow-untyped-defs=false, disallow-incomplete-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""Paged attention in Triton.

One kernel serves prefill and decode. Each row of its query matrix is a (token, query head) pair.
The query heads that share a KV head are computed together, so a page is read once for all of them.
A prefill tile has enough rows for several programs. A decode tile has few, so its keys are split
between programs instead, and a second kernel joins the results. The number of splits is computed on
the device, because one CUDA graph serves batches of many sizes.

An MLA latent is also read only once. Its first `V_DIM` elements are both key and value, and the
rest, the *tail*, is only key.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kvferry.engine.model.batch import NO_WINDOW, TILE_TOKENS, DeviceBatch, LayerPages
from kvferry.engine.model.hooks import ScoreParams

_LOG2_E = tl.constexpr(math.log2(math.e))
# Decode aims for this many programs, a few for each multiprocessor of a large GPU. With wide heads
# only half as many fit at once.
_DECODE_PROGRAMS = 512
_MIN_SPLITS, _MAX_SPLITS = 2, tl.constexpr(32)


class _Blocks(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    max_registers: int | None = None


def _prefill_blocks(token_bytes: int) -> _Blocks:
    """`token_bytes` is one head's padded KV. Wide heads get small blocks, to fit shared memory."""
    if token_bytes <= 512:
        # With so few registers two programs fit a multiprocessor, and one's softmax overlaps the
        # other's products. On an H200 that is a third faster.
        return _Blocks(128, 64, 8, 3, max_registers=128)
    return _Blocks(32, 32, 4, 2) if token_bytes <= 1280 else _Blocks(16, 16, 4, 1)


def _decode_blocks(token_bytes: int, share: int) -> _Blocks:
    if token_bytes <= 512:
        return _Blocks(min(max(16, _power_of_2(share)), 64), 64, 4, 2)
    return _Blocks(16, 32, 4, 2) if token_bytes <= 1280 else _Blocks(16, 16, 4, 1)


def _padded(dim: int) -> int:
    return max(16, _power_of_2(dim))


def _power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class CudaKernels:
    """`Kernels` on a GPU. Launches depend on the batch's shapes alone, so they can be captured."""

    def __init__(self, batch: DeviceBatch) -> None:
        self._batch = batch

    def attend(
        self,
        layer: LayerPages,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scores: ScoreParams,
    ) -> torch.Tensor:
        batch = self._batch
        _, num_query_heads, num_tokens, key_dim = query.shape
        num_heads, value_dim, item_bytes = key.shape[1], value.shape[3], key.itemsize
        share, is_latent = num_query_heads // num_heads, layer.key_base == layer.value_base
        tail_dim = key_dim - value_dim if is_latent else 0
        padded_value = _padded(value_dim)
        paging = {
            "pages": batch.pages,
            "key_base": layer.key_base,
            "value_base": layer.value_base,
            "GROUP": layer.group,
            "NUM_GROUPS": layer.num_groups,
            "TOKENS_PER_PAGE": layer.tokens_per_page,
            "PAGE_STRIDE": layer.page_stride // item_bytes,
            "IS_LATENT": is_latent,
            "K_HEAD_STRIDE": layer.key_head_stride // item_bytes,
            "K_TOKEN_STRIDE": layer.key_token_stride // item_bytes,
            "V_HEAD_STRIDE": layer.value_head_stride // item_bytes,
            "V_TOKEN_STRIDE": layer.value_token_stride // item_bytes,
            "K_DIM": key_dim,
            "K_PADDED": _padded(key_dim),
            "V_DIM": value_dim,
            "V_PADDED": padded_value,
        }
        _write_kv[(num_tokens,)](
            key, *key.stride()[1:3], value, *value.stride()[1:3], batch.positions,
            batch.table_starts, NUM_HEADS=num_heads, PADDED_HEADS=_power_of_2(num_heads), **paging,
        )  # fmt: skip
        if is_latent:
            paging |= {"K_DIM": value_dim, "K_PADDED": padded_value}
        token_bytes = item_bytes * (padded_value + _padded(tail_dim if is_latent else key_dim))

        def launch(tiles: torch.Tensor, grid: Any, blocks: _Blocks, out: Any, sums: Any) -> None:
            _attend[grid](
                query, *query.stride()[1:3], out, sums, tiles, batch.num_decoding,
                scores.sink_logits, scores.scale,
                SOFTCAP=scores.softcap, WINDOW=layer.window if layer.window < NO_WINDOW else 0,
                SINK_TOKENS=layer.sink_tokens, SHARE=share, ROWS=blocks.rows, KEYS=blocks.keys,
                TAIL_DIM=tail_dim, TAIL_PADDED=_padded(tail_dim),
                num_warps=blocks.num_warps, num_stages=blocks.num_stages,
                maxnreg=blocks.max_registers, **paging,
            )  # fmt: skip

        output = query.new_empty((1, num_tokens, num_query_heads, value_dim))
        if len(batch.prefill_tiles):
            blocks = _prefill_blocks(token_bytes)
            grid = math.ceil(TILE_TOKENS * share / blocks.rows), num_heads, len(batch.prefill_tiles)
            launch(batch.prefill_tiles, grid, blocks, output, None)
        if num_tiles := len(batch.decode_tiles):
            blocks = _decode_blocks(token_bytes, share)
            row_blocks = math.ceil(share / blocks.rows)
            programs = _DECODE_PROGRAMS if token_bytes <= 512 else _DECODE_PROGRAMS // 2
            num_parts = programs // (num_heads * row_blocks)
            num_parts = min(max(num_parts, _MIN_SPLITS * num_tiles), _MAX_SPLITS.value * num_tiles)
            shape = (num_parts, num_query_heads)
            partials = query.new_empty((*shape, value_dim), dtype=torch.float32)
            log_sums = query.new_empty(shape, dtype=torch.float32)
            launch(
                batch.decode_tiles, (row_blocks, num_heads, num_parts), blocks, partials, log_sums
            )
            _join_splits[(num_query_heads, num_tiles)](
                output, partials, log_sums, batch.decode_tiles, batch.num_decoding, num_parts,
                HEAD_DIM=value_dim, PADDED_DIM=padded_value,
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
    PAGE_STRIDE: tl.constexpr, IS_LATENT: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr, K_TOKEN_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr, V_TOKEN_STRIDE: tl.constexpr,
    K_DIM: tl.constexpr, K_PADDED: tl.constexpr, V_DIM: tl.constexpr, V_PADDED: tl.constexpr,
    NUM_HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS).to(tl.int64)[:, None]
    position = tl.load(positions + token)
    table = pages + tl.load(table_starts + token) + GROUP
    page = tl.load(table + position // TOKENS_PER_PAGE * NUM_GROUPS)
    is_head, within = heads < tl.where(page >= 0, NUM_HEADS, 0), position % TOKENS_PER_PAGE
    at = page * PAGE_STRIDE + within * K_TOKEN_STRIDE + heads * K_HEAD_STRIDE
    source = key + token * key_token_stride + heads * key_head_stride
    _copy_heads(_pointer(key_base, key) + at, source, is_head, K_DIM, K_PADDED)
    if not IS_LATENT:
        at = page * PAGE_STRIDE + within * V_TOKEN_STRIDE + heads * V_HEAD_STRIDE
        source = value + token * value_token_stride + heads * value_head_stride
        _copy_heads(_pointer(value_base, key) + at, source, is_head, V_DIM, V_PADDED)


@triton.jit
def _copy_heads(target, source, is_head, DIM: tl.constexpr, PADDED: tl.constexpr):
    dims = tl.arange(0, PADDED)[None, :]
    tl.store(target + dims, _load_rows(source, is_head, DIM, PADDED), is_head & (dims < DIM))


@triton.jit
def _load_rows(rows, is_row, DIM: tl.constexpr, PADDED: tl.constexpr):
    dims = tl.arange(0, PADDED)[None, :]
    return tl.load(rows + dims, is_row & (dims < DIM), other=0.0)


@triton.jit
def _num_splits(num_parts, num_tiles):
    return tl.minimum(num_parts // tl.maximum(num_tiles, 1), _MAX_SPLITS)


@triton.jit
def _attend(
    query, query_head_stride, query_token_stride, output, log_sums, tiles, num_decoding,
    sink_logits, scale, pages, key_base, value_base,
    GROUP: tl.constexpr, NUM_GROUPS: tl.constexpr, TOKENS_PER_PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, IS_LATENT: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr, K_TOKEN_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr, V_TOKEN_STRIDE: tl.constexpr,
    K_DIM: tl.constexpr, K_PADDED: tl.constexpr, V_DIM: tl.constexpr, V_PADDED: tl.constexpr,
    SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, SINK_TOKENS: tl.constexpr,
    SHARE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    TAIL_DIM: tl.constexpr, TAIL_PADDED: tl.constexpr,
):  # fmt: skip
    """SHARE query heads use each KV head. With `log_sums`, `output` takes one result per split."""
    first_row, head, part = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    tile, split, splits = part, 0, 1
    if log_sums is not None:
        num_tiles = tl.load(num_decoding).to(tl.int32)
        splits = _num_splits(tl.num_programs(2), num_tiles)
        tile, split = part // splits, part % splits
        if tile >= num_tiles:
            return
    first_token = tl.load(tiles + 4 * tile)
    count = tl.load(tiles + 4 * tile + 1).to(tl.int32)
    first_position = tl.load(tiles + 4 * tile + 2).to(tl.int32)
    table = pages + tl.load(tiles + 4 * tile + 3) + GROUP
    if first_row >= count * SHARE:
        return

    rows = first_row + tl.arange(0, ROWS)
    tokens, query_heads = first_token + rows // SHARE, (head * SHARE + rows % SHARE).to(tl.int64)
    positions = first_position + rows // SHARE
    real_rows = rows < count * SHARE
    query_rows = (query + tokens * query_token_stride + query_heads * query_head_stride)[:, None]
    q = _load_rows(query_rows, real_rows[:, None], K_DIM, K_PADDED)
    if IS_LATENT:
        q_tail = _load_rows(query_rows + K_DIM, real_rows[:, None], TAIL_DIM, TAIL_PADDED)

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
    factor = (SOFTCAP if SOFTCAP > 0 else scale) * _LOG2_E
    maximum = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, V_PADDED), tl.float32)
    if sink_logits is not None:
        maximum = tl.load(sink_logits + query_heads).to(tl.float32) * _LOG2_E
        total += tl.where(split == 0, 1.0, 0.0)
    head_keys = _pointer(key_base, query) + head.to(tl.int64) * K_HEAD_STRIDE
    head_values = _pointer(value_base, query) + head.to(tl.int64) * V_HEAD_STRIDE

    # A prefill's first pass is over the blocks that all its rows see whole, which need no mask.
    first_block, end_block = (
        split * split_blocks,
        tl.minimum((split + 1) * split_blocks, num_blocks),
    )
    has_whole_blocks: tl.constexpr = log_sums is None and not WINDOW
    if has_whole_blocks:
        first_block = (first_position + first_row // SHARE + 1) // KEYS
    for is_masked in tl.static_range(0 if has_whole_blocks else 1, 2):
        for block in range(first_block * is_masked, end_block if is_masked else first_block):
            first_key = (block + tl.where(block < sink_blocks, 0, skipped_blocks)) * KEYS
            keys = first_key + tl.arange(0, KEYS)
            # Other keys may never have been written, and one NaN among them would spoil the result.
            needed = keys < end
            if WINDOW:
                needed &= (keys >= start) | (keys < SINK_TOKENS)
            page = tl.load(table + keys // TOKENS_PER_PAGE * NUM_GROUPS, needed, other=-1)
            present, within = (page >= 0)[:, None], keys % TOKENS_PER_PAGE
            key_rows = head_keys + (page * PAGE_STRIDE + within * K_TOKEN_STRIDE)[:, None]
            k = _load_rows(key_rows, present, K_DIM, K_PADDED)
            if IS_LATENT:
                v, k_tail = k, _load_rows(key_rows + K_DIM, present, TAIL_DIM, TAIL_PADDED)
            else:
                value_rows = head_values + (page * PAGE_STRIDE + within * V_TOKEN_STRIDE)[:, None]
                v = _load_rows(value_rows, present, V_DIM, V_PADDED)

            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if IS_LATENT:
                scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
            if SOFTCAP > 0:
                scores = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
            if is_masked:
                ago = positions[:, None] - keys[None, :]
                visible = ago >= 0
                if WINDOW:
                    visible &= (ago < WINDOW) | (keys[None, :] < SINK_TOKENS)
                scores = tl.where(visible, scores, float("-inf"))
            new_maximum = tl.maximum(maximum, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - new_maximum[:, None])
            decay = tl.exp2(maximum - new_maximum)
            total = total * decay + tl.sum(weights, 1)
            weighted *= decay[:, None]
            weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
            maximum = new_maximum

    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    num_query_heads = tl.num_programs(1) * SHARE
    if log_sums is None:
        slots = tokens * num_query_heads + query_heads
    else:
        slots = part * num_query_heads + query_heads
        tl.store(log_sums + slots, maximum + tl.log2(total), real_rows)
    dims = tl.arange(0, V_PADDED)[None, :]
    real = real_rows[:, None] & (dims < V_DIM)
    tl.store(output + slots[:, None] * V_DIM + dims, weighted / total[:, None], real)


@triton.jit(do_not_specialize=["num_parts"])
def _join_splits(
    output, partials, log_sums, tiles, num_decoding, num_parts,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    query_head, tile, num_query_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    num_tiles = tl.load(num_decoding).to(tl.int32)
    if tile >= num_tiles:
        return
    dims, splits = tl.arange(0, PADDED_DIM), _num_splits(num_parts, num_tiles)
    real = tl.arange(0, _MAX_SPLITS) < splits
    slots = (tile * splits + tl.arange(0, _MAX_SPLITS)) * num_query_heads + query_head
    logs = tl.load(log_sums + slots, real, other=float("-inf"))
    at = slots[:, None] * HEAD_DIM + dims[None, :]
    results = tl.load(partials + at, real[:, None] & (dims[None, :] < HEAD_DIM), other=0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    slot = tl.load(tiles + 4 * tile) * num_query_heads + query_head
    tl.store(output + slot * HEAD_DIM + dims, joined, dims < HEAD_DIM)
