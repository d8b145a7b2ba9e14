"""The router's view of one worker: its health, its load and its cache, and the calls to it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from enum import Enum, auto
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kvferry.errors import KVFerryError
from kvferry.serve.api import ApiError, Status, WorkerStatus
from kvferry.serve.api.changes import read_changes
from kvferry.serve.config import Role
from kvferry.serve.router.http_client import Call, HttpClient, NoRoomYet, WorkerLost
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.kv_source import KVSource
from kvferry.serve.router.policy import Charge, Load
from kvferry.serve.router.prefixes import (
    Catalog,
    EventsAddress,
    PrefixTracker,
    Subscription,
    VllmCatalog,
)

log = logging.getLogger(__name__)

CHECK_TIMEOUT_S = 2.0
WRONG_KEY = "its key is not the router's"

_MEET_TIMEOUT_S = 120.0
_RECONNECT_S = 0.5
_ASSUMED_CAPACITY_TOKENS = 2**20
"""The cache size that the router assumes for a worker that reports none."""


class WorkerRefusal(ApiError):
    """An error reply from a worker. If its body is a JSON object, the client gets it unchanged."""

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


class Fallback(Enum):
    """Why a decode worker has to compute its prompts itself."""

    NO_PREFILL_WORKER = auto()
    OTHER_VERSION = auto()
    """No ready prefill worker speaks its version of the hand-off protocol."""


def normalize_url(url: str) -> str:
    """Validate a server's URL, and strip the trailing slash or `/v1` that people often add."""
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or "@" in parts.netloc:
        raise KVFerryError(f"{url!r} is not a server's URL: write it like http://127.0.0.1:8100")
    return parts.geturl().rstrip("/").removesuffix("/v1")


