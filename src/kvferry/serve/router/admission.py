"""Hold prompts back until a decode worker has room for them, then choose their workers.

A prompt that waited after prefill would pin pages there, and under overload prefill would spend
itself on work that decode cannot take. Here it waits before anything is spent on it.

A job that does not fit yet may be overtaken by smaller ones. It is sent on as soon as only those
are in its way, and the worker's scheduler keeps its place from then on, so it cannot starve.
"""

import asyncio
import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable

from kvferry.serve.api import ApiError
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.countdown import Countdown
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.planning import Planner, Route
from kvferry.serve.router.worker import Charge, Worker


def no_worker_ready() -> ApiError:
    return ApiError(503, "no worker is ready: see /status", code="not_ready")


class _Turn:
    """A job in the queue. Its size is noted once, since a long queue is often looked through."""

    def __init__(self, job: Job, number: int) -> None:
        self.job = job
        self.number = number
        self.num_sequences = job.num_sequences
        self.num_tokens = job.expected_tokens
        self.route: asyncio.Future[Route] = asyncio.get_running_loop().create_future()


class Admission:
    """The router's queue. Call `advance` whenever the fleet changes."""

    def __init__(self, fleet: Fleet, config: RouterConfig) -> None:
        self._fleet = fleet
        self._config = config
        self.planner = Planner(fleet, config)
        self._numbers = itertools.count()
        self._waiting: OrderedDict[_Turn, None] = OrderedDict()
        self._routes: set[Route] = set()
        self._sent_early: dict[Worker, tuple[Route, set[Route]]] = {}
        """At most one job per worker that waits there, and the jobs that overtook it.

        Until enough of those have ended it holds nothing, so it is not charged to the worker.
        """
        self._may_wait = False
        """Whether there is a worker to serve, or was one less than `restart_wait_s` ago."""
        self._outage: Countdown | None = None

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
        turn = _Turn(job, next(self._numbers))
        self._waiting[turn] = None
        # What seems too long for every worker is about to be refused, and need not wait for that.
        if len(self._waiting) > 1 and (is_retry or self._is_too_long(job)):
            self._waiting.move_to_end(turn, last=False)
        self.advance()
        try:
            yield await asyncio.shield(turn.route)
        finally:
            self._waiting.pop(turn, None)
            if turn.route.done() and not turn.route.exception():
                self.release(turn.route.result())

    @contextlib.asynccontextmanager
    async def route_to(self, worker: Worker, job: Job) -> AsyncIterator[Route]:
        """Skip the queue and prefill. The worker must be foreign, or the job need no room."""
        route = Route(job, worker, next(self._numbers))
        if worker.is_foreign:
            route.charge(worker, route.cost)
        try:
            yield route
        finally:
            route.release(worker)

    def release(self, route: Route) -> None:
        """Give a job's room to others. It may be called again."""
        worker = route.decode
        route.close()
        if route not in self._routes:
            return
        self._routes.remove(route)
        if worker in self._sent_early:
            early, overtakers = self._sent_early[worker]
            overtakers.discard(route)
            if early is route:
                del self._sent_early[worker]
            elif worker.has_room(early.job, _total(overtakers)):
                del self._sent_early[worker]
                early.charge(worker, early.cost)
        if self._waiting:
            self.advance()

    def advance(self) -> None:
        workers = self._fleet.decode_workers()
        if not workers:
            self._wait_for_a_worker()
            return
        if self._outage:
            self._outage.cancel()
        self._may_wait, self._outage = True, None
        # By the number of sequences, the fewest tokens for which there was no room.
        too_many: dict[int, int] = {}
        placed = []
        for turn in self._waiting:
            if turn.num_tokens >= too_many.get(turn.num_sequences, math.inf):
                continue
            if self._place(turn, workers):
                placed.append(turn)
            elif any(map(_has_free_slot, workers)):
                too_many[turn.num_sequences] = turn.num_tokens
            else:
                break
        for turn in placed:
            del self._waiting[turn]

    def _is_too_long(self, job: Job) -> bool:
        workers = [worker for worker in self._fleet.decode_workers() if worker.has_route_for(job)]
        return bool(workers) and not any(worker.could_hold(job) for worker in workers)

    def _place(self, turn: _Turn, workers: list[Worker]) -> bool:
        """Give a job its route, or its refusal. Return False if it must go on waiting."""
        job = turn.job
        serving = [worker for worker in workers if worker.has_route_for(job)]
        if not serving:
            # Waiting for a vLLM server to come back would keep a place in the queue for nothing.
            turn.route.set_exception(no_worker_ready())
            return True
        able = [worker for worker in serving if worker.could_hold(job)]
        if candidates := [worker for worker in able if worker.has_room(job)] if able else serving:
            route = self.planner.plan(job, turn.number, candidates)
            route.charge(route.decode, route.cost)
        elif candidates := [worker for worker in able if self._is_only_overtaken(turn, worker)]:
            route = self.planner.plan(job, turn.number, candidates)
            self._sent_early[route.decode] = route, self._routes_on(route.decode)
        else:
            return False
        self._routes.add(route)
        turn.route.set_result(route)
        return True

    def _is_only_overtaken(self, turn: _Turn, worker: Worker) -> bool:
        if worker in self._sent_early:
            return False  # Each such job pins its prompt on a prefill worker while it waits.
        older = (route for route in self._routes_on(worker) if route.number < turn.number)
        return worker.has_room(turn.job, _total(older))

    def _routes_on(self, worker: Worker) -> set[Route]:
        return {route for route in self._routes if route.decode is worker}

    def _wait_for_a_worker(self) -> None:
        if not self._may_wait:
            self._give_up()
        elif self._outage is None:
            self._outage = Countdown(self._config.restart_wait_s, self._give_up)

    def _give_up(self) -> None:
        self._may_wait = False
        while self._waiting:
            turn, _ = self._waiting.popitem()
            turn.route.set_exception(no_worker_ready())


def _total(routes: Iterable[Route]) -> Charge:
    costs = [route.cost for route in routes]
    return Charge(sum(one.num_sequences for one in costs), sum(one.num_tokens for one in costs))


def _has_free_slot(worker: Worker) -> bool:
    return worker.is_foreign or worker.load.num_sequences < worker.status.index_slots.total
