"""Copy and checksum loops for the host. They release the GIL, and large jobs use several cores."""

import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from kvferry.memory import checksum
from kvferry.memory.checksum import FIRST_FACTOR, SECOND_FACTOR, TOKEN_STEP, WORD_STEP, Sums
from kvferry.memory.device import EndedEvent, Event
from kvferry.memory.jit import compiled
from kvferry.memory.spans import Ints, Rows, Shifts

_LINE_BYTES = 64
_LARGE_BYTES = 8 << 20
"""From this size a copy is worth several threads, and bypasses the CPU's caches, which it would
only flush."""
_MAX_THREADS = 8
_SHARES_PER_THREAD = 4


def copy_pieces(dst: Ints, src: Ints, lengths: Ints, shifts: Shifts) -> Event:
    size_bytes = int(lengths.sum())
    stream = size_bytes >= _LARGE_BYTES
    run_in_parallel(
        size_bytes,
        size_bytes,
        lambda start, end: _copy_bytes(dst, src, lengths, shifts, start, end, stream),
    )
    return EndedEvent()


def copy_rows(dst: Rows | None, src: Rows, shifts: Shifts) -> Sums:
    to = src if dst is None else dst
    dst_planes, src_planes = to.planes + shifts[0], src.planes + shifts[1]
    sums = run_in_parallel(
        len(src.runs),
        src.size_bytes,
        lambda first, end: _copy_runs(
            (dst_planes, to.runs[first:end], to.token_stride),
            (src_planes, src.runs[first:end], src.token_stride),
            (src.plane_keys, src.first_tokens[first:end], src.num_tokens[first:end]),
            src.row_bytes // checksum.WORD_BYTES,
            dst is not None,
        ),
    )
    return Sums.of(sum(sums))


def run_sums(rows: Rows) -> Sums:
    sums = np.empty((len(rows.runs), len(rows.planes)), np.uint32)
    run_in_parallel(
        len(rows.runs),
        rows.size_bytes,
        lambda first, end: _checksum_runs(
            (rows.planes, rows.runs[first:end], rows.token_stride),
            (rows.plane_keys, rows.first_tokens[first:end], rows.num_tokens[first:end]),
            rows.row_bytes // checksum.WORD_BYTES,
            sums[first:end],
        ),
    )
    return Sums(EndedEvent(), sums)


def record() -> Event:
    return EndedEvent()


def host_buffer(size_bytes: int) -> NDArray[np.uint8]:
    return np.empty(size_bytes, np.uint8)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """The helper threads that all callers share. The caller works too, so it is left one core."""
    num_helpers = min(os.cpu_count() or 1, _MAX_THREADS) - 1
    return ThreadPoolExecutor(max(num_helpers, 1), "kvferry-copy")


os.register_at_fork(after_in_child=_threads.cache_clear)  # a child has none of its parent's threads


def run_in_parallel(count: int, size_bytes: int, work: Callable[[int, int], Any]) -> list[Any]:
    """Run `work(first, end)` over shares of `range(count)`, and return the results in any order.

    The calling thread and the helpers each take the next share when they are free, so a thread
    whose core is busy delays no other. There are few shares, because taking one needs the GIL. A
    job of a small `size_bytes` runs on the calling thread alone.
    """
    num_cores = 1 if size_bytes < _LARGE_BYTES else len(os.sched_getaffinity(0))
    if (num_threads := min(num_cores, _MAX_THREADS, count)) < 2:
        return [work(0, count)]
    num_shares = min(count, _SHARES_PER_THREAD * num_threads)
    edges = [count * k // num_shares for k in range(num_shares + 1)]
    shares = iter(list(itertools.pairwise(edges)))

    def take_shares() -> list[Any]:
        return [work(*share) for share in shares]

    helpers = []
    # The executor refuses work once the main thread has ended. This thread then does it all.
    with suppress(RuntimeError):
        for _ in range(num_threads - 1):
            helpers.append(_threads().submit(take_shares))
    try:
        results = take_shares()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)  # even after an error, no thread may still be writing when we return
    return [*results, *(result for helper in started for result in helper.result())]


