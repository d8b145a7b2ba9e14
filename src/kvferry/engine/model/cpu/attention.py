# mypy: disallow-untyped-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""Paged attention in compiled loops, on torch's own threads and without the GIL.

As on the GPU, each row of a tile's query matrix is a (token, query head) pair. `share` query heads
use one KV head, and are computed together. Keys are read from their pages `_BLOCK_KEYS` at a time,
and widened to float32 in scratch space that stays in the core's cache. Shapes and dtypes are
run-time values, so that Numba compiles this once and keeps it on disk.
"""

import math

import numba
import numpy as np
import torch

from kvferry.engine.model.batch import NO_WINDOW, DeviceBatch, LayerPages
from kvferry.engine.model.cpu import intrinsics
from kvferry.engine.model.cpu.intrinsics import LANES, PATCH_COLUMNS, PATCH_ROWS, larger, pointer
from kvferry.engine.model.cpu.jit import (
    FAST_MATH,
    LOG2_E,
    exp2,
    inner,
    run_on_threads,
    threaded_kernel,
)
from kvferry.engine.model.hooks import ScoreParams

_DTYPE_CODES = {
    torch.float32: intrinsics.FLOAT32,
    torch.bfloat16: intrinsics.BFLOAT16,
    torch.float16: intrinsics.FLOAT16,
}
_BLOCK_KEYS = 128
_LINE_BYTES = 64
# Finite stand-ins for minus infinity: a row's maximum before any key, and a hidden key's score.
_NO_MAXIMUM, _HIDDEN = np.float32(-1e30), np.float32(-2e30)


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


_ROWS = _integers("address", "head_stride", "token_stride")
_CALL = np.dtype(
    [
        *_integers("next_task", "tiles", "num_tiles", "pages", "output", "sink_logits"),
        *_integers("num_heads", "share", "key_dim", "value_dim", "dtype", "item_bytes"),
        *((name, np.float64) for name in ("scale", "softcap")),
        *((name, _ROWS) for name in ("query", "key", "value")),
        ("layer", _integers(*LayerPages._fields)),
    ]
)
"""One layer's arguments, with arrays as addresses: OpenMP passes its threads a single pointer."""


