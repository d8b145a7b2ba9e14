# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The copy and checksum kernels for CUDA.

They take addresses from a table, so one launch can access any pages of any pools: ours, a peer's,
or pinned host memory.
"""

import triton
import triton.language as tl

from kvferry.memory import checksum

TOKEN_STEP = tl.constexpr(checksum.TOKEN_STEP)
WORD_STEP = tl.constexpr(checksum.WORD_STEP)
FIRST_FACTOR = tl.constexpr(checksum.FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(checksum.SECOND_FACTOR)


# No argument is specialised on its value, so the constants alone choose the compiled kernel.
@triton.jit(do_not_specialize=list(range(2)))
def copy_pieces(table: tl.int64, per_piece: tl.int32, ALIGN: tl.constexpr, TILE: tl.constexpr):
    """Copy the pieces in `table`, which is indexed `[piece][dst, src, length]`.

    Each piece has `per_piece` programs, which copy its tiles round-robin.
    """
    entry = table.to(tl.pointer_type(tl.int64)) + (tl.program_id(0) // per_piece).to(tl.int64) * 3
    dst = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.int8)), ALIGN)
    src = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.int8)), ALIGN)
    length = tl.load(entry + 2)
    start = (tl.program_id(0) % per_piece).to(tl.int64) * TILE
    offsets = tl.arange(0, TILE)
    while start < length:
        start = tl.multiple_of(start, TILE)
        mask = offsets < tl.minimum(length - start, TILE).to(tl.int32) // ALIGN * ALIGN
        tl.store(dst + start + offsets, tl.load(src + start + offsets, mask), mask)
        start += per_piece.to(tl.int64) * TILE


@triton.jit
def _row_pointers(planes, run, tokens, stride, ALIGN: tl.constexpr):
    addresses = (planes + run)[:, None] + tokens.to(tl.int64)[None, :] * stride
    return tl.multiple_of(addresses.to(tl.pointer_type(tl.uint32)), [ALIGN, ALIGN])[:, :, None]


@triton.jit(do_not_specialize=list(range(5)))
def copy_rows(
    table_address: tl.int64,
    sums_address: tl.int64,
    num_planes: tl.int32,
    dst_stride: tl.int32,
    src_stride: tl.int32,
    ROW_WORDS: tl.constexpr,
    ALIGN: tl.constexpr,
    STORE: tl.constexpr,
    SUM_EACH_RUN: tl.constexpr,
    PLANES: tl.constexpr,
    TOKENS: tl.constexpr,
    WORDS: tl.constexpr,
):
    """Checksum rows, and copy them if STORE is set. A program does one token run of PLANES planes.

    The table's first entry is spare. Then comes `[dst, src, key][plane]`, and after that
    `[token run][dst, src, first token, tokens]`. The checksum is added to `sums[0]`, or with
    SUM_EACH_RUN is written to `sums[token run, plane]`.
    """
    table = table_address.to(tl.pointer_type(tl.int64)) + 1
    sums = sums_address.to(tl.pointer_type(tl.int32))
    num_blocks = tl.cdiv(num_planes, PLANES)
    planes = tl.program_id(0) % num_blocks * PLANES + tl.arange(0, PLANES)
    is_plane = planes < num_planes
    dst_planes = tl.load(table + planes, is_plane, 0)
    src_planes = tl.load(table + num_planes + planes, is_plane, 0)
    plane_keys = tl.load(table + 2 * num_planes + planes, is_plane, 0).to(tl.uint32)

    run_index = tl.program_id(0) // num_blocks
    run = table + 3 * num_planes + 4 * run_index
    dst_run = tl.load(run)
    src_run = tl.load(run + 1)
    first_token = tl.load(run + 2).to(tl.int32)
    num_tokens = tl.load(run + 3).to(tl.int32)

    mixed = tl.zeros((PLANES, TOKENS, WORDS), tl.uint32)
    start = 0
    while start < num_tokens:
        tokens = start + tl.arange(0, TOKENS)
        is_row = is_plane[:, None] & (tokens < num_tokens)[None, :]
        keys = plane_keys[:, None] + (first_token + tokens).to(tl.uint32)[None, :] * TOKEN_STEP
        src = _row_pointers(src_planes, src_run, tokens, src_stride, ALIGN)
        dst = _row_pointers(dst_planes, dst_run, tokens, dst_stride, ALIGN)
        for first_word in range(0, ROW_WORDS, WORDS):
            words = (first_word + tl.arange(0, WORDS))[None, None, :]
            mask = is_row[:, :, None] & (words < ROW_WORDS)
            x = tl.load(src + words, mask)
            if STORE:
                tl.store(dst + words, x, mask)
            x = (x ^ (keys[:, :, None] + words.to(tl.uint32) * WORD_STEP)) * FIRST_FACTOR
            x = (x ^ (x >> 15)) * SECOND_FACTOR
            mixed += tl.where(mask, x ^ (x >> 16), 0)
        start += TOKENS
    if SUM_EACH_RUN:
        cells = run_index.to(tl.int64) * num_planes + planes
        tl.store(sums + cells, tl.sum(tl.sum(mixed, 1), 1).to(tl.int32), is_plane)
    else:
        total = tl.sum(tl.sum(tl.sum(mixed, 0), 0), 0)
        tl.atomic_add(sums, total.to(tl.int32), sem="relaxed")
