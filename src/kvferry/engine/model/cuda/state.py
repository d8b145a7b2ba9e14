# mypy: disallow-untyped-defs=false, disallow-incomplete-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""Triton kernels that read and update recurrent state in its pages."""

import torch
import triton
import triton.language as tl

from kvferry.engine.model.recurrent import StatePages

_MOVE_BLOCK = 2048
_CONV_CHANNELS = 256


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
    state: StatePages,  # [num_heads, key_dim, value_dim]
) -> torch.Tensor:
    """The gated delta rule on normalised queries and keys. State is read and written once."""
    num_sequences, num_tokens, num_heads, value_dim = value.shape
    query, key, value, log_decay, beta = (
        x.contiguous() for x in (query, key, value, log_decay, beta)
    )
    output, key_dim = torch.empty_like(value), key.shape[3]
    columns, num_warps, stages = _tile(num_tokens)
    _delta_rule[triton.cdiv(value_dim, columns), num_heads, num_sequences](
        output, query, key, value, log_decay, beta, state.base, state.page_stride, state.pages,
        getattr(tl, state.state.dtype), num_tokens, key_dim**-0.5, key.shape[2], num_heads,
        key_dim, value_dim, triton.next_power_of_2(key_dim), columns, stages, num_warps=num_warps,
    )  # fmt: skip
    return output


def scan(
    x: torch.Tensor,  # [num_sequences, num_tokens, num_heads, head_dim]
    dt: torch.Tensor,  # [num_sequences, num_tokens, num_heads], before its bias and softplus
    decay: torch.Tensor,  # [num_heads], Mamba's A
    b: torch.Tensor,  # [num_sequences, num_tokens, num_groups, state_dim]
    c: torch.Tensor,
    skip: torch.Tensor,  # [num_heads], Mamba's D
    dt_bias: torch.Tensor,
    dt_limits: tuple[float, float],
    state: StatePages,  # [num_heads, head_dim, state_dim]
) -> torch.Tensor:
    """Mamba-2's selective scan. State is read and written once."""
    num_sequences, num_tokens, num_heads, head_dim = x.shape
    inputs = [each.contiguous() for each in (x, dt, decay, b, c, skip, dt_bias)]
    output, (num_groups, state_dim) = torch.empty_like(inputs[0]), b.shape[2:]
    rows, num_warps, stages = _tile(num_tokens)
    _scan[triton.cdiv(head_dim, rows), num_heads, num_sequences](
        output, *inputs, *map(float, dt_limits), state.base, state.page_stride, state.pages,
        getattr(tl, state.state.dtype), num_tokens, num_groups, num_heads, head_dim, state_dim,
        triton.next_power_of_2(state_dim), rows, stages, num_warps=num_warps,
    )  # fmt: skip
    return output


def convolve_step(
    x: torch.Tensor,  # [num_sequences, num_channels, 1]
    state: torch.Tensor,  # [num_sequences, num_channels, width], the latest inputs
    weight: torch.Tensor,  # [num_channels, width]
    bias: torch.Tensor | None,
    with_silu: bool,
) -> torch.Tensor:
    """One token of a causal convolution. `state` is updated in place."""
    (num_sequences, num_channels, width), output = state.shape, x.new_empty(x.shape)
    _convolve_step[triton.cdiv(num_channels, _CONV_CHANNELS), num_sequences](
        output, x, *x.stride()[:2], state, weight.contiguous(), bias, with_silu, num_channels,
        width, triton.next_power_of_2(width), _CONV_CHANNELS,
    )  # fmt: skip
    return output


