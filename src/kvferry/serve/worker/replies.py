"""A generation in OpenAI's shapes: whole, or as a stream of chunks."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from kvferry.serve.api import DONE, ApiError, ChatRequest
from kvferry.serve.worker.generation import Delta, Generation
from kvferry.serve.worker.tokenizer import Tokenizer

_Json = dict[str, Any]

# JSON has no -inf. This is what OpenAI writes.
_LEAST_LOGPROB = -9999.0


class _Draft:
    """One choice of a reply that is not streamed."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.tokens: list[int] = []
        self.logprobs: defaultdict[str, bytearray] = defaultdict(bytearray)
        """By column: the encoded entries, each followed by a comma."""
        self.finish_reason: str | None = "length"


class Reply:
    def __init__(self, generation: Generation, model: str, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._body = body = generation.body
        self._tokenizer = tokenizer
        self._is_chat = isinstance(body, ChatRequest)
        self._with_ids = body.return_token_ids or not tokenizer.has_text
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(16),
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._opening = encode(head)[:-1] + b',"choices":['
        """The JSON before the choices, which is the same in every event."""
        self._drafts: defaultdict[int, _Draft] = defaultdict(_Draft)
        self._prompt_texts: dict[int, str] = {}

    async def collect(self) -> None:
        """Wait for every token. Their logprobs are encoded as they come, as that is slow work."""
        generation = self._generation
        while generation.num_unfinished:
            await generation.wait()
            for delta in generation.take():
                draft = self._drafts[delta.index]
                draft.texts.append(delta.text)
                draft.tokens.append(delta.token)
                draft.finish_reason = delta.finish_reason
                for name, column in (self._logprobs(delta) or {}).items():
                    draft.logprobs[name] += encode(column[0]) + b","

    async def whole(self, **extra: object) -> AsyncGenerator[bytes, None]:
        """What `collect` has gathered, one choice at a time, since each may repeat the prompt."""
        yield self._opening
        for index in range(len(self._generation.prompts) * self._body.n):
            if index:
                await asyncio.sleep(0)
                yield b","
            draft = self._drafts.pop(index, None) or _Draft()
            columns = {name: Raw(b"[" + data[:-1] + b"]") for name, data in draft.logprobs.items()}
            text = "".join(draft.texts)
            yield self._choice(index, text, draft.tokens, columns, draft.finish_reason, True)
        yield b"]," + encode({"usage": self._usage()} | extra)[1:]

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """One event per token, so that clients can time tokens and align logprobs.

        The events of all the tokens that are waiting go out together.
        """
        generation, options = self._generation, self._body.stream_options
        opening = b"data: " + self._opening
        closing = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"
        has_running_usage = options.include_usage and options.continuous_usage_stats
        started: set[int] = set()
        while generation.num_unfinished:
            await generation.wait()
            parts: list[bytes] = []
            try:
                for delta in generation.take():
                    index, logprobs = delta.index, self._logprobs(delta)
                    is_start = index not in started
                    started.add(index)
                    choice = self._choice(
                        index, delta.text, [delta.token], logprobs, delta.finish_reason, is_start
                    )
                    if has_running_usage:
                        closing = b'],"usage":%b}\n\n' % encode(self._usage())
                    parts += opening, choice, closing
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

    def _choice(
        self,
        index: int,
        text: str,
        tokens: list[int],
        logprobs: _Json | None,
        finish_reason: str | None,
        is_start: bool,
    ) -> bytes:
        body = self._body
        if is_start and tokens and body.echo:
            text = self._prompt_text(index // body.n) + text
        choice: _Json = {"index": index}
        if self._is_chat:
            message = {"role": "assistant", "content": text} if is_start else {"content": text}
            choice["delta" if body.stream else "message"] = message
            logprobs = logprobs and logprobs | {"refusal": None}
        else:
            choice["text"] = text
        choice["logprobs"] = logprobs or None
        choice["finish_reason"] = finish_reason
        if self._with_ids:
            choice["token_ids"] = tokens
        if is_start and body.return_token_ids:
            choice["prompt_token_ids"] = self._generation.prompts[index // body.n]
        return encode(choice)

    def _prompt_text(self, position: int) -> str:
        if position not in self._prompt_texts:
            decode = self._tokenizer.decoder(self._body.skip_special_tokens)
            self._prompt_texts[position] = decode(self._generation.prompts[position])
        return self._prompt_texts[position]

    def _logprobs(self, delta: Delta) -> _Json | None:
        """The columns of a choice's `logprobs`, each with this token's entry alone."""
        if delta.logprobs is None:
            return None
        entry = self._entry(delta.token, delta.logprobs.chosen)
        top = [self._entry(*each) for each in delta.logprobs.top]
        if self._is_chat:
            return {"content": [entry | {"top_logprobs": top}]}
        return {
            "tokens": [entry["token"]],
            "token_logprobs": [entry["logprob"]],
            "top_logprobs": [{each["token"]: each["logprob"] for each in (*top, entry)}],
            "text_offset": [delta.offset],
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
