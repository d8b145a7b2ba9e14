"""What an operator does to a worker: start it, size its cache, guard it and drain it."""

import json
import socket
import threading
import time

import msgspec
import pytest

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, OutOfMemoryError
from kvferry.memory.pool import Pool
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker import loading
from tests.serve.worker.harness import CHAT, GREEDY, events_of, prompt_of, running, wait_until
from tests.tiny_models import (
    SHAPES,
    WINDOW,
    reference_tokens,
    save_llama_8b_config,
    save_tiny_model,
)


def cached_tokens(worker, prompt, **fields):
    reply = worker.post(GREEDY | {"prompt": prompt, "max_tokens": 1} | fields).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"cache_tokens": None, "cache_size": 100}, "too small for one page"),
        ({"max_model_len": 10**6}, "--max-model-len 1000000 is more than the 2048"),
        ({"sink_tokens": 4}, "--sink-tokens needs sliding-window layers"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_bad_settings_stop_the_start_with_one_line(llama, options, named):
    with pytest.raises(KVFerryError, match=named), running(llama, **options):
        pass


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2"])
def test_a_bare_config_serves_token_ids(tmp_path, model_type):
    config = SHAPES[model_type] | {"model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with running(str(tmp_path), load_format="dummy") as worker:
        assert len(worker.tokens({"prompt": [1, 2, 3], "ignore_eos": True})) == 16
        assert "send token ids" in worker.post({"prompt": "text"}).json()["error"]["message"]
        chat = worker.post({"messages": [{"role": "user", "content": "a"}]}, CHAT)
        assert chat.json()["error"]["code"] == "no_chat_template"


def test_on_a_gpu_the_cache_takes_what_the_model_leaves(tmp_path, monkeypatch):
    import torch

    from kvferry.engine.model import inspect_model

    config = WorkerConfig(model=save_llama_8b_config(tmp_path))
    facts = inspect_model(config.model, HOST)

    def cache_gib(free_gib):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib << 30, 80 << 30))
        return loading._cache_bytes(config, facts, Device("cuda")) / 2**30

    assert 55 < cache_gib(80) < 80 - facts.weight_bytes / 2**30
    with pytest.raises(KVFerryError, match=r"before any cache, and cuda:0 has 16\.0 GiB free"):
        cache_gib(16)


def test_keys_guard_the_api_and_the_admin_routes_but_not_health(llama):
    with running(llama, api_key="k3y") as worker:
        body, headers = GREEDY | {"prompt": "a"}, {"authorization": "Bearer k3y"}
        assert worker.post(body).status_code == worker.get("/v1/models").status_code == 401
        assert worker.post(body, headers=headers).status_code == 200
        assert worker.get("/health").status_code == 200
        for path in ("/cache/clear", "/cache/resize", "/peers/meet", "/handoffs/decline"):
            assert worker.post({}, path, headers=headers).status_code == 401


def test_a_full_queue_gets_a_429_and_shows_in_the_metrics(llama, background):
    go, body = threading.Event(), GREEDY | {"prompt": "a"}
    with running(llama, max_batch_size=1, max_queue=2) as worker:
        with worker.before_each_step(lambda _: wait_until(go.is_set)):
            replies = [background(worker.post, body)]
            wait_until(lambda: worker.status.index_slots.used)
            replies += [background(worker.post, body) for _ in range(2)]
            wait_until(lambda: worker.status.waiting == 2)
            refused, metrics = worker.post(body), worker.get("/metrics").text
            go.set()
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert f'vllm:num_requests_waiting{{model_name="{llama}"}} 2.0' in metrics
        assert [reply.result().status_code for reply in replies] == [200] * 3


