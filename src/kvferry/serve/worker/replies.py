"""Writes a generation in OpenAI's formats, as one JSON object or as a stream of events.

The JSON is joined from encoded fragments. That keeps the cost of a token low, and lets a reply of
many megabytes be written without blocking the event loop or being in memory all at once.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from kvferry.serve.api import DONE, ApiError, ChatRequest, RequestLog
from kvferry.serve.worker.generation import Generation
from kvferry.serve.worker.logprobs import COMPLETION_COLUMNS, LogprobWriter, ScoredPrompt
from kvferry.serve.worker.output_processor import Delta
from kvferry.serve.worker.parsing import AnswerParts
from kvferry.serve.worker.prepare import Prompt
from kvferry.serve.worker.tokenizer import Tokenizer

_Json = dict[str, Any]


class _CollectedChoice:
    """One choice of a reply that is not streamed."""

    def __init__(self) -> None:
        self.parts = AnswerParts()
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.tokens: list[int] = []
        self.logprobs: defaultdict[str, bytearray] = defaultdict(bytearray)
        """For each list in the choice's `logprobs`, its encoded entries with a comma after each."""
        self.last: Delta | None = None

    def add(self, delta: Delta, logprobs: _Json | None) -> None:
        self.content.append(delta.parts.content)
        if delta.parts.reasoning:
            self.reasoning.append(delta.parts.reasoning)
        self.parts.calls += delta.parts.calls
        self.tokens += delta.tokens
        self.last = delta
        for name, column in (logprobs or {}).items():
            self.logprobs[name] += encode(column[0]) + b","

    def as_delta(self, index: int) -> Delta:
        """Merge the choice's deltas into one. A prefill worker's choices have no deltas."""
        self.parts.content, self.parts.reasoning = "".join(self.content), "".join(self.reasoning)
        reasons = (
            (self.last.finish_reason, self.last.stop_reason) if self.last else ("length", None)
        )
        return Delta(index, self.tokens, self.parts, 0, None, *reasons)


