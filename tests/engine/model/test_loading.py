import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from kvferry.engine.model import inspect_model, load_model
from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, LayerGroup
from tests.tiny_models import EOS, WINDOW, save_llama_8b_config, save_tiny_model

WEIGHT = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny Llama, to alter."""
    return shutil.copytree(tiny("llama"), tmp_path / "copy")


def model_id(folder, device=HOST, dtype="auto", load_format="auto"):
    return load_model(inspect_model(str(folder), device, dtype), device, load_format).model_id


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def refusal(folder, **options):
    with pytest.raises(KVFerryError) as caught:
        model_id(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_facts_need_only_a_config(tmp_path):
    facts = inspect_model(save_llama_8b_config(tmp_path), HOST)
    assert facts.groups == (
        LayerGroup(layers=tuple(range(32)), num_heads=8, head_dim=128, dtype="bfloat16"),
    )
    assert facts.weight_bytes == 8_030_261_248 * 2
    assert (facts.max_length, facts.vocab_size, facts.eos_token_ids) == (131072, 128256, (128001,))


def test_windowed_and_full_layers_form_separate_groups(tiny):
    groups = inspect_model(tiny("gemma3_text"), HOST).groups
    assert [(group.layers, group.window) for group in groups] == [((0, 2), WINDOW), ((1,), None)]


def test_the_generation_config_names_the_ends_of_text(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, 7]}))
    assert inspect_model(str(folder), HOST).eos_token_ids == (EOS, 7)


def test_one_checkpoint_has_one_id_at_any_path_and_on_any_device(tiny, folder, device):
    edit_config(folder, _name_or_path="elsewhere", transformers_version="5.0.0")
    assert model_id(folder, device) == model_id(tiny("llama"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda weights: weights[WEIGHT].view(torch.int32)[-1, -1].add_(1),
        lambda weights: weights[WEIGHT].neg_(),
        lambda weights: weights[WEIGHT].copy_(weights[WEIGHT].flip(0)),
    ],
    ids=["one bit", "signs", "order"],
)
def test_one_altered_tensor_changes_the_id(edit, tiny, folder):
    edit_weights(folder, edit)
    assert model_id(folder) != model_id(tiny("llama"))


def test_a_trained_buffer_changes_the_id(tiny, tmp_path):
    def raise_the_routers_bias(weights):
        next(each for name, each in weights.items() if "e_score_correction" in name).add_(1)

    folder = shutil.copytree(tiny("deepseek_v3"), tmp_path / "copy")
    edit_weights(folder, raise_the_routers_bias)
    assert model_id(folder) != model_id(tiny("deepseek_v3"))


def test_the_dtype_and_the_config_change_the_id(tiny, folder):
    edit_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    ids = {model_id(tiny("llama"), dtype=dtype) for dtype in ("float32", "bfloat16", "float16")}
    assert len(ids | {model_id(folder)}) == 4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_dummy_weights_are_the_same_every_time_and_on_any_device(kind, tiny, tmp_path, device):
    shutil.copy(Path(tiny(kind), "config.json"), tmp_path)
    edit_config(tmp_path, vocab_size=20_000, tie_word_embeddings=True)
    model = load_model(inspect_model(str(tmp_path), device), device, "dummy")
    assert model.model_id == model_id(tmp_path, load_format="dummy")
    embedding = model.module.get_input_embeddings().weight
    assert embedding is model.module.get_output_embeddings().weight
    assert len(embedding.unique(dim=0)) == 20_000
    assert embedding.std().item() == pytest.approx(0.2, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("t5", {}, "t5: it is not a decoder-only language model"),
        ("bert", {}, "bert: it is an encoder"),
        ("bloom", {}, "does not take a registered attention function"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "rope_type dynamic",
        ),
    ],
)
def test_unsupported_configs_are_refused_by_name(kind, settings, reason, tmp_path):
    AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    assert reason in refusal(tmp_path)


def test_what_only_a_forward_pass_reveals_is_refused_too(tmp_path):
    assert "once each" in refusal(save_tiny_model(tmp_path / "twice", "diffllama"))
    both_ways = save_tiny_model(tmp_path / "both", "gemma3_text", use_bidirectional_attention=True)
    assert "not causal" in refusal(both_ways)


def test_broken_folders_get_one_line(folder):
    assert "is not a folder" in refusal(folder / "absent")
    assert "dtype 'int4' is not supported" in refusal(folder, dtype="int4")
    assert "there is no cuda:99" in refusal(folder, device=Device("cuda", 99))
    edit_weights(folder, lambda weights: weights.pop(WEIGHT))
    assert f"lacks 1 of its weights, first {WEIGHT}" in refusal(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "cannot load model" in refusal(folder)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors" in refusal(folder)
    edit_config(folder, model_type="unheard_of")
    assert "unheard_of" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "cannot read model" in refusal(folder)
    (folder / "config.json").unlink()
    assert "has no config.json" in refusal(folder)


def test_a_folders_own_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    assert "custom code" in refusal(folder)
    assert not (folder / "ran").exists()
