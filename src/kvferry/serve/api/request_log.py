"""One HTTP request's id and stages, which become a line in the log and the spans of its trace."""

import asyncio
import contextlib
import logging
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from operator import attrgetter
from typing import NamedTuple

from kvferry.serve.api.tracing import TRACE_HEADERS, Span, Tracing
from kvferry.serve.logs import REQUEST_ID

logger = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
_REASONABLE_ID = re.compile(r"[!-~]{1,128}")
_MAX_STAGES = 1024

_CURRENT: ContextVar["RequestLog"] = ContextVar("request_log")


class _Stage(NamedTuple):
    name: str
    started_s: float
    ended_s: float


def request_id_of(headers: Mapping[str, str]) -> str:
    given = headers.get(ID_HEADER, "")
    return given if _REASONABLE_ID.fullmatch(given) else secrets.token_hex(16)


class RequestLog:
    """Records a request's progress, and is written once every `keep_open` has had its `close`.

    The id is the only text from the client that it records. It has no prompt, and no error message,
    which could quote one. `route` is the method and the route's pattern.
    """

    def __init__(
        self, route: str, headers: Mapping[str, str], tracing: Tracing | None, level: int
    ) -> None:
        self.id = request_id_of(headers)
        self.status = 0
        """0 if the client left before the reply had ended."""
        self.error: str | None = None
        """The code of the error that ended the request. A stream may have one despite a 200."""
        self.facts: dict[str, int | str] = {}
        self._route, self._level, self._headers = route, level, headers
        self._started_s = time.monotonic()
        self._stages: list[_Stage] = []
        self._span: Span | None = tracing.start(route, headers) if tracing else None
        self._num_users = 0

    @staticmethod
    def current() -> "RequestLog":
        return _CURRENT.get()

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Keep the log open, and make it `current()` in this task and in any that it starts."""
        own, logged = _CURRENT.set(self), REQUEST_ID.set(self.id)
        self.keep_open()
        try:
            yield
        finally:
            self.close()
            _CURRENT.reset(own)
            REQUEST_ID.reset(logged)

    def headers(self) -> dict[str, str]:
        """The headers to send to a worker, so that it uses the same id and the same trace."""
        onward = self._span.headers if self._span else self._headers
        found = ((name, onward.get(name, "")) for name in TRACE_HEADERS)
        return {ID_HEADER: self.id} | {
            name: value
            for name, value in found
            if value and value.isascii() and value.isprintable()
        }

    def add_stage(self, name: str, started_s: float, ended_s: float) -> None:
        if len(self._stages) < _MAX_STAGES:
            self._stages.append(_Stage(name, started_s, ended_s))

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started_s = time.monotonic()
        try:
            yield
        finally:
            self.add_stage(name, started_s, time.monotonic())

    def keep_open(self) -> None:
        self._num_users += 1

    def close(self) -> None:
        self._num_users -= 1
        if not self._num_users:  # Writing is deferred so that it does not delay the reply.
            asyncio.get_running_loop().call_soon(self._write, time.monotonic())

    def _write(self, ended_s: float) -> None:
        if self._span:
            self._span.end(self.id, self.status, self.error, self.facts, self._stages, ended_s)
        if not logger.isEnabledFor(self._level):
            return
        details = [f"{name}_ms={s * 1e3:.1f}" for name, s in _seconds_in(self._stages).items()]
        details += [f"{name}={value}" for name, value in self.facts.items()]
        details += [f"error={self.error}"] if self.error else []
        logger.log(
            self._level,
            "%s %s total_ms=%.1f %s",
            self._route,
            self.status or "cancelled",
            (ended_s - self._started_s) * 1e3,
            " ".join(details),
            extra={"request_id": self.id},
        )


def _seconds_in(stages: list[_Stage]) -> dict[str, float]:
    """For each stage, how long at least one of the request's prompts was in it."""
    seconds: defaultdict[str, float] = defaultdict(float)
    counted_until: dict[str, float] = {}
    for name, started_s, ended_s in sorted(stages, key=attrgetter("started_s")):
        start_s = max(started_s, counted_until.get(name, started_s))
        counted_until[name] = max(start_s, ended_s)
        seconds[name] += counted_until[name] - start_s
    return seconds