def _instructions(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)`, which emits LLVM instructions, into a Numba intrinsic."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return emit(builder, *args) or context.get_dummy_value()

        typers = {
            0: lambda context: (signature, generate),
            1: lambda context, a: (signature, generate),
            2: lambda context, a, b: (signature, generate),
            3: lambda context, a, b, c: (signature, generate),
        }
        return intrinsic(typers[len(signature.args)])

    return define


@_instructions(types.CPointer(types.uint32)(types.int64))
def _word_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(32).as_pointer())


@_instructions(types.void(types.int64, types.int64, types.int64))
def _memcpy(builder: Any, dst: Any, src: Any, length: Any) -> None:
    pointer = cgutils.voidptr_t
    cgutils.raw_memcpy(
        builder, builder.inttoptr(dst, pointer), builder.inttoptr(src, pointer), length, 1
    )


@_instructions(types.void(types.int64, types.int64))
def _stream_line(builder: Any, dst: Any, src: Any) -> None:
    """Store a cache line without first reading it, which saves a third of the memory traffic."""
    pointer = ir.VectorType(ir.IntType(64), _LINE_BYTES // 8).as_pointer()
    line = builder.load(builder.inttoptr(src, pointer), align=1)
    store = builder.store(line, builder.inttoptr(dst, pointer), align=_LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@_instructions(types.void())
def _memory_barrier(builder: Any) -> None:
    """Make the non-temporal stores of `_stream_line` visible to other cores."""
    builder.fence("seq_cst")


@compiled
def _copy_bytes(
    dst: Ints, src: Ints, lengths: Ints, shifts: Shifts, start: int, end: int, stream: bool
) -> None:
    """Copy bytes `start` to `end` of the pieces, counted as if they were laid end to end.

    With `stream`, whole cache lines are written with non-temporal stores.
    """
    position = 0
    for piece in range(len(lengths)):
        skip = max(start - position, 0)
        length = min(end - position, lengths[piece]) - skip
        position += lengths[piece]
        if length <= 0:
            continue
        to, source = dst[piece] + shifts[0] + skip, src[piece] + shifts[1] + skip
        head = min(-to % _LINE_BYTES, length) if stream else length
        tail = length - (length - head) % _LINE_BYTES
        _memcpy(to, source, head)
        for offset in range(head, tail, _LINE_BYTES):
            _stream_line(to + offset, source + offset)
        _memcpy(to + tail, source + tail, length - tail)
    _memory_barrier()


@compiled
def _mix(word: Any, row_key: Any, index: int) -> Any:
    # Numba widens every result to 64 bits; narrowing each again keeps the loop in 32-bit vectors.
    x = np.uint32(word ^ np.uint32(row_key + np.uint32(np.uint32(index) * WORD_STEP)))
    x = np.uint32(x * FIRST_FACTOR)
    x = np.uint32(np.uint32(x ^ (x >> 15)) * SECOND_FACTOR)
    return np.uint32(x ^ (x >> 16))


@compiled
def _checksum_row(address: int, num_words: int, row_key: Any) -> Any:
    words = carray(_word_pointer(address), num_words)
    total = np.uint32(0)
    for index in range(num_words):
        total = np.uint32(total + _mix(words[index], row_key, index))
    return total


@compiled
def _copy_row(dst: int, src: int, num_words: int, row_key: Any) -> Any:
    to, words = carray(_word_pointer(dst), num_words), carray(_word_pointer(src), num_words)
    total = np.uint32(0)
    for index in range(num_words):
        word = words[index]
        to[index] = word
        total = np.uint32(total + _mix(word, row_key, index))
    return total


_Side = tuple[Ints, Ints, int]
"""One side of a copy of rows: its `planes`, `runs` and `token_stride`."""
_Positions = tuple[Ints, Ints, Ints]
"""The `plane_keys`, `first_tokens` and `num_tokens` of the rows."""


@compiled
def _copy_runs(dst: _Side, src: _Side, positions: _Positions, num_words: int, store: bool) -> int:
    dst_planes, dst_runs, dst_stride = dst
    src_planes, src_runs, src_stride = src
    plane_keys, first_tokens, num_tokens = positions
    total = 0
    for run in range(len(src_runs)):
        for plane in range(len(src_planes)):
            to, source = dst_planes[plane] + dst_runs[run], src_planes[plane] + src_runs[run]
            for token in range(num_tokens[run]):
                key = np.uint32(plane_keys[plane] + (first_tokens[run] + token) * TOKEN_STEP)
                row = source + token * src_stride
                if store:
                    total += _copy_row(to + token * dst_stride, row, num_words, key)
                else:
                    total += _checksum_row(row, num_words, key)
    return total


@compiled
def _checksum_runs(side: _Side, positions: _Positions, num_words: int, sums: Any) -> None:
    planes, runs, stride = side
    plane_keys, first_tokens, num_tokens = positions
    for run in range(len(runs)):
        for plane in range(len(planes)):
            total = np.uint32(0)
            for token in range(num_tokens[run]):
                key = np.uint32(plane_keys[plane] + (first_tokens[run] + token) * TOKEN_STEP)
                row = planes[plane] + runs[run] + token * stride
                total = np.uint32(total + _checksum_row(row, num_words, key))
            sums[run, plane] = total
