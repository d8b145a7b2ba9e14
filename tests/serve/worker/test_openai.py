"""The API, as the official client sees it."""

import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serve.worker.harness import CHAT, GREEDY, prompt_of, running, wait_until
from tests.tiny_models import EOS, MAX_LENGTH, reference_logits, reference_tokens, save_tiny_model
from tests.tiny_tokenizers import save_tokenizer_of_kind

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions

MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT_PROMPT = [258, *b"Hello", EOS, 259]
# Keeps a random model to lower-case letters, so that tests can reason about its text.
LETTERS = {str(token): 100 for token in b"abcdefghijklmnopqrstuvwxyz"}


@pytest.fixture(scope="module")
def worker(llama):
    with running(llama, served_model_name="tiny") as worker:
        yield worker


@pytest.fixture(scope="module")
def client(worker):
    with openai.OpenAI(base_url=worker.url + "/v1", api_key="unused", max_retries=0) as client:
        yield client


def complete(client, prompt="Hello", extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 8} | fields
    extra = {"return_token_ids": True, "ignore_eos": True} | (extra or {})
    return client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **fields)


def test_the_model_is_listed_under_its_served_name(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", MAX_LENGTH)
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        client.completions.create(model="other", prompt="a")


def test_a_completion_has_transformers_tokens_and_their_text(client, llama):
    reply = complete(client, max_tokens=20, logit_bias=None, stop=None, user="someone")
    [choice], expected = reply.choices, reference_tokens(llama, b"Hello", 20)
    assert (reply.object, choice.finish_reason) == ("text_completion", "length")
    assert choice.token_ids == expected
    assert choice.text == bytes(token for token in expected if token < 256).decode(errors="replace")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 25)


def test_chat_applies_the_template_and_streams_what_it_would_answer(client, llama):
    fields = {"model": "tiny", "max_completion_tokens": 9, "extra_body": GREEDY}
    whole = client.chat.completions.create(messages=MESSAGES, **fields)
    assert whole.object == "chat.completion"
    assert whole.choices[0].token_ids == reference_tokens(llama, CHAT_PROMPT, 9)

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, last = client.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **fields
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert choices[0].delta.role == "assistant"
    assert "".join(each.delta.content for each in choices) == whole.choices[0].message.content
    assert [each.finish_reason for each in choices] == [None] * 8 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 9)


def test_choices_are_ordered_by_prompt_and_then_by_seed(client):
    prompts, fields = [prompt_of(17), prompt_of(5)], {"temperature": 1}
    reply = complete(client, prompts, n=3, seed=7, **fields)
    assert [choice.index for choice in reply.choices] == list(range(6))
    alone = [complete(client, p, seed=7 + i, **fields) for p in prompts for i in range(3)]
    assert [each.token_ids for each in reply.choices] == [r.choices[0].token_ids for r in alone]
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (22, 48)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_ends_the_text_and_the_work(client, worker, stream):
    text = complete(client, max_tokens=30, logit_bias=LETTERS).choices[0].text
    stop = text[10:14]
    reply = complete(client, max_tokens=2000, logit_bias=LETTERS, stop=[stop, "#"], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert sum(len(choice.token_ids) for choice in choices) == text.index(stop) + 4
    assert choices[-1].finish_reason == "stop"
    worker.wait_until_clean()


def test_min_tokens_holds_off_the_end_of_text_and_stop_strings(client):
    def tokens(min_tokens, bias, **fields):
        extra = {"ignore_eos": False, "min_tokens": min_tokens}
        [choice] = complete(client, extra=extra, logit_bias={str(bias): 100}, **fields).choices
        assert choice.finish_reason == "stop"
        return choice.token_ids

    assert tokens(0, EOS) == [EOS]
    assert tokens(5, EOS).index(EOS) == 5
    assert tokens(5, ord("a"), stop="a") == list(b"aaaaa")


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 2}]
)
def test_penalties_discourage_repetition(client, penalty):
    def distinct(extra):
        reply = complete(client, max_tokens=40, logit_bias=LETTERS, extra=extra)
        return len(set(reply.choices[0].token_ids))

    assert distinct(penalty) > distinct({})


def test_a_stream_never_splits_a_character(client):
    bias = {str(token): 100 for token in "é".encode()}
    fields = {"max_tokens": 40, "logit_bias": bias, "temperature": 2, "seed": 1}
    choices = [chunk.choices[0] for chunk in complete(client, stream=True, **fields)]
    text = "".join(choice.text for choice in choices)
    assert "é" in text
    assert text == bytes(choice.token_ids[0] for choice in choices).decode(errors="replace")


def test_logprobs_are_the_models_own(client, llama):
    reply = client.chat.completions.create(
        model="tiny", messages=MESSAGES, logprobs=True, top_logprobs=3, extra_body=GREEDY
    )
    [choice] = reply.choices
    rows = reference_logits(llama, CHAT_PROMPT + choice.token_ids[:-1])[-8:].log_softmax(-1)
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        top = [each.logprob for each in entry.top_logprobs]
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert token > 255 or entry.bytes == [token]


