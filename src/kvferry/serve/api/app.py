"""An app whose routes get bounded bodies, answer errors as JSON, and end with the client."""

import asyncio
import hmac
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from typing import Any

import msgspec
import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvferry.serve.api.dialects import error_body, error_events
from kvferry.serve.api.errors import ApiError
from kvferry.serve.api.limits import MAX_BODY_BYTES, MAX_NESTING

_GUARDED_PREFIXES = ("/v1", "/tokenize", "/detokenize")


def make_app(api_key: str | None = None) -> FastAPI:
    """An app with no routes yet. `api_key` guards those under /v1, and the tokenizer's."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(_Gate, api_key=api_key)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


def exit_stack(request: Request) -> AsyncExitStack:
    """Unwinds when the response ends, streamed or not, also on an error or a disconnect."""
    stack: AsyncExitStack = request.scope["kvferry.exit_stack"]
    return stack


def authorization_of(request: Request, api_key: str | None) -> str | None:
    """The client's key as an `Authorization` header, which is the only one that vLLM reads.

    Anthropic's clients send `x-api-key`. Beside `Authorization`, it counts only if it is `api_key`.
    """
    standard = request.headers.get("authorization")
    if "x-api-key" not in request.headers:
        return standard
    other = f"Bearer {request.headers['x-api-key']}"
    return other if not standard or (api_key and _bears(other, api_key)) else standard


def require_bearer(request: Request, token: str) -> None:
    _require(request.headers.get("authorization"), token)


def _require(authorization: str | None, token: str) -> None:
    if not _bears(authorization or "", token):
        raise ApiError(
            401, "missing or wrong key: send 'Authorization: Bearer KEY'", code="invalid_api_key"
        )


def _bears(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    matches = hmac.compare_digest(given.strip().encode("latin-1"), token.encode())
    return scheme.lower() == "bearer" and matches


async def read_json(request: Request) -> dict[str, Any]:
    data = await request.body()
    if _too_deep(data):
        raise ApiError(400, f"the body is nested deeper than {MAX_NESTING} levels")
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def event_stream(request: Request, events: AsyncGenerator[bytes, None]) -> Response:
    """Stream encoded events. An `ApiError` among them ends the stream as an error event."""

    async def with_errors() -> AsyncGenerator[bytes, None]:
        data = b""
        try:
            async for data in events:
                yield data
        except ApiError as error:
            yield error_events(request.scope["path"], error, data)

    exit_stack(request).push_async_callback(events.aclose)
    return StreamingResponse(
        with_errors(), media_type="text/event-stream", headers={"cache-control": "no-cache"}
    )


class _Gate:
    """Checks the key, reads the body within its limit, and cancels a route whose client left."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if self._api_key and scope["path"].startswith(_GUARDED_PREFIXES):
                _require(authorization_of(request, self._api_key), self._api_key)
            body = await _read_body(request)
        except ApiError as error:
            return await _error_response(request, error)(scope, receive, send)
        except ClientDisconnect:
            return None

        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        answered = False

        async def answer(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        # Outside the route's task, so that the cancellation does not interrupt the clean-up.
        async with AsyncExitStack() as scope["kvferry.exit_stack"]:
            route = asyncio.ensure_future(self._app(scope, replay.get, answer))
            disconnect = asyncio.ensure_future(receive())
            disconnect.add_done_callback(lambda _: answered or route.cancel())
            try:
                await route
            except asyncio.CancelledError:
                if not disconnect.done():
                    raise
            finally:
                disconnect.cancel()
        return None


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _too_deep(data: bytes) -> bool:
    """Judged on the bytes, before a parser recurses into them."""
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'[]{}"'))
    marks = np.frombuffer(unescaped.translate(bytes.maketrans(b"{}", b"[]"), others), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    steps = np.where(brackets == ord("["), np.int8(1), np.int8(-1))
    return bool(steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING)


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "internal error: see the server's log")
    return _error_response(request, error)


def _error_response(request: Request, error: ApiError) -> Response:
    return json_response(error_body(request.scope["path"], error), error.status)
