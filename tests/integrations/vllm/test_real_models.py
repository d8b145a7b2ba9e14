"""Each kind of cache between two real vLLM servers. On a GPU their block sizes differ."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.integrations.vllm.models import DTYPES, WINDOW, flags_for, save_model
from tests.integrations.vllm.servers import ON_GPU, Server, needs_vllm
from tests.remote import eventually

pytestmark = needs_vllm

LENGTH = 8 * WINDOW + 1
"""One token past whole blocks, so that a server with a prefix hit runs what decode does."""
FULL_ATTENTION = ("plain", "eagle", "lora", "fp8", "latent", "mtp")
TOKEN_ITEMS = 2 * 2 * 128  # in one layer: K and V, heads, and their width
ITEMS_MOVED = {
    "plain": 4 * 1024 * TOKEN_ITEMS,
    "lora": 4 * 1024 * TOKEN_ITEMS,
    "eagle": 5 * 1024 * TOKEN_ITEMS,
    "fp8": 4 * 1024 * TOKEN_ITEMS // 2,  # an item is half as large
    "mixed windows": (1024 + 3 * (WINDOW - ON_GPU)) * TOKEN_ITEMS,  # packed blocks move whole
    "all windows": 4 * (WINDOW - ON_GPU) * TOKEN_ITEMS,
    "latent": 4 * 1024 * (512 + 64),
    "mtp": 5 * 1024 * (512 + 64),
}


@pytest.fixture(scope="module", params=DTYPES)
def pair(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("pair")
    model, servers = save_model(folder, kind), []
    with ExitStack() as stack:
        for core, (role, block_size) in enumerate([("kv_producer", "64"), ("kv_consumer", "32")]):
            flags = flags_for(kind, model) + ["--block-size", block_size] * ON_GPU
            if kind == "mtp" and DTYPES[kind] == "bfloat16":
                # With a drafter, a prefix hit computes a block again, so it is no baseline.
                # Prefill instead runs the last token in a step of its own, as one server can.
                flags += ["--max-num-batched-tokens", str(LENGTH - 1)]
            options = {"core": core, "role": role, "policy": "recompute", "dtype": DTYPES[kind]}
            servers.append(
                stack.enter_context(Server.vllm(folder / role, model, *flags, **options))
            )
            if ON_GPU and kind == "plain":
                servers[-1].ready()  # it sizes its cache by how the card's free memory changes
        yield SimpleNamespace(kind=kind, prefill=servers[0].ready(), decode=servers[1].ready())


def new_prompt(seed, length=LENGTH):
    return random.Random(seed).choices(range(256), k=length)


def second_answer(server, prompt):
    server.tokens(prompt, cache_salt="alone", max_tokens=1)
    return server.tokens(prompt, cache_salt="alone")


def prompt_and_answer(pair, start):
    """What one server gives when it runs the same steps as the pair, and so rounds as it does."""
    last, *answer = pair.decode.tokens(start, cache_salt="start", max_tokens=9)
    # Prefill runs the last token with the others, which rounds differently in bfloat16.
    if DTYPES[pair.kind] == "bfloat16" and pair.kind in FULL_ATTENTION and pair.kind != "mtp":
        answer = second_answer(pair.decode, [*start, last])
    return [*start, last], answer


def num_computed(server):
    return server.metric("prompt_tokens_by_source_total", source="local_compute")


def test_the_pair_gives_one_servers_tokens_and_computes_nothing_twice(pair):
    (prompt, wanted), decode = prompt_and_answer(pair, new_prompt("exact", LENGTH - 1)), pair.decode
    assert decode.tokens(new_prompt("other", LENGTH - 4) + prompt[-4:]) != wanted
    computed = num_computed(decode)
    assert decode.tokens(prompt, pair.prefill.prefill(prompt)) == wanted
    assert num_computed(decode) == computed + 1
    assert decode.num_received() == LENGTH - 1
    if pair.kind in ITEMS_MOVED:
        moved = decode.metric("kvferry_handoff_bytes_total", direction="received")
        assert moved == ITEMS_MOVED[pair.kind] * (4 if DTYPES[pair.kind] == "float32" else 2)
    assert "comes by local" in decode.log
    assert "through a socket" not in decode.log
    eventually(lambda: not pair.prefill.holds_blocks() and not decode.holds_blocks())


def test_what_a_hand_off_leaves_in_the_prefix_cache_is_right(pair):
    """The prompt ends within a block, and its window starts within one."""
    prompt = new_prompt("cached", LENGTH + 9)
    pair.decode.tokens(prompt, pair.prefill.prefill(prompt), max_tokens=1)
    # Both answers then follow a prefix hit, so they come from the same kernels.
    pair.decode.tokens(prompt, cache_salt="alone", max_tokens=1)

    def best_logprobs(**fields):
        fields["return_tokens_as_token_ids"] = True
        reply = pair.decode.post(prompt[:LENGTH], max_tokens=1, logprobs=5, **fields).json()
        return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())

    rounding = 0.1 if pair.kind == "fp8" else 0.05
    assert best_logprobs() == pytest.approx(best_logprobs(cache_salt="alone"), abs=rounding)


def test_the_tokens_are_the_same_when_our_router_calls_both_servers_at_once(pair, tmp_path):
    prompt, wanted = prompt_and_answer(pair, new_prompt("at once", LENGTH - 1))
    with Server.router(tmp_path / "log", pair.prefill, pair.decode) as router:
        router.ready().tokens(new_prompt("teaches the router"))
        computed = num_computed(pair.decode)
        assert router.tokens(prompt) == wanted
    assert num_computed(pair.decode) == computed + 1
    eventually(lambda: not pair.prefill.holds_blocks())


def test_damaged_kv_is_caught_and_computed_again(pair):
    prompt = new_prompt("damaged")
    wanted, params = pair.decode.tokens(prompt, cache_salt="alone"), pair.prefill.prefill(prompt)
    time.sleep(2)  # nothing tells when the source has its checksums
    pair.prefill.damage_cache()
    assert pair.decode.tokens(prompt, params) == wanted
    assert pair.decode.num_failures("corrupt") == 1


def test_a_killed_prefill_server_leaks_nothing(pair):
    prompt = new_prompt("killed")
    wanted, params = pair.decode.tokens(prompt, cache_salt="alone"), pair.prefill.prefill(prompt)
    pair.prefill.signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as client:
        answer = client.submit(pair.decode.tokens, prompt, params)
        eventually(pair.decode.holds_blocks)
        pair.prefill.kill()
        assert answer.result() == wanted
    assert pair.decode.num_failures("peer_lost") == 1
    eventually(lambda: not pair.decode.holds_blocks())
