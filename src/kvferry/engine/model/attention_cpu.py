# mypy: disallow-untyped-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""Paged attention in compiled loops, with the GIL released.

As on the GPU, a tile's rows are (token, query head) pairs that share a KV head. Keys are read from
their pages a block at a time, widened to float32 in scratch space that stays in the core's cache.
Shapes and dtypes are run-time values, so that Numba compiles this once and keeps it on disk.
"""

import math

import numba
import numpy as np
import torch

from kvferry.engine.model.batch import NO_WINDOW, Batch, LayerPages
from kvferry.engine.model.intrinsics import (
    PATCH_COLUMNS,
    PATCH_ROWS,
    multiply_patch,
    pointer,
    widen_float16,
)

_FLOAT32, _BFLOAT16, _FLOAT16 = range(3)
_DTYPE_CODES = {torch.float32: _FLOAT32, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16}
_BLOCK_KEYS = 128
_LOG2_E = math.log2(math.e)
# Finite stand-ins for minus infinity: a row's maximum before any key, and a hidden key's score.
_NO_MAXIMUM, _HIDDEN = np.float32(-1e30), np.float32(-2e30)
_EXP2_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
_NO_SINK_LOGITS = np.empty(0, np.float32)

# Without reference counts, which inner loops would otherwise update for each array they pass on.
_inner = numba.njit(fastmath=True, error_model="numpy", _nrt=False)


class CpuKernels:
    """`Kernels` on the host, on as many threads as torch uses."""

    def __init__(self, batch: Batch) -> None:
        tiles = np.concatenate([batch.prefill_tiles.numpy(), batch.decode_tiles.numpy()])
        self._indices = (tiles, batch.pages.numpy())
        torch_threads = torch.get_num_threads()
        self._num_threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._num_threads)
        if torch.get_num_threads() != torch_threads:  # Numba's first use resets OpenMP's count
            torch.set_num_threads(torch_threads)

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
        _, num_query_heads, num_tokens, head_dim = query.shape
        output = np.empty((num_tokens, num_query_heads, head_dim), np.float32)
        sinks = _NO_SINK_LOGITS if sink_logits is None else sink_logits.detach().float().numpy()
        # Numba takes plain tuples far more quickly than named ones.
        _write_and_attend(
            output, _rows_of(query), _rows_of(key), _rows_of(value), *self._indices, tuple(layer),
            key.shape[1], _DTYPE_CODES[key.dtype], (float(scale), softcap, sinks), self._num_threads,
        )  # fmt: skip
        return torch.from_numpy(output[None]).to(query.dtype)


def _rows_of(x: torch.Tensor) -> tuple[int, int, int]:
    """The address, and the bytes from one head and from one token to the next."""
    _, head_stride, token_stride, _ = x.stride()
    return x.data_ptr(), head_stride * x.itemsize, token_stride * x.itemsize


@numba.njit(cache=True, nogil=True, parallel=True)
def _write_and_attend(
    output, query, key, value, tiles, pages, layer, num_heads, dtype, scoring, num_threads
):
    _write_kv(key, value, tiles, pages, layer, num_heads, output.shape[2], dtype)
    for thread in numba.prange(num_threads):
        for task in range(np.int64(thread), len(tiles) * num_heads, num_threads):
            tile, head = tiles[task // num_heads], task % num_heads
            _attend_tile(output, query, tile, pages, layer, head, num_heads, dtype, scoring)


@_inner
def _row_offset(layer, pages, table_start, head, position):
    """From the layer's key or value base, or -1 for `NO_PAGE`."""
    index, within = divmod(position, layer.tokens_per_page)
    page = pages[table_start + index * layer.num_groups + layer.group]
    offset = page * layer.page_stride + head * layer.head_stride + within * layer.token_stride
    return offset if page >= 0 else -1


@_inner
def _write_kv(key, value, tiles, pages, layer_fields, num_heads, head_dim, dtype):
    layer = LayerPages(*layer_fields)
    row_words = head_dim * (2 if dtype == _FLOAT32 else 1)
    for first_token, count, first_position, table_start in tiles:
        for row in range(count * num_heads):
            token, head = divmod(row, num_heads)
            offset = _row_offset(layer, pages, table_start, head, first_position + token)
            if offset < 0:
                continue
            for rows, base in ((key, layer.key_base), (value, layer.value_base)):
                source = pointer(_row_address(rows, head, first_token + token), np.uint16)
                target = pointer(base + offset, np.uint16)
                for word in range(row_words):
                    target[word] = source[word]


@_inner
def _row_address(rows, head, token):
    address, head_stride, token_stride = rows
    return address + head * head_stride + token * token_stride


