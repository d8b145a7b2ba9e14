"""Carry one job through prefill and decode, on other workers if these fail before a token."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from typing import Any

import msgspec

from kvferry.serve.api import ApiError, RequestLog
from kvferry.serve.api.app import WHOLE_REPLY_BYTES
from kvferry.serve.api.request_log import ID_HEADER
from kvferry.serve.api.requests import LentPrefix
from kvferry.serve.router.admission import Admission, no_worker_ready
from kvferry.serve.router.calls import Call, NoRoomYet, WorkerLost
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.formats import OWN_TOKENIZER_PATHS
from kvferry.serve.router.jobs import Job, name_ticket_version
from kvferry.serve.router.metrics import RouterMetrics
from kvferry.serve.router.planning import Route, adds_little
from kvferry.serve.router.replies import from_first_token, whole_events
from kvferry.serve.router.source import confirms
from kvferry.serve.router.stored import find_store
from kvferry.serve.router.tokenizing import Tokenizing
from kvferry.serve.router.worker import Worker

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5

_Params = dict[str, Any]


class _Prefilled(msgspec.Struct):
    kv_transfer_params: _Params | None = None


class Relay:
    def __init__(
        self, fleet: Fleet, admission: Admission, config: RouterConfig, metrics: RouterMetrics
    ) -> None:
        self._fleet = fleet
        self._admission = admission
        self._metrics = metrics
        self._tokenizing = Tokenizing(fleet)
        self._order = config.handoff_order

    async def answer(self, job: Job) -> AsyncGenerator[bytes, None]:
        """Yield the reply's body in parts. Those of a streamed job hold whole events."""
        arrived_at, has_begun = time.monotonic(), False
        request_log = RequestLog.current()
        job = await self._tokenizing.with_tokens(job)
        if job.is_plain_text and job.own_prompt is None:
            self._admission.check_room(1)  # The queue may have filled while it was tokenized.
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                async with AsyncExitStack() as stack:
                    route = await self._admit(job, stack, is_retry=attempt > 1)
                    with request_log.stage("first_byte"):
                        first, rest = await self._begin_when_there_is_room(job, route, stack)
                    has_begun = True
                    route.release(route.prefill)
                    if job.is_streamed and _awaits_token(job):
                        self._metrics.first_token.observe(time.monotonic() - arrived_at)
                    with _blame(route.decode, job):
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
        queued_at = time.monotonic()
        with RequestLog.current().stage("queue"):
            route = await stack.enter_async_context(await self._route(job, is_retry=is_retry))
        if job.generates:
            self._metrics.queue_time.observe(time.monotonic() - queued_at)
        return route

    async def _borrow(self, route: Route) -> LentPrefix | None:
        """Get the route's loan. A decode worker that relied on it gets a prefill worker instead."""
        prompt = route.job.prompt
        if route.loan is None or prompt.tokens is None:
            return None
        with RequestLog.current().stage("borrow"):
            prefix = await self._fleet.peers.borrow(route.loan, prompt.tokens)
        self._metrics.loans.labels("lent" if prefix else "missed").inc()
        if route.needs_loan and not (prefix and adds_little(prompt, prefix.num_tokens)):
            self._admission.planner.add_prefill(route)
        if prefix and route.prefill is route.loan.lender:
            self._fleet.peers.decline(route.loan.lender, prefix)
            return None
        return prefix

    def _count(self, route: Route) -> None:
        workers = {"prefill": route.prefill, "decode": route.decode}
        RequestLog.current().facts |= {role: one.url for role, one in workers.items() if one}
        if route.job.generates:
            self._metrics.prompts.labels("remote" if route.prefill else "local").inc()
        if route.fallback:
            self._metrics.fallbacks[route.fallback].inc()

    async def _begin_when_there_is_room(
        self, job: Job, route: Route, stack: AsyncExitStack
    ) -> tuple[bytes, AsyncIterator[bytes]]:
        """A job that the router has admitted keeps its route while a worker's queue is full."""
        pause_s = _FIRST_PAUSE_S
        calls = await stack.enter_async_context(AsyncExitStack())
        prefix = await self._borrow(route)
        self._count(route)
        while True:
            try:
                return await self._begin(job, route, prefix, calls)
            except NoRoomYet:
                await calls.aclose()
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                prefix = await self._borrow(route)

    async def _begin(
        self, job: Job, route: Route, prefix: LentPrefix | None, stack: AsyncExitStack
    ) -> tuple[bytes, AsyncIterator[bytes]]:
        """Call the workers. Return the first part of the reply, and the parts to come."""
        # Unlike a ticket, a label is known even if prefill's reply never gets here.
        label = secrets.token_hex(16)
        try:
            call = await self._hand_off(job, route, label, prefix, stack)
            with _blame(route.decode, job):
                await route.decode.require_success(call)
                # However slowly the client reads, the worker's room is for others.
                call.when_settled(lambda: self._admission.release(route))
                if call.is_event_stream:
                    # Only vLLM sends events before the first token.
                    holds_back = route.decode.is_foreign and _awaits_token(job)
                    regroup = from_first_token if holds_back else whole_events
                    events = await stack.enter_async_context(aclosing(regroup(call)))
                    return await anext(events, b""), events
                return await call.read(WHOLE_REPLY_BYTES), call
        except BaseException:
            if route.prefill and not route.prefill.is_foreign:
                self._fleet.decline(route.prefill, label)
            if route.loan and prefix:
                self._fleet.peers.decline(route.loan.lender, prefix)
            raise

    async def _hand_off(
        self, job: Job, route: Route, label: str, prefix: LentPrefix | None, stack: AsyncExitStack
    ) -> Call:
        """Call prefill and then decode, or both at once if decode can be told what to wait for."""

        def call_decode(params: _Params | None) -> Call:
            params = (params or {}) | job.token_params(route.decode.status.tokenizer)
            return stack.enter_context(_call(route.decode, job, job.for_decode(params), label))

        lent = {"prefix": prefix} if prefix else {}
        if (prefill := route.prefill) is None:
            return call_decode(lent)
        foretold = self._foretell(prefill, route.decode, label)
        is_early = not prefill.is_foreign and (bool(foretold) or self._order == "generation-first")
        body = _for_prefill(job, prefill, label, foretold, is_early, lent)
        with _call(prefill, job, body, label) as one:
            early = call_decode(foretold) if foretold else None
            # Decode's answer waits for prefill's, since it may only be the echo of a failure there.
            params = await _read_params(prefill, job, one)
        if not is_early:
            route.release(prefill)
        elif not job.is_streamed:
            # After an early ticket, only a stream shows by its first token that prefill has ended.
            watch = asyncio.create_task(self._fleet.wait_for_handoff(prefill, label))
            watch.add_done_callback(lambda _: route.release(prefill))
            stack.callback(watch.cancel)
        if early and foretold:
            if confirms(params, foretold):
                return early
            early.close()
        return call_decode(params)

    def _foretell(self, prefill: Worker, decode: Worker, label: str) -> _Params | None:
        """Only for a prefill worker that has no other prompt.

        Behind a queue, decode would hold its pages idle, and two full pools could wait for each
        other until a lease ran out.
        """
        if self._order == "context-first" or prefill.load.num_sequences > 1:
            return None
        if not decode.is_foreign and decode.status.source is None:
            return None  # Its release cannot make a ticket from a label.
        return prefill.source.params_for(label)

    async def _route(self, job: Job, *, is_retry: bool) -> AbstractAsyncContextManager[Route]:
        if job.generates and job.response_id is None:
            return self._admission.route(job, is_retry=is_retry)
        workers = self._fleet.foreign_decode_workers()
        if job.path in OWN_TOKENIZER_PATHS:
            workers += [one for one in self._fleet.workers if one.status.tokenizer]
        if job.response_id is not None:
            # No prefill worker has the earlier turns, and this worker is likely to have their KV.
            worker = await find_store(workers, job.response_id, job.authorization)
        elif ready := [worker for worker in workers if worker.is_up]:
            worker = min(ready, key=lambda one: one.load.num_sequences)
        else:
            raise no_worker_ready()
        return self._admission.route_to(worker, job)


