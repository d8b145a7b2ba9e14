"""Answers are split into reasoning, content and calls alike, however their text is cut."""

import json
import random

import pytest

from kvferry.serve.api import ApiError, ChatRequest, parse
from kvferry.serve.worker.answer_format import AnswerFormats
from kvferry.serve.worker.parsing import AnswerParser
from kvferry.serve.worker.tokenizer import Tokenizer
from tests.tiny_models import save_tokenizer
from tests.tiny_tokenizers import AGENT_TEMPLATE, edit_tokenizer

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
CALLED = ("f", {"n": 1})
OWN = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "<|ponder|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"<\|call\|>(?P<name>\w+)",
            "close": "<|done|>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}


def reader(folder, **settings):
    save_tokenizer(folder)
    tokenizer = Tokenizer(edit_tokenizer(folder, chat_template=AGENT_TEMPLATE, **settings), 4096)
    forms = AnswerFormats(tokenizer)

    def read(text, finish_reason="stop", **fields):
        fields = {"messages": [{"role": "user", "content": "<think>"}], "tools": TOOLS} | fields
        request = parse(fields, ChatRequest)
        form = forms.of(request, tokenizer.encode_chat(request))
        rng, results = random.Random(0), []
        for longest in (1, 3, 9, 1000):
            parser, parts, rest = AnswerParser(form, hides_markers=True), [], text
            while rest:
                size = rng.randint(1, longest)
                text_part, rest = rest[:size], rest[size:]
                parts.append(parser.push(text_part, None if rest else finish_reason))
            calls = [(c.name, json.loads(c.arguments)) for each in parts for c in each.calls]
            texts = ("".join(getattr(p, name) for p in parts) for name in ("reasoning", "content"))
            results.append((*texts, calls))
        assert results == results[:1] * len(results)
        return results[0]

    return read


@pytest.fixture(scope="module")
def fallback(tmp_path_factory):
    return reader(tmp_path_factory.mktemp("fallback"))


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    special = ["<|ponder|>", "<|done|>", "<|call|>"]
    return reader(tmp_path_factory.mktemp("own"), special=special, response_template=OWN)


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize(
    "text", [" plain \n", "\n", "<", "a <think>b</think> c", "<thin", "x <tool_cal", "</think>"]
)
def test_an_answer_without_reasoning_or_calls_is_unchanged(fallback, text, tools):
    assert fallback(text, tools=tools) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\na \n b\n</think>\n\nc d ", ("a \n b", "c d ", [])),
        ("\n<think>\n\n</think>\n\nc", ("", "c", [])),
        ("<think>never ends", ("never ends", "", [])),
        (f"<think>{CALL}</think>c", (CALL, "c", [])),
        (CALL, ("", "", [CALLED])),
        (f"<think>a</think>\nLook.\n{CALL}\n{CALL}\n", ("a", "Look.", [CALLED] * 2)),
        (CALL.removesuffix("</tool_call>"), ("", "", [CALLED])),
        (CALL.replace("arguments", "parameters"), ("", "", [CALLED])),
        (
            CALL.replace('"n": 1', '"s": "</tool_call>"'),
            ("", "", [("f", {"s": "</tool_call>"})]),
        ),
        (
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n"
            "<parameter=s>\n  7\n</parameter>\n</function>\n</tool_call>",
            ("", "", [("f", {"n": 1, "s": "  7"})]),
        ),
    ],
)
def test_the_common_forms_are_parsed(fallback, text, expected):
    assert fallback(text) == expected


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{no json}</tool_call> and more",
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": 3}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"s": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>',
        "<tool_call>plain</tool_call>",
        '<tool_call>{"name": "f", "argu',
    ],
)
def test_a_malformed_call_is_content(fallback, call):
    assert fallback("Look. " + call) == ("", "Look. " + call, [])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_short_is_content_and_a_whole_one_is_not(fallback, choice):
    _, content, calls = fallback(f"{CALL}\n{CALL[:-15]}", "length", tool_choice=choice)
    assert (content.lstrip(), calls) == (CALL[:-15], [CALLED])
    assert fallback(CALL, "length", tool_choice=choice) == ("", "", [CALLED])


def test_without_a_choice_of_tools_a_call_is_content(fallback):
    assert fallback(CALL, tool_choice="none") == fallback(CALL, tools=[]) == ("", CALL, [])


def test_reasoning_that_the_template_opened_is_reasoning(fallback):
    assert fallback("a\n</think>\n\nb", reasoning_effort="low") == ("a", "b", [])


def test_reasoning_that_the_client_began_goes_on_as_reasoning(fallback):
    def continuing(begun):
        messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": begun}]
        return fallback(" b</think>c", messages=messages, continue_final_message=True)

    assert continuing("<think>a") == (" b", "c", [])
    assert continuing("<think>a</think>") == continuing("a") == ("", " b</think>c", [])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_whose_closing_tag_is_a_stop_string_is_a_call(fallback, choice):
    assert fallback(CALL.removesuffix("</tool_call>"), tool_choice=choice) == ("", "", [CALLED])


def test_whitespace_that_a_regex_demands_is_kept(fallback, own):
    for read in (fallback, own):
        assert read(" a\n", tools=[], structured_outputs={"regex": " a\n"}) == ("", " a\n", [])


def test_markers_in_a_json_answer_are_text(fallback, own):
    text = json.dumps({"a": "<think>" + CALL + "<|call|>f{}"})
    for read in (fallback, own):
        assert read(text, response_format={"type": "json_object"}) == ("", text, [])


def test_a_tokenizers_own_template_replaces_the_fallback(own):
    text = '<|ponder|> a <|done|> b <|call|>f{"n": "1"}<|done|><|call|>f{"n": 1}'
    assert own(text) == ("a", "b", [CALLED] * 2)
    assert own(CALL) == ("", CALL, [])
    assert own("<|call|>f{", "length") == ("", "<|call|>f{", [])
    assert own("a<|call|>f{}", tool_choice="none") == ("", "a<|call|>f{}", [])


def test_a_required_call_is_read_whatever_the_tokenizers_template(own):
    assert own(CALL, tool_choice="required") == ("", "", [CALLED])


def test_a_strict_tool_that_could_not_be_enforced_is_refused(own):
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    with pytest.raises(ApiError, match="`strict`"):
        own("a", tools=strict)
