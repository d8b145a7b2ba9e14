"""Turns a conversation into a prompt, through the model's chat template."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import jinja2
import msgspec

from kvferry.serve.api import ApiError, ChatRequest
from kvferry.serve.api.unsupported import unsupported
from kvferry.serve.worker.call_layout import write_call

_Json = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Clients send the first two, and each template reads one of the three."""
_TOOLS_PREAMBLE = (
    "You can call these functions:\n{tools}\n\nTo call one, write this, and wait for its "
    "result:\n{call}"
)


def render_chat(backend: Any, request: ChatRequest) -> str:
    if backend is None or not backend.chat_template:
        message = "the model has no chat template: use /v1/completions"
        raise ApiError(400, message, param="messages", code="no_chat_template")
    if request.chat_template_kwargs:
        reserved = inspect.signature(backend.apply_chat_template).parameters
        for name in request.chat_template_kwargs.keys() & reserved:
            message = f"chat_template_kwargs cannot set {name}"
            raise ApiError(400, message, param="chat_template_kwargs")
    tools, continues = request.tools or None, request.continue_final_message
    try:
        names = _names_in(backend.get_chat_template(tools=tools))
        messages = list(map(_for_template, request.messages))
        if "tool_calls" not in names:
            messages = _with_calls_as_text(messages, keeps_results="tool" in names)
        render: Callable[[list[_Json]], str] = functools.partial(
            backend.apply_chat_template,
            tools=tools,
            tokenize=False,
            add_generation_prompt=request.add_generation_prompt and not continues,
            continue_final_message=continues,
            **_variables(request, names) | request.chat_template_kwargs,
        )
        if tools and "tools" not in names:
            return _render_with_tools_as_text(render, messages, tools)
        return render(messages)
    except ApiError:
        raise
    except Exception as error:  # A template is the model's code, and may raise anything.
        message = f"the chat template refused the messages: {error}"
        raise ApiError(400, message, param="messages") from None


@functools.cache
def _names_in(template: str) -> frozenset[str]:
    """The variables, attributes and keys that a template may read."""
    tokens = jinja2.Environment().lex(template)
    return frozenset(text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string"))


def _variables(request: ChatRequest, names: frozenset[str]) -> _Json:
    """Turn request fields into template variables. Refuses a field that the template ignores."""
    variables: _Json = {}
    if request.documents:
        if "documents" not in names:
            raise unsupported("documents", "this model's chat template takes no documents")
        variables["documents"] = request.documents
    if (effort := request.reasoning_effort) is not None:
        if effort != "none" and not names & {"reasoning_effort", "enable_thinking"}:
            message = "this model's chat template takes no reasoning_effort"
            raise unsupported("reasoning_effort", message)
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return variables


def _for_template(sent: _Json) -> _Json:
    """Convert a message to transformers' form, without nulls: templates test if a key exists."""
    message = {key: value for key, value in sent.items() if value is not None and value != []}
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = text_of(message)
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_with_decoded_arguments, message["tool_calls"]))
    return message


def text_of(message: _Json) -> str:
    """A message's content, which may be a string, a list of text parts, or missing."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _with_decoded_arguments(call: _Json) -> _Json:
    """OpenAI's API has the arguments as a string of JSON, and templates expect an object."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (ValueError, RecursionError) as error:
            name = call["function"]["name"]
            message = f"the arguments of an earlier call to {name!r} are not JSON: {error}"
            raise ApiError(400, message, param="messages") from None
    return call | {"function": call["function"] | {"arguments": arguments}}


def _render_with_tools_as_text(
    render: Callable[[list[_Json]], str], messages: list[_Json], tools: list[_Json]
) -> str:
    """For a template that does not show the tools, describe them in the system message.

    Some templates refuse or drop a system message. The first message then has the description.
    """
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = _TOOLS_PREAMBLE.format(tools=listed, call=write_call("NAME", "{...}"))
    first, *rest = messages
    if first["role"] == "system":
        with_system = [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    else:
        with_system = [{"role": "system", "content": text}, *messages]
    with contextlib.suppress(jinja2.TemplateError):
        if text in (prompt := render(with_system)):
            return prompt
    at = next((at for at, each in enumerate(messages) if each["role"] != "system"), 0)
    described = messages[at] | {"content": f"{text}\n\n{messages[at]['content']}"}
    return render([*messages[:at], described, *messages[at + 1 :]])


def _with_calls_as_text(messages: list[_Json], *, keeps_results: bool) -> list[_Json]:
    """For a template that ignores `tool_calls`, write them into the content as they were generated.

    Unless the template knows the role `tool`, the results of a turn, and a user message that
    follows them, become one user message: many templates demand that the roles alternate.
    """
    written: list[_Json] = []
    results: list[str] = []
    is_after_calls = False
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool" and is_after_calls and not keeps_results:
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            if following.get("role") not in ("tool", "user"):
                written.append({"role": "user", "content": "\n".join(results)})
                results = []
            continue
        if results:
            message, results = message | {"content": "\n".join([*results, message["content"]])}, []
        functions = [call["function"] for call in message.get("tool_calls", ())]
        if is_after_calls := bool(functions):
            calls = [
                write_call(each["name"], json.dumps(each["arguments"], ensure_ascii=False))
                for each in functions
            ]
            message = message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
        written.append(message)
    return written
