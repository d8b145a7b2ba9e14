import json

import pytest

from kvferry.errors import KVFerryError
from kvferry.replay.models import read_shape

BASE = {"dtype": "bfloat16", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 100}
PLAIN = BASE | {"num_attention_heads": 4, "num_key_value_heads": 2}
LATENT = PLAIN | {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_rope_head_dim": 8}
PLAIN_BYTES = 2 * 2 * 2 * 16 * 2
"""For a token: layers, K and V, heads, their width, and bytes an element."""


@pytest.fixture
def read(tmp_path):
    def read(model_type, config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | config))
        return read_shape(str(tmp_path))

    return read


def sizes(shape):
    """Bytes for each token, and bytes of state."""
    state_bytes = sum(group.page_bytes(1) for group in shape.groups if group.state)
    return sum(group.token_bytes for group in shape.groups), state_bytes


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("llama", PLAIN | {"quantization_config": {"quant_method": "awq"}}, (PLAIN_BYTES, 0)),
        ("llama", PLAIN | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, (PLAIN_BYTES, 0)),
        ("bloom", {"dtype": "float16", "n_layer": 2, "hidden_size": 32}, (PLAIN_BYTES, 0)),
        ("deepseek_v32", LATENT | {"index_head_dim": 16}, (2 * (32 + 8 + 16) * 2, 0)),
        ("mamba", BASE | {"state_size": 8, "conv_kernel": 4}, (0, 2 * 128 * (4 * 2 + 8 * 4))),
        ("minimax", PLAIN | {"head_dim": 16}, (PLAIN_BYTES // 2, 4 * 16 * 16 * 2)),
    ],
    ids=["quantized", "dynamic rope", "own attention", "sparse", "mamba-1", "own cache"],
)
def test_a_model_that_the_server_refuses_is_measured(read, model_type, config, expected):
    shape = read(model_type, config)
    assert (sizes(shape), shape.caveat) == (expected, None)


def test_windows_are_kept_apart_from_full_attention(read):
    config = PLAIN | {"sliding_window": 128, "quantization_config": {"quant_method": "mxfp4"}}
    assert [group.window for group in read("gpt_oss", config).groups] == [128, None]


@pytest.mark.parametrize(("config", "token_bytes"), [(PLAIN, PLAIN_BYTES), (LATENT, 2 * 40 * 2)])
def test_an_unknown_type_is_read_from_the_usual_fields_with_a_warning(read, config, token_bytes):
    shape = read("brand_new", config | {"auto_map": {"AutoConfig": "code.NewConfig"}})
    assert sizes(shape) == (token_bytes, 0)
    assert "usual fields" in shape.caveat


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("t5", {}, "not a decoder-only"),
        ("bert", {}, "not a decoder-only"),
        ("brand_new", BASE, "no whole number above 0 for num_attention_heads"),
        ("brand_new", PLAIN | {"mamba_d_state": 16}, "mamba_d_state shows"),
        ("brand_new", PLAIN | {"layer_types": ["full_attention", "delta"]}, "has delta layers"),
    ],
)
def test_a_shape_that_cannot_be_told_is_not_guessed(read, model_type, config, message):
    with pytest.raises(KVFerryError, match=f"cannot tell the shape.*{message}"):
        read(model_type, config)


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(KVFerryError, match=r"has no config\.json"):
        read_shape(str(tmp_path))
