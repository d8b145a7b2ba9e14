"""One HTTP request's work in the engine: its prompts go in, and each choice's text comes out."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Iterator
from itertools import pairwise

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
    Scored,
    Token,
)
from kvferry.engine.constraints import Constraint
from kvferry.engine.prompt_scores import Scores
from kvferry.engine.trail import Trail
from kvferry.handoff import Failure
from kvferry.serve.api import ApiError, ChatRequest, CompletionRequest, RequestLog
from kvferry.serve.worker.parsing import AnswerParser
from kvferry.serve.worker.prompts import Prepared
from kvferry.serve.worker.text import Detokenizer
from kvferry.serve.worker.transcript import Delta, Transcript
from kvferry.serve.worker.worker import Worker

_STATUS = {"constraint_failed": 400, "handoff_failed": 502, "cache_too_small": 503}
"""By a failure's cause. Any other is a 500, which no router of ours tries again."""
_DEFAULT_COMPLETION_TOKENS = 16
_FULL_QUEUE_PAUSE_S = 0.02
_TURN_S = 0.001
"""How long one request may keep the event loop while it has a backlog of tokens."""


class Generation:
    """Choice `i` of prompt `p` has the index `p * n + i`. `close` cancels what is still running.

    The engine never waits for the reader. Its outputs pile up here until they are asked for.
    """

    def __init__(
        self,
        worker: Worker,
        body: CompletionRequest | ChatRequest,
        prepared: Prepared,
        constraint: Constraint | None,
        arrived_s: float,
    ) -> None:
        self.body = body
        self.prompts = prompts = prepared.prompts
        self.scores: dict[int, Scores] = {}
        """By position. A prompt's come before its first token."""
        self.completion_tokens = 0
        self.num_unfinished = len(prompts) * body.n
        """Choices whose last token has not been taken."""
        self._worker, self._form, self._constraint = worker, prepared.form, constraint
        self._log = RequestLog.current()
        self._trails: list[Trail] = []
        self._arrived_s = arrived_s
        self._outputs: deque[Output] = deque()
        self._news: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._positions: dict[RequestId, int] = {}
        self._transcripts: dict[int, Transcript] = {}
        self._cached = [0] * len(prompts)
        self._most_cached = math.inf
        self._handed_over = False

    @property
    def cached_tokens(self) -> int:
        return int(min(sum(self._cached), self._most_cached))

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def reasoning_tokens(self) -> int:
        return sum(each.reasoning_tokens for each in self._transcripts.values())

    async def submit(self, send: Order | None = None) -> None:
        """Once a list's first prompt is in, the others wait for room in the engine's queue."""
        request = self._request(send)
        while (position := len(self._positions)) < len(self.prompts):
            if position:
                await asyncio.sleep(0)
                tokens = self.prompts[position].tokens
                request = replace(request, prompt=tokens, trail=Trail(self._log.id))
            try:
                self._positions[self._worker.submit(request, self._hear)] = position
                self._trails += filter(None, [request.trail])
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
        self._log.hold()
        if self._handed_over:  # The prompt may still be running, and is yet to be fetched.
            self._worker.after_offer(next(iter(self._positions)), self._report)
        else:
            self._report()

    def _report(self) -> None:
        log, now_s = self._log, time.monotonic()
        for trail in self._trails:
            for (stage, started_s), (_, ended_s) in pairwise([*trail.stages, ("", now_s)]):
                log.add_stage(stage, started_s, ended_s)
        log.facts |= {
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
        }
        log.release()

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
                transcript = self._transcripts[index] = self._transcript(index, position)
                self._cached[position] = max(self._cached[position], token.cached_tokens)
                metrics.first_token.observe(now_s - self._arrived_s)
            elif transcript.finished:
                continue  # drawn before the engine heard of the stop string
            else:
                metrics.inter_token.observe(now_s - transcript.last_s)
            transcript.last_s = now_s
            delta = transcript.push(token)
            self.completion_tokens += len(delta.tokens)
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
        if isinstance(output, Scored):
            self.scores[self._positions[output.request_id]] = output.scores
        has_failed = isinstance(output, HandoffEnded) and isinstance(output.outcome, Failure)
        if has_failed and (cached_there := self.body.kv_transfer_params.cached_tokens) is not None:
            # What this worker finds in its own cache instead, the prefill worker may have computed.
            self._most_cached = cached_there

    def _transcript(self, index: int, position: int) -> Transcript:
        tokenizer, prompt, form = self._worker.parts.tokenizer, self.prompts[position], self._form
        hidden = tokenizer.hidden_tokens(self.body.skip_special_tokens)
        if form and form.markers:
            hidden = set(hidden) - form.markers.keys()
        detokenizer = Detokenizer(tokenizer, hidden, prompt.context, prompt.echoes_unfinished_end)
        parser = AnswerParser(form, self.body.skip_special_tokens) if form else None
        return Transcript(index, self.body, detokenizer, parser)

    def _request(self, send: Order | None) -> Request:
        """The first prompt's. The others share all its fields but `prompt`."""
        body, params = self.body, self.body.kv_transfer_params
        default = None if isinstance(body, ChatRequest) else _DEFAULT_COMPLETION_TOKENS
        max_tokens = body.max_completion_tokens or body.max_tokens or default
        if body.only_scores:
            max_tokens = 1  # The engine ends a request by drawing, and that token is dropped.
        wanted = [body.prompt_logprobs, body.num_logprobs if body.echo else None]
        eos = frozenset() if body.ignore_eos else self._worker.parts.eos_tokens
        is_labelled = params.is_labelled and params.ticket is None
        return Request(
            prompt=self.prompts[0].tokens,
            max_tokens=max_tokens,
            # Proxies ask prefill for one token, whatever else the request says.
            min_tokens=0 if send and max_tokens == 1 else body.min_tokens,
            n=body.n,
            sampling=_sampling(body),
            stop_tokens=eos.union(body.stop_token_ids),
            constraint=None if send else self._constraint,
            prompt_logprobs=max((each for each in wanted if each is not None), default=None),
            salt=body.cache_salt,
            priorities=_priorities(body),
            send=send,
            ticket=params.ticket,
            prefix=Prefix(*astuple(params.prefix)) if params.prefix else None,
            label=params.label if is_labelled else None,
            source=params.source if is_labelled and not send else None,
            trail=Trail(self._log.id),
        )


def _sampling(body: CompletionRequest | ChatRequest) -> SamplingParams:
    return SamplingParams(
        temperature=body.temperature,
        top_k=body.top_k if body.top_k > 0 else None,
        top_p=body.top_p,
        min_p=body.min_p,
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        logprobs=body.num_logprobs,
    )


def _priorities(body: CompletionRequest | ChatRequest) -> tuple[Priority, ...]:
    try:
        return tuple(Priority(*astuple(each)) for each in body.cache_priorities)
    except ValueError as error:
        raise ApiError(400, f"cache_priorities: {error}", param="cache_priorities") from None
