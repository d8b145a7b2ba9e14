"""Writes the llguidance grammar that enforces a request's structured output and tool choice."""

import json
import re
from typing import Any, NamedTuple

import msgspec

from kvferry.serve.api import ApiError, ChatRequest, GenerationRequest
from kvferry.serve.api.body import decode_body
from kvferry.serve.api.chat import Function, ToolPolicy
from kvferry.serve.api.limits import MAX_GRAMMAR_BYTES
from kvferry.serve.worker import call_layout
from kvferry.serve.worker.answer_format import AnswerFormat, CallMode

_Json = dict[str, Any]

# Chat templates write JSON with these separators. If any whitespace were allowed, a weak model
# might generate nothing but whitespace.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_ANY_TEXT = "/(?s:.*)/"


class Grammar(NamedTuple):
    text: str
    param: str
    """The request field that the error names if the grammar does not compile."""


class MarkupTokens:
    """The tokens that no text in a grammar matches: special ones, and tags such as `<think>`."""

    def __init__(self, tokens: dict[str, int]) -> None:
        self._tokens = tokens
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str | int]:
        """The text, with the id of each such token in its place."""
        return [self._tokens.get(part, part) for part in self._pattern.split(text) if part]

    def is_in(self, grammar: str) -> bool:
        return bool(self._pattern.search(grammar.replace("\\", "")))


def grammar_of(
    request: GenerationRequest, answer_format: AnswerFormat | None, markup: MarkupTokens
) -> Grammar | None:
    policy = ToolPolicy()
    if (
        isinstance(request, ChatRequest)
        and answer_format
        and answer_format.call_mode is CallMode.GUIDED
    ):
        policy = request.tool_policy
    param = "structured_outputs" if request.structured_outputs else "response_format"
    answer = None if policy.is_required else _answer(request, param)
    if not policy.functions and answer is None:
        return None
    if policy.functions and answer is None:
        param = "tools"
    _check_size([answer, *(each.parameters for each in policy.functions)], param)
    writer = _Writer(markup)
    endings = [writer.include(answer)] if answer else []
    is_free_text = answer is None and not policy.is_required
    if policy.functions:
        endings += writer.calls(policy, after_free_text=is_free_text)
    reasoning = ""
    if answer_format and isinstance(request, ChatRequest):
        reasoning = writer.reasoning(
            answer_format, may_open=is_free_text or _asks_to_think(request)
        )
    return Grammar(writer.finish(f"{reasoning} ({' | '.join(endings)})"), param)


def _asks_to_think(request: ChatRequest) -> bool:
    asked = request.reasoning_effort not in (None, "none")
    return bool(request.chat_template_kwargs.get("enable_thinking", asked))


def _answer(request: GenerationRequest, param: str) -> _Json | None:
    from llguidance import LLMatcher, grammar_from

    structured, schema = request.structured_outputs, request.schema
    _check_size(structured or schema, param)
    if isinstance(schema, str):
        try:
            schema = dict(decode_body(schema.encode()))
        except ApiError as error:
            raise ApiError(400, f"cannot read the schema: {error}", param=param) from None
    if schema is not None:
        spaces = structured and structured.whitespace_pattern
        return _json_grammar(schema, {"whitespace_pattern": spaces} if spaces else _JSON_STYLE)
    if structured is None:
        return None
    if structured.choice is not None:
        options = " | ".join(map(_quoted, structured.choice))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
    if structured.regex is not None:
        grammar: _Json = json.loads(LLMatcher.grammar_from_regex(structured.regex))["grammars"][0]
        return grammar
    try:
        return {"lark_grammar": grammar_from("grammar", structured.grammar or "")}
    except ValueError as error:
        raise ApiError(400, str(error), param=param) from None


def _json_grammar(schema: _Json, style: _Json) -> _Json:
    return {"json_schema": schema | {"x-guidance": style}}


def _arguments_grammar(function: Function, policy: ToolPolicy) -> _Json:
    # An optional call to a function that is not strict is under the grammar only because of other
    # fields of the request. So keywords that llguidance lacks are skipped there, and not refused.
    is_lenient = not (policy.is_required or function.strict)
    return _json_grammar(_arguments(function), _JSON_STYLE | {"lenient": is_lenient})


