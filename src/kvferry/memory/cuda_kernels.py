"""Launches the Triton kernels: packs their address tables and chooses their tiles.

Everything is queued on the current stream of the current device, and nothing waits for it.
"""

import numpy as np
import torch

from kvferry.memory import triton_kernels
from kvferry.memory.checksum import WORD_BYTES
from kvferry.memory.jit import compiled
from kvferry.memory.spans import Ints, Rows

_TILE_BYTES = 16384
_VECTOR_BYTES = 16


def copy_pieces(dst: Ints, src: Ints, lengths: Ints, device: torch.device) -> None:
    table = _host_tensor((len(lengths), 3), torch.int64, device)
    bits, longest, total = _pack(dst, src, lengths, table.numpy())
    if not total:
        return
    align = _alignment(bits, 1)
    tile = min(max(_power_of_two(longest), 4096), _TILE_BYTES) if align > 1 else 4096
    # A lane for each tile of the longest piece, unless most programs would then have no work.
    num_lanes = min(-(-longest // tile), 4 * total // (len(lengths) * tile) + 1)
    triton_kernels.copy_pieces[(len(lengths) * num_lanes,)](
        table.to(device, non_blocking=True), num_lanes, ALIGN=align, TILE=tile
    )


def copy_rows(dst: Rows | None, src: Rows, device: torch.device) -> torch.Tensor:
    """Copy rows, or with no `dst` only read them. Their checksum will land in the result."""
    return _download(_launch_rows(dst, src, None, device))


def running_sums(rows: Rows, device: torch.device) -> torch.Tensor:
    shape = (len(rows.planes), int(rows.num_tokens.sum()))
    sums = torch.empty(shape, dtype=torch.int32, device=device)
    return _download(_launch_rows(None, rows, sums, device).cumsum(1, dtype=torch.int32))


def _launch_rows(
    dst: Rows | None, src: Rows, row_sums: torch.Tensor | None, device: torch.device
) -> torch.Tensor:
    to = src if dst is None else dst
    columns = np.cumsum(src.num_tokens) - src.num_tokens
    by_plane = (to.planes, src.planes, src.plane_keys)
    by_run = (to.runs, src.runs, src.first_tokens, src.num_tokens, columns)
    # The last entry, zero, is where the checksum adds up: that saves a launch to clear it.
    staged = _host_tensor((3 * len(src.planes) + 5 * len(src.runs) + 1,), torch.int64, device)
    np.concatenate((*by_plane, *by_run, (0,)), out=staged.numpy())
    table = staged.to(device, non_blocking=True)
    sums = table[-1:].view(torch.int32) if row_sums is None else row_sums

    bits = int(np.bitwise_or.reduce(np.concatenate((to.planes, src.planes, to.runs, src.runs))))
    row_words = src.row_bytes // WORD_BYTES
    words = min(_power_of_two(row_words), 256)
    tokens = min(16, _TILE_BYTES // WORD_BYTES // words)
    planes = _TILE_BYTES // WORD_BYTES // words // tokens
    triton_kernels.copy_rows[(-(-len(src.planes) // planes) * len(src.runs),)](
        table,
        sums,
        len(src.planes),
        len(src.runs),
        to.token_stride,
        src.token_stride,
        sums.shape[-1],
        ROW_WORDS=row_words,
        ALIGN=_alignment(bits | to.token_stride | src.token_stride, WORD_BYTES),
        STORE=dst is not None,
        SUM_EACH_ROW=row_sums is not None,
        PLANES=planes,
        TOKENS=tokens,
        WORDS=words,
    )
    return sums


def _host_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # torch recycles a pinned buffer only after the copies queued on it have ended.
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def _download(tensor: torch.Tensor) -> torch.Tensor:
    on_host = _host_tensor(tuple(tensor.shape), tensor.dtype, tensor.device)
    return on_host.copy_(tensor, non_blocking=True)


def _alignment(bits: int, otherwise: int) -> int:
    return otherwise if bits % _VECTOR_BYTES else _VECTOR_BYTES


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@compiled
def _pack(dst: Ints, src: Ints, lengths: Ints, table: Ints) -> tuple[int, int, int]:
    """Fill the table. Returns the OR of all its numbers, the longest length and their sum."""
    bits = longest = total = 0
    for piece in range(len(lengths)):
        table[piece, 0], table[piece, 1], table[piece, 2] = dst[piece], src[piece], lengths[piece]
        bits |= dst[piece] | src[piece] | lengths[piece]
        longest = max(longest, lengths[piece])
        total += lengths[piece]
    return bits, longest, total