def _tile(num_tokens: int) -> tuple[int, int, int]:
    """One program's share of a head's output, its warps, and how many tokens it loads ahead.

    A step of one token is bound by memory. A longer step is sequential in its tokens, so it uses
    small tiles to get more programs.
    """
    return (32, 4, 1) if num_tokens == 1 else (4, 1, 4)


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
def _convolve_step(
    output, x, sequence_stride, channel_stride, state, weight, bias, WITH_SILU: tl.constexpr,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(1).to(tl.int64)
    channels, taps = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED_WIDTH)
    is_channel, cells = channels < CHANNELS, channels[:, None] * WIDTH + taps[None, :]
    is_cell, is_old = is_channel[:, None] & (taps < WIDTH)[None, :], (taps < WIDTH - 1)[None, :]
    own = state + sequence * CHANNELS * WIDTH + cells
    new = tl.load(x + sequence * sequence_stride + channels * channel_stride, is_channel, other=0.0)
    inputs = tl.where(is_old, tl.load(own + 1, is_cell & is_old, other=0.0), new[:, None])
    weights = tl.load(weight + cells, is_cell, other=0.0)
    result = tl.sum(inputs.to(tl.float32) * weights.to(tl.float32), 1)
    if bias is not None:
        result += tl.load(bias + channels, is_channel, other=0.0).to(tl.float32)
    if WITH_SILU:
        result *= tl.sigmoid(result)
    tl.debug_barrier()  # a thread overwrites inputs that its neighbour reads
    tl.store(own, inputs, is_cell)
    tl.store(output + sequence * CHANNELS + channels, result, is_channel)


@triton.jit
def _unit_row(pointer, real):
    row = tl.load(pointer, real, other=0.0).to(tl.float32)
    return row * tl.rsqrt(tl.sum(row * row, 0) + 1e-6)


@triton.jit(do_not_specialize=["base", "page_stride", "pages", "num_tokens"])
def _delta_rule(
    output, query, key, value, log_decay, beta, base: tl.int64, page_stride: tl.int64, pages,
    DTYPE: tl.constexpr, num_tokens, scale, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program keeps some columns of one head's state in registers for all the tokens."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    dims, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    page = tl.load(pages + sequence)
    cells = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    paged = _page_pointer(base, page_stride, page, DTYPE) + cells
    is_cell = is_dim[:, None] & is_column[None, :] & (page[None, None] >= 0)
    state = tl.load(paged, is_cell, other=0.0).to(tl.float32)

    for token in tl.range(sequence * num_tokens, (sequence + 1) * num_tokens, num_stages=STAGES):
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
    tl.store(paged, state, is_cell)


@triton.jit(do_not_specialize=["base", "page_stride", "pages", "num_tokens"])
def _scan(
    output, x, dt, decay, b, c, skip, dt_bias, min_dt, max_dt,
    base: tl.int64, page_stride: tl.int64, pages, DTYPE: tl.constexpr, num_tokens,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    PADDED_STATE_DIM: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program keeps some rows of one head's state in registers for all the tokens."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_STATE_DIM)
    is_row, is_dim = rows < HEAD_DIM, dims < STATE_DIM
    page = tl.load(pages + sequence)
    cells = (head * HEAD_DIM + rows[:, None]) * STATE_DIM + dims[None, :]
    paged = _page_pointer(base, page_stride, page, DTYPE) + cells
    is_cell = is_row[:, None] & is_dim[None, :] & (page[None, None] >= 0)
    state = tl.load(paged, is_cell, other=0.0).to(tl.float32)
    rate, bias = tl.load(decay + head).to(tl.float32), tl.load(dt_bias + head).to(tl.float32)
    skipped = tl.load(skip + head).to(tl.float32)

    for token in tl.range(sequence * num_tokens, (sequence + 1) * num_tokens, num_stages=STAGES):
        slot = token * HEADS + head
        group_row = (token * GROUPS + head // (HEADS // GROUPS)) * STATE_DIM + dims
        inputs = tl.load(x + slot * HEAD_DIM + rows, is_row, other=0.0).to(tl.float32)
        into = tl.load(b + group_row, is_dim, other=0.0).to(tl.float32)
        out_of = tl.load(c + group_row, is_dim, other=0.0).to(tl.float32)
        step = tl.load(dt + slot).to(tl.float32) + bias
        step = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))  # softplus
        # Unlike `tl.minimum` and `tl.maximum`, this passes a NaN on.
        step = tl.where(step < min_dt, min_dt, tl.where(step > max_dt, max_dt, step))
        state = state * tl.exp(step * rate) + (step * inputs)[:, None] * into[None, :]
        result = tl.sum(state * out_of[None, :], 1) + skipped * inputs
        tl.store(output + slot * HEAD_DIM + rows, result, is_row)
    tl.store(paged, state, is_cell)
