"""The router's workers: who is there, who is healthy, and who can fetch KV from whom."""

import asyncio
import bisect
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from kvferry.errors import KVFerryError
from kvferry.serve.api import WorkerStatus
from kvferry.serve.config import Role
from kvferry.serve.router.calls import NoRoomYet, WorkerLost
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.countdown import Countdown
from kvferry.serve.router.following import follow, has_events
from kvferry.serve.router.peers import Peers
from kvferry.serve.router.vllm_events import EventsAddress
from kvferry.serve.router.worker import (
    CHECK_TIMEOUT_S,
    Fallback,
    Worker,
    WorkerRefusal,
    normalize_url,
)

log = logging.getLogger(__name__)

_CHECK_UP_S = 1.0
_CHECK_DOWN_S = 0.1
_MEET_TIMEOUT_S = 120.0
_MEET_AGAIN_S = 2.0
_WRONG_KEY = "its key is not the router's"


class Fleet:
    """Watches each worker in a task of its own, so that a silent one delays no other."""

    def __init__(
        self, admin_token: str, config: RouterConfig, on_change: Callable[[], None]
    ) -> None:
        self._authorization = f"Bearer {admin_token}"
        self._config = config
        self._timeout_s = config.worker_timeout_s
        self._on_change = on_change
        self._tasks: set[asyncio.Task[None]] = set()
        self._meeting: set[tuple[Worker, str | None]] = set()
        self.workers: list[Worker] = []
        self.peers = Peers(self.workers, self._authorization, self._spawn, self._timeout_s)
        self.is_disaggregated = False
        """Stays true while no prefill worker is left, so that this is logged and counted."""
        self._first_prefill: Countdown | None = None
        self._is_prefill_due = False
        """False while the fleet starts: until a prefill worker is ready, or has had its time."""

    def add(
        self, role: Role, url: str, position: float = math.inf, events: EventsAddress | None = None
    ) -> Worker:
        """Workers are listed by `position`, then in order of arrival."""
        url = normalize_url(url)
        if any(worker.url == url for worker in self.workers):
            raise KVFerryError(f"the worker {url} is listed already")
        worker = Worker(role, url, position, events)
        bisect.insort(self.workers, worker, key=lambda one: one.position)
        if role == "prefill" and not self.is_disaggregated:
            self.is_disaggregated = True
            self._first_prefill = Countdown(self._config.restart_wait_s, self._prefill_is_due)
        self._spawn(self._watch(worker))
        return worker

    def remove(self, worker: Worker) -> None:
        """Send it no more requests. Those that it holds run to their end."""
        if worker in self.workers:
            self.workers.remove(worker)
        worker.is_leaving = True
        worker.stop_following()
        self._changed()

    def prefill_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.role == "prefill" and worker.is_up]

    def sources(self, decode: Worker) -> list[Worker]:
        return [prefill for prefill in self.prefill_workers() if decode.can_fetch_from(prefill)]

    def decode_workers(self) -> list[Worker]:
        """Those that could serve a request now."""
        up = [worker for worker in self.workers if worker.role != "prefill" and worker.is_up]
        if not self.is_disaggregated:
            return up
        return [worker for worker in up if self.sources(worker) or self.fallback(worker)]

    def foreign_decode_workers(self) -> list[Worker]:
        """Ready or not, and with those that have never answered, since they may be foreign."""
        return [one for one in self.workers if one.role != "prefill" and not one.status.pid]

    def fallback(self, decode: Worker) -> Fallback | None:
        """Why a decode worker is to prefill for itself, if it is.

        Workers whose hand-off protocols differ cannot meet. So while a fleet is upgraded, a decode
        worker may have no prefill worker although nothing is wrong, and `fail` does not apply.
        """
        if decode.role == "prefill" or not decode.is_up or self.sources(decode):
            return None
        prefills = [one for one in self.workers if one.role == "prefill"]
        partners = [one for one in prefills if one.is_foreign == decode.is_foreign]
        if not (decode.is_foreign or decode.has_our_key):
            return None
        if any(decode.meetings.get(prefill.status.endpoint) for prefill in partners):
            return None  # A worker of its own version has refused it, so more is wrong.
        if not partners and self.prefill_workers():
            return None  # The fleet pairs vLLM with kvferry, which can never work.
        version = decode.handoff_protocol
        is_about_to_meet = any(one.is_up and one.handoff_protocol == version for one in partners)
        if is_about_to_meet and decode.fallback is None:
            return None
        is_mixed = any(one.handoff_protocol not in (None, version) for one in self.workers)
        # An upgrade lasts until it has a prefill worker, because the last worker of the old
        # version may be gone long before its replacement has loaded.
        if partners and version and (is_mixed or decode.fallback is Fallback.OTHER_VERSION):
            return Fallback.OTHER_VERSION
        is_strict = "fail" in (self._config.on_handoff_failure, decode.status.on_handoff_failure)
        return Fallback.NO_PREFILL_WORKER if self._is_prefill_due and not is_strict else None

    def obstacle(self, worker: Worker) -> str | None:
        """Why a worker is not ready, if it is not."""
        if worker.problem is not None or worker.role == "prefill" or not self.is_disaggregated:
            return worker.problem
        if self.sources(worker) or self.fallback(worker):
            return None
        for prefill in self.prefill_workers():
            if prefill.is_foreign != worker.is_foreign:
                return f"cannot fetch from {prefill.url}: only one of the two is a kvferry worker"
            if refusal := worker.meetings.get(prefill.status.endpoint):
                return refusal
            if worker.has_our_key is False:
                return f"cannot fetch from {prefill.url}: {_WRONG_KEY}"
        return "waiting for a prefill worker"

    async def statuses(self) -> list[WorkerStatus]:
        """Ask every worker now."""
        workers = list(self.workers)
        await asyncio.gather(*map(self._check, workers))
        return [
            msgspec.structs.replace(
                worker.status,
                role=worker.role,
                url=worker.url,
                ready=self.obstacle(worker) is None,
                stage=self.obstacle(worker) or worker.status.stage,
                handoff_protocol=worker.handoff_protocol,
                local_prefill_reason=_describe(self.fallback(worker), worker),
                cache_knowledge=_knowledge(worker),
            )
            for worker in workers
        ]

    def decline(self, prefill: Worker, label: str) -> None:
        """Free a prompt's pages that nobody will fetch. If this fails, the lease does it."""

        async def send() -> None:
            with contextlib.suppress(WorkerLost, WorkerRefusal):
                await self._admin(prefill, "/handoffs/decline", {"label": label}, self._timeout_s)

        self._spawn(send())

    async def wait_for_handoff(self, prefill: Worker, label: str) -> None:
        """Return once the prefill worker is done with a prompt, or cannot be asked."""
        with contextlib.suppress(WorkerLost, WorkerRefusal):
            await self._admin(prefill, "/handoffs/wait", {"label": label}, None)

    async def aclose(self) -> None:
        if self._first_prefill:
            self._first_prefill.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for worker in self.workers:
            worker.calls.close()

    def _prefill_is_due(self) -> None:
        self._is_prefill_due = True
        self._changed()

    def _changed(self) -> None:
        """Note and log which decode workers begin or cease to prefill for themselves."""
        self._is_prefill_due |= bool(self.prefill_workers())
        for worker in self.workers:
            if worker.fallback and self.sources(worker):
                worker.fallback = None
                log.info("the decode worker %s has a prefill worker now", worker.url)
            elif (fallback := self.fallback(worker)) not in (None, worker.fallback):
                worker.fallback, reason = fallback, _describe(fallback, worker)
                log.warning("the decode worker %s prefills for itself: %s", worker.url, reason)
        self._on_change()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # It may outlive the request that caused it, whose id its log lines should not carry.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _admin(
        self, worker: Worker, path: str, body: object, timeout_s: float | None
    ) -> bytes:
        return await worker.read(path, body, authorization=self._authorization, timeout_s=timeout_s)

    async def _watch(self, worker: Worker) -> None:
        silent_s, checked_at = 0.0, time.monotonic()
        try:
            while not worker.is_leaving or worker.load.num_sequences or worker.calls.open:
                num_reads = worker.calls.num_reads
                is_alive = await self._check(worker) or worker.calls.num_reads > num_reads
                # If a round took longer than it can, it is this process that was held up.
                round_s = min(time.monotonic() - checked_at, _CHECK_UP_S + CHECK_TIMEOUT_S)
                silent_s, checked_at = 0 if is_alive else silent_s + round_s, time.monotonic()
                if silent_s > self._timeout_s:
                    worker.calls.abandon()
                for _ in range(round(_CHECK_UP_S / _CHECK_DOWN_S)):
                    await asyncio.sleep(_CHECK_DOWN_S)
                    if not worker.is_up:
                        break
            await asyncio.sleep(CHECK_TIMEOUT_S)  # for declines that are on their way
        finally:
            worker.calls.close()

    async def _check(self, worker: Worker) -> bool:
        """Refresh what we know of a worker, and return whether it showed any sign of life.

        A refused connection is such a sign: a dead worker's own connections break by themselves,
        and a draining one may have closed its listener while it still streams.
        """
        was_up, has_answered = worker.is_up, True
        try:
            worker.update(await worker.fetch_status())
            await self._check_key(worker)
        except NoRoomYet:
            pass
        except WorkerLost as error:
            worker.problem, has_answered = str(error), not error.is_silent
        if was_up and worker.problem is not None:
            log.warning("the %s worker %s is out: %s", worker.role, worker.url, worker.problem)
        if not worker.is_up:
            worker.stop_following()
        elif worker.follower is None and has_events(worker):
            worker.follower = self._spawn(follow(worker, self._authorization))
        self._introduce()
        self._changed()
        return has_answered

    async def _check_key(self, worker: Worker) -> None:
        """Ask each life of a decode worker once, as one that meets nobody never shows its key."""
        is_decode = self.is_disaggregated and worker.role != "prefill" and not worker.is_foreign
        if not is_decode or not worker.is_up or worker.has_our_key is not None:
            return
        try:
            # Every release has this admin route, and answers at once for an unknown label.
            await self._admin(worker, "/handoffs/wait", {"label": ""}, CHECK_TIMEOUT_S)
            worker.has_our_key = True
        except WorkerRefusal as refusal:
            worker.has_our_key = refusal.status != 401
            if not worker.has_our_key:
                log.warning("the decode worker %s cannot be used: %s", worker.url, _WRONG_KEY)

    def _introduce(self) -> None:
        """Have each decode worker meet each life of each prefill worker of its version."""
        prefills = [worker for worker in self.prefill_workers() if not worker.is_foreign]
        known = {worker.status.endpoint for worker in self.workers}
        for decode in self.workers:
            if decode.role == "prefill" or decode.is_foreign or not decode.is_up:
                continue
            for gone in decode.meetings.keys() - known:
                del decode.meetings[gone]
            for prefill in prefills:
                if prefill.handoff_protocol != decode.handoff_protocol:
                    continue
                pair = (decode, prefill.status.endpoint)
                if not decode.can_fetch_from(prefill) and pair not in self._meeting:
                    self._meeting.add(pair)
                    self._spawn(self._meet(*pair, prefill))

    async def _meet(self, decode: Worker, endpoint: str | None, prefill: Worker) -> None:
        meetings = decode.meetings  # replaced if the worker restarts meanwhile
        try:
            await self._admin(decode, "/peers/meet", {"endpoint": endpoint}, _MEET_TIMEOUT_S)
            meetings[endpoint] = None
            self._changed()
        except WorkerRefusal as refusal:
            await self._check(prefill)
            if not prefill.is_up or prefill.status.endpoint != endpoint:
                return  # The prefill worker left in mid-meeting, which is no fault of decode's.
            cause = _WRONG_KEY if refusal.status == 401 else refusal.message
            reason = f"cannot fetch from {prefill.url}: {cause}"
            if meetings.get(endpoint) != reason:
                log.warning("the decode worker %s %s", decode.url, reason)
            meetings[endpoint] = reason
            await asyncio.sleep(_MEET_AGAIN_S)
        except WorkerLost:
            await asyncio.sleep(_CHECK_DOWN_S)
        finally:
            self._meeting.discard((decode, endpoint))


def _knowledge(worker: Worker) -> str:
    if (catalog := worker.load.prefixes.catalog) is None:
        return "guesses"
    return "events" if catalog.is_complete else "events and guesses"


def _describe(fallback: Fallback | None, decode: Worker) -> str | None:
    if fallback is Fallback.OTHER_VERSION:
        version = decode.handoff_protocol
        return f"no ready prefill worker speaks its version of the hand-off protocol, {version}"
    return "no prefill worker is ready" if fallback else None
