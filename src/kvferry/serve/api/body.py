"""Reads a request's JSON body within its limits, and decodes only the fields that are used."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web
from msgspec import Raw

from kvferry.serve.api.errors import ApiError
from kvferry.serve.api.limits import MAX_BODY_BYTES, MAX_FIELDS, MAX_NESTING

_T = TypeVar("_T")

QUICK_BYTES = 128 * 2**10
"""JSON of this size is decoded in about a millisecond."""
QUICK_TEXT_BYTES = 2048
"""Text of this size is tokenized in about a millisecond."""

_HUGE_BYTES = 2**20
# Huge inputs share one thread, so that they can never keep a smaller one waiting.
_HUGE_INPUTS = ThreadPoolExecutor(1, "kvferry-huge-input")
_LARGE_INPUTS = ThreadPoolExecutor(4, "kvferry-large-input")
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


class Body(Mapping[str, Any]):
    """A JSON object. A field is decoded when it is first read, which may raise an `ApiError`."""

    def __init__(self, raw: dict[str, Raw]) -> None:
        self.raw = raw
        """Each field as the client wrote it. Passing these on cannot make a body grow."""
        self._decoded: dict[str, Any] = {}

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.raw)) + sum(map(len, self.raw.values()))

    def __getitem__(self, name: str) -> Any:
        if name not in self._decoded:
            try:
                self._decoded[name] = msgspec.json.decode(self.raw[name])
            except ValueError as error:
                raise ApiError(400, f"{name} is not valid JSON: {error}", param=name) from None
        return self._decoded[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.raw else default

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)


async def read_json(request: web.Request, spare_bytes: int = 0) -> Body:
    """Read the body. One that has `kv_transfer_params` may exceed the limit by `spare_bytes`."""
    limit = MAX_BODY_BYTES + spare_bytes
    if (request.content_length or 0) > limit:
        raise _too_large()
    data = bytearray()
    while part := await request.content.readany():
        data += part
        if len(data) > limit:
            raise _too_large()
    body = await off_loop(len(data), lambda: decode_body(data))
    if len(data) > MAX_BODY_BYTES and "kv_transfer_params" not in body.raw:
        raise _too_large()
    return body


async def off_loop(size_bytes: int, work: Callable[[], _T], quick_bytes: int = QUICK_BYTES) -> _T:
    """Run `work` on a thread, unless its input is so small that waking one would take longer."""
    if size_bytes <= quick_bytes:
        return work()
    threads = _HUGE_INPUTS if size_bytes > _HUGE_BYTES else _LARGE_INPUTS
    return await asyncio.get_running_loop().run_in_executor(threads, work)


def decode_body(data: bytes | bytearray) -> Body:
    if _too_deep(data):
        raise ApiError(400, f"the body is nested deeper than {MAX_NESTING} levels")
    try:
        if not data.isascii():
            data.decode()  # The decoder does not look at the text of a field that it leaves raw.
        raw = _FIELDS.decode(data)
    except ValueError as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None
    if len(raw.keys() - {"stream", "kv_transfer_params"}) > MAX_FIELDS:  # A router adds those two.
        raise ApiError(400, f"the body has more than {MAX_FIELDS} fields")
    return Body(raw)


def _too_large() -> ApiError:
    return ApiError(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")


def _too_deep(data: bytes | bytearray) -> bool:
    """Measure the nesting by counting brackets outside strings, before any parser recurses."""
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'[]{}"'))
    marks = np.frombuffer(unescaped.translate(bytes.maketrans(b"{}", b"[]"), others), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    steps = np.where(brackets == ord("["), np.int8(1), np.int8(-1))
    return bool(steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING)