class Worker:
    """A kvferry worker, or a foreign one such as vLLM, which has `/health` but no `/status`.

    The object stands for a URL, so it outlives a restart of the server there.
    """

    def __init__(
        self,
        role: Role,
        url: str,
        position: float,
        admin_token: str,
        events: EventsAddress | None = None,
    ) -> None:
        self.role = role
        self.url = url
        self.position = position
        """The key by which the fleet sorts its workers."""
        self.status = WorkerStatus(role=role, url=url)
        """The last status that the worker reported."""
        self.problem: str | None = "not checked yet"
        """Why the worker gets no new requests, or None if it is healthy."""
        self.is_foreign = False
        self.has_served = False
        """Whether the worker has ever been ready."""
        self.load = Load(PrefixTracker(_ASSUMED_CAPACITY_TOKENS))
        self.kv_source = KVSource()
        self.meetings: dict[str | None, str | None] = {}
        """By a prefill worker's endpoint: None if this worker can fetch from it, else why not."""
        self.lenders: dict[str | None, bool] = {}
        """By the endpoint of each peer chosen to lend to this worker: False if meeting failed."""
        self.has_our_key: bool | None = None
        """Whether this decode worker accepts the router's admin token. None until it is asked."""
        self.fallback: Fallback | None = None
        """Why this worker began to compute its own prompts. Reset once it has a prefill worker."""
        self.http = HttpClient(url)
        self._admin_authorization = f"Bearer {admin_token}"
        self._events = events
        """Where a foreign worker publishes its KV events."""
        self._follower: asyncio.Task[None] | None = None
        """The task that reads the worker's KV events. It stays set if the task gives up."""
        self._is_leaving = False

    # Health

    @property
    def is_up(self) -> bool:
        return self.problem is None and not self._is_leaving

    @property
    def has_left(self) -> bool:
        """Whether the worker has been removed from the fleet, and its last call has ended."""
        return self._is_leaving and not (self.load.num_sequences or self.http.open_calls)

    def leave(self) -> None:
        self._is_leaving = True
        self._stop_following()

    def mark_down(self, error: WorkerLost) -> None:
        """Keep new requests off the worker until it passes its next health check."""
        self.problem = str(error)

    @contextlib.contextmanager
    def marking_down_if_lost(self, job: Job) -> Iterator[None]:
        try:
            yield
        except WorkerLost as error:
            # A failed GET proves nothing: a healthy vLLM breaks the connection when it is asked
            # to replay a stored response that it never streamed.
            if job.method == "POST" and not isinstance(error, NoRoomYet):
                self.mark_down(error)
            raise

    async def fetch_status(self) -> WorkerStatus:
        """Ask for `/status`, or for `/health` if the server has no such path.

        After an outage `/status` is tried again, because another kind of server may have the port.
        """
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
        """Record a new status. If the worker has restarted, forget what was known of it."""
        if not self.is_up or status.endpoint != self.status.endpoint:
            self.kv_source = KVSource()  # A foreign worker shows a restart only as an outage.
        if status.source:
            self.kv_source.learn({"source": status.source})
        if (status.pid, status.endpoint) != (self.status.pid, self.status.endpoint):
            self.meetings, self.has_our_key, self.fallback = {}, None, None
            self.lenders = {}
            self._stop_following()
            self.load.prefixes = PrefixTracker(status.capacity_tokens or _ASSUMED_CAPACITY_TOKENS)
        elif status.capacity_tokens:
            self.prefixes.resize(status.capacity_tokens)
        self.status = status
        self.has_served |= status.ready
        self.is_foreign = not status.pid
        self.problem = None if status.ready else status.stage
        if status.role not in (self.role, "both"):
            self.problem = f"its role is {status.role}, not {self.role}"

    async def check_key(self) -> None:
        """Find out whether a decode worker has the router's key, once after each of its starts.

        Meeting a prefill worker would show this too, but there may be none to meet.
        """
        is_own_decode = self.role != "prefill" and not self.is_foreign
        if not is_own_decode or not self.is_up or self.has_our_key is not None:
            return
        try:
            # Every release has this admin path, and answers at once for an unknown label.
            await self.read_admin("/handoffs/wait", {"label": ""}, CHECK_TIMEOUT_S)
            self.has_our_key = True
        except WorkerRefusal as refusal:
            self.has_our_key = refusal.status != 401
            if not self.has_our_key:
                log.warning("the decode worker %s cannot be used: %s", self.url, WRONG_KEY)

    # Other workers

    @property
    def handoff_protocol(self) -> int | None:
        """The version of the hand-off protocol. None if the worker is foreign or never answered."""
        return (self.status.handoff_protocol or 1) if self.status.pid else None

    def can_fetch_from(self, prefill: "Worker") -> bool:
        """Two kvferry workers must have met. Two foreign workers are assumed to be compatible."""
        if self.is_foreign or prefill.is_foreign:
            return self.is_foreign == prefill.is_foreign
        return self.meetings.get(prefill.status.endpoint, "not met") is None

    def can_borrow_from(self, lender: "Worker") -> bool:
        """Both need a catalog, which proves that they have the router's key and support loans."""
        pair = lender, self
        return (
            lender is not self
            and lender.handoff_protocol == self.handoff_protocol
            and all(one.is_up and not one.is_foreign and one.prefixes.has_catalog for one in pair)
            and self.lenders.get(lender.status.endpoint, True)
        )

    async def meet(self, endpoint: str | None) -> None:
        """Have this worker connect to a peer's transceiver, and check that they are compatible."""
        await self.read_admin("/peers/meet", {"endpoint": endpoint}, _MEET_TIMEOUT_S)

    async def wait_for_handoff(self, label: str) -> None:
        """Return once this prefill worker has ended the labelled hand-off, or cannot be asked."""
        with contextlib.suppress(WorkerLost, WorkerRefusal):
            await self.read_admin("/handoffs/wait", {"label": label}, None)

    # Room for jobs. A foreign worker reports no capacity, so it always counts as having room.

    def serves_api_of(self, job: Job) -> bool:
        return self.is_foreign or not job.needs_foreign_worker

    def could_ever_fit(self, job: Job) -> bool:
        limit = self.status.max_request_tokens
        return self.is_foreign or job.prompt.num_tokens + (job.max_tokens or 1) <= limit

    def has_free_slot(self) -> bool:
        return self.is_foreign or self.load.num_sequences < self.status.index_slots.total

    def has_room(self, job: Job, beside: Charge | None = None) -> bool:
        """Whether the job fits on top of the worker's load, or on top of `beside` if given."""
        num_sequences, num_tokens = beside or (self.load.num_sequences, self.load.num_tokens)
        if self.is_foreign or not num_sequences:
            return True
        return (
            num_sequences + job.num_sequences <= self.status.index_slots.total
            and num_tokens + self.cost(job) <= self.status.capacity_tokens
        )

    def cost(self, job: Job) -> int:
        """How much of `capacity_tokens` the job is likely to take by its end.

        Tokens that have left a sliding window take no room in its layers. Recurrent state does.
        """
        tokens = job.expected_tokens
        windows = self.status.windows.items()
        hidden = sum(share * max(tokens - job.num_sequences * size, 0) for size, share in windows)
        return tokens - int(hidden) + job.num_sequences * self.status.state_tokens

    # The cache

    @property
    def prefixes(self) -> PrefixTracker:
        return self.load.prefixes

    @property
    def is_useful_tokenizer(self) -> bool:
        """Whether the router gains from this worker's `/tokenize`.

        vLLM gets no admission control, so its tokens only serve to look a prompt up in its events.
        """
        return bool(self.status.tokenizer or (self.is_foreign and self._events))

    def follow_events_while_up(
        self, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    ) -> None:
        """Start or stop reading the worker's KV events. Call this after each health check."""
        # A release of kvferry that has no /cache/watch reports no layer groups either.
        has_events = self._events if self.is_foreign else self.status.groups
        if not self.is_up:
            self._stop_following()
        elif self._follower is None and has_events:
            self._follower = spawn(self._follow_events())

    def _stop_following(self) -> None:
        if self._follower:
            self._follower.cancel()
        self._follower = None

    async def _follow_events(self) -> None:
        """Keep a catalog up to date until cancelled. After an error, the router guesses instead."""
        try:
            if self.is_foreign and self._events:
                with self.prefixes.following(catalog := VllmCatalog()):
                    await Subscription(self._events, catalog).run()
            while True:
                with contextlib.suppress(WorkerLost):
                    await self._watch_cache()
                await asyncio.sleep(_RECONNECT_S)
        except (WorkerRefusal, KVFerryError, ValueError, IndexError) as error:
            reason = error.message if isinstance(error, WorkerRefusal) else error
            log.warning("guessing what %s has cached, as its events failed: %s", self.url, reason)

    async def _watch_cache(self) -> None:
        catalog = Catalog(self.status.groups, self.status.tokens_per_page)
        with self.call("/cache/watch", {}, authorization=self._admin_authorization) as call:
            await self.require_success(call)
            with self.prefixes.following(catalog):
                async for change in read_changes(call):
                    catalog.apply(change)

    # HTTP calls

    def call(
        self,
        path: str,
        body: object = None,
        *,
        authorization: str | None = None,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Call:
        """Start a POST of `body` as JSON, or a GET if it is None. Does not wait for the reply."""
        headers = dict(headers or {})
        # A valid key is printable ASCII, and other characters could break the header.
        if authorization and authorization.isascii() and authorization.isprintable():
            headers["authorization"] = authorization
        data = None if body is None else msgspec.json.encode(body)
        return self.http.start(path, headers, data, timeout_s)

    async def require_success(self, call: Call) -> None:
        """Wait for a 200. Raises `WorkerLost` if a retry may help, and else `WorkerRefusal`."""
        if (status := await call.wait_for_status()) != 200:
            refusal = WorkerRefusal(status, await call.read())
            if status == 503:
                raise WorkerLost(f"{self.url} is unavailable: {refusal.message}")
            if status == 429 and not self.is_foreign:
                raise NoRoomYet(f"{self.url} is busy: {refusal.message}")
            raise refusal

    async def read(
        self,
        path: str,
        body: object = None,
        *,
        authorization: str | None = None,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """Make a call and return the whole body of its reply. Raises as `require_success` does."""
        with self.call(
            path, body, authorization=authorization, timeout_s=timeout_s, headers=headers
        ) as call:
            await self.require_success(call)
            return await call.read()

    async def read_admin(self, path: str, body: object, timeout_s: float | None) -> bytes:
        authorization = self._admin_authorization
        return await self.read(path, body, authorization=authorization, timeout_s=timeout_s)
