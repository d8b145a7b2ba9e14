"""What a worker's routes share. It lives on the event loop; the engine has a thread of its own."""

import asyncio
import contextlib
import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import msgspec

from kvferry.cache import KVCacheManager, Tier
from kvferry.engine import HandoffEnded, Issued, Output, Prefix, Request, RequestId, Token
from kvferry.handoff import Failure, Prompt
from kvferry.memory import HOST, LayerGroup, OutOfMemoryError
from kvferry.serve.api import ApiError, Handoffs, IndexSlots, Pages, Rounds, WorkerStatus
from kvferry.serve.api.status import GroupShape
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.feed import Feed
from kvferry.serve.worker.loading import LOADING_WEIGHTS, Parts, available_bytes
from kvferry.serve.worker.metrics import Metrics
from kvferry.transport.handshake import PROTOCOL_VERSION

logger = logging.getLogger(__name__)

SERVING, DRAINING = "serving", "draining"

# A label is needed only for the moment after a reply is lost, so old ones may be forgotten.
_MAX_LABELS = 8192
# New memory is faulted in under the engine's lock, which steps and new requests wait for.
_GROWTH_STEP_BYTES = 128 << 20
# Well below the 2 s that a router gives a health check.
_STATUS_WAIT_S = 0.5

_T = TypeVar("_T")


