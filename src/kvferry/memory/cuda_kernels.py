"""Launches the CUDA copy kernels: packs their address tables and chooses their tile sizes."""

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import triton_kernels
from kvferry.memory.checksum import WORD_BYTES, Sums
from kvferry.memory.cuda_queue import Queue, Table
from kvferry.memory.device import Event
from kvferry.memory.jit import compiled
from kvferry.memory.spans import NO_SHIFTS, Ints, Rows, Shifts

# These tile sizes were the fastest on an H200. Copying rows in tiles of half or twice the size
# takes at least a fifth longer.
_TILE_BYTES, _WIDE_TILE_BYTES, _ROW_TILE_BYTES = 4096, 16384, 8192
_FIRST_BATCH, _MAX_BATCH = 1 << 11, 1 << 16
_MAX_HOST_READERS = 2
"""If at most this many programs read each table entry, they read the table from pinned host memory,
because that is faster than uploading it first."""
_VECTOR_BYTES = 16


class CudaKernels:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def copy_pieces(self, dst: Ints, src: Ints, lengths: Ints, shifts: Shifts) -> Event:
        """Launch a long list in batches, so that the GPU copies one while we pack the next."""
        queue, first, most, event = self._queue, 0, _FIRST_BATCH, None
        try:
            with queue.context:
                while first < len(lengths):
                    count = min(most, len(lengths) - first)
                    table = queue.take_table(3 * count)
                    try:
                        found = _pack(dst, src, lengths, shifts, first, count, table.numbers)
                        self._launch_pieces(table, count, *found)
                    finally:
                        event = queue.give_back(table)
                    first, most = first + count, min(2 * most, _MAX_BATCH)
        except BaseException:
            queue.record().synchronize()  # the caller gets no event for the earlier batches
            raise
        return event or queue.record()

    def copy_rows(self, dst: Rows | None, src: Rows, shifts: Shifts) -> Sums:
        return self._launch_rows(dst, src, shifts, by_run=False)

    def run_sums(self, rows: Rows) -> Sums:
        sums = self._launch_rows(None, rows, NO_SHIFTS, by_run=True)
        return Sums(sums.event, sums.values.reshape(len(rows.runs), -1))

    def record(self) -> Event:
        return self._queue.record()

    def host_buffer(self, size_bytes: int) -> NDArray[np.uint8]:
        with self._queue.context:
            return self._queue.pinned_bytes(size_bytes)

    def _launch_pieces(self, table: Table, count: int, bits: int, longest: int, total: int) -> None:
        """Launch one batch. The arguments after `count` are the results of `_pack`."""
        if not total:
            return
        align = _alignment(bits, 1)
        is_short = longest <= _MAX_HOST_READERS * _WIDE_TILE_BYTES
        address = table.host_address if is_short else self._queue.upload(table, 3 * count)
        tile = _WIDE_TILE_BYTES if is_short and align > 1 and longest > _TILE_BYTES else _TILE_BYTES
        # Each piece gets one program for each tile of the longest piece, unless the pieces differ
        # so much in length that most programs would have no work.
        max_per_piece = _MAX_HOST_READERS if is_short else 4 * total // (count * tile) + 1
        per_piece = min(-(-longest // tile), max_per_piece)
        kernel = triton_kernels.copy_pieces
        self._queue.launch(kernel, count * per_piece, address, per_piece, ALIGN=align, TILE=tile)

    def _launch_rows(self, dst: Rows | None, src: Rows, shifts: Shifts, by_run: bool) -> Sums:
        queue, to = self._queue, src if dst is None else dst
        num_planes, num_runs = len(src.planes), len(src.runs)
        # A single checksum accumulates in the table's first entry. That entry is uploaded as zero,
        # which saves a launch to clear it. Checksums by token run are written after the table.
        size = 1 + 3 * num_planes + 4 * num_runs
        num_sums = num_planes * num_runs if by_run else 1
        with queue.context:
            table = queue.take_table(size + -(-num_sums // 2))
            sums_address = table.address + 8 * size * by_run
            try:
                bits = _pack_rows(
                    to.planes,
                    src.planes,
                    src.plane_keys,
                    to.runs,
                    src.runs,
                    src.first_tokens,
                    src.num_tokens,
                    *shifts,
                    table.numbers,
                )
                strides = to.token_stride, src.token_stride
                bits |= to.token_stride | src.token_stride
                constants = row_constants(src.row_bytes, bits, dst is not None, by_run)
                queue.launch(
                    triton_kernels.copy_rows,
                    -(-num_planes // constants["PLANES"]) * num_runs,
                    queue.upload(table, size),
                    sums_address,
                    num_planes,
                    *strides,
                    **constants,
                )
                values = queue.download(table, sums_address, num_sums)
            finally:
                event = queue.give_back(table)
        return Sums(event, values)


def row_constants(row_bytes: int, bits: int, store: bool, by_run: bool) -> dict[str, int]:
    """The compile-time arguments of `triton_kernels.copy_rows`.

    `bits` is the bitwise OR of all the copy's addresses, offsets and strides, which gives their
    common alignment.
    """
    row_words = row_bytes // WORD_BYTES
    words = min(1 << (row_words - 1).bit_length(), 256)
    tokens = min(16, _ROW_TILE_BYTES // WORD_BYTES // words)
    return {
        "ROW_WORDS": row_words,
        "ALIGN": _alignment(bits, WORD_BYTES),
        "STORE": store,
        "SUM_EACH_RUN": by_run,
        "PLANES": _ROW_TILE_BYTES // WORD_BYTES // words // tokens,
        "TOKENS": tokens,
        "WORDS": words,
        "num_warps": 2,  # as fast as 4 for a copy, and a third faster for checksums alone
    }


def _alignment(bits: int, otherwise: int) -> int:
    return otherwise if bits % _VECTOR_BYTES else _VECTOR_BYTES


@compiled
def _pack(
    dst: Ints, src: Ints, lengths: Ints, shifts: Shifts, first: int, count: int, table: Ints
) -> tuple[int, int, int]:
    """Fill the table. Returns the OR of its numbers, the longest length and the total length."""
    bits = longest = total = 0
    dst, src, lengths = dst[first:], src[first:], lengths[first:]
    for piece in range(count):
        to, source, length = dst[piece] + shifts[0], src[piece] + shifts[1], lengths[piece]
        table[3 * piece], table[3 * piece + 1], table[3 * piece + 2] = to, source, length
        bits |= to | source | length
        longest = max(longest, length)
        total += length
    return bits, longest, total


@compiled
def _pack_rows(
    dst_planes: Ints,
    src_planes: Ints,
    keys: Ints,
    dst_runs: Ints,
    src_runs: Ints,
    first_tokens: Ints,
    num_tokens: Ints,
    dst_shift: int,
    src_shift: int,
    table: Ints,
) -> int:
    """Fill the table. Returns the OR of its addresses and offsets."""
    table[0] = bits = 0
    planes = table[1 : 1 + 3 * len(keys)].reshape(3, -1)
    runs = table[1 + 3 * len(keys) :][: 4 * len(num_tokens)].reshape(-1, 4)
    for plane in range(len(keys)):
        to, source = dst_planes[plane] + dst_shift, src_planes[plane] + src_shift
        planes[0, plane], planes[1, plane], planes[2, plane] = to, source, keys[plane]
        bits |= to | source
    for run in range(len(num_tokens)):
        runs[run, 0], runs[run, 1] = dst_runs[run], src_runs[run]
        runs[run, 2], runs[run, 3] = first_tokens[run], num_tokens[run]
        bits |= dst_runs[run] | src_runs[run]
    return bits
