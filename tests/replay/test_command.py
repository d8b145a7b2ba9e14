import json
from collections import OrderedDict

import pytest
from typer.testing import CliRunner

from kvferry.bench.shapes import LLAMA_8B
from kvferry.cli import app
from kvferry.errors import KVFerryError
from kvferry.replay.fleet import FleetConfig
from kvferry.replay.report import Report
from kvferry.replay.sample import sample_trace
from kvferry.replay.sweep import sweep
from kvferry.replay.trace import Trace


def replay(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(sample_trace(300)))
    return path


def plain_lru_hits(path, num_pages):
    pages, hits = OrderedDict(), 0
    for record in map(json.loads, path.read_text().splitlines()):
        *whole, _ = record["hash_ids"]
        hits += 512 * sum(each in pages for each in whole)
        for each in reversed(whole):
            pages[each] = None
            pages.move_to_end(each)
        while len(pages) > num_pages - 1:  # The last, partial page needed room too.
            pages.popitem(last=False)
    return hits


def test_hits_equal_those_of_a_plain_lru(trace):
    sizes = ["--cache-tokens=unlimited", "--cache-tokens=65,536", f"--cache-tokens={10**17}"]
    result = json.loads(replay(trace, *sizes, "--eviction=lru", "--json").stdout)
    small, unlimited = plain_lru_hits(trace, 128), plain_lru_hits(trace, 10**9)
    assert [size["hit_tokens"] for size in result["sizes"]] == [small, unlimited, unlimited]
    assert (result["requests"], result["hit_tokens"]) == (300, unlimited)
    assert 0 < small < unlimited < result["input_tokens"]


def test_a_sample_is_made_swept_and_plotted_but_overwrites_nothing(tmp_path):
    pytest.importorskip("matplotlib")
    path, plot = tmp_path / "sample.jsonl", tmp_path / "hits.png"
    output = replay(path, "--make-sample", "--cache-tokens=262144", "--plot", plot).stdout
    assert "Running requests need room on top" in " ".join(output.split())
    assert plot.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(KVFerryError, match="File exists"):
        replay(path, "--make-sample")


def test_a_sweep_gives_bytes_for_a_model(trace, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    *sizes, unlimited = json.loads(replay(trace, "--model", tmp_path, "--json").stdout)["sizes"]
    assert len(sizes) > 2
    assert all(size["cache_bytes"] == size["cache_tokens"] * 128 * 1024 for size in sizes)
    assert sizes[0]["hit_rate"] < sizes[-1]["hit_rate"] <= unlimited["hit_rate"]


def test_a_fleet_reports_where_tokens_came_from_and_who_did_the_work(trace):
    fleet = ["--workers=3", "--policy=round-robin", "--cache-tokens=32768"]
    fleet += ["--host-cache-tokens=65536", "--store-tokens=unlimited"]
    result = json.loads(replay(trace, *fleet, "--json").stdout)
    origins = result["prompt_tokens"]
    assert list(origins) == ["device", "host", "peer", "store", "computed"]
    assert all(origins.values())
    assert sum(origins.values()) == result["input_tokens"]
    assert result["hit_tokens"] == plain_lru_hits(trace, 10**9)
    assert [worker["requests"] for worker in result["by_worker"]] == [100] * 3
    assert sum(worker["computed_tokens"] for worker in result["by_worker"]) == origins["computed"]
    table = " ".join(replay(trace, *fleet).stdout.split())
    assert "hit rate device host peer store computed busiest" in table
    assert f"32,768 {result['hit_rate']:.2%}" in table


@pytest.mark.parametrize("columns", ["30", "80"])
def test_a_piped_table_has_one_whole_row_for_each_size(trace, tmp_path, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    flags = ["--model", tmp_path, "--workers=2", "--host-cache-tokens=65536"]
    flags += ["--store-tokens=65536", f"--cache-tokens={2**30}", "--cache-tokens=unlimited"]
    *_, header, large, unlimited, _ = replay(trace, *flags).stdout.splitlines()
    assert header.split()[-6:] == ["device", "host", "peer", "store", "computed", "busiest"]
    assert large.split()[:2] == ["1,073,741,824", "131,072.00"]
    assert len(large.split()) == len(unlimited.split()) == 9


def test_a_plot_tells_the_devices_hits_from_the_stores_and_carries_the_warnings(trace):
    axes = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    with Trace(trace) as requests:
        outcomes = sweep(requests, FleetConfig(tokens_per_page=512, store_tokens=None), [4096])
    Report(requests, outcomes, model=None).draw(axes)
    curves = {line.get_label(): line.get_ydata()[0] for line in axes.lines}
    assert curves["of which device"] < curves["device + store"] == 100 * outcomes[0].hit_rate
    assert axes.get_ylim() == (0, 100)
    assert "Store: unlimited" in axes.get_title("left")
    assert "would not fit in a cache of 4,096 tokens" in axes.get_title("left")


def test_no_prefixes_and_oversized_prompts_are_warned_of(tmp_path):
    path = tmp_path / "azure.csv"
    path.write_text("ContextTokens\n600\n600\n0\n5000\n")
    result = replay(path, "--cache-tokens=1024", "--json")
    assert [json.loads(result.stdout)[key] for key in ("input_tokens", "hit_tokens")] == [6200, 0]
    assert "carries no prefixes" in result.stderr
    assert "1 of the prompts" in result.stderr


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--cache-tokens=2GiB", "a number of tokens or 'unlimited'"),
        ("--cache-tokens=0", "too small for one page"),
        ("--eviction=fifo", "use adaptive or lru"),
        ("--store-tokens=1TB", "--store-tokens takes a number of tokens"),
        ("--host-cache-tokens=100", "host cache of 100 tokens is too small"),
        ("--policy=random", "use round-robin, "),
        ("--plot=hits.txt", "end its name in"),
        ("--plot=/absent/hits.png", "no folder"),
    ],
)
def test_bad_arguments_are_named(trace, argument, message):
    with pytest.raises(KVFerryError, match=message):
        replay(trace, argument)