def test_draining_refuses_new_requests_and_finishes_the_others(llama, background):
    steps, body = threading.Semaphore(0), GREEDY | {"prompt": "Hello"}
    with running(llama) as worker, worker.before_each_step(lambda _: steps.acquire(timeout=30)):
        reply = background(worker.post, body | {"stream": True})
        wait_until(lambda: worker.status.requests)
        worker.drain()
        steps.release()
        wait_until(lambda: worker.get("/health").status_code == 503)
        assert worker.post(body).status_code == 503
        steps.release(7)
        tokens = [each["choices"][0]["token_ids"][0] for each in events_of(reply.result())]
        assert tokens == reference_tokens(llama, b"Hello", 8)
        worker.ended.result(30)


def test_a_draining_prefill_worker_stays_until_its_kv_is_fetched(llama):
    with running(llama, "prefill") as prefill, running(llama, "decode") as decode:
        request = prefill.prefill(GREEDY | {"prompt": prompt_of(40)})
        prefill.drain()
        wait_until(lambda: prefill.status.stage == "draining")
        decode.tokens(request)
        assert decode.status.handoffs.tokens == 40
        prefill.ended.result(30)


def test_a_failed_step_fails_its_requests_and_nothing_else(llama):
    body = GREEDY | {"prompt": prompt_of(40)}
    with running(llama) as worker:
        with worker.before_each_step(lambda _: 1 / 0):
            reply = worker.post(body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "step_failed")
        assert worker.tokens(body) == reference_tokens(llama, prompt_of(40), 8)


def test_the_cache_is_resized_and_cleared_while_serving(llama):
    long = GREEDY | {"prompt": prompt_of(200)}
    with running(llama, cache_tokens=128) as worker:
        assert "the cache can hold 129 tokens" in worker.post(long).json()["error"]["message"]
        grown = worker.admin("/cache/resize", size="128KiB").json()
        assert grown["tiers"]["device"]["size_bytes"] == 128 * 1024
        assert worker.tokens(long) == reference_tokens(llama, prompt_of(200), 8)
        assert cached_tokens(worker, prompt_of(200)) == 199
        assert worker.admin("/cache/clear").json()["pages"]["cached"] == 0
        assert cached_tokens(worker, prompt_of(200)) == 0
        for bad in ({"size": "1TiB"}, {"size": "big"}, {"size": 1, "tier": "disk"}, {}):
            assert worker.admin("/cache/resize", **bad).status_code == 400


@pytest.fixture
def before_each_growth(monkeypatch):
    """Takes a hook that is given a pool's next size. The cache grows by 64 KiB a step."""
    monkeypatch.setattr("kvferry.serve.worker.worker._GROWTH_STEP_BYTES", 64 << 10, raising=False)
    claim = Pool.resize_as_owner

    def install(hook):
        def hooked(pool, num_chunks):
            if num_chunks > pool.num_chunks:
                hook(num_chunks * pool.chunk_size)
            claim(pool, num_chunks)

        monkeypatch.setattr(Pool, "resize_as_owner", hooked)

    return install


def test_a_worker_answers_while_its_cache_grows(llama, background, before_each_growth):
    is_growing, has_answered = threading.Event(), threading.Event()
    with running(llama) as worker:
        before_each_growth(lambda _: (is_growing.set(), has_answered.wait(0.1)))
        resized = background(worker.admin, "/cache/resize", size="16MiB")
        assert is_growing.wait(30)
        worker.tokens(GREEDY | {"prompt": "a"})
        assert worker.status.cache["tiers"]["device"]["size_bytes"] < 16 << 20
        has_answered.set()
        assert resized.result().json()["tiers"]["device"]["size_bytes"] == 16 << 20


def test_growth_that_fails_half_way_is_undone(llama, before_each_growth):
    def refuse_past_3_mib(size_bytes):
        if size_bytes > 3 << 20:
            raise OutOfMemoryError("no more")

    with running(llama) as worker:
        before = worker.status.cache["tiers"]
        before_each_growth(refuse_past_3_mib)
        assert worker.admin("/cache/resize", size="4MiB").status_code == 400
        assert worker.status.cache["tiers"] == before


def test_growth_beyond_the_free_memory_is_not_begun(llama, monkeypatch):
    monkeypatch.setattr("kvferry.serve.worker.worker.available_bytes", lambda _: 1000)
    with running(llama) as worker:
        assert "cpu has 1,000" in worker.admin("/cache/resize", size="4MiB").text


