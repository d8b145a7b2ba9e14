# mypy: disallow-untyped-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""`FusedKernels` on the host, for bfloat16."""

import numpy as np
import torch

from kvferry.engine.model.cpu.intrinsics import larger
from kvferry.engine.model.cpu.jit import LOG2_E, exp2, kernel, load_bfloat16, store_bfloat16


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: int) -> torch.Tensor:
    x, width = x.contiguous(), weight.numel()
    output = torch.empty_like(x)
    addresses = output.data_ptr(), x.data_ptr(), weight.data_ptr()
    _rms_norm(*addresses, x.numel() // width, width, eps, offset)
    return output


def silu_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    _, num_tokens, width = shape = gate.shape
    output = gate.new_empty(shape)
    inputs = gate.data_ptr(), gate.stride(1), up.data_ptr(), up.stride(1)
    _silu_gate(output.data_ptr(), *inputs, num_tokens, width)
    return output


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = cos.contiguous(), sin.contiguous()
    angles = cos.data_ptr(), sin.data_ptr()

    def rotated(x: torch.Tensor) -> torch.Tensor:
        output = x.new_empty(x.shape)
        _rotate(output.data_ptr(), x.data_ptr(), *x.stride()[1:3], *x.shape[1:], *angles)
        return output

    return rotated(query), rotated(key)


@kernel
def _rms_norm(output, x, weight, num_rows, width, eps, offset):
    for row in range(0, 2 * num_rows * width, 2 * width):
        squares = np.float32(0)
        for i in range(width):
            squares += load_bfloat16(x + row, i) ** 2
        scale = np.float32(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            gain = load_bfloat16(weight, i) + np.float32(offset)
            store_bfloat16(output + row, i, load_bfloat16(x + row, i) * scale * gain)


@kernel
def _silu_gate(output, gate, gate_stride, up, up_stride, num_rows, width):
    for row in range(num_rows):
        for i in range(width):
            g, u = (
                load_bfloat16(gate, row * gate_stride + i),
                load_bfloat16(up, row * up_stride + i),
            )
            silu = g / (np.float32(1) + exp2(-larger(g * np.float32(LOG2_E), -120)))
            store_bfloat16(output, row * width + i, silu * u)


@kernel
def _rotate(output, x, head_stride, token_stride, num_heads, num_tokens, head_dim, cos, sin):
    half = head_dim // 2
    for head in range(num_heads):
        for token in range(num_tokens):
            source = x + 2 * (head * head_stride + token * token_stride)
            target = output + 2 * (head * num_tokens + token) * head_dim
            for start, other, sign in ((0, half, np.float32(-1)), (half, 0, np.float32(1))):
                angles = token * head_dim + start
                for i in range(half):
                    straight = load_bfloat16(source, start + i) * load_bfloat16(cos, angles + i)
                    across = load_bfloat16(source, other + i) * load_bfloat16(sin, angles + i)
                    store_bfloat16(target, start + i, straight + sign * across)
