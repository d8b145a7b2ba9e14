"""The shapes of the models that the benchmarks imitate. No real weights are needed."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvferry.memory import Buffer, LayerGroup

LLAMA_8B: dict[str, object] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
"""Llama-3.1-8B's `config.json`: 15 GiB of weights, and 128 KiB of KV a token."""

LLAMA_KV = LayerGroup(layers=tuple(range(32)), num_heads=8, head_dim=128, dtype="bfloat16")
MODEL_ID = "Llama-3.1-8B's shape"

# The two layer groups that our server gives Qwen3.5-9B, a hybrid of attention and recurrent layers.
HYBRID_KV = LayerGroup(layers=tuple(range(3, 32, 4)), num_heads=4, head_dim=256, dtype="bfloat16")
HYBRID_STATE = LayerGroup(
    layers=tuple(layer for layer in range(32) if layer not in HYBRID_KV.layers),
    buffers=(
        Buffer(role="conv", num_heads=1, num_rows=128, head_dim=256, dtype="bfloat16"),
        Buffer(role="recurrent", num_heads=32, num_rows=128, head_dim=128, dtype="float32"),
    ),
    state=True,
)


@contextmanager
def model_or_shape(model: str | None) -> Iterator[tuple[str, str]]:
    """Yield what to load, and its name for a report. The default has only Llama's config."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        yield model or folder, model or MODEL_ID
