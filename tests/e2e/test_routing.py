"""The router in front of real workers."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.servers import at_once, chunks_of, eventually, greedy, slow_steps, tokens_of
from tests.tiny_models import reference_tokens

STRICT = ("--on-handoff-failure", "fail")


@pytest.fixture(scope="module")
def prefills(shared_servers):
    return [shared_servers.worker("prefill", "--max-batch-tokens", 64) for _ in range(2)]


@pytest.fixture(scope="module")
def decode(shared_servers):
    return shared_servers.worker("decode", *STRICT)


@pytest.fixture(scope="module")
def router(shared_servers, prefills, decode):
    return shared_servers.router(prefills, [decode]).wait_ready()


def handoffs(workers):
    for worker in workers:
        worker.wait_clean()
    return [worker.status().handoffs.completed for worker in workers]


@pytest.mark.parametrize("order", ["context-first", "generation-first"])
def test_both_orders_move_all_the_kv(servers, prefills, decode, tiny_model, new_prompt, order):
    router = servers.router(prefills, [decode], "--handoff-order", order).wait_ready()
    prompts = [new_prompt(length) for length in (2, 16, 17, 65, 300, 700)]
    before = decode.status().handoffs.tokens
    assert at_once(router.tokens, prompts) == [
        reference_tokens(tiny_model, one, 8) for one in prompts
    ]
    router.wait_clean()
    moved = decode.status().handoffs.tokens - before
    assert moved >= sum(len(prompt) - 1 for prompt in prompts)  # a first token may be shared


def test_a_one_token_prompt_is_served(router, tiny_model):
    assert router.tokens([7]) == reference_tokens(tiny_model, [7], 8)
    router.wait_clean()


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("round-robin", [3, 3]), ("least-loaded", [3, 3]), ("kv-aware", [0, 6])],
)
def test_only_kv_aware_keeps_a_conversation_on_one_worker(
    servers, prefills, decode, new_prompt, policy, expected
):
    flags = ("--policy", policy, "--local-prefill-tokens", 0)
    router = servers.router(prefills, [decode], *flags).wait_ready()

    def tokens_taken():
        return [sum(worker.status().prompt_tokens.values()) for worker in prefills]

    turns, prompt = [0, 0], new_prompt(256)
    for _ in range(6):
        before = tokens_taken()
        prompt += router.tokens(prompt) + new_prompt(24)
        turns[tokens_taken()[1] > before[1]] += 1
    assert sorted(turns) == expected


def test_decode_prefills_what_it_nearly_has(servers, prefills, decode, tiny_model, new_prompt):
    router = servers.router(prefills, [decode], "--local-prefill-tokens", 64).wait_ready()
    first = new_prompt(200)
    before = sum(handoffs(prefills))
    for prompt in (first, first + new_prompt(20)):
        assert router.tokens(prompt) == reference_tokens(tiny_model, prompt, 8)
        assert sum(handoffs(prefills)) == before + 1
    assert router.metric('kvferry_router_prompts_total{prefill="local"}') == 1


def test_a_prompt_list_is_answered_as_one_worker_answers_it(router, decode, new_prompt):
    body = greedy([new_prompt(17), new_prompt(90), new_prompt(3)], temperature=1, seed=5, n=2)
    routed = router.post(body | {"cache_salt": "routed"}).json()
    direct = decode.post(body | {"cache_salt": "direct"}).json()
    assert [choice["index"] for choice in routed["choices"]] == list(range(6))
    assert (routed["choices"], routed["usage"]) == (direct["choices"], direct["usage"])

    streamed = body | {"cache_salt": "streamed", "stream_options": {"include_usage": True}}
    with router.stream(streamed) as response:
        chunks = list(chunks_of(response))
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert [chunk["usage"] for chunk in chunks if not chunk["choices"]] == [direct["usage"]]
    for choice in direct["choices"]:
        own = [one for one in chunks[:-1] if one["choices"][0]["index"] == choice["index"]]
        assert tokens_of(own) == choice["token_ids"]
    router.wait_clean()


@pytest.mark.parametrize("stream", [False, True])
def test_what_can_never_fit_is_a_400_and_leaves_nothing(router, new_prompt, stream):
    for prompt in (new_prompt(3000), [new_prompt(3000), new_prompt(1500)]):
        response = router.post(greedy(prompt, stream=stream))
        assert response.status_code == 400
        assert "3000" in response.json()["error"]["message"]
    router.wait_clean()


def test_a_ticket_that_decode_refuses_is_released_before_its_lease_ends(servers, new_prompt):
    prefill = servers.worker("prefill", "--lease-s", 600)
    decode = servers.worker("decode", "--max-model-len", 64)
    for order in ("auto", "context-first"):
        router = servers.router([prefill], [decode], "--handoff-order", order)
        assert router.wait_ready().post(greedy(new_prompt(100))).status_code == 400
        router.wait_clean()
    assert prefill.status().pages.cached > 0


def test_one_index_slot_prefills_many_prompts_that_nobody_fetches_yet(
    servers, decode, tiny_model, new_prompt
):
    prefill = servers.worker("prefill", "--max-batch-size", 1)
    prompts = [new_prompt(50) for _ in range(5)]
    remote = {"kv_transfer_params": {"do_remote_decode": True}}
    replies = at_once(lambda prompt: prefill.post(greedy(prompt) | remote).json(), prompts)
    status = prefill.status()
    assert (status.index_slots.total, status.index_slots.used, status.handoffs.open) == (1, 0, 5)
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = decode.tokens(prompt, kv_transfer_params=reply["kv_transfer_params"])
        assert tokens == reference_tokens(tiny_model, prompt, 8)
    assert handoffs([prefill]) == [5]


def test_prompts_wait_in_the_router_for_room_on_decode(servers, new_prompt):
    router, prefill, decode = servers.pair(
        "--cache-tokens", 1024, routing=("--max-queue", 2, "--worker-timeout-s", 600)
    )
    with ThreadPoolExecutor(3) as pool:
        with router.stream(greedy(new_prompt(400), 600)) as response:
            decode.signal(signal.SIGSTOP)
            waiting = [pool.submit(router.tokens, new_prompt(600)) for _ in range(2)]
            eventually(lambda: router.metric("kvferry_router_waiting") == 2)
            refused = router.post(greedy(new_prompt(600)))
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
            assert router.post(greedy([1, 2], n=0)).status_code == 400
            assert handoffs([prefill]) == [1]
            decode.signal(signal.SIGCONT)
            assert len(tokens_of(chunks_of(response))) == 600
        assert [len(one.result()) for one in waiting] == [8, 8]
    router.wait_clean()


def test_workers_come_and_go_without_a_request_lost(servers, tiny_model, new_prompt):
    router, old_prefill, old_decode = servers.pair(*STRICT)
    prefill, decode = servers.worker("prefill"), servers.worker("decode", *STRICT)
    prompts = [new_prompt(100) for _ in range(4)]
    expected = [reference_tokens(tiny_model, prompt, 24) for prompt in prompts]
    stop = threading.Event()

    def keep_asking(number):
        turn = 0
        while not stop.is_set():
            turn += 1
            assert router.tokens(prompts[number], 24, cache_salt=str(turn)) == expected[number]

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(4)]
        try:
            member = {"url": prefill.url, "role": "prefill"}
            assert router.post(member, "/workers/add").status_code == 401
            assert router.admin("/workers/add", member).status_code == 200
            assert router.admin("/workers/add", member).status_code == 409
            router.admin("/workers/add", {"url": decode.url + "/v1", "role": "decode"})
            eventually(lambda: decode.status().handoffs.completed)
            old_prefill.signal(signal.SIGTERM)
            old_decode.signal(signal.SIGTERM)
            assert (old_prefill.exit_code(), old_decode.exit_code()) == (0, 0)
        finally:
            stop.set()
        for client in clients:
            client.result()

    for old in (old_prefill, old_decode):
        assert router.admin("/workers/remove", {"url": old.url}).status_code == 200
    assert [worker.url for worker in router.workers()] == [prefill.url, decode.url]
    router.wait_clean()


def test_workers_that_cannot_pair_are_never_ready_and_say_why(servers, prefills):
    router = servers.router(prefills[:1], [servers.worker("decode", "--dtype", "bfloat16")])
    eventually(lambda: "dtype" in router.status("decode").stage, what=router.workers)
    assert router.get("/health").status_code == 503
    assert router.post(greedy([1, 2, 3])).status_code == 503


def test_one_scrape_has_the_router_and_every_worker(router, prefills, decode, new_prompt):
    with router.stream(greedy(new_prompt(20))) as response:
        assert len(tokens_of(chunks_of(response))) == 8
    families = list(text_string_to_metric_families(router.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    (running,) = [one for one in families if one.name == "vllm:num_requests_running"]
    urls = {sample.labels["worker"] for sample in running.samples}
    assert urls == {worker.url for worker in (*prefills, decode)}
    assert router.metric("kvferry_router_first_token_seconds_count") >= 1


def test_an_authorization_header_that_cannot_be_forwarded_is_left_out(router):
    body = json.dumps(greedy([1, 2, 3]))
    for method, path in (("POST", "/v1/completions"), ("GET", "/v1/models")):
        with closing(HTTPConnection("127.0.0.1", router.port)) as connection:
            connection.request(method, path, body, {"authorization": "Bearer a\xffb"})
            assert connection.getresponse().status == 200


def test_a_request_waits_only_so_long_when_no_worker_is_left(servers, decode):
    router = servers.router([], [decode], "--restart-wait-s", 2).wait_ready()
    router.admin("/workers/remove", {"url": decode.url})
    refused = router.post(greedy([1, 2, 3]), timeout=15)
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "not_ready")
    assert refused.elapsed.total_seconds() > 0.5


def test_an_early_ticket_loads_prefill_only_until_the_kv_is_fetched(servers, prefills, new_prompt):
    decode = servers.worker("decode", prepare=slow_steps)
    flags = ("--handoff-order", "generation-first", "--policy", "least-loaded")
    router = servers.router(prefills, [decode], *flags).wait_ready()
    before = handoffs(prefills)
    with closing(HTTPConnection("127.0.0.1", router.port)) as unfinished:
        unfinished.request("POST", "/v1/completions", json.dumps(greedy(new_prompt(200), 1800)))
        eventually(lambda: sum(handoffs(prefills)) > sum(before))
        before = handoffs(prefills)
        for _ in range(4):
            router.tokens(new_prompt(20), 1)
        assert all(map(int.__gt__, handoffs(prefills), before))


def test_a_router_stops_when_its_drain_timeout_ends(servers, new_prompt):
    decode = servers.worker("decode", prepare=slow_steps)
    router = servers.router([], [decode], "--drain-timeout-s", 0.2).wait_ready()
    with router.stream(greedy(new_prompt(20), 2000)):
        router.signal(signal.SIGTERM)
        assert router.exit_code(30) == 0
        decode.wait_clean()
