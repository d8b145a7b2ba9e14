"""Real workers that keep KV in a store, against transformers' tokens."""

import threading

import pytest

from kvferry.store.directory import Directory
from tests.serve.worker.harness import GREEDY, prompt_of, running, wait_until
from tests.store.ranks import objects
from tests.tiny_models import reference_logits, save_tiny_model


@pytest.fixture(scope="module", params=["llama", "gemma3_text", "qwen3_5", "deepseek_v3"])
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


def ask(model, worker, prompt, prefill=None, **fields):
    """Check that the reply is transformers'. Returns it, and how many tokens were cached."""
    body = GREEDY | {"prompt": prompt} | fields
    reply = worker.post(prefill.prefill(body) if prefill else body).json()
    tokens = reply["choices"][0]["token_ids"]
    assert tokens == reference_logits(model, prompt + tokens[:-1])[-8:].argmax(1).tolist()
    return tokens, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def origins(worker):
    return {name: count for name, count in worker.status.prompt_tokens.items() if count}


def test_a_conversation_goes_on_in_new_workers_with_other_pages(model, device, tmp_path):
    options = {"store": str(tmp_path), "device": str(device), "max_batch_tokens": 128}
    with running(model, **options) as worker:
        answer, _ = ask(model, worker, first := prompt_of(300))
    options |= {"tokens_per_page": 24}
    with running(model, "prefill", **options) as prefill, running(model, "decode", **options) as d:
        assert ask(model, d, first + answer + prompt_of(20), prefill)[1] == 307
        assert origins(prefill) == {"store": 307, "computed": 21}
        assert origins(d) == {"handoff": 328}
        prefill.wait_until_clean()
        prefill.admin("/cache/clear")
        assert ask(model, prefill, first)[1] == 299
        assert ask(model, prefill, first, cache_salt="another")[1] == 0


def test_a_damaged_store_gives_the_right_tokens_and_is_repaired(model, tmp_path):
    with running(model, store=str(tmp_path)) as worker:

        def cached_after_a_clear():
            worker.admin("/cache/clear")
            _, cached = ask(model, worker, prompt_of(300))
            worker.wait_until_clean()
            return cached

        assert cached_after_a_clear() == 0
        for file in objects(tmp_path):
            file.write_bytes(file.read_bytes()[:-12] + bytes(12))
        assert [cached_after_a_clear() for _ in "ab"] == [0, 299]
        assert worker.status.store["misses"]["damaged"] == 1


def test_writes_that_hang_give_their_pages_to_requests(tmp_path, monkeypatch):
    model, resume = save_tiny_model(tmp_path / "model"), threading.Event()
    honest = Directory.write
    monkeypatch.setattr(Directory, "write", lambda *args: resume.wait(60) and honest(*args))
    with running(model, store=str(tmp_path / "store"), cache_tokens=400) as worker:
        for seed in range(3):
            ask(model, worker, prompt_of(300, seed))
        assert worker.status.store["cancelled_saves"] >= 2
        resume.set()


def test_a_worker_that_drains_finishes_its_writes(tmp_path, monkeypatch):
    model, resume = save_tiny_model(tmp_path / "model"), threading.Event()
    honest = Directory.write
    monkeypatch.setattr(Directory, "write", lambda *args: resume.wait(60) and honest(*args))
    with running(model, store=str(tmp_path / "store")) as worker:
        ask(model, worker, prompt_of(300))
        worker.drain()
        wait_until(lambda: worker.status.stage == "draining")
        assert not worker.ended.done()
        resume.set()
        worker.ended.result(30)
    assert [file.name.split("-")[2] for file in objects(tmp_path / "store")] == [
        "256",
        "300",
        "307",
    ]
