"""A generation in OpenAI's shapes: whole, or as a stream of chunks."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from kvferry.serve.api import DONE, ChatRequest, event
from kvferry.serve.worker.generation import Delta, Generation
from kvferry.serve.worker.tokenizer import Tokenizer

_Json = dict[str, Any]

# JSON has no -inf. This is what OpenAI writes.
_LEAST_LOGPROB = -9999.0


class Reply:
    def __init__(self, generation: Generation, model: str, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._body = body = generation.body
        self._tokenizer = tokenizer
        self._is_chat = isinstance(body, ChatRequest)
        self._with_ids = body.return_token_ids or not tokenizer.has_text
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(16),
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, deltas: list[Delta]) -> _Json:
        choices: list[list[Delta]] = [[] for _ in self._generation.prompts * self._body.n]
        for delta in deltas:
            choices[delta.index].append(delta)
        return self._head | {
            "choices": [self._choice(index, each, True) for index, each in enumerate(choices)],
            "usage": self._usage(),
        }

    async def stream(self, first: Delta, rest: AsyncIterator[Delta]) -> AsyncGenerator[bytes, None]:
        """One chunk per token, so that clients can time tokens and align logprobs."""
        options = self._body.stream_options
        started: set[int] = set()
        delta: Delta | None = first
        while delta:
            choice = self._choice(delta.index, [delta], delta.index not in started)
            started.add(delta.index)
            chunk = self._head | {"choices": [choice]}
            if options.include_usage:
                chunk |= {"usage": self._usage() if options.continuous_usage_stats else None}
            yield event(chunk)
            delta = await anext(rest, None)
        if options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield DONE

    def _choice(self, index: int, deltas: list[Delta], is_start: bool) -> _Json:
        prompt = self._generation.prompts[index // self._body.n]
        text = "".join(delta.text for delta in deltas)
        if is_start and deltas and self._body.echo:
            text = self._tokenizer.decode(prompt, self._body.skip_special_tokens) + text
        choice: _Json = {"index": index}
        if self._is_chat:
            role = {"role": "assistant"} if is_start else {}
            choice["delta" if self._body.stream else "message"] = role | {"content": text}
        else:
            choice["text"] = text
        choice["logprobs"] = self._logprobs(deltas) if deltas and deltas[0].logprobs else None
        choice["finish_reason"] = deltas[-1].finish_reason if deltas else "length"
        if self._with_ids:
            choice["token_ids"] = [delta.token for delta in deltas]
        if is_start and self._body.return_token_ids:
            choice["prompt_token_ids"] = prompt
        return choice

    def _logprobs(self, deltas: list[Delta]) -> _Json:
        entries = [
            self._entry(delta.token, delta.logprobs.chosen)
            | {"top_logprobs": [self._entry(*each) for each in delta.logprobs.top]}
            for delta in deltas
            if delta.logprobs
        ]
        if self._is_chat:
            return {"content": entries, "refusal": None}
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": [delta.offset for delta in deltas],
        }

    def _entry(self, token: int, logprob: float) -> _Json:
        spelling = self._tokenizer.token_bytes(token)
        try:
            name = spelling.decode()
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
        return {"token": name, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(spelling)}

    def _usage(self) -> _Json:
        generation = self._generation
        prompt_tokens = sum(map(len, generation.prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
