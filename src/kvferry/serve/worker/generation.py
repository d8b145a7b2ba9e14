"""One HTTP request's work in the engine: its prompts go in, and each choice's text comes out."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Iterator

from msgspec import Struct
from msgspec.structs import astuple, replace

from kvferry.cache import Priority
from kvferry.engine import (
    Failed,
    HandoffEnded,
    Issued,
    Order,
    Output,
    Prefix,
    QueueFullError,
    RefusedError,
    Request,
    RequestId,
    SamplingParams,
    Token,
)
from kvferry.engine.step import Logprobs
from kvferry.handoff import Failure
from kvferry.serve.api import ApiError, ChatRequest, CompletionRequest
from kvferry.serve.worker.text import Detokenizer, StopFilter
from kvferry.serve.worker.worker import Worker

_STATUS = {"handoff_failed": 502, "cache_too_small": 503}
"""By a failure's cause. Any other is a 500, which no router of ours tries again."""
_DEFAULT_COMPLETION_TOKENS = 16
_FULL_QUEUE_PAUSE_S = 0.02
_TURN_S = 0.001
"""How long one request may keep the event loop while it has a backlog of tokens."""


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
        self.last_s = 0.0
        """When its last token was taken."""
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
    """Choice `i` of prompt `p` has the index `p * n + i`. `close` cancels what is still running.

    The engine never waits for the reader. Its outputs pile up here until they are asked for.
    """

    def __init__(
        self,
        worker: Worker,
        body: CompletionRequest | ChatRequest,
        prompts: list[list[int]],
        arrived_s: float,
    ) -> None:
        self.body = body
        self.prompts = prompts
        self.completion_tokens = 0
        self.num_unfinished = len(prompts) * body.n
        """Choices whose last token has not been taken."""
        self._worker = worker
        self._arrived_s = arrived_s
        self._outputs: deque[Output] = deque()
        self._news: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._positions: dict[RequestId, int] = {}
        self._transcripts: dict[int, _Transcript] = {}
        self._cached = [0] * len(prompts)
        self._most_cached = math.inf
        self._handed_over = False

    @property
    def cached_tokens(self) -> int:
        return int(min(sum(self._cached), self._most_cached))

    async def submit(self, send: Order | None = None) -> None:
        """Once a list's first prompt is in, the others wait for room in the engine's queue."""
        request = self._request(send)
        while (position := len(self._positions)) < len(self.prompts):
            if position:
                await asyncio.sleep(0)
                request = replace(request, prompt=self.prompts[position])
            try:
                self._positions[self._worker.submit(request, self._hear)] = position
            except RefusedError as error:
                raise ApiError(400, str(error), param=error.field) from None
            except QueueFullError as error:
                if not position:
                    raise ApiError(429, f"{error}: retry later", code="queue_full") from None
                await asyncio.sleep(_FULL_QUEUE_PAUSE_S)

    def close(self) -> None:
        is_running = self.num_unfinished > 0 and not self._handed_over
        for request_id in self._positions:
            self._worker.forget(request_id, cancel=is_running)

    async def issued(self) -> Issued:
        """Wait for a context-only request's ticket. Its hand-off then outlives this request."""
        while True:
            await self.wait()
            output = self._outputs.popleft()
            if isinstance(output, Issued):
                self._handed_over = True
                self._cached[0] = output.cached_tokens
                return output
            self._note(output)

    def wait(self) -> Awaitable[None]:
        """Wait for an output. With a backlog, this still lets other requests have a turn."""
        if self._outputs:
            return asyncio.sleep(0)
        self._news = self._loop.create_future()
        return self._news

    def take(self) -> Iterator[Delta]:
        """The tokens that have come, but no more than can be written without holding others up."""
        outputs, metrics = self._outputs, self._worker.metrics
        started_s = time.monotonic()
        while outputs and (now_s := time.monotonic()) - started_s < _TURN_S:
            token = outputs.popleft()
            if not isinstance(token, Token):
                self._note(token)
                continue
            position = self._positions[token.request_id]
            index = position * self.body.n + token.choice
            transcript = self._transcripts.get(index)
            if transcript is None:
                transcript = self._transcripts[index] = self._transcript(position)
                self._cached[position] = max(self._cached[position], token.cached_tokens)
                metrics.first_token.observe(now_s - self._arrived_s)
            elif transcript.finished:
                continue  # drawn before the engine heard of the stop string
            else:
                metrics.inter_token.observe(now_s - transcript.last_s)
            transcript.last_s = now_s
            delta = transcript.push(index, token)
            self.completion_tokens += 1
            if delta.finish_reason:
                self.num_unfinished -= 1
                if not token.finish_reason:
                    self._worker.parts.engine.cancel(token.request_id, token.choice)
            yield delta

    def _hear(self, output: Output) -> None:
        self._outputs.append(output)
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def _note(self, output: Output) -> None:
        if isinstance(output, Failed):
            raise ApiError(_STATUS.get(output.cause, 500), output.message, code=output.cause)
        has_failed = isinstance(output, HandoffEnded) and isinstance(output.outcome, Failure)
        if has_failed and (cached_there := self.body.kv_transfer_params.cached_tokens) is not None:
            # What this worker finds in its own cache instead, the prefill worker may have computed.
            self._most_cached = cached_there

    def _transcript(self, position: int) -> _Transcript:
        decode = self._worker.parts.tokenizer.decoder(self.body.skip_special_tokens)
        context = [] if isinstance(self.body, ChatRequest) else self.prompts[position]
        return _Transcript(Detokenizer(decode, context), self.body)

    def _request(self, send: Order | None) -> Request:
        """The first prompt's. The others share all its fields but `prompt`."""
        body, params = self.body, self.body.kv_transfer_params
        default = None if isinstance(body, ChatRequest) else _DEFAULT_COMPLETION_TOKENS
        max_tokens = body.max_completion_tokens or body.max_tokens or default
        eos = frozenset() if body.ignore_eos else self._worker.parts.eos_tokens
        is_labelled = params.is_labelled and params.ticket is None
        return Request(
            prompt=self.prompts[0],
            max_tokens=max_tokens,
            # Proxies ask prefill for one token, whatever else the request says.
            min_tokens=0 if send and max_tokens == 1 else body.min_tokens,
            n=body.n,
            sampling=_sampling(body),
            stop_tokens=eos.union(body.stop_token_ids),
            salt=body.cache_salt,
            priorities=_priorities(body),
            send=send,
            ticket=params.ticket,
            prefix=Prefix(*astuple(params.prefix)) if params.prefix else None,
            label=params.label if is_labelled else None,
            source=params.source if is_labelled and not send else None,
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
