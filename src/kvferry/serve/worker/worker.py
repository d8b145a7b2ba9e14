"""Connects a worker's HTTP routes, on the event loop, to its engine, on the main thread."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kvferry.cache import KVCacheManager, Tier
from kvferry.engine import HandoffEnded, Issued, Output, Prefix, Request, RequestId, Token
from kvferry.handoff import Failure, Prompt
from kvferry.memory import HOST, OutOfMemoryError
from kvferry.serve.api import ApiError, Rounds, WorkerStatus
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.feed import CacheFeed
from kvferry.serve.worker.loading import LOADING_WEIGHTS, Parts, available_bytes
from kvferry.serve.worker.metrics import Metrics
from kvferry.serve.worker.offers import Offers
from kvferry.serve.worker.status import SERVING, read_status

logger = logging.getLogger(__name__)

# New memory is faulted in under the engine's lock, which steps and new requests wait for.
_GROWTH_STEP_BYTES = 128 << 20
# This must stay well below the 2 s that a router allows for a health check.
_STATUS_WAIT_S = 0.5

_T = TypeVar("_T")


class Worker:
    """The state that all routes share. It exists before the model is loaded, to serve `/status`.

    The main thread calls `set_stage`, `start_serving` and `is_idle`. Everything else belongs to the
    event loop.
    """

    def __init__(self, config: WorkerConfig, url: str) -> None:
        self.config = config
        self.stage = "starting"
        self.metrics = Metrics(lambda: self._last_status)
        self.feed = CacheFeed()
        self.offers = Offers(lambda request_id: self.parts.engine.cancel(request_id))
        self._url = url
        self._is_quiet = True
        self._parts: Parts | None = None
        self._open_requests = 0
        self._listeners: dict[RequestId, Callable[[Output], None]] = {}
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

    def set_stage(self, stage: str) -> None:
        # Settings are checked before the weights load. Until then stages are logged as debug, so
        # that the error for a bad setting is the only line that the user sees.
        self._is_quiet &= stage != LOADING_WEIGHTS
        logger.log(logging.DEBUG if self._is_quiet else logging.INFO, "%s", stage)
        self.stage = stage

    def start_serving(self, parts: Parts) -> None:
        self._parts, self.stage = parts, SERVING

    def require_serving(self) -> None:
        if self.stage != SERVING:
            raise self._unavailable()

    def require_model(self, model: str | None) -> None:
        if model and model not in (self.config.name, self.config.model):
            message = f"this server has {self.config.name!r}, and no model {model!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    @contextlib.contextmanager
    def open_request(self) -> Iterator[None]:
        """Count a request as open, which makes a drain wait for it. Raises 503 unless serving."""
        # Count first. Otherwise the main thread could find the worker idle just after the check.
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

    def detach(self, request_id: RequestId, cancel: bool) -> None:
        """Stop passing a request's outputs to its listener, and optionally cancel the request."""
        del self._listeners[request_id]
        if cancel:
            self.parts.engine.cancel(request_id)

    def dispatch(self, outputs: list[Output]) -> None:
        """Pass the outputs of an engine step to the requests that wait for them."""
        self.feed.send(at_once=any(map(_ends_sequence, outputs)))
        for output in outputs:
            if isinstance(output, Issued) and output.ticket is not None:
                self.offers.opened(output.request_id)
            elif isinstance(output, HandoffEnded):
                self.offers.ended(output.request_id)
                self.metrics.observe_handoff(output)
                if isinstance(output.outcome, Failure):
                    about = {"request_id": output.timeline.client_id} if output.timeline else None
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
        """Pin the cached prefix of a prompt for a peer. Cancelling this call cancels the loan."""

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

    async def with_cache(self, action: Callable[[KVCacheManager], _T]) -> _T:
        return await asyncio.wrap_future(self.parts.engine.with_cache(action))

    async def resize_cache(self, size_bytes: int, tier: Tier) -> None:
        """Set a tier's quota. It grows in small increments between steps, or not at all."""

        def step(cache: KVCacheManager) -> bool:
            return cache.resize(size_bytes, tier, step_bytes=_GROWTH_STEP_BYTES)

        async with self._resizing:
            before = (await self.with_cache(KVCacheManager.stats)).tiers
            if tier in before and tier is not Tier.DISK:
                # Without this check, an impossible growth would use up all memory before it failed.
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
        """Return a fresh status, or the last one if the engine holds its lock for too long.

        The engine does so while it clears a large cache, for example.
        """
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
        return read_status(self.config, self._url, self.stage, self._parts)

    def _unavailable(self) -> ApiError:
        return ApiError(503, f"the worker is not ready: {self.stage}", code="not_ready")


def _ends_sequence(output: Output) -> bool:
    """Whether a sequence has just ended, so that a prompt that continues it may come at once."""
    if isinstance(output, Token):
        return output.finish_reason is not None
    return isinstance(output, HandoffEnded) and output.direction == "sent"
