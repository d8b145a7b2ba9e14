import copy

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from kvferry.engine.model.substitutions import substitute_modules


class OffsetNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) + 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_norms_that_compute_an_rms_norm_are_replaced(dtype):
    norms = nn.ModuleList([LlamaRMSNorm(64), CohereLayerNorm(64), OffsetNorm(64)]).to(dtype)
    substitute_modules(norms)
    assert [type(norm) for norm in norms] == [nn.RMSNorm, CohereLayerNorm, OffsetNorm]


@torch.no_grad()
def test_merged_layers_answer_any_inputs_in_any_order():
    sizes = {"q_proj": 6, "k_proj": 2, "v_proj": 3}
    plain = nn.ModuleDict({name: nn.Linear(4, size) for name, size in sizes.items()})
    merged = copy.deepcopy(plain)
    substitute_modules(merged)
    assert not any(isinstance(layer, nn.Linear) for layer in merged.values())
    x, y = torch.randn(2, 5, 4)
    for name, given in [("q", x), ("k", x), ("v", y), ("q", y), ("q", y), ("k", x)]:
        torch.testing.assert_close(merged[f"{name}_proj"](given), plain[f"{name}_proj"](given))