class Reply:
    """Call either `stream`, or `collect` and then `whole`."""

    def __init__(self, generation: Generation, model: str, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._body = body = generation.body
        self._writer = LogprobWriter(tokenizer, body.return_tokens_as_token_ids)
        self._is_chat = isinstance(body, ChatRequest)
        self._with_reasoning = isinstance(body, ChatRequest) and body.include_reasoning
        self._with_ids = body.return_token_ids or not tokenizer.has_text
        self._echoes_logprobs = body.echo and body.num_logprobs is not None
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        request_id = body.request_id or RequestLog.current().id
        head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + request_id,
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._head = encode(head)[:-1] + b","
        """The JSON before the choices, which is the same in every event."""
        text = b'"delta":{"content":%b}' if self._is_chat else b'"text":%b'
        self._plain_choice = b'{"index":%d,' + text + b',"logprobs":null,"finish_reason":null%b'
        self._collected: defaultdict[int, _CollectedChoice] = defaultdict(_CollectedChoice)

    async def collect(self) -> None:
        """Wait for every token. Logprobs are slow to encode, so that is done as they arrive."""
        generation = self._generation
        while generation.num_unfinished:
            await generation.wait()
            for delta in generation.take():
                self._collected[delta.index].add(delta, self._logprobs(delta))

    async def whole(self, **extra: object) -> AsyncGenerator[bytes, None]:
        """Yield the JSON of what `collect` has gathered, with `extra` as top-level fields.

        It comes in small parts, because each choice may repeat a long prompt and its logprobs.
        """
        is_long = bool(self._generation.scores) or self._body.n * len(self._generation.prompts) > 1
        for part in self._whole(extra):
            yield part
            if is_long:
                await asyncio.sleep(0)

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Yield one event per token, so that clients can time tokens and align logprobs.

        The events of all the tokens that are waiting go out together. A prompt's scores come
        before a choice's first token, in events of their own.
        """
        generation, options = self._generation, self._body.stream_options
        opening = b"data: " + self._head + b'"choices":['
        closing = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"
        has_running_usage = options.include_usage and options.continuous_usage_stats
        started: set[int] = set()
        while generation.num_unfinished:
            await generation.wait()
            parts: list[bytes] = []
            try:
                for delta in generation.take():
                    if has_running_usage:
                        closing = b'],"usage":%b}\n\n' % encode(self._usage())
                    if delta.index in started:
                        parts += opening, self._later_choice(delta), closing
                        continue
                    for number, event in enumerate(self._first_events(delta, not started)):
                        if number:
                            yield b"".join(parts)
                            parts.clear()
                            await asyncio.sleep(0)
                        parts += b"data: ", self._head, event, closing
                    started.add(delta.index)
            except ApiError:
                if parts:
                    yield b"".join(parts)
                raise
            if not generation.num_unfinished:
                if options.include_usage:
                    parts += opening, b'],"usage":%b}\n\n' % encode(self._usage())
                parts.append(DONE)
            if parts:
                yield b"".join(parts)

    def _whole(self, extra: _Json) -> Iterator[bytes]:
        yield self._head + b'"choices":['
        for index in range(len(self._generation.prompts) * self._body.n):
            if index:
                yield b","
            yield from self._whole_choice(index, self._collected.pop(index, _CollectedChoice()))
        yield b"],"
        if self._is_chat and (scored := self._scored(0)):
            yield from self._prompt_logprobs(scored)
        yield encode({"usage": self._usage()} | self._top_level_ids() | extra)[1:]

    def _whole_choice(self, index: int, collected: _CollectedChoice) -> Iterator[bytes]:
        columns = {name: Raw(b"[" + data[:-1] + b"]") for name, data in collected.logprobs.items()}
        choice = self._choice(collected.as_delta(index), columns, is_start=True)
        if self._is_chat or not (scored := self._scored(index)):
            yield encode(choice)
            return
        yield b"{"
        yield from self._prompt_logprobs(scored)
        if self._echoes_logprobs:
            del choice["logprobs"]
            for number, name in enumerate(COMPLETION_COLUMNS):
                yield (b"," if number else b'"logprobs":{') + encode(name) + b":"
                slices = (self._echo_column(index, scored, name, at) for at in scored.slices())
                yield from _array(slices, bytes(collected.logprobs[name][:-1]))
            yield b"},"
        yield encode(choice)[1:]

    def _prompt_logprobs(self, scored: ScoredPrompt) -> Iterator[bytes]:
        if (num_top := self._body.prompt_logprobs) is not None:
            yield b'"prompt_logprobs":'
            yield from _array(scored.entries(at, num_top) for at in scored.slices())
            yield b","

    def _first_events(self, delta: Delta, is_first_choice: bool) -> Iterator[bytes]:
        """Yield a choice's prompt logprobs and first token. The caller adds each event's frame."""
        top = self._top_level_ids() if is_first_choice else {}
        scored, is_start = self._scored(delta.index), True
        if scored and (is_first_choice or not self._is_chat):
            for positions in scored.slices():
                logprobs = None
                if self._echoes_logprobs:
                    logprobs = {
                        name: self._echo_column(delta.index, scored, name, positions)
                        for name in COMPLETION_COLUMNS
                    }
                nothing = Delta(delta.index, [], AnswerParts(), 0, None, None)
                choice = self._choice(nothing, logprobs, is_start=is_start)
                if (num_top := self._body.prompt_logprobs) is not None:
                    holder = top if self._is_chat else choice
                    holder["prompt_logprobs"] = scored.entries(positions, num_top)
                yield encode(top | {"choices": [choice]})[1:-2]
                top, is_start = {}, False
        choice = self._choice(delta, self._logprobs(delta), is_start=is_start)
        yield encode(top | {"choices": [choice]})[1:-2]

    def _later_choice(self, delta: Delta) -> bytes:
        """Most tokens add only some content, and are written without building a dict."""
        parts = delta.parts
        if delta.finish_reason or delta.logprobs or parts.reasoning or parts.calls:
            return encode(self._choice(delta, self._logprobs(delta)))
        ids = b',"token_ids":[%d]}' % delta.tokens[0] if self._with_ids else b"}"
        return self._plain_choice % (delta.index, encode(parts.content), ids)

    def _choice(self, delta: Delta, logprobs: _Json | None, *, is_start: bool = False) -> _Json:
        body = self._body
        choice: _Json = {"index": delta.index}
        if self._is_chat:
            choice["delta" if body.stream else "message"] = self._message(delta.parts, is_start)
            logprobs = logprobs and logprobs | {"refusal": None}
        elif is_start:
            choice["text"] = self._prompt(delta.index).echo + delta.parts.content
        else:
            choice["text"] = delta.parts.content
        choice["logprobs"] = logprobs or None
        choice["finish_reason"] = delta.finish_reason
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self._with_ids:
            choice["token_ids"] = delta.tokens
        if is_start and body.return_token_ids:
            choice["prompt_token_ids"] = self._prompt(delta.index).tokens
        return choice

    def _message(self, parts: AnswerParts, is_start: bool) -> _Json:
        message: _Json = {"role": "assistant"} if is_start else {}
        if parts.content or not (parts.reasoning or parts.calls):
            message["content"] = parts.content
        elif not self._body.stream:
            message["content"] = None
        if parts.reasoning and self._with_reasoning:
            # vLLM's clients read the first name, and DeepSeek's and SGLang's the second.
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [
                ({"index": number} if self._body.stream else {})
                | {"id": id_, "type": "function", "function": {"name": name, "arguments": text}}
                for number, id_, name, text in parts.calls
            ]
        return message

    def _logprobs(self, delta: Delta) -> _Json | None:
        if delta.logprobs is None:
            return None
        if self._is_chat:
            return self._writer.for_chat(delta.tokens[0], delta.logprobs)
        offset = len(self._prompt(delta.index).echo) + delta.offset
        return self._writer.for_completion(delta.tokens[0], delta.logprobs, offset)

    def _echo_column(self, index: int, scored: ScoredPrompt, name: str, at: slice) -> list[Any]:
        offsets = self._prompt(index).offsets or []
        return scored.column(name, at, self._body.num_logprobs or 0, offsets)

    def _prompt(self, index: int) -> Prompt:
        return self._generation.prompts[index // self._body.n]

    def _scored(self, index: int) -> ScoredPrompt | None:
        scores = self._generation.scores.get(index // self._body.n)
        if scores is None:
            return None
        return ScoredPrompt(self._prompt(index).tokens, scores, self._writer)

    def _top_level_ids(self) -> _Json:
        """vLLM's chat replies have the prompt's token ids at the top level."""
        if self._is_chat and self._body.return_token_ids:
            return {"prompt_token_ids": self._prompt(0).tokens}
        return {}

    def _usage(self) -> _Json:
        generation = self._generation
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
        if reasoning_tokens := self._is_chat and generation.reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


def _array(slices: Iterable[list[Any]], encoded_rest: bytes = b"") -> Iterator[bytes]:
    """Join the slices into one JSON array. There must be at least one, and none may be empty."""
    for number, entries in enumerate(slices):
        yield (b"," if number else b"[") + encode(entries)[1:-1]
    yield b"," + encoded_rest + b"]" if encoded_rest else b"]"
