"""One HTTP request's work in the engine: its prompts go in, and each choice's text comes out."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial

from msgspec import Struct
from msgspec.structs import astuple

from kvferry.cache import Priority
from kvferry.engine import (
    Failed,
    HandoffEnded,
    Issued,
    Order,
    Output,
    QueueFullError,
    RefusedError,
    Request,
    RequestId,
    SamplingParams,
    Token,
)
from kvferry.engine.step import Logprobs
from kvferry.handoff import Receipt
from kvferry.serve.api import ApiError, ChatRequest, CompletionRequest
from kvferry.serve.worker.text import Detokenizer, StopFilter
from kvferry.serve.worker.worker import Worker

_STATUS = {"handoff_failed": 502, "cache_too_small": 503, "step_failed": 500}
_DEFAULT_COMPLETION_TOKENS = 16


class Delta(Struct, frozen=True):
    """One token of one choice, and the text that it lets through."""

    index: int
    token: int
    text: str
    offset: int
    """How much text the choice had before this token."""
    logprobs: Logprobs | None
    finish_reason: str | None


class _Transcript:
    def __init__(self, detokenizer: Detokenizer, body: CompletionRequest | ChatRequest) -> None:
        self.finished = False
        self._detokenizer = detokenizer
        self._filter = StopFilter(body.stops, body.include_stop_str_in_output)
        self._body = body
        self._num_tokens = self._num_chars = 0

    def push(self, index: int, token: Token) -> Delta:
        self._num_tokens += 1
        reason = token.finish_reason
        hidden = reason == "stop" and not self._body.include_stop_str_in_output
        new = "" if hidden else self._detokenizer.push(token.token)
        new += self._detokenizer.flush() if reason else ""
        text = self._filter.push(new, may_stop=self._num_tokens >= self._body.min_tokens)
        if self._filter.stopped:
            reason = "stop"
        elif reason:
            text += self._filter.flush()
        self.finished = reason is not None
        offset, self._num_chars = self._num_chars, self._num_chars + len(new)
        return Delta(index, token.token, text, offset, token.logprobs, reason)


class Generation:
    """Choice `i` of prompt `p` has the index `p * n + i`. `close` cancels what is still running."""

    def __init__(
        self, worker: Worker, body: CompletionRequest | ChatRequest, prompts: list[list[int]]
    ) -> None:
        self.body = body
        self.prompts = prompts
        self.completion_tokens = 0
        self._worker = worker
        self._outputs: asyncio.Queue[Output] = asyncio.Queue()
        self._positions: dict[RequestId, int] = {}
        self._cached = [0] * len(prompts)
        self._handed_over = False

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached)

    def submit(self, send: Order | None = None) -> None:
        for position, prompt in enumerate(self.prompts):
            try:
                request_id = self._worker.submit(self._request(prompt, send), self._outputs)
            except RefusedError as error:
                raise ApiError(400, str(error), param=error.field) from None
            except QueueFullError as error:
                raise ApiError(429, f"{error}: retry later", code="queue_full") from None
            self._positions[request_id] = position

    def close(self) -> None:
        for request_id in self._positions:
            self._worker.forget(request_id, cancel=not self._handed_over)

    async def issued(self) -> Issued:
        """Wait for a context-only request's ticket. Its hand-off then outlives this request."""
        while not isinstance(output := await self._next(), Issued):
            pass
        self._handed_over = True
        self._cached[0] = output.cached_tokens
        return output

    async def deltas(self, arrived_s: float) -> AsyncIterator[Delta]:
        metrics, n = self._worker.metrics, self.body.n
        transcripts: dict[int, _Transcript] = {}
        last_s: dict[int, float] = {}
        unfinished = len(self.prompts) * n
        while unfinished:
            token = await self._next()
            if not isinstance(token, Token):
                continue
            position = self._positions[token.request_id]
            index = position * n + token.choice
            if index not in transcripts:
                transcripts[index] = self._transcript(position)
                self._cached[position] = max(self._cached[position], token.cached_tokens)
            elif transcripts[index].finished:
                continue  # drawn before the engine heard of the stop string
            delta = transcripts[index].push(index, token)
            self.completion_tokens += 1

            now_s = time.monotonic()
            latency = metrics.inter_token if index in last_s else metrics.first_token
            latency.observe(now_s - last_s.get(index, arrived_s))
            last_s[index] = now_s
            metrics.generated_tokens.inc()

            if delta.finish_reason:
                unfinished -= 1
                if not token.finish_reason:
                    self._worker.parts.engine.cancel(token.request_id, token.choice)
            yield delta

    async def _next(self) -> Output:
        output = await self._outputs.get()
        if isinstance(output, Failed):
            raise ApiError(_STATUS[output.cause], output.message, code=output.cause)
        if isinstance(output, HandoffEnded) and isinstance(output.outcome, Receipt):
            # Of the KV that arrived, only the prefill worker's own hit was served from a cache.
            claimed = self.body.kv_transfer_params.cached_tokens or 0
            self._cached[0] = min(claimed, len(self.prompts[0]) - 1)
        return output

    def _transcript(self, position: int) -> _Transcript:
        decode = partial(
            self._worker.parts.tokenizer.decode, skip_special_tokens=self.body.skip_special_tokens
        )
        context = [] if isinstance(self.body, ChatRequest) else self.prompts[position]
        return _Transcript(Detokenizer(decode, context), self.body)

    def _request(self, prompt: list[int], send: Order | None) -> Request:
        body = self.body
        default = None if isinstance(body, ChatRequest) else _DEFAULT_COMPLETION_TOKENS
        max_tokens = body.max_completion_tokens or body.max_tokens or default
        eos = frozenset() if body.ignore_eos else self._worker.parts.eos_tokens
        return Request(
            prompt=prompt,
            max_tokens=max_tokens,
            # Proxies ask prefill for one token, whatever else the request says.
            min_tokens=0 if send and max_tokens == 1 else body.min_tokens,
            n=body.n,
            sampling=_sampling(body),
            stop_tokens=eos.union(body.stop_token_ids),
            salt=body.cache_salt,
            priorities=_priorities(body),
            send=send,
            ticket=body.kv_transfer_params.ticket,
        )


def _sampling(body: CompletionRequest | ChatRequest) -> SamplingParams:
    if isinstance(body, ChatRequest):
        logprobs = body.top_logprobs if body.logprobs else None
    else:
        logprobs = body.logprobs
    return SamplingParams(
        temperature=body.temperature,
        top_k=body.top_k if body.top_k > 0 else None,
        top_p=body.top_p,
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        logprobs=logprobs,
    )


def _priorities(body: CompletionRequest | ChatRequest) -> tuple[Priority, ...]:
    try:
        return tuple(Priority(*astuple(each)) for each in body.cache_priorities)
    except ValueError as error:
        raise ApiError(400, f"cache_priorities: {error}", param="cache_priorities") from None
