"""How the APIs that generate tokens differ: completions, chat, responses and messages."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from kvferry.serve.api import MESSAGES, RESPONSES

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
OWN_TOKENIZER_PATHS = ("/tokenize", "/detokenize")
"""The tokenizer paths that kvferry's own workers serve, as well as vLLM."""
TOKENIZER_PATHS = (*OWN_TOKENIZER_PATHS, f"{MESSAGES}/count_tokens")
"""The paths that generate nothing, and so have no `Format`."""

_Json = Mapping[str, Any]

_SERVER_TOOLS = ("web_search_preview", "code_interpreter", "container", "mcp")
_BILLING_LINE = "x-anthropic-billing-header"


class Format(Struct, frozen=True):
    """What the router needs to know of one API's request bodies."""

    prompt_parts: Callable[[_Json], list[Any]]
    """Returns the fields that make up the prompt, in the order of a typical chat template."""
    limit_fields: tuple[str, ...]
    """The fields that limit the number of output tokens. The first one that is set applies."""
    one_token: Mapping[str, Any]
    """Fields that make a vLLM prefill server generate only one token, and store no response."""
    can_hand_off: Callable[[_Json], bool] = lambda body: True
    """Returns False for a request whose prompt the decode worker must compute itself."""


def _chat_parts(body: _Json) -> list[Any]:
    return [body.get("tools"), body.get("messages")]


def _messages_parts(body: _Json) -> list[Any]:
    """Claude Code starts each system prompt with a line that varies. Drop it, as vLLM does."""
    system = body.get("system")
    if isinstance(system, list):
        texts = (block.get("text") for block in system if isinstance(block, dict))
        system = [text for text in texts if not str(text).startswith(_BILLING_LINE)]
    return [body.get("tools"), system, body.get("messages")]


def _responses_parts(body: _Json) -> list[Any]:
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]  # The next turn repeats it in this form.
    return [body.get("tools"), body.get("instructions"), body.get("previous_input_messages"), items]


def _has_no_server_tool(body: _Json) -> bool:
    """If vLLM ran a tool itself, it would use the spent ticket again for the follow-up prompt."""
    tools = body.get("tools")
    return not isinstance(tools, list) or not any(
        isinstance(tool, dict) and tool.get("type") in _SERVER_TOOLS for tool in tools
    )


_OPENAI = Format(_chat_parts, ("max_completion_tokens", "max_tokens"), {"max_tokens": 1})

FORMATS = {
    COMPLETIONS: _OPENAI,
    CHAT: _OPENAI,
    RESPONSES: Format(
        _responses_parts,
        ("max_output_tokens",),
        {"max_output_tokens": 1, "store": False, "background": False},
        _has_no_server_tool,
    ),
    # When `tool_choice` names a tool, vLLM parses the output as its arguments, and fails on a lone
    # brace. The stop sequence empties the output. Dropping the choice could change the prompt.
    MESSAGES: Format(_messages_parts, ("max_tokens",), {"max_tokens": 1, "stop_sequences": ["{"]}),
}
