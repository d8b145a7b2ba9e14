"""`kvferry bench serve`, on a tiny model."""

import json

import pytest

from kvferry.replay.sample import sample_trace


@pytest.fixture(scope="module")
def router(shared_servers):
    return shared_servers.pair()[0]


def bench(servers, *flags):
    command = servers.run("bench", "serve", "--json", "--output-tokens=5", *flags)
    assert command.exit_code() == 0, command.output
    return json.loads(command.output[command.output.index("{") :])


def test_each_request_and_token_is_counted(servers, router, tmp_path):
    before = router.status("decode").handoffs.completed
    flags = ("--clients=1", "--clients=3", "--requests=6", "--plot", tmp_path / "latency.png")
    rows = bench(servers, "--url", router.url + "/v1", *flags)["rows"]
    assert [(row["completed"], row["failed"]) for row in rows] == [(6, 0), (6, 0)]
    for row in rows:
        assert row["tokens_per_s"] * row["seconds"] == pytest.approx(30)
        assert 0 < row["first_token_p50_ms"] <= row["first_token_p99_ms"]
    assert router.status("decode").handoffs.completed == before + 12
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


def test_a_traces_prompts_that_are_too_long_are_reported(servers, router, tmp_path):
    lines = [json.loads(line) | {"output_length": 3} for line in sample_trace(12)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    report = bench(servers, "--url", router.url, "--trace", trace, "--speed=100")
    too_long = sum(line["input_length"] + 3 > 2048 for line in lines)
    assert 0 < too_long == report["rows"][0]["failed"] == 12 - report["rows"][0]["completed"]
    assert "2048" in report["notes"][0]


def test_without_a_url_it_starts_and_stops_its_own_server(servers, tiny_model):
    flags = ("--model", tiny_model, "--case=colocated", "--clients=2", "--rounds=2")
    (row,) = bench(servers, *flags, "--dtype=float32")["rows"]
    assert (row["system"], row["completed"], row["failed"]) == ("kvferry-colocated", 4, 0)


def test_bench_api_runs_guided_and_traced_requests(servers, tiny_model):
    flags = "--model", tiny_model, "--device=cpu", "--colocated", "--clients=2", "--rounds=1"
    command = servers.run("bench", "api", "--json", *flags)
    assert command.exit_code() == 0, command.output
    rows = json.loads(command.output[command.output.index("{") :])["rows"]
    assert [row["system"] for row in rows][::3] == ["plain", "plain, traced"]
    assert [round(row["tokens_per_s"] * row["seconds"]) for row in rows] == [4 * 128] * 4
