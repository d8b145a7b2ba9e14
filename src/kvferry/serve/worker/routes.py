"""A worker's HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST

from kvferry.cache import KVCacheManager, Tier
from kvferry.errors import KVFerryError
from kvferry.serve.api import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    Rounds,
    Status,
    json_response,
    make_app,
    off_loop,
    parse,
    read_json,
    require_bearer,
)
from kvferry.serve.api.limits import MAX_LABEL_CHARS
from kvferry.serve.api.requests import LendRequest, unpack_tokens
from kvferry.serve.config import parse_size
from kvferry.serve.worker.completions import complete
from kvferry.serve.worker.tokenizer_routes import detokenize, tokenize
from kvferry.serve.worker.worker import Worker

_MAX_MEETINGS = 32


class _Decline(Struct, frozen=True):
    ticket: str | None = None
    label: Annotated[str, Meta(max_length=MAX_LABEL_CHARS)] | None = None


class _Wait(Struct, frozen=True):
    label: str


class _Meet(Struct, frozen=True):
    endpoint: str


class _Resize(Struct, frozen=True):
    size: Annotated[int, Meta(ge=0, le=2**60)] | str
    tier: Tier = Tier.DEVICE


def worker_app(worker: Worker, admin_token: str) -> web.Application:
    app = make_app(worker.config.api_key, f"kvferry-{worker.config.role}")
    app.add_routes(_public(worker))
    app.add_routes(_admin(worker, admin_token))
    app.on_shutdown.append(worker.feed.close)
    return app


def _public(worker: Worker) -> web.RouteTableDef:
    routes, created = web.RouteTableDef(), int(time.time())
    scrapes = Rounds(worker.render_metrics)

    @routes.post("/v1/completions")
    async def completions(request: web.Request) -> web.StreamResponse:
        return await complete(worker, request, CompletionRequest)

    @routes.post("/v1/chat/completions")
    async def chat(request: web.Request) -> web.StreamResponse:
        return await complete(worker, request, ChatRequest)

    routes.post("/tokenize")(partial(tokenize, worker))
    routes.post("/detokenize")(partial(detokenize, worker))

    @routes.get("/v1/models")
    async def models(request: web.Request) -> web.Response:
        model = {
            "id": worker.config.name,
            "object": "model",
            "created": created,
            "owned_by": "kvferry",
            "max_model_len": worker.parts.max_model_len,
        }
        return json_response({"object": "list", "data": [model]})

    @routes.get("/health")
    async def health(request: web.Request) -> web.Response:
        worker.require_serving()
        return json_response({})

    @routes.get("/status")
    async def status(request: web.Request) -> web.Response:
        return json_response(Status([await worker.status()]))

    @routes.get("/metrics")
    async def metrics(request: web.Request) -> web.Response:
        text = await scrapes.next()
        return web.Response(body=text, headers={"content-type": CONTENT_TYPE_LATEST})

    return routes


def _admin(worker: Worker, admin_token: str) -> web.RouteTableDef:
    routes = web.RouteTableDef()
    # `meet` blocks until the peer answers. On the default executor, silent peers would delay
    # /metrics, which is rendered there.
    meetings = ThreadPoolExecutor(_MAX_MEETINGS, "kvferry-meet")

    def admin(path: str) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            @routes.post(path)
            async def guarded(request: web.Request) -> web.StreamResponse:
                require_bearer(request, admin_token)
                return await handler(request)

            return guarded

        return add

    @admin("/handoffs/decline")
    async def decline(request: web.Request) -> web.Response:
        body = parse(await read_json(request), _Decline)
        if body.ticket is not None:
            worker.decline({"ticket": body.ticket})
        elif body.label is not None:
            worker.offers.decline(body.label)
        else:
            raise ApiError(400, "give a ticket or a label", param="ticket")
        return json_response({})

    @admin("/handoffs/wait")
    async def wait(request: web.Request) -> web.Response:
        await worker.offers.wait(parse(await read_json(request), _Wait).label)
        return json_response({})

    @admin("/peers/meet")
    async def meet(request: web.Request) -> web.Response:
        body = parse(await read_json(request), _Meet)
        meeting = meetings.submit(worker.parts.transceiver.meet, body.endpoint)
        try:
            return json_response(await asyncio.wrap_future(meeting))
        except KVFerryError as error:
            raise ApiError(409, str(error), code="cannot_meet") from None
        except ValueError as error:
            raise ApiError(400, str(error), param="endpoint") from None

    @admin("/cache/lend")
    async def lend(request: web.Request) -> web.Response:
        fields = await read_json(request)

        def read() -> tuple[list[int], str | None]:
            body = parse(fields, LendRequest)
            return unpack_tokens(body.packed_prompt, "packed_prompt"), body.cache_salt

        return json_response(await worker.lend(*await off_loop(fields.size_bytes, read)))

    @admin("/cache/watch")
    async def watch(request: web.Request) -> web.StreamResponse:
        return await worker.feed.stream(request, worker.parts)

    @admin("/cache/resize")
    async def resize(request: web.Request) -> web.Response:
        body = parse(await read_json(request), _Resize)
        try:
            size_bytes = parse_size(body.size) if isinstance(body.size, str) else body.size
            await worker.resize_cache(size_bytes, body.tier)
        except KVFerryError as error:
            raise ApiError(400, str(error)) from None
        return await _cache_stats(worker)

    @admin("/cache/clear")
    async def clear(request: web.Request) -> web.Response:
        await worker.with_cache(KVCacheManager.clear)
        worker.feed.send(at_once=True)
        return await _cache_stats(worker)

    return routes


async def _cache_stats(worker: Worker) -> web.Response:
    return json_response(await worker.with_cache(KVCacheManager.stats))