class Worker:
    def __init__(self, config: WorkerConfig, url: str) -> None:
        self.config = config
        self.stage = "starting"
        self.metrics = Metrics(lambda: self._last_status)
        self.feed = Feed()
        self._url = url
        self._is_quiet = True
        self._parts: Parts | None = None
        self._open_requests = 0
        self._listeners: dict[RequestId, Callable[[Output], None]] = {}
        self._labels: OrderedDict[str, RequestId | None] = OrderedDict()
        """None once declined."""
        self._offers: dict[RequestId, list[Callable[[], None]]] = {}
        """The open hand-offs that this worker is the source of, and who waits for each to end."""
        self._resizing = asyncio.Lock()
        self._last_status = self._read_status()
        # No other work shares this thread, so a health check never queues behind any.
        self._status_thread = ThreadPoolExecutor(1, "kvferry-status")
        self._status_reads = Rounds(self._refresh_status)

    @property
    def parts(self) -> Parts:
        if self._parts is None:
            raise self._unavailable()
        return self._parts

    @property
    def is_idle(self) -> bool:
        return not self._open_requests and self.parts.engine.is_idle

    def report(self, stage: str) -> None:
        # Quiet until the settings have passed, so that a refusal of them is the only line.
        self._is_quiet &= stage != LOADING_WEIGHTS
        logger.log(logging.DEBUG if self._is_quiet else logging.INFO, "%s", stage)
        self.stage = stage

    def start_serving(self, parts: Parts) -> None:
        self._parts, self.stage = parts, SERVING

    def require_serving(self) -> None:
        if self.stage != SERVING:
            raise self._unavailable()

    @contextlib.contextmanager
    def open_request(self) -> Iterator[None]:
        """Draining waits for these. Counted before the check, so that it cannot miss one."""
        self._open_requests += 1
        try:
            self.require_serving()
            yield
        finally:
            self._open_requests -= 1

    def submit(self, request: Request, listener: Callable[[Output], None]) -> RequestId:
        request_id = self.parts.engine.submit(request)
        self._listeners[request_id] = listener
        self.metrics.prompt_tokens.inc(len(request.prompt))
        return request_id

    def forget(self, request_id: RequestId, cancel: bool) -> None:
        del self._listeners[request_id]
        if cancel:
            self.parts.engine.cancel(request_id)

    def dispatch(self, outputs: list[Output]) -> None:
        self.feed.send(at_once=any(map(_leaves_kv, outputs)))
        for output in outputs:
            if isinstance(output, Issued) and output.ticket is not None:
                self._offers[output.request_id] = []
            elif isinstance(output, HandoffEnded):
                for callback in self._offers.pop(output.request_id, ()):
                    callback()
                self.metrics.observe_handoff(output)
                if isinstance(output.outcome, Failure):
                    about = {"request_id": output.trail.client_id} if output.trail else None
                    reason = str(output.outcome)
                    logger.info("KV was not %s: %r", output.direction, reason, extra=about)
            if listener := self._listeners.get(output.request_id):
                listener(output)

    def decline(self, params: Mapping[str, object]) -> None:
        """Tell the source that these `kv_transfer_params` name that nobody will fetch the KV."""
        if self._parts is None:
            return
        transceiver = self._parts.transceiver
        match params:
            case {"prefix": {"ticket": str(ticket)}}:
                transceiver.decline(ticket)
        match params:
            case {"ticket": str(ticket)}:
                transceiver.decline(ticket)
            case {"source": str(source), "label": str(label)}:
                transceiver.decline(transceiver.labelled(source, label, Prompt(())))

    async def lend(self, prompt: list[int], salt: str | None) -> Prefix | None:
        """Pin what the cache has of a prompt. If the caller leaves, the loan is taken back."""

        def take_back(loan: Future[Prefix | None]) -> None:
            if not loan.cancelled() and not loan.exception() and (prefix := loan.result()):
                loop.call_soon_threadsafe(self.decline, {"ticket": prefix.ticket})

        loop = asyncio.get_running_loop()
        with self.open_request():
            loan = self.parts.engine.lend(prompt, salt)
            try:
                return await asyncio.wrap_future(loan)
            except asyncio.CancelledError:
                loan.add_done_callback(take_back)
                raise

    def label(self, label: str, request_id: RequestId) -> None:
        if label in self._labels and self._labels[label] is None:
            self.parts.engine.cancel(request_id)
        else:
            self._keep_label(label, request_id)

    def decline_label(self, label: str) -> None:
        """A decline has a connection of its own, so it can come before the request it names."""
        if (request_id := self._labels.get(label)) is not None:
            self.parts.engine.cancel(request_id)
        self._keep_label(label, None)

    def after_offer(self, request_id: RequestId, callback: Callable[[], None]) -> None:
        """Call back once that request has no open hand-off, however it has ended."""
        if request_id in self._offers:
            self._offers[request_id].append(callback)
        else:
            callback()

    async def wait_for_label(self, label: str) -> None:
        if (request_id := self._labels.get(label)) is not None:
            self.after_offer(request_id, (ended := asyncio.Event()).set)
            await ended.wait()

    async def with_cache(self, action: Callable[[KVCacheManager], _T]) -> _T:
        return await asyncio.wrap_future(self.parts.engine.with_cache(action))

    async def resize_cache(self, size_bytes: int, tier: Tier) -> None:
        """Grow a little between each two of the engine's steps. Growth that fails is undone."""

        def step(cache: KVCacheManager) -> bool:
            return cache.resize(size_bytes, tier, step_bytes=_GROWTH_STEP_BYTES)

        async with self._resizing:
            before = (await self.with_cache(KVCacheManager.stats)).tiers
            if tier in before and tier is not Tier.DISK:
                # Step by step, too large a growth would fail only after taking all there is.
                device = self.parts.device if tier is Tier.DEVICE else HOST
                wanted, room = size_bytes - before[tier].size_bytes, available_bytes(device)
                if wanted > room:
                    raise OutOfMemoryError(
                        f"that needs {wanted:,} more bytes; {device} has {room:,}"
                    )
            try:
                while not await self.with_cache(step):
                    pass
            except OutOfMemoryError:
                await self.with_cache(lambda cache: cache.resize(before[tier].quota_bytes, tier))
                raise

    async def status(self) -> WorkerStatus:
        """While the engine keeps its lock, as to clear a large cache, this repeats the last one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STATUS_WAIT_S):
                await self._status_reads.next()
        return self._last_status

    async def render_metrics(self) -> bytes:
        await self.status()
        return await asyncio.to_thread(self.metrics.render)

    async def _refresh_status(self) -> None:
        self._last_status = await asyncio.wrap_future(self._status_thread.submit(self._read_status))

    def _read_status(self) -> WorkerStatus:
        """It may wait for the engine's lock, so call it off the event loop."""
        config = self.config
        status = WorkerStatus(
            role=config.role,
            url=self._url,
            pid=os.getpid(),
            stage=self.stage,
            model=config.name,
            handoff_protocol=PROTOCOL_VERSION,
            on_handoff_failure=config.on_handoff_failure,
        )
        if self._parts is None:
            return status
        parts = self._parts
        stats, links = parts.engine.stats(), parts.transceiver.links()
        totals = stats.handoffs
        named = None if config.transport == "auto" else config.transport
        return msgspec.structs.replace(
            status,
            ready=status.stage == SERVING,
            requests=stats.requests,
            waiting=stats.waiting,
            preemptions=stats.preemptions,
            transport=",".join(sorted({link.transport for link in links})) or named,
            transport_reason="; ".join(sorted({link.reason for link in links})) or None,
            endpoint=parts.transceiver.endpoint,
            source=parts.engine.source,
            pages=msgspec.convert(stats.cache.pages, Pages, from_attributes=True),
            index_slots=msgspec.convert(stats.cache.index_slots, IndexSlots, from_attributes=True),
            handoffs=Handoffs(
                open=stats.open_handoffs,
                quarantined=stats.quarantined_handoffs,
                completed=totals.completed,
                failed=totals.failures.total(),
                recomputed=totals.recomputed,
                bytes=totals.size_bytes,
                tokens=totals.num_tokens,
                seconds=totals.seconds,
                failures=dict(totals.failures),
            ),
            cache=msgspec.to_builtins(stats.cache),
            prompt_tokens=stats.prompt_tokens,
            store=msgspec.to_builtins(stats.store),
            device=str(parts.device),
            tokenizer=parts.tokenizer.digest,
            max_model_len=parts.max_model_len,
            max_queue=config.max_queue,
            tokens_per_page=config.tokens_per_page,
            capacity_tokens=stats.capacity_tokens,
            max_request_tokens=stats.max_request_tokens,
            windows=_windows(parts.groups),
            groups=list(map(_shape, parts.groups)),
            state_tokens=_state_tokens(parts.groups),
        )

    def _keep_label(self, label: str, request_id: RequestId | None) -> None:
        self._labels[label] = request_id
        if len(self._labels) > _MAX_LABELS:
            self._labels.popitem(last=False)

    def _unavailable(self) -> ApiError:
        return ApiError(503, f"the worker is not ready: {self.stage}", code="not_ready")


def _leaves_kv(output: Output) -> bool:
    """Whether a sequence has just ended, so that a prompt that continues it may come at once."""
    if isinstance(output, Token):
        return output.finish_reason is not None
    return isinstance(output, HandoffEnded) and output.direction == "sent"


def _shape(group: LayerGroup) -> GroupShape:
    return GroupShape(
        window=group.window, sink_tokens=group.sink_tokens, is_state=bool(group.state)
    )


def _windows(groups: Sequence[LayerGroup]) -> dict[int, float]:
    token_bytes = sum(group.token_bytes for group in groups)
    shares: dict[int, float] = {}
    for group in groups:
        if group.window is not None:
            size = group.window + group.sink_tokens
            shares[size] = shares.get(size, 0) + group.token_bytes / token_bytes
    return shares


def _state_tokens(groups: Sequence[LayerGroup]) -> int:
    token_bytes = sum(group.token_bytes for group in groups)
    state_bytes = sum(group.page_bytes(1) for group in groups if group.state)
    return state_bytes // token_bytes if token_bytes else 0
