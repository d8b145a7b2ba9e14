"""Makes a model's linear layers cheaper to call, without any code for a specific model."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import nn

# transformers' names for linear layers that have the same input, in the order that they run.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


def replace_linears(model: nn.Module) -> None:
    """Merge layers that have the same input, and prepack weights where that helps on the CPU."""
    # Only parents are listed, so that each weight that is replaced is freed at once.
    for parent in [module for module in model.modules() if any(module.children())]:
        for siblings in _siblings(parent):
            merged = _MergedLinears(list(siblings.values()))
            for index, name in enumerate(siblings):
                setattr(parent, name, _MergedPart(merged, index))
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, _fastest_linear(child))


def merged_parameters(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """The lists of parameters that `replace_linears` joins. Adjacent ones need no copy."""
    for parent in model.modules():
        for siblings in _siblings(parent):
            yield [linear.weight for linear in siblings.values()]
            yield [linear.bias for linear in siblings.values() if linear.bias is not None]


def _siblings(parent: nn.Module) -> Iterator[dict[str, nn.Linear]]:
    for names in _SIBLINGS:
        linears = [each for name in names if type(each := getattr(parent, name, None)) is nn.Linear]
        kinds = {(each.in_features, each.weight.dtype, each.bias is None) for each in linears}
        if len(linears) == len(names) and len(kinds) == 1:
            yield dict(zip(names, linears, strict=True))


def _joined(parts: list[torch.Tensor]) -> nn.Parameter:
    """Concatenate the parts, as a view if they are already adjacent in one storage."""
    first, last = parts[0], parts[-1]
    lie_end_to_end = (
        all(part.is_contiguous() for part in parts)
        and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))
        and first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
    )
    if not lie_end_to_end:
        return nn.Parameter(torch.cat(parts), False)
    flat = first.detach().as_strided([sum(part.numel() for part in parts)], [1])
    return nn.Parameter(flat.view(-1, *first.shape[1:]), False)


def _fastest_linear(linear: nn.Linear) -> nn.Module:
    if not linear.weight.is_cpu or linear.weight.dtype != torch.bfloat16:
        return linear
    from kvferry.engine.model.cpu.linear import PackedLinear, can_pack  # compiles a loop

    return PackedLinear(linear) if can_pack() else linear


class _MergedLinears:
    """Runs several linear layers as one product, when any of them is called with a new input."""

    def __init__(self, linears: list[nn.Linear]) -> None:
        self._sizes = [linear.out_features for linear in linears]
        merged = nn.Linear(linears[0].in_features, sum(self._sizes), bias=False, device="meta")
        merged.weight = _joined([linear.weight for linear in linears])
        if linears[0].bias is not None:
            merged.bias = _joined([linear.bias for linear in linears])
        self._linear = _fastest_linear(merged).forward
        self._input: torch.Tensor | None = None
        self._outputs: dict[int, torch.Tensor] = {}

    def output(self, index: int, x: torch.Tensor) -> torch.Tensor:
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self._linear(x).split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output


class _MergedPart(nn.Module):
    def __init__(self, merged: _MergedLinears, index: int) -> None:
        super().__init__()
        self._merged, self._index = merged, index

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._merged.output(self._index, x)
