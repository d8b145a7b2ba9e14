"""The router's HTTP routes, and its life from the first worker to the last request."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Literal, Self
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST

from kvferry.errors import KVFerryError
from kvferry.serve.api import (
    RESPONSES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    authorization_of,
    event_stream,
    exit_stack,
    json_response,
    make_app,
    parse,
    read_json,
    require_bearer,
    serving,
    until_stopped,
    url_of,
)
from kvferry.serve.router.admission import Admission, no_worker_ready
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.formats import CHAT, COMPLETIONS, FORMATS, TOKENIZER_PATHS
from kvferry.serve.router.jobs import Job, split_request
from kvferry.serve.router.metrics import RouterMetrics
from kvferry.serve.router.relay import Relay
from kvferry.serve.router.replies import join_bodies, join_streams
from kvferry.serve.router.stored import response_path
from kvferry.serve.router.worker import CHECK_TIMEOUT_S, WorkerLost, normalize_url
from kvferry.transport.key import derive_token, load_key

log = logging.getLogger(__name__)

_TRUE_WORDS = ("true", "1", "t", "yes", "y", "on")
"""What vLLM reads as true in a query."""


class _Member(Struct, frozen=True):
    url: str
    role: Literal["prefill", "decode"] | None = None


class Router:
    """Workers are added to `fleet`, before or while it serves."""

    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._admin_token = derive_token(load_key(config.key_file), "admin")
        self.fleet = Fleet(self._admin_token, config.worker_timeout_s, self._on_fleet_change)
        self._admission = Admission(self.fleet, config)
        self._metrics = RouterMetrics(self.fleet, lambda: self._admission.num_waiting)
        self._relay = Relay(self.fleet, self._admission, config, self._metrics)
        self._num_requests = 0
        self.is_open = True
        """Whether to take new requests."""

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[Self]:
        async with contextlib.aclosing(self.fleet), serving(self._make_app(), listener):
            yield self

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others to end."""
        self.is_open = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_timeout_s):
                while self._num_requests:
                    await asyncio.sleep(0.05)

    def _on_fleet_change(self) -> None:
        self._admission.advance()

    def _make_app(self) -> FastAPI:
        app = make_app(self._config.api_key)
        for path in (*FORMATS, *TOKENIZER_PATHS):
            app.add_route(path, functools.partial(self._carry, self._read_jobs), ["POST"])
        stored = functools.partial(self._carry, self._read_stored_job)
        app.add_route(RESPONSES + "/{response_id}", stored)
        app.add_route(RESPONSES + "/{response_id}/cancel", stored, ["POST"])
        app.add_route("/v1/models", self._models)
        app.add_route("/health", self._health)
        app.add_route("/status", self._status)
        app.add_route("/metrics", self._render_metrics)
        app.add_route("/workers/add", self._add_worker, ["POST"])
        app.add_route("/workers/remove", self._remove_worker, ["POST"])
        return app

    async def _carry(
        self, read_jobs: Callable[[Request], Awaitable[list[Job]]], request: Request
    ) -> Response:
        stack = exit_stack(request)
        stack.enter_context(self._counting_request())
        with self._counting_errors():
            self._require_open()
            jobs = await read_jobs(request)
        parts = await stack.enter_async_context(contextlib.aclosing(self._answer(jobs)))
        if not jobs[0].is_streamed:
            return Response(b"".join([part async for part in parts]), media_type="application/json")
        # The status line waits for the first token, so that an earlier error keeps its own code.
        return event_stream(request, _prepend(await anext(parts, b""), parts))

    async def _read_jobs(self, request: Request) -> list[Job]:
        path, body = request.url.path, await read_json(request)
        if path not in (COMPLETIONS, CHAT):
            self._require_foreign_worker(request)
        elif self.fleet.workers and not any(worker.is_foreign for worker in self.fleet.workers):
            parse(body, ChatRequest if path == CHAT else CompletionRequest)  # before any queueing
        jobs = split_request(path, body, self._authorization(request))
        if jobs[0].generates:
            self._admission.check_room(len(jobs))
        return jobs

    async def _read_stored_job(self, request: Request) -> list[Job]:
        """A request to cancel a stored response, or to retrieve it, perhaps as a stream."""
        self._require_foreign_worker(request)
        response_id = request.path_params["response_id"]
        path = response_path(response_id)
        job = functools.partial(
            Job, body={}, authorization=self._authorization(request), response_id=response_id
        )
        if request.method == "POST":
            return [job(f"{path}/cancel")]
        is_streamed = request.query_params.get("stream", "").lower() in _TRUE_WORDS
        query = urlencode(request.query_params.multi_items())
        return [job(f"{path}?{query}", is_streamed=is_streamed, method="GET")]

    def _require_foreign_worker(self, request: Request) -> None:
        has_decode_worker = any(worker.role != "prefill" for worker in self.fleet.workers)
        if has_decode_worker and not self.fleet.foreign_decode_workers():
            raise ApiError(
                404,
                f"{request.method} {request.url.path} needs vLLM workers: kvferry's own workers "
                f"serve {COMPLETIONS} and {CHAT}",
                code="unsupported_route",
            )

    def _authorization(self, request: Request) -> str | None:
        return authorization_of(request, self._config.api_key)

    async def _answer(self, jobs: list[Job]) -> AsyncGenerator[bytes, None]:
        answers = [self._relay.answer(job) for job in jobs]
        join = join_streams if jobs[0].is_streamed else join_bodies
        parts = answers[0] if len(jobs) == 1 else join(answers, jobs[0].num_sequences)
        with self._counting_errors():
            async with contextlib.aclosing(parts):
                async for part in parts:
                    yield part

    @contextlib.contextmanager
    def _counting_request(self) -> Iterator[None]:
        self._num_requests += 1
        try:
            yield
        finally:
            self._num_requests -= 1

    @contextlib.contextmanager
    def _counting_errors(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self._metrics.errors.labels(error.status).inc()
            raise

    def _require_open(self) -> None:
        if not self.is_open:
            raise ApiError(503, "the server is starting or stopping", code="not_ready")

    async def _models(self, request: Request) -> Response:
        for worker in self.fleet.decode_workers():
            with contextlib.suppress(WorkerLost):
                body = await worker.read(
                    "/v1/models",
                    authorization=self._authorization(request),
                    timeout_s=CHECK_TIMEOUT_S,
                )
                return Response(body, media_type="application/json")
        raise no_worker_ready()

    async def _health(self, request: Request) -> Response:
        self._require_open()
        if not self.fleet.decode_workers():
            raise no_worker_ready()
        return json_response({"status": "ok"})

    async def _status(self, request: Request) -> Response:
        workers = await self.fleet.statuses()
        own = {
            "policy": self._config.policy,
            "handoff_order": self._config.handoff_order,
            "requests": self._num_requests,
            "waiting": self._admission.num_waiting,
        }
        return json_response({"router": own, "workers": workers})

    async def _render_metrics(self, request: Request) -> Response:
        return Response(await self._metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def _add_worker(self, request: Request) -> Response:
        member = await self._read_member(request)
        if member.role is None:
            raise ApiError(400, "role must be prefill or decode", param="role")
        try:
            self.fleet.add(member.role, member.url)
        except KVFerryError as error:
            raise ApiError(409, str(error), param="url") from None
        return json_response(member)

    async def _remove_worker(self, request: Request) -> Response:
        member = await self._read_member(request)
        for worker in self.fleet.workers:
            if worker.url == member.url:
                self.fleet.remove(worker)
                return json_response({"url": worker.url, "role": worker.role})
        raise ApiError(404, f"there is no worker {member.url}: see /status", param="url")

    async def _read_member(self, request: Request) -> _Member:
        require_bearer(request, self._admin_token)
        member = parse(await read_json(request), _Member)
        try:
            return _Member(normalize_url(member.url), member.role)
        except KVFerryError as error:
            raise ApiError(400, str(error), param="url") from None


async def _prepend(first: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    yield first
    async for part in rest:
        yield part


async def run_router(
    config: RouterConfig, listener: socket.socket, prefill: Sequence[str], decode: Sequence[str]
) -> None:
    """Serve until SIGINT, or until SIGTERM and the end of the last request."""
    async with Router(config).serving(listener) as router:
        for url in prefill:
            router.fleet.add("prefill", url)
        for url in decode:
            router.fleet.add("decode", url)
        log.info("routing at %s", url_of(listener))
        await until_stopped(router.drain)
