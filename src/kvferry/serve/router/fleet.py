"""The router's workers: which there are, which are healthy, and which can hand KV to which."""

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
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.countdown import Countdown
from kvferry.serve.router.http_client import NoRoomYet, WorkerLost
from kvferry.serve.router.prefixes import EventsAddress
from kvferry.serve.router.worker import (
    CHECK_TIMEOUT_S,
    WRONG_KEY,
    Fallback,
    Worker,
    WorkerRefusal,
    normalize_url,
)

log = logging.getLogger(__name__)

# The pause between two health checks, of a worker that is up and of one that is down.
_CHECK_UP_S = 1.0
_CHECK_DOWN_S = 0.1
_MEET_AGAIN_S = 2.0


class Fleet:
    """The list of workers. Each is checked by its own task, so a silent one delays no other.

    A worker whose role is `both` counts as a decode worker. `on_change` is called whenever the
    set of usable workers may have changed.
    """

    def __init__(
        self, admin_token: str, config: RouterConfig, on_change: Callable[[], None]
    ) -> None:
        self.workers: list[Worker] = []
        self.is_disaggregated = False
        """Whether a prefill worker was ever added.

        It stays true after the last one has gone, so that the fallback is logged and counted.
        """
        self._admin_token = admin_token
        self._config = config
        self._on_change = on_change
        self._tasks: set[asyncio.Task[None]] = set()
        self._open_meetings: set[tuple[Worker, str | None]] = set()
        """Each decode worker that is now meeting a prefill worker, with that one's endpoint."""
        self._startup_countdown: Countdown | None = None
        self._is_starting = True
        """True until a prefill worker is ready, or the first one has had `restart_wait_s`."""

    def add(
        self, role: Role, url: str, position: float = math.inf, events: EventsAddress | None = None
    ) -> Worker:
        """Add a worker and start checking it. Workers are listed by `position`, then by arrival."""
        url = normalize_url(url)
        if any(worker.url == url for worker in self.workers):
            raise KVFerryError(f"the worker {url} is listed already")
        worker = Worker(role, url, position, self._admin_token, events)
        bisect.insort(self.workers, worker, key=lambda one: one.position)
        if role == "prefill" and not self.is_disaggregated:
            self.is_disaggregated = True
            self._startup_countdown = Countdown(self._config.restart_wait_s, self._end_startup)
        self.spawn(self._monitor(worker))
        return worker

    def remove(self, worker: Worker) -> None:
        """Send the worker no more requests. It finishes those that it has."""
        if worker in self.workers:
            self.workers.remove(worker)
        worker.leave()
        self._changed()

    def prefill_workers(self) -> list[Worker]:
        """The prefill workers that are up."""
        return [worker for worker in self.workers if worker.role == "prefill" and worker.is_up]

    def prefills_for(self, decode: Worker) -> list[Worker]:
        """The prefill workers that are up, and from which `decode` can fetch KV."""
        return [prefill for prefill in self.prefill_workers() if decode.can_fetch_from(prefill)]

    def decode_workers(self) -> list[Worker]:
        """The decode workers that could serve a request now."""
        up = [worker for worker in self.workers if worker.role != "prefill" and worker.is_up]
        if not self.is_disaggregated:
            return up
        return [worker for worker in up if self.prefills_for(worker) or self.fallback(worker)]

    def foreign_decode_workers(self) -> list[Worker]:
        """The foreign decode workers, ready or not. One that has never answered may be foreign."""
        return [one for one in self.workers if one.role != "prefill" and not one.status.pid]

    def meeting_refusal(self) -> str | None:
        """Why some decode worker has refused to meet a prefill worker, if one has."""
        reasons = (reason for worker in self.workers for reason in worker.meetings.values())
        return next(filter(None, reasons), None)

    def have_all_met(self) -> bool:
        """Whether every ready decode worker has met every ready prefill worker of its version.

        Versions can differ even at start-up, since Ray's nodes may have different releases.
        """
        return all(
            decode.can_fetch_from(prefill) or decode.handoff_protocol != prefill.handoff_protocol
            for decode in self.decode_workers()
            for prefill in self.prefill_workers()
        )

    def fallback(self, decode: Worker) -> Fallback | None:
        """Why a decode worker must compute its own prompts. None if it need not, or may not.

        Workers with different hand-off protocols cannot meet. So during an upgrade a decode worker
        may lack a prefill worker although nothing is wrong, and it then computes its prompts even
        under `--on-handoff-failure fail`.
        """
        if decode.role == "prefill" or not decode.is_up or self.prefills_for(decode):
            return None
        prefills = [one for one in self.workers if one.role == "prefill"]
        partners = [one for one in prefills if one.is_foreign == decode.is_foreign]
        if not (decode.is_foreign or decode.has_our_key):
            return None
        if any(decode.meetings.get(prefill.status.endpoint) for prefill in partners):
            return None  # It failed to meet a worker of its own version, so it is misconfigured.
        if not partners and self.prefill_workers():
            return None  # The fleet pairs vLLM with kvferry, which can never work.
        version = decode.handoff_protocol
        is_about_to_meet = any(one.is_up and one.handoff_protocol == version for one in partners)
        if is_about_to_meet and decode.fallback is None:
            return None
        is_mixed = any(one.handoff_protocol not in (None, version) for one in self.workers)
        # For this worker the upgrade lasts until it has a prefill worker, because the last worker
        # of the old version may be gone long before its replacement has loaded.
        if partners and version and (is_mixed or decode.fallback is Fallback.OTHER_VERSION):
            return Fallback.OTHER_VERSION
        is_strict = "fail" in (self._config.on_handoff_failure, decode.status.on_handoff_failure)
        return None if self._is_starting or is_strict else Fallback.NO_PREFILL_WORKER

    async def statuses(self) -> list[WorkerStatus]:
        """Check every worker now, and return each one's status with the router's view added."""
        workers = list(self.workers)
        await asyncio.gather(*map(self._check, workers))
        return [
            msgspec.structs.replace(
                worker.status,
                role=worker.role,
                url=worker.url,
                ready=self._why_not_ready(worker) is None,
                stage=self._why_not_ready(worker) or worker.status.stage,
                handoff_protocol=worker.handoff_protocol,
                local_prefill_reason=_describe(self.fallback(worker), worker),
                cache_knowledge=worker.prefixes.knowledge,
            )
            for worker in workers
        ]

    def decline(self, worker: Worker, handoff: dict[str, str]) -> None:
        """Tell a worker to free KV that nobody will fetch. `handoff` has a `ticket` or a `label`.

        The call is made in the background. If it fails, the pages are freed when the lease ends.
        """

        async def send() -> None:
            with contextlib.suppress(WorkerLost, WorkerRefusal):
                await worker.read_admin("/handoffs/decline", handoff, self._config.worker_timeout_s)

        self.spawn(send())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background, until it ends or the fleet is closed."""
        # The task may outlive the request that started it, so it must not inherit its log id.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def aclose(self) -> None:
        if self._startup_countdown:
            self._startup_countdown.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for worker in self.workers:
            worker.http.close()

    def _why_not_ready(self, worker: Worker) -> str | None:
        if worker.problem is not None or worker.role == "prefill" or not self.is_disaggregated:
            return worker.problem
        if self.prefills_for(worker) or self.fallback(worker):
            return None
        for prefill in self.prefill_workers():
            if prefill.is_foreign != worker.is_foreign:
                return f"cannot fetch from {prefill.url}: only one of the two is a kvferry worker"
            if refusal := worker.meetings.get(prefill.status.endpoint):
                return refusal
            if worker.has_our_key is False:
                return f"cannot fetch from {prefill.url}: {WRONG_KEY}"
        return "waiting for a prefill worker"

    def _end_startup(self) -> None:
        self._is_starting = False
        self._changed()

    def _changed(self) -> None:
        """Log each decode worker that starts or stops computing its own prompts, and notify."""
        self._is_starting &= not self.prefill_workers()
        for worker in self.workers:
            if worker.fallback and self.prefills_for(worker):
                worker.fallback = None
                log.info("the decode worker %s has a prefill worker now", worker.url)
            elif (fallback := self.fallback(worker)) not in (None, worker.fallback):
                worker.fallback, reason = fallback, _describe(fallback, worker)
                log.warning("the decode worker %s prefills for itself: %s", worker.url, reason)
        self._on_change()

    async def _monitor(self, worker: Worker) -> None:
        """Check a worker until it has left. If it stays silent for too long, fail its calls."""
        silent_s, checked_at = 0.0, time.monotonic()
        try:
            while not worker.has_left:
                num_reads = worker.http.num_reads
                is_alive = await self._check(worker) or worker.http.num_reads > num_reads
                # A round takes longer than this only if the router itself was held up, which must
                # not count against the worker.
                round_s = min(time.monotonic() - checked_at, _CHECK_UP_S + CHECK_TIMEOUT_S)
                silent_s, checked_at = 0 if is_alive else silent_s + round_s, time.monotonic()
                if silent_s > self._config.worker_timeout_s:
                    worker.http.abandon()
                for _ in range(round(_CHECK_UP_S / _CHECK_DOWN_S)):
                    await asyncio.sleep(_CHECK_DOWN_S)
                    if not worker.is_up:
                        break
            await asyncio.sleep(CHECK_TIMEOUT_S)  # Let the last requests' declines get through.
        finally:
            worker.http.close()

    async def _check(self, worker: Worker) -> bool:
        """Refresh what is known of a worker. Return False if the worker was silent.

        A refused connection is not silence, so it does not end the worker's calls. A dead worker's
        connections break by themselves, and a draining worker may still be streaming after it has
        closed its listener.
        """
        was_up, has_answered = worker.is_up, True
        try:
            worker.update(await worker.fetch_status())
            if self.is_disaggregated:
                await worker.check_key()
        except NoRoomYet:
            pass
        except WorkerLost as error:
            worker.mark_down(error)
            has_answered = not error.is_silent
        if was_up and worker.problem is not None:
            log.warning("the %s worker %s is out: %s", worker.role, worker.url, worker.problem)
        worker.follow_events_while_up(self.spawn)
        self._start_meetings()
        self._changed()
        return has_answered

    def _start_meetings(self) -> None:
        """Have each decode worker meet the prefill workers of its version that it has not met."""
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
                if not decode.can_fetch_from(prefill) and pair not in self._open_meetings:
                    self._open_meetings.add(pair)
                    self.spawn(self._meet(*pair, prefill))

    async def _meet(self, decode: Worker, endpoint: str | None, prefill: Worker) -> None:
        # If `decode` restarts meanwhile it gets a new dict, and this result is rightly lost.
        meetings = decode.meetings
        try:
            await decode.meet(endpoint)
            meetings[endpoint] = None
            self._changed()
        except WorkerRefusal as refusal:
            await self._check(prefill)
            if not prefill.is_up or prefill.status.endpoint != endpoint:
                return  # The prefill worker left during the meeting, so decode is not at fault.
            cause = WRONG_KEY if refusal.status == 401 else refusal.message
            reason = f"cannot fetch from {prefill.url}: {cause}"
            if meetings.get(endpoint) != reason:
                log.warning("the decode worker %s %s", decode.url, reason)
            meetings[endpoint] = reason
            await asyncio.sleep(_MEET_AGAIN_S)
        except WorkerLost:
            await asyncio.sleep(_CHECK_DOWN_S)
        finally:
            self._open_meetings.discard((decode, endpoint))


def _describe(fallback: Fallback | None, decode: Worker) -> str | None:
    if fallback is Fallback.OTHER_VERSION:
        version = decode.handoff_protocol
        return f"no ready prefill worker speaks its version of the hand-off protocol, {version}"
    return "no prefill worker is ready" if fallback else None
