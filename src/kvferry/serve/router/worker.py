"""One worker as the router knows it, and the HTTP calls to it."""

import asyncio
import contextlib
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from kvferry.errors import KVFerryError
from kvferry.serve.api import ApiError, Status, WorkerStatus
from kvferry.serve.config import Role
from kvferry.serve.router.calls import Call, Calls, NoRoomYet, WorkerLost
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.policy import Load
from kvferry.serve.router.prefixes import Prefixes
from kvferry.serve.router.source import Source
from kvferry.serve.router.vllm_events import EventsAddress

CHECK_TIMEOUT_S = 2.0

_FOREIGN_CAPACITY_TOKENS = 2**20


class WorkerRefusal(ApiError):
    """A worker's own error reply, which reaches the client as it is."""

    is_verbatim = True

    def __init__(self, status: int, data: bytes) -> None:
        super().__init__(status, data.decode(errors="replace"))
        try:
            self._body = msgspec.json.decode(data, type=dict[str, Any])
        except ValueError:
            self._body, self.is_verbatim = super().body(), False

    def body(self) -> dict[str, Any]:
        return self._body

    @property
    def message(self) -> str:
        error = self._body.get("error")
        return str(error.get("message") if isinstance(error, dict) else self)


class Charge(NamedTuple):
    """What one or more jobs add to a worker's load."""

    num_sequences: int
    num_tokens: int


class Fallback(Enum):
    """Why a decode worker prefills for itself."""

    NO_PREFILL_WORKER = auto()
    OTHER_VERSION = auto()


def normalize_url(url: str) -> str:
    """Accept a worker's URL as people write it: with a last slash, or with /v1."""
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or "@" in parts.netloc:
        raise KVFerryError(f"{url!r} is not a server's URL: write it like http://127.0.0.1:8100")
    return parts.geturl().rstrip("/").removesuffix("/v1")


class Worker:
    """A kvferry worker, or a foreign one such as vLLM, which has /health but no /status."""

    def __init__(
        self, role: Role, url: str, position: float, events: EventsAddress | None = None
    ) -> None:
        self.role = role
        self.url = url
        self.position = position
        self.events = events
        """Where it publishes KV events, if it is foreign."""
        self.status = WorkerStatus(role=role, url=url)
        self.problem: str | None = "not checked yet"
        """Why it gets no new requests."""
        self.is_foreign = False
        self.has_served = False
        self.is_leaving = False
        self.load = Load(Prefixes(_FOREIGN_CAPACITY_TOKENS))
        self.follower: asyncio.Task[None] | None = None
        """The task that reads its events. It may have given up."""
        self.lenders: dict[str | None, bool] = {}
        """By the endpoint of each peer that it was introduced to: False if they could not meet."""
        self.source = Source()
        self.meetings: dict[str | None, str | None] = {}
        """By a prefill worker's endpoint: None if this worker can fetch from it, else why not."""
        self.has_our_key: bool | None = None
        """Whether this decode worker takes the router's admin token. None until it is asked."""
        self.fallback: Fallback | None = None
        """Why it has had to prefill for itself, if it has not had a prefill worker since."""
        self.calls = Calls(url)

    @property
    def is_up(self) -> bool:
        return self.problem is None and not self.is_leaving

    @property
    def handoff_protocol(self) -> int | None:
        """The version that it last reported. None if it is foreign, or has never answered."""
        return (self.status.handoff_protocol or 1) if self.status.pid else None

    def can_fetch_from(self, prefill: "Worker") -> bool:
        if self.is_foreign or prefill.is_foreign:
            return self.is_foreign == prefill.is_foreign
        return self.meetings.get(prefill.status.endpoint, "not met") is None

    def has_route_for(self, job: Job) -> bool:
        return self.is_foreign or not job.needs_foreign_worker

    def could_hold(self, job: Job) -> bool:
        limit = self.status.max_request_tokens
        return self.is_foreign or job.prompt.num_tokens + (job.max_tokens or 1) <= limit

    def cost(self, job: Job) -> int:
        """How much of `capacity_tokens` a job is likely to hold by its end."""
        tokens = job.expected_tokens
        windows = self.status.windows.items()
        hidden = sum(share * max(tokens - job.num_sequences * size, 0) for size, share in windows)
        return tokens - int(hidden) + job.num_sequences * self.status.state_tokens

    def has_room(self, job: Job, beside: Charge | None = None) -> bool:
        """Beside all that it has been sent, or beside only that much."""
        num_sequences, num_tokens = beside or (self.load.num_sequences, self.load.num_tokens)
        if self.is_foreign or not num_sequences:
            return True
        return (
            num_sequences + job.num_sequences <= self.status.index_slots.total
            and num_tokens + self.cost(job) <= self.status.capacity_tokens
        )

    async def fetch_status(self) -> WorkerStatus:
        """Ask the worker how it is. After an outage, another kind of server may be on its port."""
        try:
            if not (self.is_foreign and self.is_up):
                with contextlib.suppress(WorkerRefusal, ValueError):
                    data = await self.read("/status", timeout_s=CHECK_TIMEOUT_S)
                    (status,) = msgspec.json.decode(data, type=Status).workers
                    return status
            await self.read("/health", timeout_s=CHECK_TIMEOUT_S)
        except WorkerRefusal as refusal:
            raise WorkerLost(f"{self.url}/health answered {refusal.status}") from None
        return WorkerStatus(role=self.role, url=self.url, ready=True, stage="serving")

    def update(self, status: WorkerStatus) -> None:
        if not self.is_up or status.endpoint != self.status.endpoint:
            self.source = Source()  # it may have been restarted
        if status.source:
            self.source.learn({"source": status.source})
        if (status.pid, status.endpoint) != (self.status.pid, self.status.endpoint):
            self.meetings, self.has_our_key, self.fallback = {}, None, None
            self.lenders = {}
            self.stop_following()
            self.load.prefixes = Prefixes(status.capacity_tokens or _FOREIGN_CAPACITY_TOKENS)
        elif status.capacity_tokens:
            self.load.prefixes.guesses.capacity_tokens = status.capacity_tokens
        self.status = status
        self.has_served |= status.ready
        self.is_foreign = not status.pid
        self.problem = None if status.ready else status.stage
        if status.role not in (self.role, "both"):
            self.problem = f"its role is {status.role}, not {self.role}"

    def stop_following(self) -> None:
        if self.follower:
            self.follower.cancel()
        self.follower = None

    async def read(
        self,
        path: str,
        body: object = None,
        *,
        authorization: str | None = None,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        with self.call(
            path, body, authorization=authorization, timeout_s=timeout_s, headers=headers
        ) as call:
            await self.require_success(call)
            return await call.read()

    def call(
        self,
        path: str,
        body: object = None,
        *,
        authorization: str | None = None,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Call:
        """GET, or POST a body, without waiting for the reply."""
        headers = dict(headers or {})
        # No key has other characters, and a header cannot carry them all.
        if authorization and authorization.isascii() and authorization.isprintable():
            headers["authorization"] = authorization
        data = None if body is None else msgspec.json.encode(body)
        return self.calls.start(path, headers, data, timeout_s)

    async def require_success(self, call: Call) -> None:
        if (status := await call.wait_for_status()) != 200:
            refusal = WorkerRefusal(status, await call.read())
            if status == 503:
                raise WorkerLost(f"{self.url} is unavailable: {refusal.message}")
            if status == 429 and not self.is_foreign:
                raise NoRoomYet(f"{self.url} is busy: {refusal.message}")
            raise refusal
