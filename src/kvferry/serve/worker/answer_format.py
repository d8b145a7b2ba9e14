"""Chooses how a chat answer is parsed: where its reasoning, content and tool calls begin and end.

transformers' response parser takes these rules from a *response template*. A tokenizer may come
with one, which this file calls *native*. Otherwise a fallback recognizes `<think>` and
`<tool_call>`.
"""

import functools
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from kvferry.serve.api import ChatRequest
from kvferry.serve.api.unsupported import unsupported
from kvferry.serve.worker import call_layout
from kvferry.serve.worker.chat_template import text_of
from kvferry.serve.worker.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALL_FIELDS = ("tool_calls", "tool_calls_in_tags")

_Json = dict[str, Any]

# The start of the assistant's turn is among this many last tokens, unless it is being continued.
_TAIL_TOKENS = 64
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
_FALLBACK_CALLS = {
    "tool_calls": {
        "open_pattern": r"<tool_call>\s*(?=\{)",
        "close_pattern": r"(?<=\}\s*)</tool_call>",
        "content": "json",
        "transform": {"function": "{content}"},
    },
    "tool_calls_in_tags": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": _NAMED_CALL,
    },
}
_GUIDED_CALLS = {
    "tool_calls": {
        "open_pattern": re.escape(call_layout.OPEN + call_layout.BEFORE_NAME)
        + r'(?P<name>[^"\n]+)'
        + re.escape(call_layout.AFTER_NAME),
        "close": call_layout.AFTER_ARGUMENTS + call_layout.CLOSE,
        "transform": _NAMED_CALL,
    }
}


class CallMode(Enum):
    NONE = auto()
    """The answer is not searched for tool calls."""
    FREE = auto()
    """The model writes calls as it was trained to."""
    GUIDED = auto()
    """A grammar makes calls follow `call_layout` and their schemas."""


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """What one request's choices are parsed with."""

    template: Any
    new_parser: Callable[[], Any]
    """Makes a transformers parser that has already read any start of the answer in the prompt."""
    is_native: bool
    markers: dict[int, str]
    """The special tokens that the parser must see."""
    call_mode: CallMode
    is_single_call: bool
    think_tags: tuple[str, str]
    """The texts that open and close reasoning."""
    opens_in_reasoning: bool
    """Whether the prompt ends inside reasoning, so that the answer continues it."""


class AnswerFormats:
    """Makes each request's `AnswerFormat`, and caches the templates that they share."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from transformers.utils.chat_parsing import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer, self._load = tokenizer, load_response_template
        self._parser_class = ResponseParser
        self._native: _Json | None = getattr(tokenizer.backend, "response_template", None)
        try:
            self._has_free_content = not self._native or bool(self._load(self._native).implicit)
        except ValueError as error:
            logger.warning("ignoring the tokenizer's response template: %s", error)
            self._native, self._has_free_content = None, True
        fields = self._native["fields"] if self._native else {}
        reasoning: _Json = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
        think = reasoning.get("open"), reasoning.get("close")
        self._think_tags: Any = think if set(map(type, think)) == {str} else ("<think>", "</think>")
        native_calls = fields.get("tool_calls")
        self._uses_tool_call_tag = not native_calls or call_layout.OPEN in json.dumps(native_calls)
        self._template = functools.cache(self._build_template)

    def of(self, request: ChatRequest, prompt: list[int]) -> AnswerFormat:
        call_mode = self._call_mode(request)
        # Under a grammar the model cannot write the markers that the native template may need.
        is_native = (
            self._native is not None and call_mode is not CallMode.GUIDED and request.schema is None
        )
        if request.structured_outputs:
            # The native template trims whitespace that a regex may demand. So use it only when it
            # is needed to parse calls.
            is_native &= self._has_free_content and call_mode is CallMode.FREE
        template, markers = self._template(is_native, call_mode)
        tail = prompt if request.continue_final_message else prompt[-_TAIL_TOKENS:]
        text = self._tokenizer.decode_known(tail)
        is_open = text.rstrip().endswith(self._think_tags[0].rstrip())
        prefix = self._think_tags[0] if is_open else ""
        if begun := self._unclosed_reasoning(request):
            is_open, prefix = True, begun
        if is_native and template.start_anchor_re.search(text):
            prefix = template.truncate_past_last_anchor(text)
        tools = request.tools if call_mode is CallMode.FREE else []
        new_parser = functools.partial(self._parser_class, template, prefix=prefix, tools=tools)
        is_single_call = request.tool_policy.is_single_call
        return AnswerFormat(
            template,
            new_parser,
            is_native,
            markers,
            call_mode,
            is_single_call,
            self._think_tags,
            is_open,
        )

    def _unclosed_reasoning(self, request: ChatRequest) -> str:
        """The text of a message that the client asks to continue, if it ends inside reasoning."""
        if not request.continue_final_message:
            return ""
        opening, closing = self._think_tags
        text = text_of(request.messages[-1]).lstrip()
        return text if text.startswith(opening) and closing not in text else ""

    def _call_mode(self, request: ChatRequest) -> CallMode:
        policy = request.tool_policy
        if not policy.functions:
            return CallMode.NONE
        if policy.is_required or request.schema is not None:
            return CallMode.GUIDED
        if not policy.is_strict:
            return CallMode.FREE
        if request.structured_outputs or not self._uses_tool_call_tag:
            raise unsupported(
                "tool_choice",
                "`strict` and `allowed_tools` cannot be enforced for an optional call if the "
                "request also has a regex, a choice or a grammar, or if the model's calls do not "
                f"open with {call_layout.OPEN}: leave them out, or require a call",
            )
        return CallMode.GUIDED

    def _build_template(self, is_native: bool, call_mode: CallMode) -> tuple[Any, dict[int, str]]:
        if self._native and is_native:
            fields = self._native["fields"].items()
            kept = {
                name: f for name, f in fields if call_mode is CallMode.FREE or name != "tool_calls"
            }
            spec = self._native | {"fields": kept or {"content": {}}}
        else:
            opening, closing = self._think_tags
            # Later in an answer, `<think>` is only text.
            reasoning = {"open_pattern": rf"\A\s*{re.escape(opening)}", "close": closing}
            forms: _Json = {
                CallMode.FREE.name: _FALLBACK_CALLS,
                CallMode.GUIDED.name: _GUIDED_CALLS,
            }
            spec = {
                "start_anchor": "\0",  # Never matches: `of` passes only the answer's own start.
                "fields": {"reasoning": reasoning, "content": {}} | forms.get(call_mode.name, {}),
            }
        written = json.dumps(spec["fields"], ensure_ascii=False).replace("\\", "")
        special = self._tokenizer.special_tokens.items()
        markers = {token: text for token, text in special if text.replace("\\", "") in written}
        return self._load(spec), markers
