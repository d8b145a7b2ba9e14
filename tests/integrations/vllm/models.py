"""Small random checkpoints of each kind of cache, in shapes that vLLM's kernels take."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integrations.vllm.servers import ON_GPU
from tests.tiny_models import save_tokenizer

WINDOW = 128
_COMMON = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
_SHAPES = {
    "plain": {"model_type": "llama"},
    "eagle": {"model_type": "llama"},
    "lora": {"model_type": "llama"},
    **({"fp8": {"model_type": "llama"}} if ON_GPU else {}),
    "mixed windows": {
        "model_type": "gemma3_text",
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    },
    "all windows": {"model_type": "mistral", "sliding_window": WINDOW},
    "gated delta": {
        "model_type": "qwen3_next",
        "mlp_only_layers": [0, 1, 2],
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
    "mamba-2": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba"] * 3 + ["attention"],
        "num_attention_heads": 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 8,
        "mamba_d_state": 64,
        "attention_multiplier": 0.1,
    },
    "convolution": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"] * 2,
        "num_attention_heads": 2,
        "conv_dim": 256,
        "block_dim": 256,
    },
    "latent": {
        "model_type": "deepseek_v2",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "q_lora_rank": None,
        "first_k_dense_replace": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
}
_SHAPES["mtp"] = _SHAPES["latent"] | {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 5,
    "num_nextn_predict_layers": 1,
    "n_group": 1,
    "topk_group": 1,
}
DTYPES = dict.fromkeys(_SHAPES, "bfloat16" if ON_GPU else "float32") | {"gated delta": "bfloat16"}
"""By kind. vLLM's kernels on a GPU, and its gated delta rule anywhere, take no float32."""
if torch.cpu._is_amx_tile_supported():  # Nor do its MLA kernels for a CPU with AMX.
    DTYPES |= dict.fromkeys(("latent", "mtp"), "bfloat16")


SIZED = ["--kv-cache-memory-bytes", str(1 << 30), "--gpu-memory-utilization", "0.03"] * ON_GPU
"""A cache of a stated size is plain memory. Any other is virtual memory, from vLLM 0.34."""


def flags_for(kind, model):
    if kind == "eagle":
        drafter = {"method": "eagle", "model": _save_drafter(model), "num_speculative_tokens": 2}
        return [*SIZED, "--speculative-config", json.dumps(drafter)]
    if kind == "mtp":
        drafter = {"method": "mtp", "num_speculative_tokens": 1}
        return [*flags_for("latent", model), "--speculative-config", json.dumps(drafter)]
    if kind == "lora":  # every request names the adapter
        adapter = ["--enable-lora", "--lora-modules", f"model={_save_adapter(model)}"]
        return [*SIZED, "--served-model-name", "base", *adapter]
    if not ON_GPU:  # there vLLM's Mamba-2 fails when it saves state for the prefix cache
        return ["--no-enable-prefix-caching"] if kind == "mamba-2" else []
    return {
        "plain": ["--gpu-memory-utilization", "0.3"],
        "fp8": [*SIZED, "--kv-cache-dtype", "fp8", "--attention-backend", "TRITON_ATTN"],
        "latent": [*SIZED, "--attention-backend", "TRITON_MLA"],
        "gated delta": [*SIZED, "--gdn-prefill-backend", "triton"],
    }.get(kind, SIZED)


def save_model(folder, kind, **changes):
    """Weights keep their inputs' scale, and state fades slowly, so the whole prompt matters."""
    config = AutoConfig.for_model(**_COMMON | _SHAPES[kind] | changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(-4)
            elif weight.dim() > 1:
                gain = 2 if name.endswith(("q_proj.weight", "o_proj.weight")) else 1
                weight.normal_(0, gain * weight.shape[-1] ** -0.5)
    model.save_pretrained(folder := folder / "model")
    save_tokenizer(folder)
    if kind == "mtp":
        _add_mtp_layer(folder / "model.safetensors")
    return str(folder)


def _add_mtp_layer(file):
    """A copy of the last layer, with the parts that join a token to the state before it."""
    weights, width = load_file(file), _COMMON["hidden_size"]
    last, new = (f"model.layers.{_COMMON['num_hidden_layers'] - back}." for back in (1, 0))
    layer = {name.removeprefix(last): w for name, w in weights.items() if name.startswith(last)}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        layer[f"{norm}.weight"] = torch.ones(width)
    layer["eh_proj.weight"] = torch.eye(width).repeat(1, 2) / 2
    layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    layer["shared_head.head.weight"] = weights["lm_head.weight"]
    weights |= {new + name: weight for name, weight in layer.items()}
    save_file({name: weight.clone() for name, weight in weights.items()}, file)


def _save_drafter(model):
    """One layer of the model's, and the matrix that joins a token to the state before it."""
    folder = Path(save_model(Path(model).parent / "drafter", "plain", num_hidden_layers=1))
    weights = load_file(folder / "model.safetensors")
    weights = {
        name.removeprefix("model."): weight.clone()
        for name, weight in weights.items()
        if not name.endswith(("input_layernorm.weight", "model.norm.weight", "lm_head.weight"))
    }
    weights["fc.weight"] = torch.eye(_COMMON["hidden_size"]).repeat(1, 2) / 2
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def _save_adapter(model):
    """It changes every layer's values, so that KV without it is wrong."""
    (folder := Path(model).parent / "adapter").mkdir(exist_ok=True)
    random, width = torch.Generator().manual_seed(0), _COMMON["hidden_size"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{name}.weight": (
            torch.randn(shape, generator=random) * shape[1] ** -0.5
        )
        for layer in range(_COMMON["num_hidden_layers"])
        for name, shape in (("A", (8, width)), ("B", (width, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
