"""The copy kernels on CUDA: packs their address tables and chooses their tiles."""

import torch

from kvferry.memory import triton_kernels
from kvferry.memory.checksum import WORD_BYTES, Sums
from kvferry.memory.cuda_queue import Queue, Table
from kvferry.memory.device import Event
from kvferry.memory.jit import compiled
from kvferry.memory.spans import NO_SHIFTS, Ints, Rows, Shifts

# The fastest on an H200. Rows in tiles of half or twice the size take a fifth longer or more.
_TILE_BYTES, _WIDE_TILE_BYTES, _ROW_TILE_BYTES = 4096, 16384, 8192
_FIRST_BATCH, _MAX_BATCH = 1 << 13, 1 << 16
_HOST_LANES = 2
"""While no more programs read an entry of a table, reading it from the host beats an upload."""
_VECTOR_BYTES = 16


class CudaKernels:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def copy_pieces(self, dst: Ints, src: Ints, lengths: Ints, shifts: Shifts) -> Event:
        """A long list goes in batches, so that the GPU copies one while we pack the next."""
        first, most = 0, _FIRST_BATCH
        try:
            while first < len(lengths):
                count = min(most, len(lengths) - first)
                with self._queue.table(3 * count) as table:
                    found = _pack(dst, src, lengths, shifts, first, count, table.numbers)
                    self._launch_pieces(table, count, *found)
                first, most = first + count, min(2 * most, _MAX_BATCH)
        except BaseException:
            self._queue.record().synchronize()  # the caller gets no event for the earlier batches
            raise
        return self._queue.record()

    def copy_rows(self, dst: Rows | None, src: Rows, shifts: Shifts) -> Sums:
        return self._launch_rows(dst, src, shifts, None)

    def running_sums(self, rows: Rows) -> Sums:
        sums = self._queue.scratch(len(rows.planes), rows.total_tokens)
        return self._launch_rows(None, rows, NO_SHIFTS, sums)

    def record(self) -> Event:
        return self._queue.record()

    def _launch_pieces(self, table: Table, count: int, bits: int, longest: int, total: int) -> None:
        if not total:
            return
        align = _alignment(bits, 1)
        is_short = longest <= _HOST_LANES * _WIDE_TILE_BYTES
        address = table.host_address if is_short else self._queue.upload(table, 3 * count)
        tile = _WIDE_TILE_BYTES if is_short and align > 1 and longest > _TILE_BYTES else _TILE_BYTES
        # A lane for each tile of the longest piece, unless most would then have no work.
        most_lanes = _HOST_LANES if is_short else 4 * total // (count * tile) + 1
        lanes = min(-(-longest // tile), most_lanes)
        kernel = triton_kernels.copy_pieces
        self._queue.launch(kernel, count * lanes, address, lanes, ALIGN=align, TILE=tile)

    def _launch_rows(
        self, dst: Rows | None, src: Rows, shifts: Shifts, row_sums: torch.Tensor | None
    ) -> Sums:
        to = src if dst is None else dst
        num_planes, num_runs = len(src.planes), len(src.runs)
        row_words = src.row_bytes // WORD_BYTES
        words = min(_power_of_two(row_words), 256)
        tokens = min(16, _ROW_TILE_BYTES // WORD_BYTES // words)
        planes = _ROW_TILE_BYTES // WORD_BYTES // words // tokens
        # The first entry, zero, is where the checksum adds up: that saves a launch to clear it.
        size = 1 + 3 * num_planes + 5 * num_runs
        with self._queue.table(size) as table:
            bits, num_columns = _pack_rows(
                (to.planes, src.planes, src.plane_keys),
                (to.runs, src.runs, src.first_tokens, src.num_tokens),
                shifts,
                table.numbers,
            )
            self._queue.launch(
                triton_kernels.copy_rows,
                -(-num_planes // planes) * num_runs,
                self._queue.upload(table, size),
                table.address if row_sums is None else row_sums.data_ptr(),
                num_planes,
                num_runs,
                to.token_stride,
                src.token_stride,
                num_columns,
                ROW_WORDS=row_words,
                ALIGN=_alignment(bits | to.token_stride | src.token_stride, WORD_BYTES),
                STORE=dst is not None,
                SUM_EACH_ROW=row_sums is not None,
                PLANES=planes,
                TOKENS=tokens,
                WORDS=words,
            )
            if row_sums is None:
                return self._queue.download_first(table)
            return self._queue.download_running(row_sums)


def _alignment(bits: int, otherwise: int) -> int:
    return otherwise if bits % _VECTOR_BYTES else _VECTOR_BYTES


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@compiled
def _pack(
    dst: Ints, src: Ints, lengths: Ints, shifts: Shifts, first: int, count: int, table: Ints
) -> tuple[int, int, int]:
    """Fill the table. Returns the OR of all its numbers, the longest length and their sum."""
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
    by_plane: tuple[Ints, Ints, Ints],
    by_run: tuple[Ints, Ints, Ints, Ints],
    shifts: Shifts,
    table: Ints,
) -> tuple[int, int]:
    """Fill the table. Returns the OR of its addresses and offsets, and the number of tokens."""
    (dst_planes, src_planes, keys), (dst_runs, src_runs, first_tokens, num_tokens) = (
        by_plane,
        by_run,
    )
    table[0] = bits = column = 0
    planes = table[1 : 1 + 3 * len(keys)].reshape(3, -1)
    runs = table[1 + 3 * len(keys) :][: 5 * len(num_tokens)].reshape(5, -1)
    for plane in range(len(keys)):
        to, source = dst_planes[plane] + shifts[0], src_planes[plane] + shifts[1]
        planes[0, plane], planes[1, plane], planes[2, plane] = to, source, keys[plane]
        bits |= to | source
    for run in range(len(num_tokens)):
        runs[0, run], runs[1, run], runs[2, run] = dst_runs[run], src_runs[run], first_tokens[run]
        runs[3, run], runs[4, run] = num_tokens[run], column
        bits |= dst_runs[run] | src_runs[run]
        column += num_tokens[run]
    return bits, column
