"""The router's queue: a job waits here until a decode worker has room for it.

If a job waited after prefill instead, it would pin pages on the prefill worker, and under overload
that worker would compute prompts that no decode worker can take.

Smaller jobs may overtake one that does not fit yet. So that the large job cannot starve, it is
sent early, as soon as only later arrivals are in its way. The worker's scheduler then makes room.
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
from kvferry.serve.router.planning import Planner, Route, no_worker_ready
from kvferry.serve.router.policy import Charge
from kvferry.serve.router.worker import Worker


class _Entry:
    """A job in the queue. Its size is computed once, because a long queue is scanned often."""

    def __init__(self, job: Job, number: int) -> None:
        self.job = job
        self.number = number
        self.num_sequences = job.num_sequences
        self.num_tokens = job.expected_tokens
        self.route: asyncio.Future[Route] = asyncio.get_running_loop().create_future()


class Admission:
    """The queue, and the routes of the admitted jobs. Call `advance` whenever the fleet changes."""

    def __init__(self, fleet: Fleet, planner: Planner, config: RouterConfig) -> None:
        self._fleet = fleet
        self._planner = planner
        self._config = config
        self._numbers = itertools.count()
        self._waiting: OrderedDict[_Entry, None] = OrderedDict()
        self._routes: set[Route] = set()
        self._sent_early: dict[Worker, tuple[Route, set[Route]]] = {}
        """By worker: the one job that was sent there early, and the jobs that are ahead of it.

        The early job has no pages until enough of the others end, so it is charged only then.
        """
        self._may_wait = False
        """Whether a decode worker is ready, or was less than `restart_wait_s` ago."""
        self._outage: Countdown | None = None

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def require_queue_room(self, num_jobs: int) -> None:
        """Raise a 429 if the jobs would overfill the queue. An empty queue takes any number."""
        if self._waiting and len(self._waiting) + num_jobs > self._config.max_queue:
            raise ApiError(
                429,
                f"{len(self._waiting)} prompts are waiting and the limit is "
                f"{self._config.max_queue}: try again later",
                code="queue_full",
            )

    @contextlib.asynccontextmanager
    async def admit(self, job: Job, *, is_retry: bool) -> AsyncIterator[Route]:
        """Queue a job and wait for its route, which is released at the end of the `with` block."""
        entry = _Entry(job, next(self._numbers))
        self._waiting[entry] = None
        # A retry has queued once already. A job that is too long only needs a worker to refuse it.
        if len(self._waiting) > 1 and (is_retry or self._is_too_long(job)):
            self._waiting.move_to_end(entry, last=False)
        try:
            self.advance()
            yield await asyncio.shield(entry.route)
        finally:
            self._waiting.pop(entry, None)
            if entry.route.done() and not entry.route.exception():
                self.release(entry.route.result())

    @contextlib.asynccontextmanager
    async def admit_unqueued(self, job: Job, worker: Worker) -> AsyncIterator[Route]:
        """Route a job straight to `worker`, which must be foreign if the job generates tokens."""
        route = Route(job, worker, next(self._numbers))
        if worker.is_foreign:
            route.charge_decode()
        try:
            yield route
        finally:
            route.release(worker)

    def release(self, route: Route) -> None:
        """Give a job's room to waiting jobs. Calling this twice is harmless."""
        worker = route.decode
        route.close()
        if route not in self._routes:
            return
        self._routes.remove(route)
        if worker in self._sent_early:
            early, ahead = self._sent_early[worker]
            ahead.discard(route)
            if early is route:
                del self._sent_early[worker]
            elif worker.has_room(early.job, _total_cost(ahead)):
                del self._sent_early[worker]
                early.charge_decode()
        if self._waiting:
            self.advance()

    def advance(self) -> None:
        """Admit every waiting job that can be admitted now."""
        workers = self._fleet.decode_workers()
        if not workers:
            self._wait_for_a_worker()
            return
        if self._outage:
            self._outage.cancel()
        self._may_wait, self._outage = True, None
        # By number of sequences: the fewest tokens that did not fit. Larger jobs are not tried.
        too_many: dict[int, int] = {}
        placed = []
        for entry in self._waiting:
            if entry.num_tokens >= too_many.get(entry.num_sequences, math.inf):
                continue
            if self._place(entry, workers):
                placed.append(entry)
            elif any(map(Worker.has_free_slot, workers)):
                too_many[entry.num_sequences] = entry.num_tokens
            else:
                break
        for entry in placed:
            del self._waiting[entry]

    def _is_too_long(self, job: Job) -> bool:
        workers = [worker for worker in self._fleet.decode_workers() if worker.serves_api_of(job)]
        return bool(workers) and not any(worker.could_ever_fit(job) for worker in workers)

    def _place(self, entry: _Entry, workers: list[Worker]) -> bool:
        """Give a job its route, or an error. Return False if it must go on waiting."""
        job = entry.job
        serving = [worker for worker in workers if worker.serves_api_of(job)]
        if not serving:
            # The job needs a vLLM server, and none is ready. Waiting would only clog the queue.
            entry.route.set_exception(no_worker_ready())
            return True
        able = [worker for worker in serving if worker.could_ever_fit(job)]
        # A job that seems too long for all is sent anyway: only a worker can tell for certain.
        candidates = [worker for worker in able if worker.has_room(job)] if able else serving
        if candidates:
            route = self._planner.plan(job, entry.number, candidates)
            route.charge_decode()
        elif candidates := [worker for worker in able if self._may_send_early(entry, worker)]:
            route = self._planner.plan(job, entry.number, candidates)
            self._sent_early[route.decode] = route, self._routes_on(route.decode)
        else:
            return False
        self._routes.add(route)
        entry.route.set_result(route)
        return True

    def _may_send_early(self, entry: _Entry, worker: Worker) -> bool:
        """Whether the job would fit on the worker without the jobs that have overtaken it."""
        if worker in self._sent_early:
            return False  # One at a time: each early job pins its prompt on a prefill worker.
        older = (route for route in self._routes_on(worker) if route.number < entry.number)
        return worker.has_room(entry.job, _total_cost(older))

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
            entry, _ = self._waiting.popitem()
            entry.route.set_exception(no_worker_ready())


def _total_cost(routes: Iterable[Route]) -> Charge:
    costs = [route.cost for route in routes]
    return Charge(sum(one.num_sequences for one in costs), sum(one.num_tokens for one in costs))
