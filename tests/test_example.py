import ast
import importlib
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
EXAMPLE = EXAMPLES / "own_tensors"
PROMPT = list(range(3, 83))


def test_an_engine_with_its_own_tensors_disaggregates_in_under_60_lines(device):
    script = EXAMPLE / "disaggregated.py"
    assert len(script.read_text().splitlines()) < 60
    output = subprocess.check_output([sys.executable, script, str(device)], text=True, timeout=200)

    engine, prompt = runpy.run_path(str(EXAMPLE / "engine.py"))["Engine"](str(device)), range(3, 40)
    expected = engine.generate(prompt, 12, engine.allocate(49))
    assert output == f"received 36 tokens: {expected}\n"
    assert engine.generate(prompt, 12, engine.allocate(49), num_cached=36) != expected


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "engine.py")))


def origins(output):
    return [" ".join(line.split()) for line in output.splitlines() if "computed" in line]


def test_the_whole_engine_takes_kv_from_its_cache_a_handoff_and_the_store():
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "engine.py"], text=True, timeout=200
    )
    assert origins(output) == [
        "prefill: cache 0, store 0, computed 79",
        "decode: cache 0, handoff 79, computed 1",
        "prefill: cache 60, store 0, computed 19",
        "decode: cache 60, handoff 19, computed 1",
        "prefill: cache 0, store 91, computed 10",
        "decode: cache 0, handoff 101, computed 1",
    ]
    assert output.count("the same as with no cache") == 3


def test_the_whole_engine_imports_only_public_names():
    for node in ast.walk(ast.parse((EXAMPLES / "engine.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kvferry"):
            assert node.module.count(".") == 1
            public = importlib.import_module(node.module).__all__
            assert {each.name for each in node.names} <= set(public)


def test_the_whole_engine_notices_wrong_kv(example, tmp_path):
    with example.PrefillEngine(tmp_path) as prefill, example.DecodeEngine(tmp_path) as decode:
        example.serve("", PROMPT, prefill, decode)
        sequence = example.Sequence(PROMPT)
        decode.admit(sequence)
        (pages,) = decode.cache.pages(sequence)
        decode.kv[0][1][pages[2]] = 0
        decode.cache.free_resources(sequence)
        with pytest.raises(AssertionError, match="the KV was wrong"):
            example.serve("", PROMPT, prefill, decode)


def test_the_whole_engine_computes_what_a_damaged_store_or_a_failed_handoff_lacks(
    example, tmp_path, capsys
):
    with example.PrefillEngine(tmp_path) as prefill, example.DecodeEngine(tmp_path) as decode:
        ticket, handoff, sequence = prefill.prefill(PROMPT)
        prefill.transceiver.cancel(handoff)
        prefill.finish(handoff, sequence)
        answer = decode.decode(PROMPT, ticket)
        assert answer == example.generate_without_cache(PROMPT)
    (stored,) = tmp_path.rglob("*-chunk-*")
    data = bytearray(stored.read_bytes())
    data[len(data) // 2] ^= 1
    stored.write_bytes(data)
    with example.PrefillEngine(tmp_path) as prefill, example.DecodeEngine(tmp_path) as decode:
        example.serve("", PROMPT + answer, prefill, decode)
        assert prefill.store.stats().misses["damaged"] == 1
    assert origins(capsys.readouterr().out)[1:3] == [
        "decode: cache 0, handoff 0, computed 80",
        "prefill: cache 0, store 0, computed 91",
    ]
