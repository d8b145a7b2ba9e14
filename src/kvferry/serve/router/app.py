"""The router's HTTP server: its handlers, its start and its shutdown."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Literal, Self
from urllib.parse import urlencode

from aiohttp import web
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST

from kvferry.errors import KVFerryError
from kvferry.serve.api import (
    RESPONSES,
    ApiError,
    Body,
    ChatRequest,
    CompletionRequest,
    Rounds,
    authorization_of,
    json_response,
    make_app,
    off_loop,
    parse,
    read_json,
    require_bearer,
    send_events,
    send_json,
    serving,
    until_stopped,
    url_of,
)
from kvferry.serve.api.open_files import max_clients, require_spare_files
from kvferry.serve.router.admission import Admission
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.formats import (
    CHAT,
    COMPLETIONS,
    FORMATS,
    OWN_TOKENIZER_PATHS,
    TOKENIZER_PATHS,
)
from kvferry.serve.router.http_client import WorkerLost
from kvferry.serve.router.jobs import Job, split_request
from kvferry.serve.router.loans import Loans
from kvferry.serve.router.metrics import RouterMetrics
from kvferry.serve.router.planning import Planner, no_worker_ready
from kvferry.serve.router.prefixes import EventsAddress
from kvferry.serve.router.prompt_lists import answer_list
from kvferry.serve.router.relay import Relay
from kvferry.serve.router.stored_responses import response_path
from kvferry.serve.router.worker import CHECK_TIMEOUT_S, normalize_url
from kvferry.transport.key import derive_token, load_key

log = logging.getLogger(__name__)

_TRUE_WORDS = ("true", "1", "t", "yes", "y", "on")
"""The values that vLLM takes for true in a query string."""


class _WorkerEntry(Struct, frozen=True, omit_defaults=True):
    """The body of `/workers/add` and `/workers/remove`."""

    url: str
    role: Literal["prefill", "decode"] | None = None
    events: str | None = None


class Router:
    """The router's server. Add workers to `fleet`, before or while it serves."""

    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._admin_token = derive_token(load_key(config.key_file), "admin")
        self.fleet = Fleet(self._admin_token, config, self._on_fleet_change)
        loans = Loans(self.fleet, config.worker_timeout_s)
        planner = Planner(self.fleet, loans, config)
        self._admission = Admission(self.fleet, planner, config)
        self._metrics = RouterMetrics(self.fleet, lambda: self._admission.num_waiting)
        self._relay = Relay(self.fleet, self._admission, planner, loans, config, self._metrics)
        self._checks, self._scrapes = Rounds(self.fleet.statuses), Rounds(self._metrics.render)
        self._num_requests = 0
        self.is_open = True
        """Whether the router accepts new requests."""

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[Self]:
        async with contextlib.aclosing(self.fleet), serving(self._make_app(), listener):
            if max_clients() < self._config.max_queue:
                log.warning(
                    "the hard limit of open files (ulimit -Hn) lets in only about %d clients at "
                    "once, which is less than --max-queue; more will get a 429",
                    max_clients(),
                )
            yield self

    async def drain(self) -> None:
        """Refuse new requests, and wait up to `drain_timeout_s` for the running ones to end."""
        self.is_open = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_timeout_s):
                while self._num_requests:
                    await asyncio.sleep(0.05)

    def _on_fleet_change(self) -> None:
        self._admission.advance()

    def _make_app(self) -> web.Application:
        app = make_app(self._config.api_key, "kvferry-router")
        fresh = functools.partial(self._forward, self._read_jobs)
        stored = functools.partial(self._forward, self._read_stored_job)
        app.add_routes(
            [
                *(web.post(path, fresh) for path in (*FORMATS, *TOKENIZER_PATHS)),
                web.get(RESPONSES + "/{response_id}", stored),
                web.post(RESPONSES + "/{response_id}/cancel", stored),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
                web.get("/status", self._status),
                web.get("/metrics", self._render_metrics),
                web.post("/workers/add", self._add_worker),
                web.post("/workers/remove", self._remove_worker),
            ]
        )
        return app

    async def _forward(
        self, read_jobs: Callable[[web.Request], Awaitable[list[Job]]], request: web.Request
    ) -> web.StreamResponse:
        """Turn a client's request into jobs, and send back what the workers answer."""
        with self._counting_request():
            with self._counting_errors():
                self._require_open()
                require_spare_files(request, self._metrics.refused_clients)
                jobs = await read_jobs(request)
            send = send_events if jobs[0].is_streamed else send_json
            return await send(request, self._answer(jobs))

    async def _read_jobs(self, request: web.Request) -> list[Job]:
        path, body = request.path, await read_json(request)
        can_tokenize = any(worker.status.tokenizer for worker in self.fleet.workers)
        if path not in (COMPLETIONS, CHAT, *(OWN_TOKENIZER_PATHS if can_tokenize else ())):
            self._require_foreign_worker(request)
        authorization, workers = self._authorization(request), self.fleet.workers
        is_ours = bool(workers) and not any(worker.is_foreign for worker in workers)

        def split() -> list[Job]:
            if is_ours and path in (COMPLETIONS, CHAT):  # A bad request should not have to queue.
                parse(body, ChatRequest if path == CHAT else CompletionRequest)
            return split_request(path, body, authorization)

        jobs = await off_loop(body.size_bytes, split)
        if jobs[0].generates:
            self._admission.require_queue_room(len(jobs))
        return jobs

    async def _read_stored_job(self, request: web.Request) -> list[Job]:
        """Read a request to cancel a stored response, or to retrieve it, perhaps as a stream."""
        self._require_foreign_worker(request)
        response_id = request.match_info["response_id"]
        path = response_path(response_id)
        job = functools.partial(
            Job, body=Body({}), authorization=self._authorization(request), response_id=response_id
        )
        if request.method == "POST":
            return [job(f"{path}/cancel")]
        is_streamed = request.query.get("stream", "").lower() in _TRUE_WORDS
        query = urlencode(list(request.query.items()))
        return [job(f"{path}?{query}", is_streamed=is_streamed, method="GET")]

    def _require_foreign_worker(self, request: web.Request) -> None:
        has_decode_worker = any(worker.role != "prefill" for worker in self.fleet.workers)
        if has_decode_worker and not self.fleet.foreign_decode_workers():
            raise ApiError(
                404,
                f"{request.method} {request.path} needs vLLM workers: kvferry's own workers "
                f"serve {COMPLETIONS} and {CHAT}, and recent ones /tokenize and /detokenize",
                code="unsupported_route",
            )

    def _authorization(self, request: web.Request) -> str | None:
        return authorization_of(request, self._config.api_key)

    async def _answer(self, jobs: list[Job]) -> AsyncGenerator[bytes, None]:
        answer = self._relay.answer
        parts = answer(jobs[0]) if len(jobs) == 1 else answer_list(jobs, answer)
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

    async def _models(self, request: web.Request) -> web.Response:
        for worker in self.fleet.decode_workers():
            with contextlib.suppress(WorkerLost):
                body = await worker.read(
                    "/v1/models",
                    authorization=self._authorization(request),
                    timeout_s=CHECK_TIMEOUT_S,
                )
                return web.Response(body=body, content_type="application/json")
        raise no_worker_ready()

    async def _health(self, request: web.Request) -> web.Response:
        self._require_open()
        if not self.fleet.decode_workers():
            raise no_worker_ready()
        return json_response({"status": "ok"})

    async def _status(self, request: web.Request) -> web.Response:
        workers = await self._checks.next()
        own = {
            "policy": self._config.policy,
            "handoff_order": self._config.handoff_order,
            "requests": self._num_requests,
            "waiting": self._admission.num_waiting,
        }
        return json_response({"router": own, "workers": workers})

    async def _render_metrics(self, request: web.Request) -> web.Response:
        text = await self._scrapes.next()
        return web.Response(body=text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def _add_worker(self, request: web.Request) -> web.Response:
        entry = await self._read_entry(request)
        if entry.role is None:
            raise ApiError(400, "role must be prefill or decode", param="role")
        try:
            events = None if entry.events is None else EventsAddress.parse(entry.events)
        except KVFerryError as error:
            raise ApiError(400, str(error), param="events") from None
        try:
            self.fleet.add(entry.role, entry.url, events=events)
        except KVFerryError as error:
            raise ApiError(409, str(error), param="url") from None
        return json_response(entry)

    async def _remove_worker(self, request: web.Request) -> web.Response:
        entry = await self._read_entry(request)
        for worker in self.fleet.workers:
            if worker.url == entry.url:
                self.fleet.remove(worker)
                return json_response({"url": worker.url, "role": worker.role})
        raise ApiError(404, f"there is no worker {entry.url}: see /status", param="url")

    async def _read_entry(self, request: web.Request) -> _WorkerEntry:
        require_bearer(request, self._admin_token)
        entry = parse(await read_json(request), _WorkerEntry)
        try:
            return _WorkerEntry(normalize_url(entry.url), entry.role, entry.events)
        except KVFerryError as error:
            raise ApiError(400, str(error), param="url") from None


def _events_by_url(entries: Sequence[str], urls: Sequence[str]) -> dict[str, EventsAddress]:
    """Parse the `URL=ADDRESS` values of `--worker-events`."""
    addresses = {}
    for entry in entries:
        url, separator, address = entry.partition("=")
        if not separator or normalize_url(url) not in map(normalize_url, urls):
            raise KVFerryError(
                f"--worker-events cannot be {entry!r}: write URL=ADDRESS, where URL is that of a "
                "--prefill or --decode worker"
            )
        addresses[normalize_url(url)] = EventsAddress.parse(address)
    return addresses


async def run_router(
    config: RouterConfig,
    listener: socket.socket,
    prefill: Sequence[str],
    decode: Sequence[str],
    events: Sequence[str] = (),
) -> None:
    """Serve until SIGINT, or until SIGTERM and the end of the last request."""
    addresses = _events_by_url(events, [*prefill, *decode])
    async with Router(config).serving(listener) as router:
        for url in prefill:
            router.fleet.add("prefill", url, events=addresses.get(normalize_url(url)))
        for url in decode:
            router.fleet.add("decode", url, events=addresses.get(normalize_url(url)))
        log.info("routing at %s", url_of(listener))
        await until_stopped(router.drain)