def _arguments(function: Function) -> _Json:
    """A function takes no argument that its schema does not name, unless the schema says so."""
    schema = function.parameters or {"properties": {}}
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        message = f"the parameters of {function.name!r} must have the type 'object'"
        raise ApiError(400, message, param="tools")
    schema = schema | {"type": "object"}
    if "properties" in schema and not schema.keys() & _OPEN_ENDED:
        named = set(schema["properties"]) if isinstance(schema["properties"], dict) else set()
        required = schema.get("required")
        if not isinstance(required, list) or all(str(name) in named for name in required):
            return schema | {"additionalProperties": False}
    return schema


def _check_size(value: object, param: str) -> None:
    if (size_bytes := len(msgspec.json.encode(value))) > MAX_GRAMMAR_BYTES:
        message = f"{param} has {size_bytes} bytes, and a grammar may have {MAX_GRAMMAR_BYTES}"
        raise ApiError(400, message, param=param)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class _Writer:
    """A grammar in llguidance's Lark syntax. The methods return expressions for its rules."""

    def __init__(self, markup: MarkupTokens) -> None:
        self._markup = markup
        self._rules: list[str] = []
        self._included: list[_Json] = []

    def finish(self, start: str) -> str:
        # Where only one text can follow, llguidance forces its canonical tokenization. If that has
        # a markup token, llguidance then rejects the token. `no_forcing` allows any tokenization.
        options = {"no_forcing": self._markup.is_in(json.dumps(self._included, ensure_ascii=False))}
        rules = [f"%llguidance {json.dumps(options)}", f"start: {start}", *self._rules]
        main = {"name": "main", "lark_grammar": "\n".join(rules)}
        return json.dumps({"grammars": [main, *self._included]}, ensure_ascii=False)

    def include(self, grammar: _Json) -> str:
        name = f"part{len(self._included)}"
        self._included.append(grammar | {"name": name})
        return "@" + name

    def reasoning(self, answer_format: AnswerFormat, *, may_open: bool) -> str:
        opening, closing = answer_format.think_tags
        if not (answer_format.opens_in_reasoning or may_open):
            return ""
        thoughts = self._text_until(closing) + r" /\n\n?/?"
        return (
            thoughts
            if answer_format.opens_in_reasoning
            else f"({self._literal(opening)} {thoughts})?"
        )

    def calls(self, policy: ToolPolicy, *, after_free_text: bool) -> list[str]:
        """The alternatives: calls alone, or text that may end in calls."""
        functions = " | ".join(
            _quoted(call_layout.BEFORE_NAME + each.name + call_layout.AFTER_NAME)
            + " "
            + self.include(_arguments_grammar(each, policy))
            for each in policy.functions
        )
        closing = self._literal(call_layout.AFTER_ARGUMENTS + call_layout.CLOSE)
        self._rules.append(f"call: ({functions}) {closing}")
        opening = self._literal(call_layout.OPEN)
        calls = "call" if policy.is_single_call else f'call ("\\n" {opening} call)*'
        if not after_free_text:
            return [f"{opening} {calls}"]
        return [
            self._text_without(call_layout.OPEN),
            f"{self._text_until(call_layout.OPEN)} {calls}",
        ]

    def _literal(self, text: str) -> str:
        return " ".join(map(_symbol, self._markup.split(text)))

    def _text_without(self, marker: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {_ANY_TEXT} & ~({_ANY_TEXT} {_quoted(marker)} {_ANY_TEXT})")
        return name

    def _text_until(self, marker: str) -> str:
        """Any text, and then the marker. No text matches a special token."""
        first, *rest = self._markup.split(marker)
        if isinstance(first, int):
            return f"{self._text_without(marker)} {self._literal(marker)}"
        name = f"until{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {_ANY_TEXT} {_quoted(first)}")
        return " ".join([name, *map(_symbol, rest)])


def _symbol(part: str | int) -> str:
    return f"<[{part}]>" if isinstance(part, int) else _quoted(part)
