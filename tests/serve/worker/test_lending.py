"""What a router asks of a worker beside completions: tokens, events and loans."""

import base64
from array import array

import pytest

from tests.serve.worker.harness import CHAT, GREEDY, prompt_of, running
from tests.tiny_models import MAX_LENGTH, reference_tokens


@pytest.fixture(scope="module")
def lender(llama):
    with running(llama) as worker:
        yield worker


@pytest.fixture(scope="module")
def borrower(llama):
    with running(llama) as worker:
        yield worker


def packed(tokens):
    return base64.b64encode(array("I", tokens)).decode()


def lent(lender, prompt):
    lender.tokens(GREEDY | {"prompt": prompt[:100]})
    prefix = lender.admin("/cache/lend", packed_prompt=packed(prompt)).json()
    assert prefix["num_tokens"] == 100
    return prefix


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_tokenize_gives_the_tokens_that_a_request_is_served_with(lender):
    reply = lender.post({"prompt": "hi", "return_token_strs": True}, "/tokenize").json()
    assert reply == {
        "count": 2,
        "max_model_len": MAX_LENGTH,
        "tokens": [104, 105],
        "token_strs": ["h", "i"],
    }
    chat = {"messages": [{"role": "user", "content": "é"}], "add_generation_prompt": False}
    tokens = lender.post(chat, "/tokenize").json()["tokens"]
    assert tokens == lender.post(GREEDY | chat, CHAT).json()["choices"][0]["prompt_token_ids"]
    assert lender.post({"tokens": tokens}, "/detokenize").json() == {"prompt": "<|user|>é<|end|>"}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/detokenize", {"tokens": [100_000]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [1] * 5000}, "tokens"),
    ],
)
def test_the_tokenizer_routes_name_a_bad_field(lender, path, body, param):
    reply = lender.post(body, path)
    assert (reply.is_client_error, reply.json()["error"]["param"]) == (True, param)


def test_packed_tokens_stand_in_for_the_text(lender, llama):
    prompt = prompt_of(30)
    body = GREEDY | {"prompt": "unread", "kv_transfer_params": {"packed_prompt": packed(prompt)}}
    assert lender.tokens(body) == reference_tokens(llama, prompt, 8)
    for bad in ("", "AAA=", packed([100_000])):
        assert lender.post(body | {"kv_transfer_params": {"packed_prompt": bad}}).status_code == 400


def test_only_holders_of_the_key_can_watch_or_borrow(lender):
    for path in ("/cache/watch", "/cache/lend"):
        assert lender.post({"packed_prompt": packed([1, 2])}, path).status_code == 401


def test_a_lent_prefix_counts_as_cached_and_a_spent_one_is_computed(lender, borrower, llama):
    prompt = prompt_of(120, 1)
    body = GREEDY | {"prompt": prompt, "kv_transfer_params": {"prefix": lent(lender, prompt)}}
    for expected in (100, 0):
        reply = borrower.post(body)
        assert reply.json()["choices"][0]["token_ids"] == reference_tokens(llama, prompt, 8)
        assert cached_tokens(reply) == expected
        lender.wait_until_clean()
        borrower.admin("/cache/clear")


@pytest.mark.parametrize("fault", [{"n": 0}, {"max_tokens": 10**6}, {"prompt": [1, 2]}])
@pytest.mark.parametrize("is_prefill", [False, True])
def test_a_refused_request_gives_its_loan_back(lender, borrower, fault, is_prefill):
    prompt = prompt_of(120, 2)
    params = {"prefix": lent(lender, prompt), "do_remote_decode": is_prefill}
    body = GREEDY | {"prompt": prompt, "kv_transfer_params": params}
    assert borrower.post(body | fault).status_code == 400
    lender.wait_until_clean()


def test_what_prefill_computed_in_vain_does_not_count_as_cached(lender, borrower):
    body = GREEDY | {"prompt": prompt_of(120, 3)}
    borrower.tokens(body)
    handed = lender.prefill(body)
    lender.admin("/handoffs/decline", ticket=handed["kv_transfer_params"]["ticket"])
    lender.wait_until_clean()
    assert cached_tokens(borrower.post(handed)) == 0
