"""A quick sample of the sweep. `python -m tests.sweep` tries every model type."""

import json

import pytest

from tests.sweep.reference import reference_logits, save_random_model
from tests.sweep.report import END, START, with_report
from tests.sweep.shapes import WINDOW, tiny_config
from tests.sweep.verdicts import SEQUENCES, Verdict, compare, judge

SERVED = [
    "cohere2",
    "falcon_h1",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "llama",
    "mamba2",
    "minicpm3",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen3_moe",
]


@pytest.mark.parametrize("model_type", SERVED)
def test_type_matches_transformers(model_type, tmp_path):
    verdict = judge(model_type, tmp_path)
    assert verdict.outcome == "matches", verdict.reason


def test_type_with_its_own_attention_is_refused(tmp_path):
    verdict = judge("cpmant", tmp_path)
    assert verdict.outcome == "refused"
    assert verdict.reason


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": WINDOW + 1},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 1.01}},
    ],
    ids=["window", "positions"],
)
def test_comparison_sees_a_small_fault(change, tmp_path):
    save_random_model(tiny_config("mistral"), tmp_path)
    expected = reference_logits(tmp_path, SEQUENCES)
    assert compare(tmp_path, expected).outcome == "matches"
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert compare(tmp_path, expected).outcome == "wrong"


def test_failure_that_is_not_a_refusal_is_an_error(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    assert compare(tmp_path, expected=None).outcome == "error"


def test_report_groups_reasons_and_keeps_the_rest_of_the_page():
    verdicts = {
        "llama": Verdict("matches"),
        "bert": Verdict("refused", "bert: it looks ahead in layer 0"),
        "xlm": Verdict("refused", "xlm: it looks ahead in layer 2 (somehow)"),
        "blt": Verdict("unbuilt", "ValueError"),
    }
    page = with_report(f"Above\n{START}\nstale\n{END}\nBelow\n", verdicts)
    assert page.startswith(f"Above\n{START}\n")
    assert page.endswith(f"\n{END}\nBelow\n")
    assert "| it looks ahead in a layer | `bert`, `xlm` |" in page
    assert "stale" not in page
    assert with_report(page, verdicts) == page