@numba.njit(fastmath=True, error_model="numpy")
def _attend_tile(output, query, tile, pages, layer_fields, head, num_heads, dtype, scoring):
    layer = LayerPages(*layer_fields)
    first_token, count, first_position, table_start = tile
    scale, softcap, sink_logits = scoring
    share, head_dim = output.shape[1] // num_heads, output.shape[2]
    num_rows = count * share
    padded_rows, padded_dim = _round_up(num_rows, PATCH_ROWS), _round_up(head_dim, PATCH_COLUMNS)

    queries = _scratch(padded_rows, head_dim)
    keys = _scratch(head_dim, _BLOCK_KEYS + 16)  # transposed; the margin spreads it over the cache
    values = _scratch(_BLOCK_KEYS, padded_dim)
    scores = _scratch(padded_rows, _BLOCK_KEYS)
    weighted = _scratch(padded_rows, padded_dim)
    maxima, totals = _scratch(2, num_rows)
    for row in range(num_rows):
        token, query_head = first_token + row // share, head * share + row % share
        _widen(queries[row], _row_address(query, query_head, token), dtype)
        maxima[row] = sink_logits[query_head] * _LOG2_E if len(sink_logits) else _NO_MAXIMUM
        totals[row] = 1 if len(sink_logits) else 0

    end = first_position + count
    sink_span = (0, min(layer.sink_tokens, end), NO_WINDOW)
    window_span = (max(first_position - layer.window + 1, layer.sink_tokens), end, layer.window)
    for span_start, span_end, window in (sink_span, window_span):
        for start in range(span_start, span_end, _BLOCK_KEYS):
            num_keys = min(_BLOCK_KEYS, span_end - start)
            _read_block(keys, values, layer, pages, table_start, head, start, num_keys, dtype)
            _multiply(scores, queries, keys, num_keys, head_dim)
            for row in range(num_rows):
                seen = first_position + row // share + 1 - start
                _mask(scores[row], seen - window, min(seen, num_keys), scale, softcap)
                _softmax_step(scores[row], weighted[row], maxima, totals, row)
            _multiply(weighted, scores, values, padded_dim, num_keys)
            _fill(scores.reshape(scores.size), 0)

    for row in range(num_rows):
        result = output[first_token + row // share, head * share + row % share]
        for dim in range(head_dim):
            result[dim] = weighted[row, dim] / totals[row]


@numba.njit
def _scratch(num_rows, num_columns):
    """Zeros that start on a cache line, so that no vector straddles two."""
    space = np.zeros(num_rows * num_columns + 16, np.float32)
    first = -np.int64(space.ctypes.data) % 64 // 4
    return space[first : first + num_rows * num_columns].reshape(num_rows, num_columns)


@_inner
def _round_up(number, multiple):
    return (number + multiple - 1) // multiple * multiple


@_inner
def _fill(row, value):
    for i in range(len(row)):
        row[i] = value


@_inner
def _widen(target, address, dtype):
    if dtype == _FLOAT32:
        for i in range(len(target)):
            target[i] = pointer(address, np.float32)[i]
    elif dtype == _BFLOAT16:
        for i in range(len(target)):
            target[i] = np.uint32(pointer(address, np.uint16)[i] << 16).view(np.float32)
    else:
        for i in range(len(target)):
            target[i] = widen_float16(pointer(address, np.uint16)[i])


@_inner
def _read_block(keys, values, layer, pages, table_start, head, start, num_keys, dtype):
    for i in range(num_keys):
        offset = _row_offset(layer, pages, table_start, head, start + i)
        if offset >= 0:
            _widen(keys[:, i], layer.key_base + offset, dtype)
            _widen(values[i, : len(keys)], layer.value_base + offset, dtype)


@_inner
def _multiply(c, a, b, num_columns, depth):
    for column in range(0, num_columns, PATCH_COLUMNS):
        for row in range(0, len(c), PATCH_ROWS):
            multiply_patch(c, a, b, row, column, depth)


@_inner
def _mask(scores, first, end, scale, softcap):
    """Turn products into base-2 scores, of which only [first, end) are visible."""
    factor = np.float32(scale * _LOG2_E)
    if softcap:
        factor = np.float32(softcap * _LOG2_E)
        for i in range(len(scores)):
            scores[i] = math.tanh(scores[i] * np.float32(scale / softcap))
    for i in range(len(scores)):
        scores[i] = scores[i] * factor if first <= i < end else _HIDDEN


@_inner
def _softmax_step(scores, weighted, maxima, totals, row):
    """Online softmax: scores become weights, and what came before is scaled to the new maximum."""
    maximum = maxima[row]
    for i in range(len(scores)):
        maximum = scores[i] if scores[i] > maximum else maximum
    decay = _exp2(maxima[row] - maximum)
    total = totals[row] * decay
    for i in range(len(scores)):
        scores[i] = _exp2(scores[i] - maximum)
        total += scores[i]
    for i in range(len(weighted)):
        weighted[i] *= decay
    maxima[row], totals[row] = maximum, total


@_inner
def _exp2(x):
    """2**x for x <= 0, to float32's precision. Unlike libm's, it vectorises."""
    x = x if x > np.float32(-127) else np.float32(-127)
    whole = np.rint(x)
    fraction = np.float32(0)
    for coefficient in _EXP2_SERIES:
        fraction = fraction * (x - whole) + coefficient
    return fraction * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