def test_echo_puts_the_prompt_first(client):
    plain, echoed = (complete(client, echo=echo).choices[0].text for echo in (False, True))
    assert echoed == "Hello" + plain


def test_cached_tokens_are_scoped_by_the_salt(client):
    def cached(salt):
        reply = complete(client, prompt_of(50), extra={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "a", "b")] == [0, 49, 0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 3}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"min_p": 1.1}, "min_p"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [9999]}, "allowed_token_ids"),
        ({"bad_words": [""]}, "bad_words"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"n": 129}, "n"),
        ({"n": 128, "prompt": ["a"] * 17}, "prompt"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": MAX_LENGTH}, "max_tokens"),
        ({"min_tokens": 9}, "min_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
        ({"cache_priorities": [{"level": 101}]}, "cache_priorities"),
        ({"cache_priorities": [{"start": 4, "end": 2, "level": 1}]}, "cache_priorities"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [-1], "echo": True, "logprobs": 1}, "prompt"),
        ({"prompt": [[1], [2**40]]}, "prompt"),
        ({"prompt": "a" * 10**7}, "prompt"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_gets_a_400_that_names_it(client, worker, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, extra=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    worker.wait_until_clean()


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tools": [{"type": "function", "function": {"name": 'a"b'}}]},
        {"tools": [{"type": "function", "function": {"name": "f"}}] * 2},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "structural_tag"}},
        {"reasoning_effort": "high"},
        {"documents": [{"text": "a"}]},
        {"echo": True},
        {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]},
        {
            "messages": [
                {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
            ]
        },
        {"top_logprobs": 2},
        {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
)
def test_a_bad_chat_field_gets_a_400_that_names_it(worker, fields):
    reply = worker.post({"messages": MESSAGES} | fields, CHAT)
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, list(fields))


def test_fields_that_change_nothing_are_accepted(worker):
    harmless = {"tools": [], "response_format": {"type": "text"}, "store": True, "whatever": {}}
    assert worker.post({"messages": MESSAGES} | GREEDY | harmless, CHAT).status_code == 200


def test_null_is_the_default_when_tokenizing_too(worker):
    assert worker.post({"prompt": "a", "messages": None}, "/tokenize").json()["tokens"] == [97]


def test_chat_without_max_tokens_runs_to_the_length_limit(worker):
    messages = [{"role": "user", "content": "a" * (MAX_LENGTH - 10)}]
    reply = worker.post({"messages": messages, "ignore_eos": True}, CHAT).json()
    assert reply["usage"]["total_tokens"] == MAX_LENGTH


def test_a_disconnect_stops_the_work(worker):
    steps, closed = [], threading.Event()

    def hold_after_the_first(step):
        steps.append(step)
        wait_until(lambda: len(steps) == 1 or closed.is_set())

    with worker.before_each_step(hold_after_the_first):
        with worker.stream(GREEDY | {"prompt": "a", "max_tokens": 2000}) as reply:
            next(reply.iter_lines())
        closed.set()
        worker.wait_until_clean()
    assert len(steps) < 2000


def test_metrics_count_tokens_and_carry_the_names_that_llm_d_routes_on(client, worker):
    def scrape():
        families = text_string_to_metric_families(worker.get("/metrics").text)
        return {sample.name: sample for family in families for sample in family.samples}

    before = scrape()
    complete(client, prompt_of(40), n=2, extra={"cache_salt": "private"})
    after = scrape()
    for name, increase in {
        "kvferry_generated_tokens_total": 16,
        "kvferry_cache_queried_tokens_total": 40,
        "kvferry_time_to_first_token_seconds_count": 2,
        "kvferry_inter_token_latency_seconds_count": 14,
    }.items():
        assert after[name].value - before[name].value == increase
    for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"):
        assert after[f"vllm:{name}"][1:3] == ({"model_name": "tiny"}, 0)
    assert after["vllm:cache_config_info"].labels == {"block_size": "16", "num_gpu_blocks": "256"}
    assert "private" not in str(after)


def test_a_reply_names_its_stop_its_request_and_its_tokens_as_vllms_does(worker):
    body = {"prompt": "a", "logit_bias": {"98": 100}, "logprobs": 1}
    fields = {"stop": "bb", "request_id": "mine", "return_tokens_as_token_ids": True}
    reply = worker.post(body | fields).json()
    [choice] = reply["choices"]
    assert (reply["id"], choice["stop_reason"]) == ("cmpl-mine", "bb")
    assert choice["logprobs"]["tokens"] == ["token_id:98"] * 2
    assert worker.post(body | {"stop_token_ids": [98]}).json()["choices"][0]["stop_reason"] == 98


def test_a_stop_string_that_is_a_byte_token_stops_at_once(tmp_path):
    model = save_tiny_model(tmp_path)
    save_tokenizer_of_kind(tmp_path, "byte-fallback")
    with running(model) as worker:
        body = {"prompt": "a", "allowed_token_ids": [3 + ord("\n")], "stop": "\n"}
        reply = worker.post(body).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 1)
