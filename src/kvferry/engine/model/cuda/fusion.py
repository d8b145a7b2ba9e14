# mypy: disallow-untyped-defs=false, disallow-incomplete-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""`FusedKernels` in Triton."""

import torch
import triton
import triton.language as tl

_GATE_BLOCK = 1024


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: int) -> torch.Tensor:
    rows = x.reshape(-1, len(weight)).contiguous()
    output = torch.empty_like(rows)
    block = triton.next_power_of_2(len(weight))
    if len(rows):  # a step that draws nothing may ask for no rows
        _rms_norm[(len(rows),)](
            output, rows, weight, eps, offset, len(weight), block,
            num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip
    return output.view(x.shape)


def silu_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    output, width = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = gate.view(-1, width), up.view(-1, width)
    if len(gate):
        grid = (len(gate), triton.cdiv(width, _GATE_BLOCK))
        _silu_gate[grid](output, gate, gate.stride(0), up, up.stride(0), width, _GATE_BLOCK)
    return output


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    _, num_query_heads, num_tokens, head_dim = query.shape
    heads = [num_query_heads, key.shape[1]]
    output = query.new_empty((1, num_tokens, sum(heads), head_dim))
    _rotate[(num_tokens, triton.cdiv(sum(heads), 8))](
        output, query, *query.stride()[1:3], key, *key.stride()[1:3], cos.contiguous(),
        sin.contiguous(), *heads, head_dim // 2, triton.next_power_of_2(head_dim // 2), 8,
        num_warps=2,
    )  # fmt: skip
    query, key = output.transpose(1, 2).split_with_sizes(heads, 1)
    return query, key


@triton.jit
def _rms_norm(
    output, x, weight, eps, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, real, other=0.0).to(tl.float32)
    scale = tl.load(weight + columns, real).to(tl.float32) + OFFSET
    tl.store(output + at, row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * scale, real)


@triton.jit
def _silu_gate(output, gate, gate_stride, up, up_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    g = tl.load(gate + row * gate_stride + columns, real, other=0.0).to(tl.float32)
    u = tl.load(up + row * up_stride + columns, real, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, g * tl.sigmoid(g) * u, real)


@triton.jit
def _rotate(
    output, query, query_head_stride, query_token_stride, key, key_head_stride, key_token_stride,
    cos, sin, QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr, PADDED_HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    """Heads are numbered through the query's and then the key's."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    real = (heads < QUERY_HEADS + KEY_HEADS) & (dims < HALF)
    query_rows = query + token * query_token_stride + heads * query_head_stride
    key_rows = key + token * key_token_stride + (heads - QUERY_HEADS) * key_head_stride
    source = tl.where(heads < QUERY_HEADS, query_rows, key_rows) + dims
    first = tl.load(source, real, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, real, other=0.0).to(tl.float32)

    angles = token * 2 * HALF + dims
    target = output + (token * (QUERY_HEADS + KEY_HEADS) + heads) * 2 * HALF + dims
    tl.store(target, _turn(first, -second, cos + angles, sin + angles, dims < HALF), real)
    angles += HALF
    tl.store(target + HALF, _turn(second, first, cos + angles, sin + angles, dims < HALF), real)


@triton.jit
def _turn(x, other, cos, sin, real):
    return x * tl.load(cos, real).to(tl.float32) + other * tl.load(sin, real).to(tl.float32)
