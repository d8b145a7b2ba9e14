# mypy: disallow-untyped-defs=false, disallow-incomplete-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""Triton kernels on recurrent state that lies in pages."""

import torch
import triton
import triton.language as tl

from kvferry.engine.model.recurrent import StatePages

_MOVE_BLOCK = 2048


def move_state(
    rows: torch.Tensor, base: int, page_stride: int, pages: torch.Tensor, to_pages: bool
) -> None:
    grid = triton.cdiv(rows.shape[1], _MOVE_BLOCK), len(rows)
    _move[grid](rows, base, page_stride, pages, rows.shape[1], to_pages, _MOVE_BLOCK)


def delta_rule(
    query: torch.Tensor,  # [num_sequences, num_tokens, num_key_heads, key_dim]
    key: torch.Tensor,
    value: torch.Tensor,  # [num_sequences, num_tokens, num_heads, value_dim]
    log_decay: torch.Tensor,  # [num_sequences, num_tokens, num_heads]
    beta: torch.Tensor,
    state: StatePages,  # float32 [num_heads, key_dim, value_dim]
) -> torch.Tensor:
    """The gated delta rule on normalised queries and keys. State is read and written once."""
    num_sequences, num_tokens, num_heads, value_dim = value.shape
    query, key, value, log_decay, beta = (
        x.contiguous() for x in (query, key, value, log_decay, beta)
    )
    output, key_dim = torch.empty_like(value), key.shape[3]
    # A step of one token is bound by memory. A longer one is a chain, so it takes small tiles.
    columns, num_warps = (32, 4) if num_tokens == 1 else (8, 1)
    _delta_rule[triton.cdiv(value_dim, columns), num_heads, num_sequences](
        output, query, key, value, log_decay, beta, state.base, state.page_stride, state.pages,
        num_tokens, key_dim**-0.5, key.shape[2], num_heads, key_dim, value_dim,
        triton.next_power_of_2(key_dim), columns, num_warps=num_warps,
    )  # fmt: skip
    return output


@triton.jit
def _page_pointer(base, page_stride, page, dtype: tl.constexpr):
    return tl.multiple_of((base + page * page_stride).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["base", "page_stride", "pages"])
def _move(
    rows, base: tl.int64, page_stride: tl.int64, pages,
    WIDTH: tl.constexpr, TO_PAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    page, real = tl.load(pages + row), columns < WIDTH
    paged = _page_pointer(base, page_stride, page, rows.dtype.element_ty) + columns
    dense = rows + row * WIDTH + columns
    if TO_PAGES:
        tl.store(paged, tl.load(dense, real), real & (page >= 0))
    else:
        tl.store(dense, tl.load(paged, real & (page >= 0), other=0.0), real)


@triton.jit
def _unit_row(pointer, real):
    row = tl.load(pointer, real, other=0.0).to(tl.float32)
    return row * tl.rsqrt(tl.sum(row * row, 0) + 1e-6)


@triton.jit(do_not_specialize=["base", "page_stride", "pages", "num_tokens"])
def _delta_rule(
    output, query, key, value, log_decay, beta, base: tl.int64, page_stride: tl.int64, pages,
    num_tokens, scale, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program keeps some columns of one head's state in registers for all the tokens."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    dims, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    page = tl.load(pages + sequence)
    cells = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    paged = _page_pointer(base, page_stride, page, tl.float32) + cells
    is_cell = is_dim[:, None] & is_column[None, :] & (page >= 0)
    state = tl.load(paged, is_cell, other=0.0)

    token, end = sequence * num_tokens, (sequence + 1) * num_tokens
    while token < end:
        slot = token * HEADS + head
        key_row = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + dims
        q, k = _unit_row(query + key_row, is_dim), _unit_row(key + key_row, is_dim)
        v = tl.load(value + slot * VALUE_DIM + columns, is_column, other=0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + slot).to(tl.float32))
        change = (v - tl.sum(state * k[:, None], 0)) * tl.load(beta + slot).to(tl.float32)
        state += k[:, None] * change[None, :]
        tl.store(
            output + slot * VALUE_DIM + columns, tl.sum(state * q[:, None], 0) * scale, is_column
        )
        token += 1
    tl.store(paged, state, is_cell)
