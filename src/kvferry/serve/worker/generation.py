"""Submits one HTTP request's prompts to the engine, and receives the tokens of their choices."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Iterator
from itertools import pairwise

from msgspec.structs import replace

from kvferry.engine import (
    Failed,
    HandoffEnded,
    Issued,
    Output,
    QueueFullError,
    RefusedError,
    RequestId,
    Scored,
    Token,
)
from kvferry.engine.prompt_scores import Scores
from kvferry.engine.timeline import Timeline
from kvferry.handoff import Failure
from kvferry.serve.api import ApiError, RequestLog
from kvferry.serve.worker.output_processor import Delta, OutputProcessor
from kvferry.serve.worker.prepare import Prepared
from kvferry.serve.worker.worker import Worker

logger = logging.getLogger(__name__)

_STATUS = {"constraint_failed": 400, "handoff_failed": 502, "cache_too_small": 503}
"""The HTTP status for each cause of failure. Other causes get a 500, which the router passes on."""
_FULL_QUEUE_PAUSE_S = 0.02
_MAX_BUSY_S = 0.001
"""How long one request may keep the event loop while it has a backlog of tokens."""


class Generation:
    """Choice `i` of prompt `p` has the index `p * n + i`. `close` cancels what is still running.

    The engine never waits for the reader. Its outputs pile up here until they are asked for.
    """

    def __init__(self, worker: Worker, prepared: Prepared, arrived_s: float) -> None:
        self.body = body = prepared.body
        self.prompts = prompts = prepared.prompts
        self.scores: dict[int, Scores] = {}
        """Prompt logprobs, by the prompt's position. They arrive before its first token."""
        self.completion_tokens = 0
        self.num_unfinished = len(prompts) * body.n
        """How many choices have not yet had their last token returned by `take`."""
        self._worker, self._prepared = worker, prepared
        self._log = RequestLog.current()
        self._timelines: list[Timeline] = []
        self._arrived_s = arrived_s
        self._outputs: deque[Output] = deque()
        self._wakeup: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._positions: dict[RequestId, int] = {}
        self._processors: dict[int, OutputProcessor] = {}
        self._cached = [0] * len(prompts)
        self._max_cached = math.inf
        self._is_offered = False

    @property
    def cached_tokens(self) -> int:
        return int(min(sum(self._cached), self._max_cached))

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def reasoning_tokens(self) -> int:
        return sum(each.reasoning_tokens for each in self._processors.values())

    async def submit(self) -> None:
        """Give each prompt to the engine.

        If the engine's queue is full, the first prompt is refused with a 429. Later ones wait for
        room, so that a list is served whole or not at all.
        """
        if self._prepared.request.send and len(self.prompts) > 1:
            # Waiting for all of them to be pinned at once could deadlock a small pool.
            logger.warning("a list of prompts gets no ticket: the decode worker will prefill it")
            return
        while (position := len(self._positions)) < len(self.prompts):
            if position:
                await asyncio.sleep(0)
            tokens, timeline = self.prompts[position].tokens, Timeline(self._log.id)
            request = replace(self._prepared.request, prompt=tokens, timeline=timeline)
            try:
                self._positions[self._worker.submit(request, self._on_output)] = position
                self._timelines.append(timeline)
            except RefusedError as error:
                raise ApiError(400, str(error), param=error.field) from None
            except QueueFullError as error:
                if not position:
                    raise ApiError(429, f"{error}: retry later", code="queue_full") from None
                await asyncio.sleep(_FULL_QUEUE_PAUSE_S)

    def close(self) -> None:
        is_running = self.num_unfinished > 0 and not self._is_offered
        for request_id in self._positions:
            self._worker.detach(request_id, cancel=is_running)
        self._log.keep_open()
        if self._is_offered:  # The log line waits for the prefill and the hand-off, to time them.
            self._worker.offers.when_ended(next(iter(self._positions)), self._finish_log)
        else:
            self._finish_log()

    def _finish_log(self) -> None:
        log, now_s = self._log, time.monotonic()
        for timeline in self._timelines:
            for (stage, started_s), (_, ended_s) in pairwise([*timeline.stages, ("", now_s)]):
                log.add_stage(stage, started_s, ended_s)
        log.facts |= {
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
        }
        log.close()

    async def wait_for_ticket(self) -> dict[str, object]:
        """For a prefill request, return the `kv_transfer_params` that the decode worker needs.

        From then on the hand-off outlives the HTTP request, and `close` does not cancel it.
        """
        ticket = (await self._wait_for_issued()).ticket if self._positions else None
        params: dict[str, object] = {
            "do_remote_prefill": True,
            "ticket": ticket,
            "cached_tokens": self.cached_tokens,
        }
        if ticket is not None:
            params["source"] = self._worker.parts.engine.source
        return params

    def wait(self) -> Awaitable[None]:
        """Wait for an output. If one is ready, still yield to the event loop for other requests."""
        if self._outputs:
            return asyncio.sleep(0)
        self._wakeup = self._loop.create_future()
        return self._wakeup

    def take(self) -> Iterator[Delta]:
        """Yield a delta for each token that has arrived, stopping after `_MAX_BUSY_S`."""
        outputs, metrics = self._outputs, self._worker.metrics
        started_s = time.monotonic()
        while outputs and (now_s := time.monotonic()) - started_s < _MAX_BUSY_S:
            token = outputs.popleft()
            if not isinstance(token, Token):
                self._handle_other(token)
                continue
            position = self._positions[token.request_id]
            index = position * self.body.n + token.choice
            processor = self._processors.get(index)
            if processor is None:
                processor = self._processors[index] = OutputProcessor(
                    index, self._prepared, self._worker.parts.tokenizer
                )
                self._cached[position] = max(self._cached[position], token.cached_tokens)
                metrics.first_token.observe(now_s - self._arrived_s)
            elif processor.finished:
                continue  # The engine sampled this token before a stop string cancelled the choice.
            else:
                metrics.inter_token.observe(now_s - processor.last_s)
            processor.last_s = now_s
            delta = processor.push(token)
            self.completion_tokens += len(delta.tokens)
            if delta.finish_reason:
                self.num_unfinished -= 1
                if not token.finish_reason:
                    self._worker.parts.engine.cancel(token.request_id, token.choice)
            yield delta

    async def _wait_for_issued(self) -> Issued:
        while True:
            await self.wait()
            output = self._outputs.popleft()
            if isinstance(output, Issued):
                self._is_offered = True
                self._cached[0] = output.cached_tokens
                if label := self.body.kv_transfer_params.label:
                    self._worker.offers.label(label, output.request_id)
                return output
            self._handle_other(output)

    def _on_output(self, output: Output) -> None:
        self._outputs.append(output)
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _handle_other(self, output: Output) -> None:
        if isinstance(output, Failed):
            raise ApiError(_STATUS.get(output.cause, 500), output.message, code=output.cause)
        if isinstance(output, Scored):
            self.scores[self._positions[output.request_id]] = output.scores
        has_failed = isinstance(output, HandoffEnded) and isinstance(output.outcome, Failure)
        if has_failed and (cached_there := self.body.kv_transfer_params.cached_tokens) is not None:
            # This worker falls back on its own cache. Tokens that the prefill worker computed for
            # the request do not count as cached, even if they are found here.
            self._max_cached = cached_there