class CpuKernels:
    """`Kernels` on the host."""

    def __init__(self, batch: DeviceBatch) -> None:
        self._tiles = torch.cat([batch.prefill_tiles, batch.decode_tiles])
        self._pages = batch.pages

    def attend(
        self,
        layer: LayerPages,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scores: ScoreParams,
    ) -> torch.Tensor:
        _, num_query_heads, num_tokens, key_dim = query.shape
        num_heads, value_dim, item_bytes = key.shape[1], value.shape[3], key.itemsize
        output = torch.empty((1, num_tokens, num_query_heads, value_dim), dtype=torch.float32)
        sinks = None if scores.sink_logits is None else scores.sink_logits.float().contiguous()
        fields = (
            *(0, self._tiles.data_ptr(), self._tiles.shape[0], self._pages.data_ptr()),
            *(output.data_ptr(), 0 if sinks is None else sinks.data_ptr()),
            *(num_heads, num_query_heads // num_heads, key_dim, value_dim),
            *(_DTYPE_CODES[key.dtype], item_bytes, scores.scale, scores.softcap),
            *((x.data_ptr(), x.stride(1), x.stride(2)) for x in (query, key, value)),
            layer,
        )
        call = np.array(fields, _CALL)
        address = call.ctypes.data
        _write_kv.ctypes(address)
        run_on_threads(_attend, address)
        return output.to(query.dtype)


@inner
def _round_up(number, multiple):
    return (number + multiple - 1) // multiple * multiple


@inner
def _tile(call, index):
    """The tile's first token, number of tokens, first position and table start."""
    fields = pointer(call.tiles + 32 * index, np.int64)
    return fields[0], fields[1], fields[2], fields[3]


@inner
def _row_address(call, rows, head, token):
    return rows.address + (head * rows.head_stride + token * rows.token_stride) * call.item_bytes


@inner
def _paged_rows(call, table_start, head, position):
    """The addresses of a token's key and value, or zeros for `NO_PAGE`."""
    layer = call.layer
    index = np.int64(np.uint32(position) // np.uint32(layer.tokens_per_page))
    within = position - index * layer.tokens_per_page
    page = pointer(call.pages, np.int64)[table_start + index * layer.num_groups + layer.group]
    key = layer.key_base + head * layer.key_head_stride + within * layer.key_token_stride
    value = layer.value_base + head * layer.value_head_stride + within * layer.value_token_stride
    offset = page * layer.page_stride
    return (key + offset, value + offset) if page >= 0 else (0, 0)


@inner
def _copy_row(target, source, size_bytes):
    for word in range(size_bytes // 2):
        pointer(target, np.uint16)[word] = pointer(source, np.uint16)[word]


@threaded_kernel
def _write_kv(address):
    call = numba.carray(address, 1, _CALL)[0]
    for index in range(call.num_tiles):
        first_token, count, first_position, table_start = _tile(call, index)
        for row in range(count * call.num_heads):
            token, head = divmod(row, call.num_heads)
            key_row, value_row = _paged_rows(call, table_start, head, first_position + token)
            if key_row:
                key = _row_address(call, call.key, head, first_token + token)
                _copy_row(key_row, key, call.key_dim * call.item_bytes)
            if value_row != key_row:
                value = _row_address(call, call.value, head, first_token + token)
                _copy_row(value_row, value, call.value_dim * call.item_bytes)


@numba.njit
def _scratch(num_rows, num_columns):
    """Zeros that start on a cache line, so that no vector straddles two."""
    space = np.zeros(num_rows * num_columns + LANES, np.float32)
    first = -np.int64(space.ctypes.data) % _LINE_BYTES // 4
    return space[first : first + num_rows * num_columns].reshape(num_rows, num_columns)


@inner
def _read_row(matrix, row, address, row_format):
    head_dim, dtype, item_bytes = row_format
    whole = head_dim // LANES * LANES
    for dim in range(0, whole, LANES):
        intrinsics.widen(matrix, row, dim, address + dim * item_bytes, dtype, LANES)
    for dim in range(whole, head_dim):
        intrinsics.widen(matrix, row, dim, address + dim * item_bytes, dtype, 1)


@inner
def _read_block(call, keys, values, rows, table_start, head, start):
    """Fill `keys[dim, key]` and `values[key, dim]` with `len(rows)` keys from `start` on."""
    key_dim, value_dim, item_bytes = call.key_dim, call.value_dim, call.item_bytes
    key_format, value_format = (
        (key_dim, call.dtype, item_bytes),
        (value_dim, call.dtype, item_bytes),
    )
    for i in range(len(rows)):
        rows[i, 0], rows[i, 1] = _paged_rows(call, table_start, head, start + i)
        # The processor cannot guess the next page, and would wait for each in turn.
        for line in range(0, key_dim * item_bytes, _LINE_BYTES):
            intrinsics.prefetch(rows[i, 0] + line)
    for i in range(len(rows)):  # the keys pass through `values`, to be transposed
        if rows[i, 0]:
            for line in range(0, value_dim * item_bytes, _LINE_BYTES):
                intrinsics.prefetch(rows[i, 1] + line)
            _read_row(values, i, rows[i, 0], key_format)
    for i in range(0, len(rows), LANES):
        for dim in range(0, key_dim, LANES):
            intrinsics.transpose_square(keys, values, i, dim)
    for i in range(len(rows)):
        if rows[i, 1] != rows[i, 0]:  # a latent's value is its key, which is already in `values`
            _read_row(values, i, rows[i, 1], value_format)


@inner
def _multiply(c, a, b, num_columns, depth):
    for column in range(0, num_columns, PATCH_COLUMNS):
        for row in range(0, len(c), PATCH_ROWS):
            intrinsics.multiply_patch(c, a, b, row, column, depth)


@inner
def _to_scores(call, products, first, end):
    """Turn a row's products into base-2 scores, of which only [first, end) are visible."""
    factor = np.float32(call.scale * LOG2_E)
    if call.softcap:
        factor = np.float32(call.softcap * LOG2_E)
        for i in range(_BLOCK_KEYS):
            products[i] = math.tanh(products[i] * np.float32(call.scale / call.softcap))
    for i in range(_BLOCK_KEYS):
        products[i] = products[i] * factor if first <= i < end else _HIDDEN


@inner
def _softmax_step(scores, weighted, old_maximum, old_total):
    """Online softmax: scores become weights, and what came before is scaled to the new maximum."""
    maximum = old_maximum
    for i in range(_BLOCK_KEYS):
        maximum = larger(maximum, scores[i])
    decay = exp2(old_maximum - maximum)
    total = old_total * decay
    for i in range(_BLOCK_KEYS):
        scores[i] = exp2(scores[i] - maximum)
        total += scores[i]
    for i in range(len(weighted)):
        weighted[i] *= decay
    return maximum, total


@numba.njit(fastmath=FAST_MATH, error_model="numpy")
def _attend_tile(call, tile, head):
    first_token, count, first_position, table_start = tile
    layer, share, key_dim, value_dim = call.layer, call.share, call.key_dim, call.value_dim
    num_rows = count * share
    padded_rows, padded_dim = _round_up(num_rows, PATCH_ROWS), _round_up(value_dim, PATCH_COLUMNS)
    widest = _round_up(max(key_dim, value_dim), PATCH_COLUMNS)

    queries, weighted = _scratch(padded_rows, key_dim), _scratch(padded_rows, padded_dim)
    keys = _scratch(widest, _BLOCK_KEYS + LANES)  # the margin avoids CPU cache set conflicts
    values, scores = _scratch(_BLOCK_KEYS, widest), _scratch(padded_rows, _BLOCK_KEYS)
    maxima, totals = np.full(num_rows, _NO_MAXIMUM), np.zeros(num_rows, np.float32)
    rows = np.empty((_BLOCK_KEYS, 2), np.int64)
    for row in range(num_rows):
        token, query_head = first_token + row // share, head * share + row % share
        address = _row_address(call, call.query, query_head, token)
        _read_row(queries, row, address, (key_dim, call.dtype, call.item_bytes))
        if call.sink_logits:
            maxima[row] = pointer(call.sink_logits, np.float32)[query_head] * LOG2_E
            totals[row] = 1

    end = first_position + count
    sink_span = (0, min(layer.sink_tokens, end), NO_WINDOW)
    window_span = (max(first_position - layer.window + 1, layer.sink_tokens), end, layer.window)
    for span_start, span_end, window in (sink_span, window_span):
        for start in range(span_start, span_end, _BLOCK_KEYS):
            num_keys = min(_BLOCK_KEYS, span_end - start)
            _read_block(call, keys, values, rows[:num_keys], table_start, head, start)
            scores.fill(0)
            _multiply(scores, queries, keys, num_keys, key_dim)
            for row in range(num_rows):
                seen = first_position + row // share + 1 - start
                _to_scores(call, scores[row], seen - window, min(seen, num_keys))
                step = _softmax_step(scores[row], weighted[row], maxima[row], totals[row])
                maxima[row], totals[row] = step
            _multiply(weighted, scores, values, padded_dim, num_keys)

    for row in range(num_rows):
        slot = ((first_token + row // share) * call.num_heads + head) * share + row % share
        output = pointer(call.output + 4 * slot * value_dim, np.float32)
        for dim in range(value_dim):
            output[dim] = weighted[row, dim] / totals[row]


@threaded_kernel
def _attend(address):
    """Every thread runs this, and takes one head of one tile at a time until none is left."""
    call, next_task = numba.carray(address, 1, _CALL)[0], numba.carray(address, 1, np.int64)
    task = intrinsics.take_next(next_task)
    while task < call.num_tiles * call.num_heads:
        _attend_tile(call, _tile(call, task // call.num_heads), task % call.num_heads)
        task = intrinsics.take_next(next_task)
