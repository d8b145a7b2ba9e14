"""Without a GPU, the kernels run in Triton's interpreter."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from kvferry.engine.model.fusion import fuse_operations
from kvferry.engine.model.linears import replace_linears
from tests.tiny_models import SHAPES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter warns where the GPU quietly gives the infinity that a sigmoid needs.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


def fused_kinds(model):
    return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {"head_dim": 24}, {"LlamaRMSNorm", "LlamaMLP", "LlamaAttention"}),
        ("gemma3_text", {}, {"Gemma3RMSNorm", "Gemma3Attention"}),  # 1 + weight, and GELU
        ("cohere", {}, {"CohereMLP"}),  # a layer norm, and a rotation of neighbours
        ("phi3", {"partial_rotary_factor": 0.5}, {"Phi3RMSNorm", "Phi3Attention"}),
    ],
)
@torch.no_grad()
def test_what_is_fused_leaves_the_logits_alone(kind, settings, expected):
    config = AutoConfig.for_model(kind, **SHAPES["llama"] | {"num_hidden_layers": 1} | settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().to(DEVICE)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    tokens = torch.arange(5, device=DEVICE)[None]
    before = model(tokens, use_cache=False).logits
    replace_linears(model)
    fuse_operations(model, torch.float32)
    assert fused_kinds(model) == expected
    assert (model(tokens, use_cache=False).logits - before).norm() < 1e-5 * before.norm()


class EpsilonOutsideNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class ClampedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@torch.no_grad()
def test_lookalikes_are_told_apart(dtype):
    config = AutoConfig.for_model("llama", **SHAPES["llama"])
    modules = [LlamaRMSNorm(64), EpsilonOutsideNorm(64), LlamaMLP(config), ClampedMLP(config)]
    model = torch.nn.ModuleList(modules).to(DEVICE, dtype)
    fuse_operations(model, dtype)
    assert fused_kinds(model) == {"LlamaRMSNorm", "LlamaMLP"}
