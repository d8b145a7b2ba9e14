"""Tools, reasoning, structured output and scoring with the official client, on real processes.

The model is random. A test that needs it to say something makes that its only choice.
"""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import openai
import pydantic
import pytest

from tests.e2e.servers import at_once, chunks_of, greedy
from tests.tiny_models import EOS, reference_logits

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions
STREAMED_OR_NOT = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])

ASK = [{"role": "user", "content": "When is the next boat?"}]


class Trip(pydantic.BaseModel, extra="forbid"):
    pier: str = pydantic.Field(max_length=6)
    decks: int = pydantic.Field(ge=1, le=9)
    is_open: bool


def tool(name, **fields):
    parameters = Trip.model_json_schema()
    return {"type": "function", "function": {"name": name, "parameters": parameters} | fields}


def named(name):
    return {"type": "function", "function": {"name": name}}


def call_text(name, pier="north"):
    arguments = json.dumps({"pier": pier, "decks": 2, "is_open": True}, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def saying(text):
    """In the tokens that a trained model would use."""
    parts = re.split("(</?(?:think|tool_call)>)", text)
    symbols = [
        p if at % 2 else json.dumps(p, ensure_ascii=False) for at, p in enumerate(parts) if p
    ]
    return {"structured_outputs": {"grammar": "start: " + " ".join(symbols)}}


TOOLS = [tool("book"), tool("cancel")]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "t", "schema": Trip.model_json_schema()}}


def chat(client, stream, messages=ASK, extra=None, **fields):
    """The completion, which the client itself puts together from a stream."""
    fields = {"model": "", "messages": messages, "max_tokens": 700, "seed": 1} | fields
    if not stream:
        return client.chat.completions.create(extra_body=extra, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(extra_body=extra, **fields | options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(c.function.name, Trip.model_validate_json(c.function.arguments)) for c in calls]


@STREAMED_OR_NOT
def test_parallel_calls_and_reasoning_come_back_and_make_the_next_turn_a_hit(client, stream):
    calls = call_text("book", "süd"), call_text("cancel")
    text = "<think>\nLow tide.\n</think>\n\nOn it.\n" + "\n".join(calls)
    salt = {"cache_salt": f"{stream}"}
    first = chat(client, stream, tools=TOOLS, extra=saying(text) | salt)
    [choice] = first.choices
    message = choice.message
    assert (choice.finish_reason, message.content) == ("tool_calls", "On it.")
    assert message.reasoning == message.reasoning_content == "Low tide."
    assert [(name, trip.pier) for name, trip in calls_of(choice)] == [
        ("book", "süd"),
        ("cancel", "north"),
    ]
    assert len({call.id for call in message.tool_calls}) == 2
    assert 0 < first.usage.completion_tokens_details.reasoning_tokens < 30

    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    history = [*ASK, message.model_dump(), *results]
    second = chat(client, stream, history, salt, tools=TOOLS, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@STREAMED_OR_NOT
def test_a_named_or_required_call_follows_its_schema_with_any_model(client, stream):
    for choice in chat(client, stream, tools=TOOLS, tool_choice=named("cancel"), n=3).choices:
        [(name, _)] = calls_of(choice)
        assert (name, choice.finish_reason) == ("cancel", "tool_calls")
        assert not choice.message.content
    fields = {"tools": TOOLS, "tool_choice": "required", "n": 8, "temperature": 2}
    called = [calls_of(choice) for choice in chat(client, stream, **fields).choices]
    assert min(map(len, called)) == 1 < max(map(len, called))
    assert {name for calls in called for name, _ in calls} == {"book", "cancel"}
    single = chat(client, stream, parallel_tool_calls=False, **fields)
    assert [len(calls_of(choice)) for choice in single.choices] == [1] * 8


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called(client, mode):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named("book")]}}
    opens_calls = {"262": 8, "260": -100}
    reply = chat(client, False, tools=TOOLS, tool_choice=allowed, n=4, logit_bias=opens_calls)
    assert {name for choice in reply.choices for name, _ in calls_of(choice)} == {"book"}