def _call(worker: Worker, job: Job, body: _Params | None, label: str) -> Call:
    headers = RequestLog.current().headers()
    if worker.is_foreign:
        # NixlConnector's push mode pairs the two requests by this id, so it must be unique. vLLM
        # would prefer it to an id that the client has put in the body.
        del headers[ID_HEADER]
        if not job.body.get("request_id"):
            headers[ID_HEADER] = RequestLog.current().facts["vllm_request_id"] = label
    return worker.call(job.path, body, authorization=job.authorization, headers=headers)


def _for_prefill(
    job: Job, worker: Worker, label: str, foretold: _Params | None, is_early: bool, lent: _Params
) -> _Params:
    if worker.is_foreign:
        return job.for_foreign_prefill(label if foretold else None)
    extra = lent | job.token_params(worker.status.tokenizer)
    return job.for_prefill(label, is_early, foretold["source"] if foretold else None, extra)


async def _read_params(worker: Worker, job: Job, call: Call) -> _Params | None:
    """What decode needs to fetch the prompt's KV, from the prefill worker's reply."""
    with _blame(worker, job):
        await worker.require_success(call)
        reply = await call.read()
    try:
        params = msgspec.json.decode(reply, type=_Prefilled).kv_transfer_params
    except ValueError as error:
        raise ApiError(502, f"{worker.url} did not answer with a completion: {error}") from None
    if not worker.is_foreign or not params:
        return params
    worker.source.learn(params)
    return name_ticket_version(params)


def _awaits_token(job: Job) -> bool:
    """A background response's first event goes out at once: it has the id by which to cancel."""
    return job.generates and not job.is_background


@contextlib.contextmanager
def _blame(worker: Worker, job: Job) -> Iterator[None]:
    """Keep requests off a worker that lost one, until it passes its next health check."""
    try:
        yield
    except WorkerLost as error:
        # A healthy vLLM breaks the connection if asked to replay a response that it never streamed.
        if job.method == "POST" and not isinstance(error, NoRoomYet):
            worker.problem = str(error)
        raise
