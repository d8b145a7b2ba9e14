import json
import sys

import pytest
from typer.testing import CliRunner

from kvferry.cli import app
from kvferry.errors import KVFerryError


def bench(*arguments):
    command = ["bench", "cache", "--pages=128", "--repeats=1", "--device=cpu", *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def test_the_benchmark_prints_one_json_object():
    report = json.loads(bench("--json").stdout)
    assert report["machine"]["cores"] >= 1
    assert {row["system"] for row in report["rows"]} >= {"kvferry", "limit"}
    assert sum(row.get("bytes_per_page", 0) > 0 for row in report["rows"]) == 3
    assert all(row["seconds"] > 0 for row in report["rows"])
    assert report["rows"][0]["hit_rate"] > 0
    assert any("vllm was left out" in note for note in report["notes"])


def test_an_interpreter_without_vllm_is_named():
    with pytest.raises(KVFerryError, match="No module named"):
        bench(f"--vllm-python={sys.executable}")