def test_a_strict_tool_is_held_to_its_schema_and_need_not_be_called(client):
    fields = {"tools": [tool("book", strict=True)], "parallel_tool_calls": False}
    [calling] = chat(client, False, logit_bias={"262": 100}, **fields).choices
    assert len(calls_of(calling)) == 1
    [talking] = chat(client, False, logit_bias={"97": 100}, max_tokens=5, **fields).choices
    assert (talking.message.content, talking.message.tool_calls) == ("aaaaa", None)


@STREAMED_OR_NOT
def test_none_and_serial_calls_limit_what_the_model_chose(client, stream):
    text = call_text("book") + "\n" + call_text("cancel")
    [none] = chat(client, stream, tools=TOOLS, tool_choice="none", extra=saying(text)).choices
    assert (none.message.content, none.finish_reason, calls_of(none)) == (text, "stop", [])
    [one] = chat(client, stream, tools=TOOLS, parallel_tool_calls=False, extra=saying(text)).choices
    assert ([name for name, _ in calls_of(one)], one.finish_reason) == (["book"], "tool_calls")


@STREAMED_OR_NOT
def test_a_schema_applies_after_the_reasoning_that_the_template_opened(client, stream):
    fields = {"reasoning_effort": "low", "logit_bias": {"261": 6}, "n": 4}
    choices = chat(client, stream, response_format=SCHEMA, **fields).choices
    assert all(Trip.model_validate_json(choice.message.content) for choice in choices)
    assert any(getattr(choice.message, "reasoning", None) for choice in choices)
    hidden = {"include_reasoning": False}
    choices = chat(client, stream, extra=hidden, tools=TOOLS, tool_choice=named("book"), **fields)
    assert all(calls_of(c) and not hasattr(c.message, "reasoning") for c in choices.choices)


def test_beside_tools_a_schema_allows_an_answer_or_calls(client):
    fields = {"tools": TOOLS, "response_format": SCHEMA, "parallel_tool_calls": False}
    [answer] = chat(client, False, logit_bias={"262": -100}, **fields).choices
    assert Trip.model_validate_json(answer.message.content)
    [call] = chat(client, False, logit_bias={"262": 100}, **fields).choices
    assert len(calls_of(call)) == 1


def test_the_client_parses_a_reply_into_its_own_model(client):
    reply = client.chat.completions.parse(model="", messages=ASK, response_format=Trip, n=12)
    assert len({repr(choice.message.parsed) for choice in reply.choices}) > 1
    assert {type(choice.message.parsed) for choice in reply.choices} == {Trip}


@STREAMED_OR_NOT
def test_each_kind_of_structured_output_holds_in_one_batch_beside_plain_requests(client, stream):
    closes = {str(byte): 6 for byte in b'"}]'}
    cases = [
        ({"json": Trip.model_json_schema()}, Trip.model_validate_json),
        ({"json": json.dumps(Trip.model_json_schema())}, Trip.model_validate_json),
        ({"json_object": True}, lambda text: isinstance(json.loads(text), dict)),
        ({"regex": r"[0-9]{2}/[a-f]{3}é"}, re.compile(r"[0-9]{2}/[a-f]{3}é").fullmatch),
        ({"choice": ["no", 'no "⛴"\n']}, ["no", 'no "⛴"\n'].__contains__),
        ({"choice": ["<think><|end|>"]}, "<think><|end|>".__eq__),
        ({"json": {"const": "a</tool_call>"}}, '"a</tool_call>"'.__eq__),
        ({"grammar": 'root ::= "<" [a-c] [a-c] ">"'}, re.compile("<[a-c]{2}>").fullmatch),
        ({"grammar": 'start: "x" /[0-4]/ "y"'}, re.compile("x[0-4]y").fullmatch),
    ]

    def complete(structured):
        fields = {"prompt": "Go", "seed": 3, "max_tokens": 300 if structured else 40}
        extra = {"structured_outputs": structured, "logit_bias": closes}
        reply = client.completions.create(model="", stream=stream, extra_body=extra, **fields)
        return "".join(each.choices[0].text for each in (reply if stream else [reply]))

    plain, *texts = at_once(complete, [None, *(structured for structured, _ in cases)])
    assert plain == complete(None)
    for text, (structured, holds) in zip(texts, cases, strict=True):
        assert holds(text), (structured, text)


