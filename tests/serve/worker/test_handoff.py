"""Requests through a prefill and a decode worker: the right KV, and only the KV that is missing."""

import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvferry.serve.api.limits import MAX_LABEL_CHARS
from tests.serve.worker.harness import CHAT, GREEDY, events_of, prompt_of, running
from tests.tiny_models import WINDOW, reference_logits, reference_tokens

STRICT = {"on_handoff_failure": "fail"}
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, dim, float32
BOTH_ORDERS = pytest.mark.parametrize("generation_first", [False, True])


@pytest.fixture(scope="module")
def workers(llama):
    with (
        running(llama, "prefill", max_batch_tokens=24) as prefill,
        running(llama, "decode", **STRICT) as decode,
    ):
        yield prefill, decode


@pytest.fixture
def pair(workers):
    """With empty caches. Both must end clean, long before a lease could expire."""
    for worker in workers:
        worker.admin("/cache/clear")
    yield workers
    for worker in workers:
        worker.wait_until_clean()


def check(model, prefill, decode, prompt, max_tokens=8, **params):
    """Compare tokens and logprobs with transformers'. Returns the bytes moved, and the usage."""
    before = decode.status.handoffs
    body = GREEDY | {"prompt": prompt, "max_tokens": max_tokens, "logprobs": 0}
    reply = decode.post(prefill.prefill(body, **params)).json()
    [choice] = reply["choices"]
    rows = reference_logits(model, prompt + choice["token_ids"][:-1])[-max_tokens:].log_softmax(-1)
    best = rows.max(-1)
    assert choice["token_ids"] == best.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)
    after = decode.status.handoffs
    assert (after.completed, after.recomputed) == (before.completed + 1, before.recomputed)
    return after.bytes - before.bytes, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@BOTH_ORDERS
@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_the_whole_prompt_travels(llama, device, transport, generation_first):
    options = {"device": str(device), "transport": transport, "max_batch_tokens": 32}
    with (
        running(llama, "prefill", **options) as prefill,
        running(llama, "decode", **STRICT, **options) as decode,
    ):
        moved = check(llama, prefill, decode, prompt_of(100), generation_first=generation_first)
        assert moved == (100 * TOKEN_BYTES, 0)
        assert decode.status.transport == prefill.status.transport == transport


@BOTH_ORDERS
def test_only_what_decode_lacks_travels_and_a_full_hit_frees_prefill(llama, pair, generation_first):
    prompt = prompt_of(64)
    for tokens, missing, cached in (
        (prompt, 64, 0),
        (prompt, 0, 63),
        (prompt[:32] + prompt_of(32, seed=1), 32, 32),
    ):
        moved = check(llama, *pair, tokens, generation_first=generation_first)
        assert moved == (missing * TOKEN_BYTES, cached)
        pair[0].wait_until_clean()


def test_cached_tokens_counts_the_prefill_workers_hit(llama, pair):
    check(llama, *pair, prompt_of(40))
    pair[1].admin("/cache/clear")
    assert check(llama, *pair, prompt_of(40)) == (40 * TOKEN_BYTES, 39)


def test_the_first_token_and_its_logprob_come_once_streamed_or_not(llama, pair):
    prefill, decode = pair
    body = GREEDY | {"prompt": prompt_of(20), "logprobs": 2}
    stream = events_of(decode.post(prefill.prefill(body) | {"stream": True}))
    chunks = [chunk["choices"][0] for chunk in stream]
    [whole] = decode.post(prefill.prefill(body)).json()["choices"]
    tokens = reference_tokens(llama, prompt_of(20), 8)
    rows = reference_logits(llama, prompt_of(20) + tokens[:-1])[-8:].log_softmax(-1)
    for choices in (chunks, [whole]):
        assert [token for each in choices for token in each["token_ids"]] == tokens
        logprobs = [value for each in choices for value in each["logprobs"]["token_logprobs"]]
        assert logprobs == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": prompt_of(17), "n": 4}),
        ("/v1/completions", {"prompt": "Hello", "min_tokens": 3, "frequency_penalty": 1}),
        (CHAT, {"messages": [{"role": "user", "content": "Hello"}], "n": 2, "top_k": 9}),
    ],
)
def test_a_seeded_reply_is_the_same_with_and_without_a_hand_off(pair, path, fields):
    prefill, decode = pair
    body = {"seed": 5, "max_tokens": 20, "return_token_ids": True} | fields
    completed = decode.status.handoffs.completed
    split = decode.post(prefill.prefill(body, path), path).json()
    assert decode.status.handoffs.completed == completed + 1
    alone = prefill.post(body | {"cache_salt": "apart"}, path).json()
    assert (split["choices"], split["usage"]) == (alone["choices"], alone["usage"])
    assert len({tuple(each["token_ids"]) for each in split["choices"]}) == fields.get("n", 1)


@pytest.mark.parametrize("prompts", [[[7]], [prompt_of(17, seed) for seed in range(3)]])
def test_one_token_or_a_list_of_prompts_gets_no_ticket_and_is_served(llama, pair, prompts):
    prefill, decode = pair
    request = prefill.prefill(GREEDY | {"prompt": prompts})
    assert request["kv_transfer_params"]["ticket"] is None
    choices = decode.post(request).json()["choices"]
    assert [each["token_ids"] for each in choices] == [
        reference_tokens(llama, prompt, 8) for prompt in prompts
    ]


def test_the_request_that_vllms_proxy_sends_to_prefill_is_understood(llama, pair):
    prefill, decode = pair
    body = GREEDY | {"prompt": prompt_of(20), "min_tokens": 4, "stream_options": None}
    nulls = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_port"])
    sent = prefill.prefill(body | {"max_tokens": 1}, do_remote_prefill=False, **nulls)
    assert decode.tokens(sent | body) == reference_tokens(llama, prompt_of(20), 8)


