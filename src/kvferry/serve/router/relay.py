"""Takes one job through all the router's steps, and relays the decode worker's reply.

Until the client has been sent anything, a job whose worker fails is tried again on another.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Any

from kvferry.serve.api import ApiError, RequestLog, parse_events
from kvferry.serve.api.app import WHOLE_REPLY_BYTES
from kvferry.serve.api.requests import LentPrefix
from kvferry.serve.router.admission import Admission
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.dispatch import call_workers
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.http_client import Call, NoRoomYet, WorkerLost
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.loans import Loans
from kvferry.serve.router.metrics import RouterMetrics
from kvferry.serve.router.planning import Planner, Route
from kvferry.serve.router.tokenizing import RemoteTokenizer

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5
_END_OF_EVENT = b"\n\n"
_OPENING_TYPES = ("response.created", "response.in_progress", "message_start", "ping")

_Reply = tuple[bytes, AsyncIterator[bytes]]
"""The first part of a reply's body, and the parts that are still to come."""


class Relay:
    def __init__(
        self,
        fleet: Fleet,
        admission: Admission,
        planner: Planner,
        loans: Loans,
        config: RouterConfig,
        metrics: RouterMetrics,
    ) -> None:
        self._fleet = fleet
        self._tokenizer = RemoteTokenizer(fleet)
        self._admission = admission
        self._planner = planner
        self._loans = loans
        self._order = config.handoff_order
        self._metrics = metrics

    async def answer(self, job: Job) -> AsyncGenerator[bytes, None]:
        """Yield the reply's body in parts. Each part of a stream consists of whole events."""
        arrived_at, has_begun = time.monotonic(), False
        request_log = RequestLog.current()
        job = await self._tokenizer.with_tokens(job)
        if job.is_plain_text and job.list_item is None:
            self._admission.require_queue_room(1)  # The queue may have filled in the meantime.
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                async with AsyncExitStack() as stack:
                    route = await self._admit(job, stack, is_retry=attempt > 1)
                    with request_log.stage("first_byte"):
                        first, rest = await self._borrow_and_call(route, stack)
                    has_begun = True
                    route.release(route.prefill)
                    if job.is_streamed and job.waits_for_first_token:
                        self._metrics.first_token.observe(time.monotonic() - arrived_at)
                    with route.decode.marking_down_if_lost(job):
                        yield first
                        async for part in rest:
                            yield part
                return
            except WorkerLost as error:
                if has_begun or attempt == _MAX_ATTEMPTS:
                    raise ApiError(503, str(error), code="worker_lost") from None
                log.warning("trying a request again: %s", error)
                self._metrics.retries.inc()

    async def _admit(self, job: Job, stack: AsyncExitStack, *, is_retry: bool) -> Route:
        """Wait for the job's route. `stack` releases it."""
        queued_at = time.monotonic()
        with RequestLog.current().stage("queue"):
            if job.is_queued:
                admitted = self._admission.admit(job, is_retry=is_retry)
            else:
                worker = await self._planner.choose_unqueued(job)
                admitted = self._admission.admit_unqueued(job, worker)
            route = await stack.enter_async_context(admitted)
        if job.generates:
            self._metrics.queue_time.observe(time.monotonic() - queued_at)
        return route

    async def _borrow_and_call(self, route: Route, stack: AsyncExitStack) -> _Reply:
        """While a worker's own queue is full, back off and repeat both steps on the same route."""
        pause_s = _FIRST_PAUSE_S
        calls = await stack.enter_async_context(AsyncExitStack())
        prefix = await self._borrow(route)
        self._record(route)
        while True:
            try:
                return await self._call(route, prefix, calls)
            except NoRoomYet:
                await calls.aclose()
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                prefix = await self._borrow(route)

    async def _borrow(self, route: Route) -> LentPrefix | None:
        """Get a ticket for the route's loan, if it has one. A miss may change the route."""
        loan, tokens = route.loan, route.job.prompt.tokens
        if loan is None or tokens is None:
            return None
        with RequestLog.current().stage("borrow"):
            prefix = await self._loans.borrow(loan, tokens)
        self._metrics.loans.labels("lent" if prefix else "missed").inc()
        self._planner.revise(route, prefix.num_tokens if prefix else 0)
        if prefix and route.prefill is loan.lender:
            self._loans.decline(loan, prefix)  # The lender now computes the prompt itself.
            return None
        return prefix

    def _record(self, route: Route) -> None:
        """Put the final route in the request's log line and in the metrics."""
        workers = {"prefill": route.prefill, "decode": route.decode}
        RequestLog.current().facts |= {role: one.url for role, one in workers.items() if one}
        if route.job.generates:
            self._metrics.prompts.labels("remote" if route.prefill else "local").inc()
        if route.fallback:
            self._metrics.fallbacks[route.fallback].inc()

    async def _call(self, route: Route, prefix: LentPrefix | None, stack: AsyncExitStack) -> _Reply:
        """Call the workers and wait for the reply to begin. On failure, free the KV they pinned."""
        # The router chooses a label so that it can decline the hand-off even if it gets no ticket.
        label = secrets.token_hex(16)
        try:
            call = await call_workers(route, self._order, label, prefix, stack)
            with route.decode.marking_down_if_lost(route.job):
                return await self._read_first_part(route, call, stack)
        except BaseException:
            if route.prefill and not route.prefill.is_foreign:
                self._fleet.decline(route.prefill, {"label": label})
            if route.loan and prefix:
                self._loans.decline(route.loan, prefix)
            raise

    async def _read_first_part(self, route: Route, call: Call, stack: AsyncExitStack) -> _Reply:
        await route.decode.require_success(call)
        # A client that reads slowly must not keep other jobs off the worker.
        call.when_done_or_backlogged(lambda: self._admission.release(route))
        if not call.is_event_stream:
            return await call.read(WHOLE_REPLY_BYTES), call
        # Only vLLM sends events before the first token.
        delay_opening = route.decode.is_foreign and route.job.waits_for_first_token
        events = whole_events(call, delay_opening=delay_opening)
        await stack.enter_async_context(aclosing(events))
        return await anext(events, b""), events


async def whole_events(
    stream: AsyncIterable[bytes], *, delay_opening: bool
) -> AsyncGenerator[bytes, None]:
    """Regroup the bytes of a stream so that each part ends where an event ends.

    With `delay_opening`, the events before the first token are sent only together with it. Until
    then the client has seen nothing, so the job can still move to another worker.
    """
    pending, has_begun = b"", not delay_opening
    async for data in stream:
        if has_begun and not pending and data.endswith(_END_OF_EVENT):
            yield data
            continue
        whole, end, rest = (pending + data).rpartition(_END_OF_EVENT)
        has_begun = has_begun or any(map(_has_output, parse_events(whole)))
        if has_begun and end:
            pending = rest
            yield whole + end
        else:
            pending += data
    if pending:
        yield pending


def _has_output(event: dict[str, Any]) -> bool:
    """False for an event that only opens a response or a message, or announces a chat's role."""
    if event.get("type") in _OPENING_TYPES:
        return False
    for choice in event.get("choices") or [{}]:
        delta = choice.get("delta") or {}
        content = [value for field, value in delta.items() if field != "role"]
        if "role" not in delta or any(content) or choice.get("token_ids"):
            return True
    return False
