"""A real vLLM server writes to a store and is stopped. Another, which is new, goes on from there.

Both have vLLM's default policy, under which a failed load would fail its request.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.integrations.vllm.models import DTYPES, SIZED, flags_for, save_model
from tests.integrations.vllm.servers import ON_GPU, Server, needs_vllm, on_the_cpu
from tests.remote import eventually

pytestmark = needs_vllm

KINDS = ("plain", "mixed windows", "mamba-2", "convolution", "eagle", "lora")
KINDS += ("latent",) * ON_GPU  # vLLM's plain MLA for the CPU cannot prefill after a prefix
LENGTH, ANSWER = 1030, 20
NEW_TOKENS = [7, 8]


def new_prompt(seed):
    return random.Random(seed).choices(range(256), k=LENGTH)


def start(stack, folder, kind):
    model, store = save_model(folder, kind), folder / "store"
    # Servers that start together on one card cannot size their caches by its free memory.
    flags = [*(SIZED if kind == "plain" else flags_for(kind, model)), "--shutdown-timeout", "30"]
    options = {"role": "kv_both", "dtype": DTYPES[kind], "store": str(store)}
    options |= {"store_size": "1GiB", "store_timeout_s": 30}
    first, second = (
        stack.enter_context(Server.vllm(folder / name, model, *flags, core=core, **options))
        for core, name in enumerate(("first", "second"))
    )
    return SimpleNamespace(kind=kind, store=store, first=first, server=second)


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """On a GPU, the servers of all the selected tests start at once."""
    tests = [each for each in request.session.items if "restarted" in each.fixturenames]
    kinds = {test.callspec.params["restarted"] for test in tests} if ON_GPU else ()
    with ExitStack() as stack:
        yield {kind: start(stack, tmp_path_factory.mktemp("store"), kind) for kind in kinds}


@pytest.fixture(scope="module", params=KINDS)
def restarted(request, started, tmp_path_factory):
    with ExitStack() as stack:
        kind = request.param
        run = started.get(kind) or start(stack, tmp_path_factory.mktemp("store"), kind)
        first, _ = run.first.ready(), run.server.ready()
        run.answers = {
            name: first.tokens(new_prompt(name), cache_salt="alone", max_tokens=ANSWER + 8)
            for name in ("exact", "stopped", "damaged")
        }
        stop = run.answers["stopped"][ANSWER]
        run.stopped = first.tokens(new_prompt("stopped"), max_tokens=99, stop_token_ids=[stop])
        for name in ("edited", "damaged", "exact"):
            first.tokens(new_prompt(name), max_tokens=ANSWER)
        first.stop()  # while the last save may be under way
        yield run


def num_computed(server):
    return server.metric("prompt_tokens_by_source_total", source="local_compute")


def best_logprobs(server, prompt, **fields):
    fields |= {"max_tokens": 1, "logprobs": 5, "return_tokens_as_token_ids": True}
    reply = server.post(prompt, **fields).raise_for_status().json()
    return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())


def check_and_count_computed(run, prompt):
    """The two runs cut the prompt into other steps, so they round differently.

    On the CPU, vLLM's own convolutions differ that much between prefill and decode.
    """
    server, is_rough = run.server, ON_GPU or run.kind == "convolution"
    before = num_computed(server)
    loaded = best_logprobs(server, prompt)
    computed = num_computed(server) - before
    wanted = best_logprobs(server, prompt, cache_salt="computed")
    assert loaded == pytest.approx(wanted, abs=0.1 if is_rough else 1e-3)
    return computed


def test_a_conversation_survives_a_restart_without_being_computed_again(restarted):
    server, answer = restarted.server, restarted.answers["exact"]
    assert server.tokens(new_prompt("exact") + answer[:ANSWER]) == answer[ANSWER:]
    assert num_computed(server) == 1
    assert server.metric("kvferry_store_hit_tokens_total") == LENGTH + ANSWER - 1
    eventually(lambda: not server.holds_blocks())


def test_a_turn_that_ended_at_a_stop_token_goes_on_with_new_tokens(restarted):
    """Under asynchronous scheduling, one more step had begun by the time that it ended."""
    prompt = new_prompt("stopped") + restarted.stopped + NEW_TOKENS
    assert check_and_count_computed(restarted, prompt) <= len(NEW_TOKENS) + 1


def test_a_turn_that_leaves_out_the_answer_still_loads_the_prompt(restarted):
    computed = check_and_count_computed(restarted, new_prompt("edited") + NEW_TOKENS)
    if restarted.kind == "mamba-2" and not ON_GPU:  # with no prefix cache, vLLM keeps no snapshot
        assert computed == LENGTH + len(NEW_TOKENS)
    elif restarted.kind in ("mamba-2", "convolution"):
        assert computed < LENGTH / 2
    else:
        assert computed <= len(NEW_TOKENS) + 1


def test_another_salt_is_a_counted_miss(restarted):
    server = restarted.server
    computed, misses = num_computed(server), server.metric("kvferry_store_misses_total")
    server.tokens(new_prompt("exact"), cache_salt="another")
    assert num_computed(server) == computed + LENGTH
    assert server.metric("kvferry_store_misses_total", cause="absent") == misses + 1


def test_a_damaged_object_is_a_counted_miss_and_the_tokens_are_right(restarted):
    server, answer = restarted.server, restarted.answers["damaged"]
    eventually(lambda: not server.holds_blocks())
    for file in restarted.store.rglob("*-chunk-*"):
        if 256 < int(file.name.split("-")[2]) <= 768:
            data = file.read_bytes()
            file.write_bytes(data[:-4096] + b"\xff" * 4092 + data[-4:])  # which reads as NaN
    prompt = new_prompt("damaged") + answer[:ANSWER]
    before = num_computed(server)
    tokens = server.tokens(prompt)
    computed = num_computed(server) - before
    assert server.metric("kvferry_store_misses_total", cause="damaged") == 1
    if restarted.kind in ("plain", "lora", "latent"):  # the chunk before the damage is kept
        assert computed == len(prompt) - 256
    if ON_GPU and computed < len(prompt):  # a shorter prefill rounds differently there
        check_and_count_computed(restarted, prompt)
    else:
        assert tokens == server.tokens(prompt, cache_salt="computed")
    eventually(lambda: not server.holds_blocks())


@on_the_cpu
def test_a_crowd_that_overfills_the_cache_gets_the_right_tokens_and_leaks_no_block(tmp_path):
    flags = "--num-gpu-blocks-override", "40", "--max-num-batched-tokens", "256"
    model, prompts = save_model(tmp_path, "mixed windows"), [new_prompt(n)[:500] for n in range(8)]
    options = {"role": "kv_both", "store": str(tmp_path / "store"), "store_timeout_s": 30}
    with Server.vllm(tmp_path / "log", model, *flags, **options) as server:
        server.ready()
        wanted = [server.tokens(prompt, cache_salt="alone", max_tokens=24) for prompt in prompts]
        with ThreadPoolExecutor(8) as clients:
            for _ in range(3):
                answers = clients.map(lambda each: server.tokens(each, max_tokens=24), prompts)
                assert list(answers) == wanted
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("kvferry_store_hits_total") > 0
        eventually(lambda: not server.holds_blocks())
