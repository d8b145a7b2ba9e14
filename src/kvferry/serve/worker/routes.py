"""A worker's HTTP routes."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST

from kvferry.cache import KVCacheManager, Tier
from kvferry.errors import KVFerryError
from kvferry.serve.api import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    Status,
    json_response,
    make_app,
    parse,
    read_json,
    require_bearer,
)
from kvferry.serve.api.limits import MAX_LABEL_CHARS
from kvferry.serve.config import parse_size
from kvferry.serve.worker.completions import complete
from kvferry.serve.worker.worker import Worker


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


def worker_app(worker: Worker, admin_token: str) -> FastAPI:
    async def guard(request: Request) -> None:
        require_bearer(request, admin_token)

    app = make_app(worker.config.api_key)
    app.include_router(_public(worker))
    app.include_router(_admin(worker), dependencies=[Depends(guard)])
    return app


def _public(worker: Worker) -> APIRouter:
    routes, created = APIRouter(), int(time.time())

    @routes.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(worker, request, CompletionRequest)

    @routes.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(worker, request, ChatRequest)

    @routes.get("/v1/models")
    async def models() -> Response:
        model = {
            "id": worker.config.name,
            "object": "model",
            "created": created,
            "owned_by": "kvferry",
            "max_model_len": worker.parts.max_model_len,
        }
        return json_response({"object": "list", "data": [model]})

    @routes.get("/health")
    async def health() -> Response:
        worker.require_serving()
        return json_response({})

    @routes.get("/status")
    async def status() -> Response:
        return json_response(Status([await asyncio.to_thread(worker.status)]))

    @routes.get("/metrics")
    async def metrics() -> Response:
        text = await asyncio.to_thread(worker.metrics.render)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return routes


def _admin(worker: Worker) -> APIRouter:
    routes = APIRouter()

    @routes.post("/handoffs/decline")
    async def decline(request: Request) -> Response:
        body = parse(await read_json(request), _Decline)
        if body.ticket is not None:
            worker.decline(body.ticket)
        elif body.label is not None:
            worker.decline_label(body.label)
        else:
            raise ApiError(400, "give a ticket or a label", param="ticket")
        return json_response({})

    @routes.post("/handoffs/wait")
    async def wait(request: Request) -> Response:
        await worker.wait_for_label(parse(await read_json(request), _Wait).label)
        return json_response({})

    # Not async: FastAPI runs it on a pool of its own, so a silent peer cannot delay tokenizing.
    def meet(body: Annotated[_Meet, Depends(_read_meet)]) -> Response:
        try:
            return json_response(worker.parts.transceiver.meet(body.endpoint))
        except KVFerryError as error:
            raise ApiError(409, str(error), code="cannot_meet") from None
        except ValueError as error:
            raise ApiError(400, str(error), param="endpoint") from None

    routes.add_api_route("/peers/meet", meet, methods=["POST"])

    @routes.post("/cache/resize")
    async def resize(request: Request) -> Response:
        body = parse(await read_json(request), _Resize)
        try:
            size_bytes = parse_size(body.size) if isinstance(body.size, str) else body.size
            await worker.resize_cache(size_bytes, body.tier)
        except KVFerryError as error:
            raise ApiError(400, str(error)) from None
        return await _cache_stats(worker)

    @routes.post("/cache/clear")
    async def clear() -> Response:
        await worker.with_cache(KVCacheManager.clear)
        return await _cache_stats(worker)

    return routes


async def _read_meet(request: Request) -> _Meet:
    return parse(await read_json(request), _Meet)


async def _cache_stats(worker: Worker) -> Response:
    return json_response((await asyncio.to_thread(worker.status)).cache)
