"""The benchmarks that need a GPU or vLLM, run against stand-ins for their servers."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web
from msgspec.structs import replace

from kvferry.bench import connector, restart, serve_gpu, serve_systems, store_serving
from kvferry.bench.vllm_systems import Gpu
from kvferry.serve.api import listen, serving


def stand_in(name):
    """Answers with three tokens. Only the system named "computing" admits to computing a prompt."""
    seen = {"tokens": 0}

    async def complete(request):
        seen["tokens"] += len((await request.json())["prompt"])
        chunk = json.dumps({"choices": [{"token_ids": [7]}]})
        text = f"data: {chunk}\n\n" * 3 + "data: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    async def answer(request):
        if request.path == "/metrics":
            metric = 'vllm:prompt_tokens_by_source_total{source="local_compute"}'
            return web.Response(text=f"{metric} {seen['tokens'] * (name == 'computing')}\n")
        worker = {
            "prompt_tokens": {"store": seen["tokens"]},
            "pages": {"held": 0},
            "store": {"written_bytes": 10**9, "cancelled_saves": 1, "failed_saves": 2},
        }
        return web.json_response({"data": [{"id": "model"}], "workers": [worker]})

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/{path:.*}", answer)])
    return app


@asynccontextmanager
async def running(*systems):
    async with AsyncExitStack() as stack:
        for system in systems:
            has_workers = len(system.commands) > 1
            for port in (system.port, *system.worker_ports * has_workers):
                listener = stack.enter_context(listen("127.0.0.1", port))
                await stack.enter_async_context(serving(stand_in(system.name), listener))
        systems = [replace(system, commands=()) for system in systems]
        yield await stack.enter_async_context(serve_systems.running(*systems))


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    for module in (connector, restart, serve_gpu, store_serving):
        monkeypatch.setattr(module, "running", running)
    for module in (serve_gpu, store_serving):
        monkeypatch.setattr(module, "gpu_name", lambda _: "Some GPU")


def systems_by_case(benchmark):
    report = asyncio.run(benchmark)
    report.show()
    cases = {}
    for row in report.rows:
        cases.setdefault(row.case, []).append(row.system)
    return list(cases.values())


def test_every_server_on_a_gpu_gets_every_case():
    cases = systems_by_case(serve_gpu.compare_on_gpu(None, "bfloat16", None, rounds=1))
    assert cases == [["kvferry-colocated", "kvferry"]] * 9


def test_a_store_is_timed_after_a_restart_and_under_load(tmp_path, capsys):
    cases = systems_by_case(store_serving.bench_store_serving(tmp_path, "cuda:0", rounds=2))
    assert cases == [["no store", "store"]] * 2
    assert "saves given up" in capsys.readouterr().out


def test_pairs_that_do_not_fit_a_gpu_together_each_get_a_single_server_beside_them():
    bench = connector.ConnectorBench([256], rounds=2, gpu=Gpu("Some GPU", 140 << 30))
    first_token, idle_step, load = systems_by_case(bench.run("python", None))
    assert first_token == [
        *("one server", "vllm-kvferry", "vllm-kvferry, context-first", "vllm-nixl"),
        *("one server, beside vllm-nixl-push", "vllm-nixl-push"),
    ]
    assert idle_step == [name for name in first_token if "context-first" not in name]
    assert load == ["vllm-kvferry", "vllm-nixl", "vllm-nixl-push"]


def test_each_cache_is_timed_after_a_restart(tmp_path, monkeypatch):
    async def at_once(_):
        pass

    monkeypatch.setattr(restart, "_SETTLE_S", 0)
    monkeypatch.setattr(restart, "_await_writes", at_once)
    bench = restart.RestartBench([512, 600], rounds=2, directory=tmp_path)
    cases = systems_by_case(bench.run("python", "python", "model"))
    assert cases == [["kvferry", "lmcache, fs", "lmcache, fs_native", "computing"]] * 2