def test_a_grammar_outranks_min_tokens_and_outlasts_ignore_eos(server):
    body = greedy("Go", 6, **saying("ab"))
    [choice] = server.post(body).json()["choices"]
    assert (choice["text"], choice["token_ids"]) == ("ab", [*b"ab", *[EOS] * 4])
    [choice] = server.post(body | {"ignore_eos": False, "min_tokens": 5}).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")


def chain(length):
    return "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(length)) + f'r{length}: "a"'


@pytest.mark.parametrize(
    "structured",
    [
        {},
        {"regex": "a", "choice": ["a"]},
        {"regex": "("},
        {"choice": []},
        {"grammar": "start: missing"},
        {"grammar": "root ::= ("},
        {"json": "{"},
        {"json": "[" * 100_000},
        {"json": {"type": "boat"}},
        {"json": {"$ref": "#/nowhere"}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json": {"enum": list(range(100_000))}},
        {"json_object": True, "structural_tag": "a"},
        {"json_object": True, "disable_additional_properties": True},
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_or_huge_grammar_gets_a_400(server, structured):
    reply = server.post(greedy("Go", structured_outputs=structured))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "structured_outputs")


def test_a_very_deep_grammar_does_not_overflow_the_stack(deployments):
    server = deployments["colocated"]
    assert server.tokens("Go", 1, structured_outputs={"grammar": chain(15_000)}) == [ord("a")]


def test_others_are_served_while_a_grammar_compiles(deployments):
    server = deployments["colocated"]
    wide = {"properties": {f"p{i}": {"type": "string"} for i in range(9000)}, "type": "object"}
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(server.post, greedy("Go", structured_outputs={"json": wide}))
        time.sleep(0.2)
        assert server.tokens("Go", 2, **saying("xy")) == list(b"xy")
        assert not slow.done()
        assert slow.result().status_code == 400


@STREAMED_OR_NOT
def test_rules_that_leave_no_token_fail_only_their_request(client, stream):
    extra = {"structured_outputs": {"regex": "ab"}, "bad_words": ["ab"]}
    with pytest.raises(openai.APIError, match="rule out every token"):
        chat(client, stream, extra=extra)
    assert chat(client, stream, extra=saying("ab")).choices[0].message.content == "ab"


def test_allowed_tokens_bad_words_and_min_p_narrow_the_draw(server):
    def text(**fields):
        body = greedy("Go", 200, temperature=2, seed=1, allowed_token_ids=list(b"abc")) | fields
        return server.post(body).json()["choices"][0]["text"]

    assert set(text()) == set("abc")
    assert "ab" in text()
    censored = text(bad_words=["c", "ab"])
    assert re.fullmatch("b*a+", censored)
    assert text(min_p=1) == text(temperature=0) != text()


def check_scores(entries, prompt, model, num_top):
    rows = reference_logits(model, prompt).log_softmax(-1)
    assert (entries[0], len(entries)) == (None, len(prompt))
    for entry, token, row in zip(entries[1:], prompt[1:], rows, strict=False):
        assert set(map(int, entry)) == {token, *row.topk(num_top).indices.tolist()}
        for each, found in entry.items():
            assert found["logprob"] == pytest.approx(row[int(each)].item(), abs=1e-3)
            assert abs(found["rank"] - 1 - (row > row[int(each)]).sum()) <= (found["rank"] > 5)


@STREAMED_OR_NOT
def test_prompt_logprobs_are_the_models_own_on_a_prefix_hit_too(
    server, agent_model, new_prompt, stream
):
    prompt = new_prompt(700)
    expected = server.tokens(prompt)
    handoffs = sum(worker.handoffs.completed for worker in server.workers("decode"))
    body = greedy(prompt, prompt_logprobs=2, n=2)
    if stream:
        with server.stream(body) as reply:
            choices = [choice for chunk in chunks_of(reply) for choice in chunk["choices"]]
    else:
        choices = server.post(body).json()["choices"]
    for index in range(2):
        own = [choice for choice in choices if choice["index"] == index]
        entries = [entry for choice in own for entry in choice.get("prompt_logprobs", ())]
        check_scores(entries, prompt, agent_model, 2)
        assert [token for choice in own for token in choice["token_ids"]] == expected
    for worker in server.workers("decode"):
        assert worker.handoffs.completed == handoffs + 1


@STREAMED_OR_NOT
def test_chat_has_the_prompts_ids_and_scores_beside_the_choices(client, agent_model, stream):
    extra = {"prompt_logprobs": 0, "return_token_ids": True}
    reply = chat(client, stream, extra=extra, max_tokens=2, n=2)
    assert len(reply.prompt_token_ids) == reply.usage.prompt_tokens
    check_scores(reply.prompt_logprobs, reply.prompt_token_ids, agent_model, 0)


@STREAMED_OR_NOT
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_is_the_prompt_as_sent_with_its_logprobs(client, agent_model, stream, max_tokens):
    prompts = {"<|user|>é a": [258, *"é a".encode()], "b": [ord("b")]}
    fields = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens}
    extra = {"allowed_token_ids": [ord("z")]}
    reply = client.completions.create(
        model="", prompt=list(prompts), stream=stream, extra_body=extra, **fields
    )
    choices = [c for chunk in reply for c in chunk.choices] if stream else reply.choices
    for index, (text, prompt) in enumerate(prompts.items()):
        own = [choice for choice in choices if choice.index == index]
        tokens = prompt + [ord("z")] * max_tokens
        rows = reference_logits(agent_model, tokens).log_softmax(-1)[:-1]

        def column(name, own=own):
            return [x for c in own if c.logprobs for x in getattr(c.logprobs, name)]

        assert "".join(choice.text for choice in own) == text + "z" * max_tokens
        assert own[-1].finish_reason == "length"
        expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=True)]
        assert column("token_logprobs") == pytest.approx([None, *expected], abs=1e-3)
        best = [top and max(top.values()) for top in column("top_logprobs")]
        assert best == pytest.approx([None, *rows.amax(1).tolist()], abs=1e-3)
        offsets = [0] if index else [0, 8, 8, 9, 10]
        assert column("text_offset") == offsets + list(range(len(text), len(text) + max_tokens))
        assert column("tokens")[len(prompt) - 1 :] == [text[-1], *"z" * max_tokens]
    assert stream or reply.usage.completion_tokens == 2 * max_tokens


def test_tokenize_gives_the_prompt_of_a_chat_with_tools(server, client):
    body = {"messages": ASK, "tools": TOOLS}
    tokens = server.post(body, "/tokenize").json()["tokens"]
    reply = chat(client, False, tools=TOOLS, max_tokens=1, extra={"return_token_ids": True})
    assert tokens == reply.prompt_token_ids
    assert '"name": "cancel"' in server.post({"tokens": tokens}, "/detokenize").json()["prompt"]


def test_each_turn_of_the_example_agent_finds_the_turn_before_in_the_cache(deployments):
    pytest.importorskip("pydantic_ai")
    command = [
        sys.executable,
        Path(__file__).parents[2] / "examples/agent.py",
        deployments["pair"].url,
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    turns = [tuple(map(int, found)) for found in re.findall(r"(?m)^(\d+) of (\d+) tokens", output)]
    assert (len(turns), output.count(": 'guess(")) == (5, 4)
    assert all(cached > before for (_, before), (cached, _) in pairwise(turns))
