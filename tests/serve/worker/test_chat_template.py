"""What a client sends reaches the prompt, also through a template that knows no tools."""

import pytest

from kvferry.serve.api import ChatRequest, parse
from kvferry.serve.worker.chat_template import render_chat
from kvferry.serve.worker.tokenizer import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Höhe"}}]
CALLS = [
    {"id": name, "type": "function", "function": {"name": "tide", "arguments": '{"at":"é"}'}}
    for name in "ab"
]
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Tide?"},
    {"role": "assistant", "content": None, "tool_calls": CALLS, "function_call": None},
    {"role": "tool", "tool_call_id": "a", "content": "low"},
    {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "high"}]},
]


@pytest.fixture
def render(llama):
    backend = Tokenizer(llama, 100).backend

    def render(template=backend.chat_template, **fields):
        backend.chat_template = template
        return render_chat(backend, parse(fields, ChatRequest))

    return render


def test_a_template_without_tools_gets_them_as_text(render):
    text = render(messages=HISTORY, tools=TOOLS)
    system, rest = text.split("<|end|>", 1)
    assert system.startswith("<|system|>Be brief.\n\n")
    assert '{"name": "tide", "description": "Höhe"}' in system
    call = '<tool_call>\n{"name": "tide", "arguments": {"at": "é"}}\n</tool_call>'
    assert rest == (
        f"<|user|>Tide?<|end|><|assistant|>{call}\n{call}<|end|><|user|>"
        "<tool_response>\nlow\n</tool_response>\n<tool_response>\nhigh\n</tool_response>"
        "<|end|><|assistant|>"
    )


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('no system role') }}"])
def test_a_template_without_a_system_role_gets_tools_and_alternating_roles(render, on_system):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% else %}"
        "|{{ m.role }} {{ m.content }}{% endif %}{% endfor %}"
    )
    messages = [*HISTORY[1:], {"role": "user", "content": "Now?"}]
    _, asked, called, answered = render(template, messages=messages, tools=TOOLS).split("|")
    assert asked.startswith("user You can call these functions:")
    assert asked.endswith("\n\nTide?")
    assert called.startswith("assistant <tool_call>")
    assert answered.startswith("user <tool_response>")
    assert answered.endswith("high\n</tool_response>\nNow?")


def test_a_template_with_tools_gets_transformers_form(render):
    template = (
        "{{ tools[0].function.description }}{% for m in messages %}|{{ m.role }} {{ m.content }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[1].id + m.tool_calls[1].function.arguments.at }}"
        "{% endif %}{{ m.tool_call_id }}{% endfor %}"
    )
    messages = [*HISTORY, {"role": "assistant", "content": "ok", "tool_calls": []}]
    assert render(template, messages=messages, tools=TOOLS) == (
        "Höhe|system Be brief.|user Tide?|assistant bé|tool lowa|tool highb|assistant ok"
    )


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_the_key_that_the_template_reads(render, sent, read):
    messages = [{"role": "assistant", "content": "a", sent: "why", "mood": "calm"}]
    template = f"{{{{ messages[0].{read} }}}} {{{{ messages[0].mood }}}}"
    assert render(template, messages=messages) == "why calm"


def test_effort_and_documents_reach_a_template_that_reads_them(render):
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ documents[0].text }}"
    fields = {"messages": HISTORY[1:2], "documents": [{"text": "d"}]}
    assert render(template, reasoning_effort="high", **fields) == "high True d"
    assert render(template, reasoning_effort="none", **fields) == "none False d"
