import copy

import pytest
import torch
from torch import nn

from kvferry.engine.model.cpu.linear import PackedLinear, can_pack
from kvferry.engine.model.linears import replace_linears


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_merged_layers_answer_any_inputs_in_any_order(dtype):
    sizes = {"q_proj": 6, "k_proj": 2, "v_proj": 3}
    plain = nn.ModuleDict({name: nn.Linear(4, size, dtype=dtype) for name, size in sizes.items()})
    merged = copy.deepcopy(plain)
    replace_linears(merged)
    assert not any(isinstance(layer, nn.Linear) for layer in merged.values())
    x, y = torch.randn(2, 5, 4, dtype=dtype)
    for name, given in [("q", x), ("k", x), ("v", y), ("q", y), ("q", y), ("k", x)]:
        found, expected = merged[f"{name}_proj"](given), plain[f"{name}_proj"](given)
        torch.testing.assert_close(found, expected, atol=4 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.skipif(not can_pack(), reason="needs a CPU on which oneDNN multiplies bfloat16")
@pytest.mark.parametrize(
    ("width", "depth", "bias"), [(352, 75, True), (32, 576, False), (40, 8, True)]
)
@torch.no_grad()
def test_bfloat16_products_are_rounded_once_for_any_number_of_rows(width, depth, bias):
    layers = nn.Sequential(nn.Linear(depth, width, bias, dtype=torch.bfloat16))
    exact = copy.deepcopy(layers).double()
    replace_linears(layers)
    assert isinstance(layers[0], PackedLinear)
    for num_rows in range(11):
        x = torch.randn(1, num_rows, 2 * depth, dtype=torch.bfloat16)[..., ::2]
        torch.testing.assert_close(layers(x).double(), exact(x.double()), rtol=2**-8, atol=1e-5)
