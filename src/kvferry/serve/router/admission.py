"""Hold prompts back until a decode worker has room for them, then choose their workers.

A prompt that waited after prefill would pin pages there, and under overload prefill would spend
itself on work that decode cannot take. Here it waits before anything is spent on it.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator

from kvferry.serve.api import ApiError
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.policy import Policy
from kvferry.serve.router.worker import Worker


def no_worker_ready() -> ApiError:
    return ApiError(503, "no worker is ready: see /status", code="not_ready")


class Route:
    """The workers chosen for a job, which counts in their loads until it is done with them."""

    def __init__(self, decode: Worker) -> None:
        self.decode = decode
        self.prefill: Worker | None = None
        self.is_fallback = False
        """Whether decode computes the prompt for want of a prefill worker of its version."""
        self._charges: dict[Worker, tuple[int, int]] = {}

    def charge(self, worker: Worker, num_sequences: int, num_tokens: int) -> None:
        self._charges[worker] = (num_sequences, num_tokens)
        worker.load.num_sequences += num_sequences
        worker.load.num_tokens += num_tokens

    def release(self, worker: Worker | None) -> None:
        if worker in self._charges:
            num_sequences, num_tokens = self._charges.pop(worker)
            worker.load.num_sequences -= num_sequences
            worker.load.num_tokens -= num_tokens


class Admission:
    """A first-come, first-served queue. Call `advance` whenever the fleet changes."""

    def __init__(self, fleet: Fleet, config: RouterConfig) -> None:
        self._fleet = fleet
        self._config = config
        self._policy = Policy(config.policy)
        self._waiting: OrderedDict[asyncio.Future[Route], Job] = OrderedDict()
        self._served_at: float | None = None
        """When there last was a worker to serve."""
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def check_room(self, num_jobs: int) -> None:
        if self._waiting and len(self._waiting) + num_jobs > self._config.max_queue:
            raise ApiError(
                429,
                f"{len(self._waiting)} prompts are waiting and the limit is "
                f"{self._config.max_queue}: try again later",
                code="queue_full",
            )

    @contextlib.asynccontextmanager
    async def route(self, job: Job, *, is_retry: bool) -> AsyncIterator[Route]:
        turn: asyncio.Future[Route] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = job
        # What seems too long for every worker is about to be refused, and need not wait for that.
        workers = self._fleet.decode_workers()
        workers = [worker for worker in workers if worker.has_route_for(job)]
        if is_retry or (workers and not any(worker.could_hold(job) for worker in workers)):
            self._waiting.move_to_end(turn, last=False)
        self.advance()
        try:
            yield await asyncio.shield(turn)
        finally:
            self._waiting.pop(turn, None)
            if turn.done() and not turn.exception():
                route = turn.result()
                route.release(route.prefill)
                route.release(route.decode)
            self.advance()

    @contextlib.asynccontextmanager
    async def route_to(self, worker: Worker, job: Job) -> AsyncIterator[Route]:
        """Skip the queue and prefill. The worker must be foreign, as those always have room."""
        route = Route(worker)
        route.charge(worker, job.num_sequences, worker.cost(job) if job.generates else 0)
        try:
            yield route
        finally:
            route.release(worker)

    def advance(self) -> None:
        workers = self._fleet.decode_workers()
        if not workers:
            self._give_up_if_overdue()
            return
        self._served_at = time.monotonic()
        while self._waiting:
            turn, job = next(iter(self._waiting.items()))
            serving = [worker for worker in workers if worker.has_route_for(job)]
            if not serving:
                # Waiting for a vLLM server to come back would hold up the jobs behind this one.
                del self._waiting[turn]
                turn.set_exception(no_worker_ready())
                continue
            able = [worker for worker in serving if worker.could_hold(job)]
            candidates = [worker for worker in able if worker.has_room(job)] if able else serving
            if not candidates:
                return
            del self._waiting[turn]
            turn.set_result(self._choose(job, candidates))

    def _choose(self, job: Job, candidates: list[Worker]) -> Route:
        decode, uncached_tokens = self._policy.assign(candidates, job.prompt)
        route = Route(decode)
        route.charge(decode, job.num_sequences, decode.cost(job))
        can_hand_off = self._fleet.is_disaggregated and job.takes_ticket
        if can_hand_off and uncached_tokens >= self._config.local_prefill_tokens:
            if sources := self._fleet.sources(decode):
                route.prefill, uncached_tokens = self._policy.assign(sources, job.prompt)
                route.charge(route.prefill, 1, uncached_tokens)
            else:
                route.is_fallback = True
        return route

    def _give_up_if_overdue(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        if self._waiting and self._served_at is not None:
            left_s = self._served_at + self._config.restart_wait_s - time.monotonic()
            if left_s > 0:
                # An empty fleet reports no changes.
                self._deadline = asyncio.get_running_loop().call_later(left_s, self.advance)
                return
        while self._waiting:
            turn, _ = self._waiting.popitem()
            turn.set_exception(no_worker_ready())
