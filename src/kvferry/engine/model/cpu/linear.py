# mypy: disallow-untyped-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""A bfloat16 linear layer whose weights are prepacked for the CPU's matrix products."""

import numba
import numpy as np
import torch
from torch import nn

from kvferry.engine.model.cpu import intrinsics
from kvferry.engine.model.cpu.intrinsics import LANES, PATCH_COLUMNS
from kvferry.engine.model.cpu.jit import (
    inner,
    load_bfloat16,
    run_on_threads,
    store_bfloat16,
    threaded_kernel,
)

# Setting up a oneDNN call takes as long as reading a megabyte. So a weight up to this size is also
# kept in a second layout, for our own kernel to use when the input has only a few tokens.
_SMALL_WEIGHT_BYTES = 4 << 20
_FEW_ROWS = 8
_PANELS_PER_TASK = 4
_FIELDS = ("next_task", "output", "x", "num_rows", "panels", "bias", "depth", "width")
_CALL = np.dtype([(name, np.int64) for name in _FIELDS])


def can_pack() -> bool:
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class PackedLinear(nn.Module):
    """Keeps its weight in oneDNN's layout, to which torch would otherwise convert at every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.data
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        self.bias = None if linear.bias is None else linear.bias.data
        self._width, self._depth = weight.shape
        is_small = weight.nbytes <= _SMALL_WEIGHT_BYTES and self._width % PATCH_COLUMNS == 0
        self._panels = _to_panels(weight) if is_small else None
        self._call = np.zeros(len(_FIELDS), np.int64)
        self._call_address = self._call.ctypes.data
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        *rows, depth = x.shape
        num_rows = x.numel() // depth
        fits = depth == self._depth and x.dtype == torch.bfloat16 and num_rows <= _FEW_ROWS
        if self._panels is None or not fits:
            product: torch.Tensor = self._multiply(x, self.weight, self.bias, "none", [], "")
            return product
        x, output = x.contiguous(), x.new_empty((*rows, self._width))
        bias = 0 if self.bias is None else self.bias.data_ptr()
        tensors = output.data_ptr(), x.data_ptr(), num_rows, self._panels.data_ptr(), bias
        self._call[:] = 0, *tensors, depth, self._width
        run_on_threads(_multiply_few_rows, self._call_address)
        return output


def _to_panels(weight: torch.Tensor) -> torch.Tensor:
    """Reorder to [panel, depth, LANES, 2], so that `multiply_panel` reads sequentially."""
    return weight.view(-1, 2, LANES, weight.shape[1]).permute(0, 3, 2, 1).contiguous()


@inner
def _multiply_panel(call, sums, x, panel):
    weights = call.panels + panel * call.depth * PATCH_COLUMNS * 2
    if call.num_rows == 1:
        intrinsics.multiply_panel(sums, x, weights, call.depth, 1)
    elif call.num_rows <= _FEW_ROWS // 2:
        intrinsics.multiply_panel(sums, x, weights, call.depth, 4)
    else:
        intrinsics.multiply_panel(sums, x, weights, call.depth, _FEW_ROWS)
    bias, first = call.bias, panel * PATCH_COLUMNS
    for row in range(call.num_rows):
        output = call.output + 2 * (row * call.width + first)
        for i in range(PATCH_COLUMNS):
            added = load_bfloat16(bias, first + i) if bias else np.float32(0)
            store_bfloat16(output, i, sums[row, i] + added)


@threaded_kernel
def _multiply_few_rows(address):
    call, next_task = numba.carray(address, 1, _CALL)[0], numba.carray(address, 1, np.int64)
    source, depth, num_panels = call.x, call.depth, call.width // PATCH_COLUMNS
    x = np.zeros((_FEW_ROWS if call.num_rows > 1 else 1, depth), np.float32)
    sums = np.empty((_FEW_ROWS, PATCH_COLUMNS), np.float32)
    for row in range(call.num_rows):
        for i in range(depth):
            x[row, i] = load_bfloat16(source, row * depth + i)
    first = intrinsics.take_next(next_task) * _PANELS_PER_TASK
    while first < num_panels:
        for panel in range(first, min(first + _PANELS_PER_TASK, num_panels)):
            _multiply_panel(call, sums, x, panel)
        first = intrinsics.take_next(next_task) * _PANELS_PER_TASK
