from typing import NamedTuple

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from kvferry.engine.model.fusion import Trial, fuse_operations, fused_kernels_for
from kvferry.engine.model.linears import replace_linears
from kvferry.memory import HOST, Device
from tests.tiny_models import SHAPES

# The interpreter warns where the GPU quietly gives the infinity that a sigmoid needs.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


class Target(NamedTuple):
    device: str
    dtype: torch.dtype
    kernels: object

    def fuse(self, model):
        fuse_operations(model, self.kernels, Trial(self.dtype, torch.device(self.device)))


@pytest.fixture(params=["host", "triton", pytest.param("triton bfloat16", marks=pytest.mark.gpu)])
def target(request):
    """Without a GPU, the Triton kernels run in its interpreter, which has no bfloat16."""
    if request.param == "host":
        return Target("cpu", torch.bfloat16, fused_kernels_for(HOST, "bfloat16"))
    dtype = "bfloat16" if "bfloat16" in request.param else "float32"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return Target(device, getattr(torch, dtype), fused_kernels_for(Device("cuda"), dtype))


def fused_kinds(model):
    return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {"head_dim": 24}, {"LlamaRMSNorm", "LlamaMLP", "LlamaAttention"}),
        ("gemma3_text", {}, {"Gemma3RMSNorm", "Gemma3Attention"}),  # 1 + weight, and GELU
        (
            "qwen3_5_text",
            {"layer_types": ["linear_attention"], "linear_num_value_heads": 16},
            {"Qwen3_5RMSNorm", "Qwen3_5RMSNormGated", "Qwen3_5MLP"},
        ),
        ("cohere", {}, {"CohereMLP"}),  # a layer norm, and a rotation of neighbours
        ("phi3", {"partial_rotary_factor": 0.5}, {"Phi3RMSNorm", "Phi3Attention"}),
    ],
)
@torch.no_grad()
def test_what_is_fused_leaves_the_logits_alone(kind, settings, expected, target):
    config = AutoConfig.for_model(kind, **SHAPES["llama"] | {"num_hidden_layers": 1} | settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=target.dtype).eval().to(target.device)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    tokens = torch.arange(5, device=target.device)[None]
    before = model(tokens, use_cache=False).logits
    replace_linears(model)
    target.fuse(model)
    assert fused_kinds(model) == expected
    error = (model(tokens, use_cache=False).logits - before).norm() / before.norm()
    assert error < (1e-5 if target.dtype == torch.float32 else 0.04)


class EpsilonOutsideNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class ClampedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


@torch.no_grad()
def test_lookalikes_are_told_apart(target):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SHAPES["llama"])
    modules = [LlamaRMSNorm(64), EpsilonOutsideNorm(64), LlamaMLP(config), ClampedMLP(config)]
    model = torch.nn.ModuleList(modules).to(target.device, target.dtype)
    target.fuse(model)
    assert fused_kinds(model) == {"LlamaRMSNorm", "LlamaMLP"}


@torch.no_grad()
def test_a_call_unlike_the_probe_goes_to_the_original(target):
    norm = LlamaRMSNorm(64).to(target.device, target.dtype)
    wider = torch.randn(1, 3, 64, dtype=torch.float64, device=target.device)
    before = norm(wider)
    target.fuse(norm)
    assert fused_kinds(norm) == {"LlamaRMSNorm"}
    assert torch.equal(norm(wider), before)
