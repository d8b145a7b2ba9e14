"""The copy kernels on CUDA: packs their address tables and chooses their tiles."""

import torch

from kvferry.memory import triton_kernels
from kvferry.memory.checksum import WORD_BYTES, Sums
from kvferry.memory.cuda_queue import Queue
from kvferry.memory.device import Event
from kvferry.memory.jit import compiled
from kvferry.memory.spans import Ints, Rows

_TILE_BYTES = 16384
_VECTOR_BYTES = 16


class CudaKernels:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def copy_pieces(self, dst: Ints, src: Ints, lengths: Ints) -> Event:
        count = len(lengths)
        with self._queue.table(3 * count) as table:
            bits, longest, total = _pack(dst, src, lengths, table.numbers)
            if total:
                align = _alignment(bits, 1)
                tile = _TILE_BYTES if align > 1 and longest > 4096 else 4096
                # A lane for each tile of the longest piece, unless most would then have no work.
                lanes = min(-(-longest // tile), 4 * total // (count * tile) + 1)
                kernel = triton_kernels.copy_pieces
                self._queue.launch(
                    kernel, count * lanes, table, 3 * count, lanes, ALIGN=align, TILE=tile
                )
        return self._queue.record()

    def copy_rows(self, dst: Rows | None, src: Rows) -> Sums:
        return self._launch_rows(dst, src, None)

    def running_sums(self, rows: Rows) -> Sums:
        sums = self._queue.scratch(len(rows.planes), int(rows.num_tokens.sum()))
        return self._launch_rows(None, rows, sums)

    def record(self) -> Event:
        return self._queue.record()

    def _launch_rows(self, dst: Rows | None, src: Rows, row_sums: torch.Tensor | None) -> Sums:
        to = src if dst is None else dst
        num_planes, num_runs = len(src.planes), len(src.runs)
        row_words = src.row_bytes // WORD_BYTES
        words = min(_power_of_two(row_words), 256)
        tokens = min(16, _TILE_BYTES // WORD_BYTES // words)
        planes = _TILE_BYTES // WORD_BYTES // words // tokens
        # The first entry, zero, is where the checksum adds up: that saves a launch to clear it.
        size = 1 + 3 * num_planes + 5 * num_runs
        with self._queue.table(size) as table:
            bits, num_columns = _pack_rows(
                (to.planes, src.planes, src.plane_keys),
                (to.runs, src.runs, src.first_tokens, src.num_tokens),
                table.numbers,
            )
            self._queue.launch(
                triton_kernels.copy_rows,
                -(-num_planes // planes) * num_runs,
                table,
                size,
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
def _pack(dst: Ints, src: Ints, lengths: Ints, table: Ints) -> tuple[int, int, int]:
    """Fill the table. Returns the OR of all its numbers, the longest length and their sum."""
    bits = longest = total = 0
    for piece in range(len(lengths)):
        to, source, length = dst[piece], src[piece], lengths[piece]
        table[3 * piece], table[3 * piece + 1], table[3 * piece + 2] = to, source, length
        bits |= to | source | length
        longest = max(longest, length)
        total += length
    return bits, longest, total


@compiled
def _pack_rows(
    by_plane: tuple[Ints, Ints, Ints], by_run: tuple[Ints, Ints, Ints, Ints], table: Ints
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
        planes[0, plane], planes[1, plane] = dst_planes[plane], src_planes[plane]
        planes[2, plane] = keys[plane]
        bits |= dst_planes[plane] | src_planes[plane]
    for run in range(len(num_tokens)):
        runs[0, run], runs[1, run], runs[2, run] = dst_runs[run], src_runs[run], first_tokens[run]
        runs[3, run], runs[4, run] = num_tokens[run], column
        bits |= dst_runs[run] | src_runs[run]
        column += num_tokens[run]
    return bits, column
