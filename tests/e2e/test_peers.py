"""No token is computed twice while any worker holds it, and the counts say so."""

import signal
from collections import Counter

import pytest

from tests.e2e.servers import at_once, eventually, greedy
from tests.tiny_models import reference_logits, save_tiny_model

ALWAYS_PREFILL = ("--local-prefill-tokens", 0)
LOCAL = 'kvferry_router_prompts_total{prefill="local"}'
ANSWER_TOKENS = 40


@pytest.fixture(scope="module")
def fleet(shared_servers):
    return [[shared_servers.worker(role) for _ in "ab"] for role in ("prefill", "decode")]


def watching(router):
    def knowledge():
        return {worker.cache_knowledge for worker in router.workers()}

    eventually(lambda: knowledge() == {"events"}, what=knowledge)
    return router.wait_ready()


def origins(router):
    return sum((Counter(worker.prompt_tokens) for worker in router.workers()), Counter())


def ask(router, model, prompt, **fields):
    """Check that the answer is transformers'. Returns it, and the usage's cached tokens."""
    reply = router.post(greedy(prompt, ANSWER_TOKENS, **fields)).json()
    answer = reply["choices"][0]["token_ids"]
    logits = reference_logits(model, prompt + answer[:-1])[-ANSWER_TOKENS:]
    assert answer == logits.argmax(1).tolist()
    return answer, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def converse(router, model, new_prompt):
    """Three conversations at once, with short and long turns. Returns computed over new tokens."""
    conversations = [[new_prompt(count) for count in (90, 30, 300, 45, 24)] for _ in range(3)]

    def uncached_tokens(turns):
        prompt, total = [], 0
        for turn in turns:
            answer, cached = ask(router, model, prompt := prompt + turn)
            total, prompt = total + len(prompt) - cached, prompt + answer
        return total

    before = origins(router)
    reported = sum(at_once(uncached_tokens, conversations))
    router.wait_clean()
    computed = (origins(router) - before)["computed"]
    assert computed == reported
    return computed / sum(len(turn) for turns in conversations for turn in turns)


@pytest.mark.parametrize(
    ("policy", "flags"),
    [
        ("round-robin", ()),
        ("least-loaded", ("--handoff-order", "generation-first")),
        ("kv-aware", ()),
        ("round-robin", ALWAYS_PREFILL),
    ],
)
def test_conversations_compute_only_what_is_new(
    servers, fleet, tiny_model, new_prompt, policy, flags
):
    router = watching(servers.router(*fleet, "--policy", policy, *flags))
    assert converse(router, tiny_model, new_prompt) <= 1.1
    assert router.metric(LOCAL) == (0 if flags == ALWAYS_PREFILL else 9)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3_text"])
def test_conversations_resume_from_state_and_windows(servers, tmp_path, new_prompt, kind):
    model = save_tiny_model(tmp_path / "model", kind)
    prefill, decode = (servers.worker(role, model=model) for role in ("prefill", "decode"))
    router = watching(servers.router([prefill], [decode]))
    assert converse(router, model, new_prompt) <= 1.1
    assert router.metric(LOCAL) == 9
    assert prefill.status().prompt_tokens["peer"] > 0


def test_a_fresh_prompt_goes_through_prefill_however_short(servers, fleet, new_prompt):
    router, opening = watching(servers.router(*fleet)), new_prompt(40)
    for length in (2, 5, 9):
        router.tokens(opening + new_prompt(length))
    assert router.metric(LOCAL) == 0


def test_a_new_router_knows_what_the_workers_hold_already(servers, fleet, tiny_model, new_prompt):
    first, holder = new_prompt(200), fleet[1][1]
    prompt = first + holder.tokens(first, cache_salt="mine") + new_prompt(10)
    router = watching(servers.router(*fleet, "--policy", "round-robin"))
    before = origins(router)
    assert ask(router, tiny_model, prompt, cache_salt="mine")[1] == 207
    assert origins(router) - before == {"device": 207, "computed": 11}
    assert ask(router, tiny_model, prompt, cache_salt="another")[1] == 0
    assert router.metric(LOCAL) == 1


def test_a_holder_without_room_lends_to_decode_and_a_missed_loan_goes_to_prefill(
    servers, fleet, tiny_model, new_prompt
):
    holder = servers.worker("decode", "--max-model-len", 210)
    prompts = [new_prompt(192) for _ in "ab"]
    for prompt in prompts:
        holder.tokens(prompt, 1)
    router = watching(servers.router(fleet[0], [holder, fleet[1][0]]))
    before = origins(router)
    assert ask(router, tiny_model, prompts[0] + new_prompt(10))[1] == 192
    assert origins(router) - before == {"peer": 192, "computed": 10}
    holder.signal(signal.SIGSTOP)
    assert ask(router, tiny_model, prompts[1] + new_prompt(10))[1] == 0
    holder.signal(signal.SIGCONT)
    assert router.metric(LOCAL) == 1
    router.wait_clean()


def test_a_cleared_cache_is_not_counted_on(servers, fleet, new_prompt):
    router, prompt = watching(servers.router(*fleet)), new_prompt(200)
    prompt += router.tokens(prompt)
    for worker in fleet[1]:
        worker.admin("/cache/clear", {})
    router.tokens(prompt + new_prompt(10))
    assert router.metric(LOCAL) == 0


def test_colocated_workers_lend_from_the_host_tier_and_outlive_a_silent_lender(
    servers, tiny_model, new_prompt
):
    flags = ("--cache-tokens", 512, "--host-cache-size", "8MiB", "--lease-s", 600)
    lender, borrower = (servers.worker("both", *flags) for _ in "ab")
    prompts = [new_prompt(320) for _ in range(4)]
    for prompt in prompts:
        lender.tokens(prompt)
    router = watching(servers.router([], [borrower, lender], "--policy", "round-robin"))
    assert ask(router, tiny_model, prompts[0] + new_prompt(10))[1] == 320
    assert +Counter(borrower.status().prompt_tokens) == {"peer": 320, "computed": 10}
    assert borrower.metric('kvferry_prompt_tokens_by_origin_total{origin="peer"}') == 320

    router.tokens([1, 2])  # This was the lender's turn.
    lender.signal(signal.SIGSTOP)
    assert ask(router, tiny_model, prompts[1] + new_prompt(10))[1] == 0
    lender.signal(signal.SIGCONT)
    eventually(lambda: lender.status().handoffs.failed == 1)  # The late ticket is declined.
    router.wait_clean()


def test_a_conversation_is_tokenized_for_routing_and_answered_as_by_one_worker(servers, fleet):
    router, direct = watching(servers.router(*fleet)), fleet[1][0]
    messages = [{"role": "user", "content": "What is under the boat? " * 5}]
    for number in range(2):
        body = {"messages": messages, "logit_bias": {97: 100}} | greedy(None, 40)
        reply = router.post(body, "/v1/chat/completions").json()
        assert router.metric(LOCAL) == number
        alone = direct.post(body | {"cache_salt": "alone"}, "/v1/chat/completions").json()
        assert reply["choices"] == alone["choices"]
        tokens = router.post({"messages": messages}, "/tokenize").json()["tokens"]
        assert tokens == reply["choices"][0]["prompt_token_ids"]
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    assert router.post({"tokens": [104, 105]}, "/detokenize").json() == {"prompt": "hi"}
