"""Carry one job through prefill and decode, on other workers if these fail before a token."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

import msgspec

from kvferry.serve.api import ApiError
from kvferry.serve.router.admission import Admission, Route, no_worker_ready
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.jobs import Job, name_ticket_version
from kvferry.serve.router.metrics import RouterMetrics
from kvferry.serve.router.replies import from_first_token, whole_events
from kvferry.serve.router.source import confirms
from kvferry.serve.router.stored import find_store
from kvferry.serve.router.worker import Worker, WorkerLost

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3


class _Prefilled(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


class Relay:
    def __init__(
        self, fleet: Fleet, admission: Admission, config: RouterConfig, metrics: RouterMetrics
    ) -> None:
        self._fleet = fleet
        self._admission = admission
        self._metrics = metrics
        self._order = config.handoff_order

    async def answer(self, job: Job) -> AsyncGenerator[bytes, None]:
        """Yield the reply's body, or for a streamed job its events, never part of one."""
        arrived_at, has_begun = time.monotonic(), False
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                async with aclosing(self._attempt(job, is_retry=attempt > 1)) as parts:
                    async for part in parts:
                        if job.is_streamed and not has_begun and _awaits_token(job):
                            self._metrics.first_token.observe(time.monotonic() - arrived_at)
                        has_begun = True
                        yield part
                return
            except WorkerLost as error:
                if has_begun or attempt == _MAX_ATTEMPTS:
                    raise ApiError(503, str(error), code="worker_lost") from None
                log.warning("trying a request again: %s", error)
                self._metrics.retries.inc()

    async def _attempt(self, job: Job, *, is_retry: bool) -> AsyncGenerator[bytes, None]:
        queued_at = time.monotonic()
        async with await self._route(job, is_retry=is_retry) as route:
            if job.generates:
                self._metrics.queue_time.observe(time.monotonic() - queued_at)
                self._metrics.prompts.labels("remote" if route.prefill else "local").inc()
            if route.is_fallback:
                self._metrics.version_fallbacks.inc()
            # Unlike a ticket, a label is known even if prefill's reply never gets here.
            label, is_delivered = secrets.token_hex(16), False
            try:
                async with aclosing(self._hand_off(job, route, label)) as parts:
                    async for part in parts:
                        is_delivered = True
                        route.release(route.prefill)
                        yield part
            finally:
                if route.prefill and not route.prefill.is_foreign and not is_delivered:
                    self._fleet.decline(route.prefill, label)

    async def _hand_off(self, job: Job, route: Route, label: str) -> AsyncGenerator[bytes, None]:
        """Call prefill and then decode, or both at once if decode can be told what to wait for."""
        async with contextlib.AsyncExitStack() as early:
            if foretold := self._foretell(route, label):
                parts = self._decode(job, route.decode, label, foretold)
                await early.enter_async_context(aclosing(parts))
                first = asyncio.ensure_future(anext(parts, b""))
                early.push_async_callback(_cancel, first)
            # Decode's answer waits for prefill's, since it may only be the echo of a failure there.
            params = await self._prefill(job, route, label, is_awaited=bool(foretold))
            with self._watching_prefill(job, route, label):
                if foretold and confirms(params, foretold):
                    yield await first
                else:
                    await early.aclose()
                    parts = self._decode(job, route.decode, label, params)
                async with aclosing(parts):
                    async for part in parts:
                        yield part

    def _foretell(self, route: Route, label: str) -> dict[str, Any] | None:
        """Only for a prefill worker that has no other prompt.

        Behind a queue, decode would hold its pages idle, and two full pools could wait for each
        other until a lease ran out.
        """
        worker = route.prefill
        if worker is None or self._order == "context-first" or worker.load.num_sequences > 1:
            return None
        return worker.source.params_for(label)

    async def _route(self, job: Job, *, is_retry: bool) -> AbstractAsyncContextManager[Route]:
        if job.generates and job.response_id is None:
            return self._admission.route(job, is_retry=is_retry)
        workers = self._fleet.foreign_decode_workers()
        if job.response_id is not None:
            # No prefill worker has the earlier turns, and this worker is likely to have their KV.
            worker = await find_store(workers, job.response_id, job.authorization)
        elif ready := [worker for worker in workers if worker.is_up]:
            worker = min(ready, key=lambda one: one.load.num_sequences)
        else:
            raise no_worker_ready()
        return self._admission.route_to(worker, job)

    def _is_ticket_early(self, prefill: Worker) -> bool:
        return self._order == "generation-first" and not prefill.is_foreign

    async def _prefill(
        self, job: Job, route: Route, label: str, *, is_awaited: bool
    ) -> dict[str, Any] | None:
        """Return what decode needs to fetch the prompt's KV."""
        if (worker := route.prefill) is None:
            return None
        is_early = self._is_ticket_early(worker)
        if worker.is_foreign:
            body = job.for_foreign_prefill(label if is_awaited else None)
        else:
            body = job.for_prefill(label, is_early)
        with _blame(worker):
            reply = await worker.read(
                job.path, body, authorization=job.authorization, request_id=label
            )
        if not is_early:
            route.release(worker)
        try:
            params = msgspec.json.decode(reply, type=_Prefilled).kv_transfer_params
        except ValueError as error:
            raise ApiError(502, f"{worker.url} did not answer with a completion: {error}") from None
        worker.source.learn(params)
        return name_ticket_version(params) if params and worker.is_foreign else params

    @contextlib.contextmanager
    def _watching_prefill(self, job: Job, route: Route, label: str) -> Iterator[None]:
        """After an early ticket, only a stream shows by its first token that prefill has ended."""
        worker = route.prefill
        if worker is None or job.is_streamed or not self._is_ticket_early(worker):
            yield
            return
        watch = asyncio.create_task(self._fleet.wait_for_handoff(worker, label))
        watch.add_done_callback(lambda _: route.release(worker))
        try:
            yield
        finally:
            watch.cancel()

    async def _decode(
        self, job: Job, worker: Worker, label: str, params: dict[str, Any] | None
    ) -> AsyncGenerator[bytes, None]:
        # A healthy vLLM breaks the connection if asked to replay a response that it never streamed.
        with _blame(worker) if job.method == "POST" else contextlib.nullcontext():
            body = job.for_decode(params)
            # NixlConnector's push mode pairs the two requests by this id.
            call = worker.call(job.path, body, authorization=job.authorization, request_id=label)
            async with call as reply:
                if reply.content_type != "text/event-stream":
                    yield await reply.read()
                    return
                regroup = from_first_token if _awaits_token(job) else whole_events
                async with aclosing(regroup(reply.content.iter_any())) as parts:
                    async for part in parts:
                        yield part


async def _cancel(task: asyncio.Future[bytes]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


def _awaits_token(job: Job) -> bool:
    """A background response's first event goes out at once: it has the id by which to cancel."""
    return job.generates and not job.is_background


@contextlib.contextmanager
def _blame(worker: Worker) -> Iterator[None]:
    """Keep requests off a worker that lost one, until it passes its next health check."""
    try:
        yield
    except WorkerLost as error:
        worker.problem = str(error)
        raise
