"""Real processes under crowds, pauses, the largest requests and a lost prefill worker."""

import contextlib
import functools
import json
import resource
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry.serve.api.limits import MAX_BODY_BYTES, MAX_CHOICES, MAX_N
from tests.e2e.servers import (
    allow_files,
    chunks_of,
    eventually,
    greedy,
    send_unread,
    status_of,
    tokens_of,
)
from tests.tiny_models import reference_tokens

FALLBACKS = "kvferry_router_prefill_fallbacks_total"


@pytest.fixture(scope="module")
def pair(shared_servers):
    return shared_servers.pair("--max-batch-size", 32, "--max-queue", 16)


def limit_files(soft, hard):
    return functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(("hard_limit", "statuses"), [(1024, {200}), (128, {200, 429})])
def test_a_crowd_beyond_the_limit_of_open_files_causes_no_outage(
    servers, pair, hard_limit, statuses
):
    allow_files(1024)
    _, _, decode = pair
    flags = ("--port", 0, "--decode", decode.url)
    router = servers.run("router", *flags, prepare=limit_files(128, hard_limit)).wait_ready()
    with contextlib.ExitStack() as stack:
        decode.signal(signal.SIGSTOP)
        stack.callback(decode.signal, signal.SIGCONT)
        clients = []
        for _ in range(30):
            clients += [stack.enter_context(send_unread(router, greedy([1], 1))) for _ in range(10)]
            time.sleep(0.01)  # A refusal needs a file too, for a moment.
        assert router.get("/health").status_code in (200, 503)
        decode.signal(signal.SIGCONT)
        answers = Counter(map(status_of, clients))
    assert set(answers) == statuses
    assert router.metric("kvferry_router_refused_clients_total") == answers[429]
    assert router.metric("kvferry_router_retries_total") == 0
    assert f"only about {hard_limit * 3 // 4} clients" in router.output
    assert len(router.tokens([1])) == 8


def test_a_router_that_was_stopped_blames_no_worker(servers, pair, tiny_model, new_prompt):
    _, prefill, decode = pair
    router = servers.router([prefill], [decode], "--worker-timeout-s", 1).wait_ready()
    prompt = new_prompt(40)
    with ThreadPoolExecutor(2) as pool, router.stream(greedy(prompt, 600)) as response:
        # With decode stopped too, the router has a check and a request open when it stops.
        decode.signal(signal.SIGSTOP)
        checked, unstarted = pool.submit(router.workers), pool.submit(router.tokens, prompt)
        time.sleep(0.3)
        router.signal(signal.SIGSTOP)
        time.sleep(3)
        router.signal(signal.SIGCONT)
        time.sleep(0.2)
        decode.signal(signal.SIGCONT)
        assert len(tokens_of(chunks_of(response))) == 600
        assert unstarted.result() == reference_tokens(tiny_model, prompt, 8)
        assert all(worker.ready for worker in checked.result())
    assert "is out" not in router.output
    assert router.metric("kvferry_router_retries_total") == 0


def test_a_body_at_the_limit_passes_both_workers_and_a_byte_more_is_refused(pair, new_prompt):
    router, _, decode = pair
    body, before = greedy(new_prompt(20), note=""), decode.wait_ready().status().handoffs.completed
    room = MAX_BODY_BYTES - len(json.dumps(body, separators=(",", ":")))
    assert router.wait_ready().post(body | {"note": "x" * room}).status_code == 200
    assert decode.status().handoffs.completed == before + 1
    assert router.post(body | {"note": "x" * (room + 1)}).status_code == 413


def test_the_most_choices_pass_workers_with_a_small_batch_and_a_short_queue(pair, new_prompt):
    router, _, _ = pair
    prompts = [new_prompt(20) for _ in range(MAX_CHOICES // MAX_N)]
    reply = router.wait_ready().post(greedy(prompts, 1, n=MAX_N))
    assert [choice["index"] for choice in reply.json()["choices"]] == list(range(MAX_CHOICES))
    assert router.post(greedy([*prompts, [1]], 1, n=MAX_N)).status_code == 400
    router.wait_clean()


def test_decode_prefills_for_itself_until_a_prefill_worker_is_back_unless_told_to_fail(
    servers, pair, tiny_model, new_prompt
):
    prefill, (_, _, decode) = servers.worker("prefill"), pair
    router = servers.router([prefill], [decode]).wait_ready()
    flags = ("--on-handoff-failure", "fail", "--restart-wait-s", 0.2)
    strict = servers.router([prefill], [decode], *flags).wait_ready()
    prompt = new_prompt(40)
    expected = reference_tokens(tiny_model, prompt, 8)

    prefill.kill()
    assert [router.tokens(prompt) for _ in range(3)] == [expected] * 3
    assert (router.get("/health").status_code, router.metric(FALLBACKS)) == (200, 3)
    assert router.status("decode").local_prefill_reason == "no prefill worker is ready"
    assert router.output.count("prefills for itself") == 1
    assert strict.post(greedy(prompt)).json()["error"]["code"] == "not_ready"
    assert (strict.get("/health").status_code, strict.metric(FALLBACKS)) == (503, 0)

    prefill = servers.worker("prefill", "--port", prefill.port)
    eventually(lambda: "has a prefill worker now" in router.output)
    assert router.tokens(prompt, cache_salt="again") == expected
    eventually(lambda: prefill.status().handoffs.completed == 1)
    assert (router.metric(FALLBACKS), router.status("decode").local_prefill_reason) == (3, None)