def test_a_window_raises_the_limit_of_one_request_and_not_the_capacity(tmp_path):
    model = save_tiny_model(tmp_path, "mistral")
    with running(model, cache_tokens=256, max_batch_tokens=64) as worker:
        status = worker.status
    assert (status.capacity_tokens, status.max_request_tokens) == (256, status.max_model_len)
    assert status.windows == {WINDOW: 1}


def test_requests_that_outlast_the_drain_timeout_are_dropped(llama, background):
    body = GREEDY | {"prompt": "a", "max_tokens": 2000}
    with (
        running(llama, drain_timeout_s=0.2) as worker,
        worker.before_each_step(lambda _: time.sleep(0.05)),
    ):
        reply = background(worker.post, body)
        wait_until(lambda: worker.status.requests)
        worker.drain()
        worker.ended.result(30)
        assert reply.exception(30)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prompt_comes_back_from_a_lower_tier(llama, tmp_path, tier):
    tiers = {f"{tier}_cache_size": 1 << 20, "disk_cache_dir": str(tmp_path)}
    with running(llama, cache_tokens=128, **tiers) as worker:
        for seed in range(3):
            assert cached_tokens(worker, prompt_of(113, seed)) == 0
        reply = worker.post(GREEDY | {"prompt": prompt_of(113)}).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 112
        assert reply["choices"][0]["token_ids"] == reference_tokens(llama, prompt_of(113), 8)
        moved = worker.status.cache["tiers"][tier]["moved_in_pages"]
        assert moved >= 14
        assert f'moved_in_pages_total{{tier="{tier}"}} {moved}.0' in worker.get("/metrics").text


@pytest.mark.parametrize("host_cache_size", [0, 8 << 20])
def test_preemption_does_not_change_the_answers(llama, device, host_cache_size):
    """Eight prompts just fit 4,096 tokens, which is the smallest pool that a GPU can have."""
    prompts = [prompt_of(500, seed) for seed in range(8)]
    with running(llama, device=str(device), host_cache_size=host_cache_size) as worker:
        reply = worker.post(GREEDY | {"prompt": prompts, "max_tokens": 20}).json()
        assert worker.status.preemptions
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        assert choice["token_ids"] == reference_tokens(llama, prompt, 20)


def test_a_prompt_of_high_priority_outlives_later_ones(llama):
    with running(llama, cache_tokens=160, eviction="lru") as worker:
        cached_tokens(worker, prompt_of(33, 0), cache_priorities=[{"level": 50}])
        for seed in range(1, 8):
            cached_tokens(worker, prompt_of(33, seed))
        assert [cached_tokens(worker, prompt_of(33, seed)) for seed in (0, 1)] == [32, 0]


def test_cache_events_are_published(llama):
    zmq = pytest.importorskip("zmq")
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    with running(llama, kv_events=endpoint) as worker, zmq.Context() as context:
        with context.socket(zmq.SUB) as subscriber:
            subscriber.subscribe(b"")
            subscriber.connect(endpoint)
            # A subscriber misses what is published before it has joined.
            wait_until(lambda: worker.admin("/cache/clear") and subscriber.poll(50))
            cached_tokens(worker, prompt_of(20))
            while b"BlockStored" not in (payload := subscriber.recv_multipart()[2]):
                assert subscriber.poll(30_000)
        assert msgspec.msgpack.decode(payload)[1][0]["token_ids"] == prompt_of(20)[:16]


def test_sink_tokens_change_the_answer_only_past_the_window(gemma):
    short, long = prompt_of(WINDOW - 8), prompt_of(4 * WINDOW)
    with running(gemma, sink_tokens=8) as worker:
        assert worker.tokens(GREEDY | {"prompt": short}) == reference_tokens(gemma, short, 8)
        assert worker.tokens(GREEDY | {"prompt": long}) != reference_tokens(gemma, long, 8)
