"""A worker under clients that ask for much, an engine that is busy, and a model that is broken."""

import json
import threading

import pytest
from safetensors.torch import load_file, save_file

from kvferry.serve.api.limits import MAX_LOGPROBS, MAX_N
from tests.serve.worker.harness import GREEDY, PATIENCE_S, prompt_of, running, wait_until
from tests.tiny_models import reference_tokens, save_tiny_model

BROKEN_TOKEN = 260


@pytest.fixture(scope="module")
def worker(llama):
    with running(llama, max_queue=8, served_model_name="m" * 8000) as started:
        yield started


def test_no_route_waits_for_the_engines_lock(worker, background):
    is_locked, may_unlock = threading.Event(), threading.Event()
    worker.status  # noqa: B018 (A router has asked for it before it sends any work.)
    locked = worker.parts.engine.with_cache(
        lambda _: (is_locked.set(), may_unlock.wait(PATIENCE_S))
    )
    assert is_locked.wait(PATIENCE_S)
    try:
        body = GREEDY | {"prompt": prompt_of(20)}
        waiting = background(worker.tokens, body)
        with worker.abandoned(body):
            assert worker.post(body | {"prompt": []}).status_code == 400
        assert worker.admin("/handoffs/decline", label="a").status_code == 200
        asked = [background(worker.get, path) for path in ("/health", "/metrics", "/status") * 5]
        assert {one.result().status_code for one in asked} == {200}
        assert worker.status.ready
        assert not locked.done()
    finally:
        may_unlock.set()
    assert len(waiting.result()) == 8


def test_a_stream_that_is_not_read_runs_to_its_end_and_frees_its_pages(worker):
    # Every event repeats the model's long name, so the reply overflows the socket's buffers.
    with worker.stream(GREEDY | {"prompt": "a", "n": 32, "max_tokens": 80}) as unread:
        worker.wait_until_clean()
        assert unread.read().count(b'"token_ids"') == 32 * 80


def test_the_most_choices_and_logprobs_are_served_beyond_the_batch_and_the_queue(worker):
    fields = {"prompt": prompt_of(20), "n": MAX_N, "logprobs": MAX_LOGPROBS, "max_tokens": 16}
    reply = worker.post(GREEDY | fields)
    assert "content-length" not in reply.headers, "it is written as it is read"
    choices = reply.json()["choices"]
    assert [choice["index"] for choice in choices] == list(range(MAX_N))
    assert {len(choice["logprobs"]["top_logprobs"]) for choice in choices} == {16}


def test_a_list_longer_than_the_queue_is_not_refused_half_way(worker):
    reply = worker.post(GREEDY | {"prompt": [[token] for token in range(100)], "max_tokens": 1})
    assert len(reply.json()["choices"]) == 100


def test_a_client_that_splits_lines_at_every_unicode_break_gets_whole_events(worker):
    text = "a\x85b\u2028c\u2029d"
    with worker.stream(GREEDY | {"prompt": text, "echo": True}) as reply:
        first = json.loads(next(reply.iter_lines()).removeprefix("data: "))
    assert first["choices"][0]["text"].startswith(text)


@pytest.fixture(scope="module")
def broken_model(tmp_path_factory):
    """It is sound for a prompt without `BROKEN_TOKEN`."""
    folder = save_tiny_model(tmp_path_factory.mktemp("broken"))
    weights = load_file(f"{folder}/model.safetensors")
    weights["model.embed_tokens.weight"][BROKEN_TOKEN] = float("nan")
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def test_logits_that_are_not_numbers_are_a_500_and_their_kv_is_not_cached(broken_model, llama):
    broken = GREEDY | {"prompt": [BROKEN_TOKEN, *prompt_of(63)]}
    remote = {"kv_transfer_params": {"do_remote_decode": True}}
    with running(broken_model, cache_tokens=128) as worker:
        for fields in ({}, {"stream": True}, {"temperature": 1, "n": 2, "logprobs": 2}, remote):
            reply = worker.post(broken | fields)
            assert (reply.status_code, reply.json()["error"]["code"]) == (500, "not_finite")
            assert "NaN" in reply.json()["error"]["message"]
        wait_until(lambda: worker.status.pages.free == worker.status.pages.total)
        # The cache is so small that this prompt is given pages which have held NaNs.
        sound = prompt_of(115)
        assert worker.tokens(GREEDY | {"prompt": sound}) == reference_tokens(llama, sound, 8)
