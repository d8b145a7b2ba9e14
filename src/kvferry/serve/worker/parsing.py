"""Splits a chat answer into reasoning, content and tool calls, as its text arrives.

A whole reply is the sum of the parts of its stream, so the two always agree.
"""

import json
import secrets
import string
from typing import Any, NamedTuple

from msgspec import Struct

from kvferry.serve.worker.answer_format import CALL_FIELDS, REASONING_FIELDS, AnswerFormat, CallMode
from kvferry.serve.worker.call_layout import AFTER_ARGUMENTS, CLOSE

# Mistral's templates refuse an id of any other form.
_ID_CHARS, _ID_LENGTH = string.ascii_letters + string.digits, 9


class ToolCall(NamedTuple):
    number: int
    id: str
    name: str
    arguments: str


class AnswerParts(Struct, gc=False):
    """What a stretch of generated text adds to the assistant's message."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class AnswerParser:
    """Parses one choice. Whitespace beside a marker is dropped, as chat templates write their own.

    If a call is malformed or cut short, it and all that follows become content, so no text is lost.
    """

    def __init__(self, answer_format: AnswerFormat, hides_markers: bool) -> None:
        self.num_calls = 0
        self._format = answer_format
        self._hidden = list(answer_format.markers.values()) if hides_markers else []
        self._field: str | None = None
        self._trims_start = answer_format.is_native
        self._spaces = ""
        """Trailing whitespace, which is held back because it is dropped if a marker follows."""
        self._unreported = ""
        """The text not yet returned, markers included. It becomes content if parsing fails."""
        self._parser: Any = None
        try:
            self._parser = answer_format.new_parser()
            self._handle(self._parser.initial_events, AnswerParts())
        except Exception:  # The client has begun the answer itself, with something malformed.
            self._parser = None
        self.num_calls, self._spaces = 0, ""

    @property
    def is_needed(self) -> bool:
        """False once all the rest of the text is content, and the answer has no call."""
        return bool(self._parser or self._hidden or self.num_calls)

    @property
    def is_reasoning(self) -> bool:
        return self._field in REASONING_FIELDS

    @property
    def is_complete(self) -> bool:
        """Whether the answer has the one call that it may have."""
        return self._format.is_single_call and self.num_calls > 0

    def push(self, text: str, finish_reason: str | None) -> AnswerParts:
        if self._parser is None:
            return AnswerParts(self._without_markers(text))
        parts = AnswerParts()
        self._unreported += text
        try:
            self._handle(self._parser.feed(text), parts)
            if finish_reason:
                self._finish(parts, is_cut_short=finish_reason == "length")
        except Exception:  # A response template is the model's code, and may raise anything.
            parts.content += self._spaces + self._unreported
            self._parser = self._field = None
        if parts.content and self._format.call_mode is CallMode.NONE and not self._format.is_native:
            # Nothing but content can follow.
            parts.content += self._spaces if self._parser else ""
            self._parser = None
        return parts

    def _finish(self, parts: AnswerParts, *, is_cut_short: bool) -> None:
        is_guided = self._format.call_mode is CallMode.GUIDED and self._field in CALL_FIELDS
        if is_guided and not is_cut_short and self._unreported.endswith(AFTER_ARGUMENTS):
            # The client has made the closing tag a stop string, so the text lacks it.
            self._handle(self._parser.feed(CLOSE), parts)
        if self._field in CALL_FIELDS:
            # The parser waits for one more character before it trusts a pattern's match.
            self._handle(self._parser.feed("\n"), parts)
        if self._field in CALL_FIELDS and is_cut_short:
            raise ValueError("the call was cut short")
        self._handle(self._parser.finalize()[1], parts, is_end=True)

    def _handle(
        self, events: list[dict[str, Any]], parts: AnswerParts, is_end: bool = False
    ) -> None:
        for event in events:
            field = event["field"]
            if event["type"] == "region_open":
                self._field = field
                self._trims_start |= field != "content"
            elif event["type"] == "region_chunk":
                if field == "content" or field in REASONING_FIELDS:
                    self._add_text(event["text"], parts)
            elif field == "content":
                if is_end and not self._format.is_native:
                    parts.content += self._spaces
                    self._spaces = ""
            else:
                if field in CALL_FIELDS:
                    self._add_calls(event["value"], parts)
                self._field, self._trims_start, self._spaces = None, True, ""
                closing = self._format.template.fields[field].close_re
                found = closing and closing.search(self._unreported)
                self._unreported = self._unreported[found.end() :] if found else ""

    def _add_text(self, text: str, parts: AnswerParts) -> None:
        self._unreported = self._unreported.partition(text)[2]
        text = self._without_markers(text)
        text = text.lstrip() if self._trims_start else self._spaces + text
        shown = text.rstrip()
        self._spaces = text[len(shown) :]
        self._trims_start &= not text
        if self.is_reasoning:
            parts.reasoning += shown
        else:
            parts.content += shown

    def _add_calls(self, value: Any, parts: AnswerParts) -> None:
        """Raises unless every call has a name, and a JSON object of arguments."""
        calls = [_read_call(each) for each in (value if isinstance(value, list) else [value])]
        for name, arguments in calls:
            if not self.is_complete:
                call_id = "".join(secrets.choice(_ID_CHARS) for _ in range(_ID_LENGTH))
                parts.calls += (ToolCall(self.num_calls, call_id, name, arguments),)
                self.num_calls += 1

    def _without_markers(self, text: str) -> str:
        for marker in self._hidden:
            text = text.replace(marker, "")
        return text


def _read_call(call: dict[str, Any]) -> tuple[str, str]:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + arguments).encode()  # An escape may have stood for half of a surrogate pair.
    if not name or not isinstance(json.loads(arguments), dict):
        raise ValueError("a call needs a name and an object of arguments")
    return name, arguments
