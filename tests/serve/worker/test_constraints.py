"""Grammars in the engine: beside a step that runs ahead, under preemption, and when too slow."""

import re

import pytest

from tests.serve.worker.harness import CHAT, GREEDY, running
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizers import KINDS, edit_tokenizer, save_tokenizer_of_kind

PATTERN = "([a-c]{3} [0-9]{2};){8}"
GUIDED = {"max_tokens": 100, "seed": 5, "structured_outputs": {"regex": PATTERN}}


def texts(worker, body):
    reply = worker.post(body)
    assert reply.status_code == 200, reply.text
    return [choice["text"] for choice in reply.json()["choices"]]


def test_running_ahead_and_preemption_change_no_guided_answer(llama):
    body = GUIDED | {"prompt": ["a", "bb", "ccc"], "n": 4}
    with running(llama) as worker:
        expected = texts(worker, body)
    assert all(re.fullmatch(PATTERN, text) for text in expected)
    assert len(set(expected)) == 12
    with running(llama, cache_tokens=256) as worker:
        worker.parts.engine._runs_ahead = True  # as on a GPU
        assert texts(worker, body) == expected
        assert worker.status.preemptions


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_holds_or_is_refused_for_each_kind_of_tokenizer(tmp_path, kind):
    model = save_tiny_model(tmp_path, eos_token_id=2 if kind != "byte-level" else 256)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    edit_tokenizer(
        save_tokenizer_of_kind(tmp_path, kind), chat_template="{{ messages[0].content }}"
    )
    body = {"prompt": "a", "n": 4, "structured_outputs": {"regex": "( [ab]é){2}"}}
    with running(model) as worker:
        if kind == "sentencepiece":  # It cannot spell every byte.
            assert worker.post(body).json()["error"]["param"] == "structured_outputs"
            return
        reply = worker.post(body | {"messages": [{"role": "user", "content": "a"}]}, CHAT).json()
        said = [choice["message"]["content"] for choice in reply["choices"]]
        assert all(re.fullmatch("( [ab]é){2}", text) for text in texts(worker, body) + said)


def test_a_grammar_that_grows_slow_fails_alone(llama, background):
    ambiguous = {"grammar": "start: x\nx: x x x | x x | /[a-z]/"}
    with running(llama) as worker:
        beside = background(texts, worker, GUIDED | {"prompt": "a", "n": 8})
        slow = {"prompt": "a", "max_tokens": 2000, "min_tokens": 2000, "n": 2}
        reply = worker.post(slow | {"structured_outputs": ambiguous})
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "constraint_failed")
        assert all(re.fullmatch(PATTERN, text) for text in beside.result())


def test_a_schema_that_cannot_be_enforced_is_refused_with_its_reason_unless_it_is_optional(llama):
    def refusal(*functions, **fields):
        tools = [{"type": "function", "function": each} for each in functions]
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "tools": tools}
        return worker.post(body | fields, CHAT).json().get("error", {}).get("message")

    unique = {"properties": {"x": {"type": "array", "uniqueItems": True}, "y": {"format": "path"}}}
    loose = {"name": "loose", "parameters": unique}
    with running(llama) as worker:
        assert refusal({"name": "strict", "strict": True}, loose) is None
        assert "uniqueItems" in refusal(loose | {"strict": True})
        assert "uniqueItems" in refusal(loose, tool_choice="required")
        text = {"name": "text", "parameters": {"type": "string"}}
        assert "'object'" in refusal(text, tool_choice="required")
        assert "unclosed group" in refusal(structured_outputs={"regex": "("})


def test_a_model_without_a_tokenizer_refuses_grammars_by_name(tmp_path):
    model = save_tiny_model(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    with running(model) as worker:
        body = GREEDY | {"prompt": [1]}
        for field in ({"response_format": {"type": "json_object"}}, {"bad_words": ["a"]}):
            assert [worker.post(body | field).json()["error"]["param"]] == list(field)
        assert worker.tokens(body | {"allowed_token_ids": [7]}) == [7] * 8
        reply = worker.post({"messages": [{"role": "user", "content": "a"}]}, CHAT)
        assert reply.json()["error"]["code"] == "no_chat_template"
