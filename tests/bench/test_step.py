import json

import pytest
from typer.testing import CliRunner

from kvferry.bench.step import CPU_WORKLOAD, bench_step
from kvferry.cli.bench import app
from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from tests.tiny_models import save_tiny_model


def test_the_command_times_every_case_for_both_systems(tmp_path, monkeypatch):
    monkeypatch.setattr("kvferry.bench.step._PROBE_FLOATS", 1 << 16)
    folder = save_tiny_model(tmp_path)
    options = ["--device", "cpu", "--requests", "2", "--repeats", "1", "--json"]
    result = CliRunner().invoke(app, ["step", folder, *options], catch_exceptions=False)
    rows = json.loads(result.stdout)["rows"]
    assert [(row["case"], row["system"]) for row in rows] == [
        ("decode step, batch 1, 288 tokens", "limit"),
        ("decode step, batch 1, 288 tokens", "kvferry"),
        ("decode step, batch 8, 288 tokens", "limit"),
        ("decode step, batch 8, 288 tokens", "kvferry"),
        ("attention alone, batch 8, 288 tokens", "limit"),
        ("attention alone, batch 8, 288 tokens", "kvferry"),
        ("2 requests, 256 in, 64 out", "kvferry"),
        ("2 requests, 256 in, 64 out", "transformers"),
    ]
    one, eight = (row["gb_per_s"] * 1e9 * row["seconds"] for row in (rows[1], rows[3]))
    kv_bytes = 288 * 2 * 2 * 2 * 16 * 2  # tokens, layers, K and V, heads, head_dim, bfloat16
    assert eight - one == pytest.approx(7 * kv_bytes)


def test_a_model_that_is_too_short_for_the_workload_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path, max_position_embeddings=100)
    with pytest.raises(KVFerryError, match="320 tokens is past the model's limit of 100"):
        bench_step(folder, HOST, "float32", CPU_WORKLOAD, repeats=1)
