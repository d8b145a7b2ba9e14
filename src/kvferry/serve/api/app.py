"""The aiohttp app under both servers: API keys, errors as JSON, and replies written in parts."""

import hmac
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvferry.serve.api.error_formats import error_body, error_events
from kvferry.serve.api.errors import ApiError
from kvferry.serve.api.events import escape_line_breaks
from kvferry.serve.api.request_log import ID_HEADER, RequestLog, request_id_of
from kvferry.serve.api.tracing import Tracing
from kvferry.serve.logs import REQUEST_ID

logger = logging.getLogger(__name__)

WHOLE_REPLY_BYTES = 2**20
"""A JSON reply is buffered up to this size, so that a failure can still set its HTTP status."""

_GUARDED_PREFIXES = ("/v1", "/tokenize", "/detokenize")
_JSON = {"content-type": "application/json"}
_EVENTS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


def make_app(api_key: str | None = None, service: str = "kvferry") -> web.Application:
    """An app with no routes yet. `api_key` guards those under /v1, and the tokenizer's.

    Requests to those routes are logged, and traced under the name `service`.
    """
    tracing: Tracing | None = None

    async def trace(app: web.Application) -> AsyncIterator[None]:
        nonlocal tracing
        tracing = Tracing.from_environment(service)
        yield
        if tracing:
            tracing.close()

    async def answer(request: web.Request, handler: Handler, key: str | None) -> web.StreamResponse:
        try:
            if key:
                _require(authorization_of(request, key), key)
            return await handler(request)
        except Exception as error:
            return _answer_error(request, error)

    @web.middleware
    async def guard_and_log(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.path.startswith(_GUARDED_PREFIXES):
            return await answer(request, handler, None)
        with (log := _open_log(request, tracing)).as_current():
            response = await answer(request, handler, api_key)
            log.status = response.status
            if not response.prepared:
                response.headers[ID_HEADER] = log.id
            return response

    app = web.Application(middlewares=[guard_and_log])
    app.cleanup_ctx.append(trace)
    app.on_response_prepare.append(_add_request_id)
    return app


def _open_log(request: web.Request, tracing: Tracing | None) -> RequestLog:
    """The log names the route's pattern, because a client can put any text in the path."""
    resource = request.match_info.route.resource
    route = f"{request.method} {resource.canonical}" if resource else "unknown route"
    generates = request.method == "POST" and request.path.startswith("/v1")
    return RequestLog(route, request.headers, tracing, logging.INFO if generates else logging.DEBUG)


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    """Set the header on streams, which start inside their route, and on routes that have no log."""
    if ID_HEADER not in response.headers:
        response.headers[ID_HEADER] = REQUEST_ID.get("") or request_id_of(request.headers)


def _log_error_code(error: ApiError) -> None:
    if REQUEST_ID.get(""):
        RequestLog.current().error = error.code or str(error.status)


def authorization_of(request: web.Request, api_key: str | None) -> str | None:
    """The client's key as an `Authorization` header, which is the only one that vLLM reads.

    Anthropic's clients send `x-api-key`. Beside `Authorization`, it counts only if it is `api_key`.
    """
    standard = request.headers.get("authorization")
    if "x-api-key" not in request.headers:
        return standard
    other = f"Bearer {request.headers['x-api-key']}"
    return other if not standard or (api_key and _has_bearer(other, api_key)) else standard


def require_bearer(request: web.Request, token: str) -> None:
    _require(request.headers.get("authorization"), token)


def _require(authorization: str | None, token: str) -> None:
    if not _has_bearer(authorization or "", token):
        raise ApiError(
            401, "missing or wrong key: send 'Authorization: Bearer KEY'", code="invalid_api_key"
        )


def _has_bearer(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="surrogateescape"), token.encode())
    return scheme.lower() == "bearer" and matches


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=_JSON)


async def send_events(
    request: web.Request, events: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    """Stream encoded events. An `ApiError` among them ends the stream as an error event.

    The headers wait for the first event, so that an error before it keeps its own status.
    """
    response = web.StreamResponse(headers=_EVENTS)
    async with aclosing(events):
        data = await anext(events, b"")
        try:
            writer = await response.prepare(request)
            assert writer is not None
            await writer.write(escape_line_breaks(data))
            async for data in events:
                await writer.write(escape_line_breaks(data))
        except ApiError as error:
            _log_error_code(error)
            await response.write(escape_line_breaks(error_events(request.path, error, data)))
        except ConnectionError:
            _hang_up(request)
    return response


async def send_json(request: web.Request, parts: AsyncGenerator[bytes, None]) -> web.StreamResponse:
    """Send `parts` as one JSON reply. A long one is produced only as fast as the client reads."""
    async with aclosing(parts):
        start = bytearray()
        async for part in parts:
            start += part
            if len(start) >= WHOLE_REPLY_BYTES:
                break
        else:
            return web.Response(body=start, headers=_JSON)
        response = web.StreamResponse(headers=_JSON)
        try:
            await response.prepare(request)
            await response.write(start)
            async for part in parts:
                await response.write(part)
        except ApiError as error:
            _log_error_code(error)
            _hang_up(request)  # The status was sent, so only a broken reply can show the failure.
        except ConnectionError:
            _hang_up(request)
    return response


def _hang_up(request: web.Request) -> None:
    if request.transport is not None:
        request.transport.abort()


def _answer_error(request: web.Request, error: Exception) -> web.Response:
    if isinstance(error, web.HTTPException):
        error = ApiError(error.status, f"{error.reason}: {request.method} {request.path}")
    elif not isinstance(error, ApiError):
        if request.transport is not None and not request.transport.is_closing():
            logger.error("%s %s failed", request.method, request.path, exc_info=error)
        error = ApiError(500, "internal error: see the server's log")
    _log_error_code(error)
    if request.writer.output_size:
        _hang_up(request)
    response = json_response(error_body(request.path, error), error.status)
    if error.status == 429:
        response.force_close()  # An overloaded server needs the connection's file back.
    return response