@pytest.mark.parametrize("by", ["ticket", "label"])
def test_a_router_can_decline_a_hand_off(pair, by):
    prefill, decode = pair
    request = prefill.prefill(GREEDY | {"prompt": prompt_of(20)}, label=f"by {by}")
    assert prefill.status.handoffs.open == 1
    name = request["kv_transfer_params"].get(by, f"by {by}")
    assert prefill.admin("/handoffs/decline", **{by: name}).status_code == 200
    prefill.wait_until_clean()
    assert decode.post(request).json()["error"]["code"] == "handoff_failed"


@pytest.mark.parametrize("generation_first", [False, True])
def test_a_decline_that_overtakes_its_request_still_frees_the_pages(pair, generation_first):
    prefill, decode = pair
    label = f"overtaken {generation_first}"
    assert prefill.admin("/handoffs/decline", label=label).status_code == 200
    body = GREEDY | {"prompt": prompt_of(20)}
    request = prefill.prefill(body, label=label, generation_first=generation_first)
    prefill.wait_until_clean()
    assert prefill.admin("/handoffs/wait", label=label).status_code == 200
    assert decode.post(request).json()["error"]["code"] == "handoff_failed"


def test_a_declined_label_has_the_limit_of_a_requests_label(pair):
    prefill, _ = pair
    assert prefill.admin("/handoffs/decline", label="x" * MAX_LABEL_CHARS).status_code == 200
    reply = prefill.admin("/handoffs/decline", label="x" * (MAX_LABEL_CHARS + 1))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "label")


def test_workers_meet_on_request_and_export_hand_off_metrics(llama, pair):
    prefill, decode = pair
    assert decode.admin("/peers/meet", endpoint=prefill.status.endpoint).json()["transport"]
    assert decode.admin("/peers/meet", endpoint="nonsense").status_code == 400
    check(llama, *pair, prompt_of(20))
    families = text_string_to_metric_families(decode.get("/metrics").text)
    [moved] = next(each for each in families if each.name == "kvferry_handoff_bytes").samples
    assert moved.labels == {"direction": "received", "transport": "local"}
    assert moved.value == decode.status.handoffs.bytes


@pytest.mark.parametrize(("theirs", "ours"), [(16, 32), (32, 16), (16, 24)])
def test_unequal_page_sizes_give_the_right_kv(llama, theirs, ours):
    with (
        running(llama, "prefill", tokens_per_page=theirs) as prefill,
        running(llama, "decode", tokens_per_page=ours, **STRICT) as decode,
    ):
        for length in (15, 33, 97):
            assert check(llama, prefill, decode, prompt_of(length))[0] == length * TOKEN_BYTES


def test_only_the_window_travels_for_windowed_layers(gemma):
    layer_bytes, page = TOKEN_BYTES // 2, 8
    options = {"tokens_per_page": page, "reuse": "off"}
    with (
        running(gemma, "prefill", max_batch_tokens=7, max_batch_size=1, **options) as prefill,
        running(gemma, "decode", **STRICT, **options) as decode,
    ):
        for length in range(WINDOW - 1, WINDOW + 2 * page + 1):
            order = {"generation_first": bool(length % 2)}
            moved, _ = check(gemma, prefill, decode, prompt_of(length), WINDOW + 2, **order)
            assert moved == (length + 2 * min(length, WINDOW - 1)) * layer_bytes


def refusal(prefill, decode):
    """What meeting says, after a check that a hand-off all the same disturbs no cached page."""
    body = GREEDY | {"prompt": prompt_of(40)}
    expected = decode.tokens(body)
    reply = decode.post(prefill.prefill(GREEDY | {"prompt": prompt_of(40, seed=1)}))
    assert (reply.status_code, decode.status.handoffs.failures) == (502, {"mismatch": 1})
    assert decode.tokens(body) == expected
    meeting = decode.admin("/peers/meet", endpoint=prefill.status.endpoint)
    assert meeting.status_code == 409
    return meeting.json()["error"]["message"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_another_dtype_is_refused_by_name(llama, dtype):
    with (
        running(llama, "prefill", dtype=dtype) as prefill,
        running(llama, "decode", dtype="float16", **STRICT) as decode,
    ):
        assert "dtype" in refusal(prefill, decode)


def test_a_model_is_known_by_its_weights_and_not_by_its_path(llama, pair, tmp_path):
    from safetensors.torch import load_file, save_file

    copy = shutil.copytree(llama, tmp_path / "copy")
    with running(str(copy), "decode", **STRICT) as decode:
        check(llama, pair[0], decode, prompt_of(20))

    weights = {name: each.clone() for name, each in load_file(copy / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][37, 11] += 0.01
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    with running(str(copy), "decode", served_model_name=llama, **STRICT) as decode:
        assert "model_id" in refusal(pair[0], decode)


def test_a_prefill_worker_does_not_echo_prompts_that_it_has_not_checked(llama):
    with running(llama) as worker:
        request = worker.prefill({"prompt": [[-1], [2]], "echo": True})
        assert worker.post(request).json()["error"]["param"] == "prompt"


def test_peers_are_given_the_advertised_host(llama):
    with (
        running(llama, "prefill", transport="tcp", advertised_host="localhost") as prefill,
        running(llama, "decode", on_handoff_failure="fail") as decode,
    ):
        assert prefill.status.url == prefill.url.replace("127.0.0.1", "localhost")
        assert "localhost" in prefill.status.endpoint
        decode.tokens(prefill.prefill(GREEDY | {"prompt": prompt_of(40)}))
        assert decode.status.handoffs.tokens == 40
