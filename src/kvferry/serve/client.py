"""A small client of any OpenAI-style server, for `kvferry generate` and the benchmarks."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self

import aiohttp
import msgspec

from kvferry.errors import KVFerryError
from kvferry.serve.api import Status, parse_events


class ServerError(KVFerryError):
    """The server could not be reached, or answered with an error whose `code` is kept."""

    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def of(cls, data: bytes, status: int) -> Self:
        """Read an error body in OpenAI's shape, or else quote its start."""
        try:
            error = msgspec.json.decode(data)["error"]
            return cls(error["message"], error.get("code"))
        except (ValueError, KeyError, TypeError):
            return cls(f"the server answered {status}: {data[:200]!r}")


class Client:
    """Calls one server. Use it with `async with`. Failed calls raise `ServerError`."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url = url
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> bytes:
        async with self._call("GET", path) as reply:
            return await reply.read()

    async def status(self) -> Status:
        return msgspec.json.decode(await self.get("/status"), type=Status)

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """Request a streamed completion, and yield its events. The last one has the usage."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._call("POST", path, body) as reply:
            pending = b""
            async for data in reply.content.iter_any():
                lines, _, pending = (pending + data).rpartition(b"\n")
                for chunk in parse_events(lines):
                    if "error" in chunk:
                        raise ServerError.of(msgspec.json.encode(chunk), reply.status)
                    yield chunk

    @contextlib.asynccontextmanager
    async def _call(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self._url + path, json=body) as reply:
                if reply.status != 200:
                    raise ServerError.of(await reply.read(), reply.status)
                yield reply
        except aiohttp.ClientError as error:
            raise ServerError(f"no answer from {self._url}: {error}") from None
