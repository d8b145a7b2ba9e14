"""Runs workers behind a router: waits until all are ready, restarts any that dies, stops all."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NoReturn, Protocol

from kvferry.errors import KVFerryError
from kvferry.serve.api import WorkerStatus, listen, until_stopped, url_of
from kvferry.serve.client import Client
from kvferry.serve.config import Role, WorkerConfig
from kvferry.serve.router.app import Router
from kvferry.serve.router.config import RouterConfig

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 30.0


class ManagedWorker(Protocol):
    """A worker that the supervisor can start, and start again whenever it dies."""

    role: Role

    async def start(self) -> str:
        """Start the worker, and return its URL without waiting until it is ready."""

    async def wait(self) -> str:
        """Wait until the worker has ended, and return a message that says why."""

    async def stop(self) -> None:
        """End the worker at once, if it is running."""


Placer = Callable[[], Awaitable[Sequence[ManagedWorker]]]
"""Creates the workers, without starting them."""
OnProgress = Callable[[list[WorkerStatus]], None]


class _Supervisor:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._workers: Sequence[ManagedWorker] = ()
        self._keepers: list[asyncio.Task[NoReturn]] = []
        self._has_started = False
        router.is_open = False

    async def start(self, place: Placer, on_progress: OnProgress) -> None:
        """Return once every worker is ready. Until then, any failure is fatal."""
        self._workers = await place()
        self._keepers = [
            asyncio.create_task(self._keep_running(*one)) for one in enumerate(self._workers)
        ]
        while not self._is_ready():
            on_progress([worker.status for worker in self._router.fleet.workers])
            ended, _ = await asyncio.wait(self._keepers, timeout=0.05)
            for keeper in ended:
                keeper.result()
        self._has_started = self._router.is_open = True

    async def drain(self, timeout_s: float) -> None:
        """Wait for the last request, and then for writes to the store, which show as held pages."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._router.drain()
                while any(
                    status.ready and status.store and status.pages.held
                    for status in await self._router.fleet.statuses()
                ):
                    await asyncio.sleep(0.05)

    async def aclose(self) -> None:
        await self._router.fleet.aclose()  # Otherwise it would log each worker as lost.
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    def _is_ready(self) -> bool:
        fleet = self._router.fleet
        if refusal := fleet.meeting_refusal():
            raise KVFerryError(f"the decode worker {refusal}")
        num_prefill = sum(worker.role == "prefill" for worker in self._workers)
        return (
            len(fleet.prefill_workers()) == num_prefill
            and len(fleet.decode_workers()) == len(self._workers) - num_prefill
            and fleet.have_all_met()
        )

    async def _keep_running(self, number: int, worker: ManagedWorker) -> NoReturn:
        backoff_s = 0.0
        while True:
            cause, has_served = await self._run_once(number, worker)
            if not self._has_started:
                raise KVFerryError(cause)
            backoff_s = 0 if has_served else min(2 * backoff_s + 1, _MAX_BACKOFF_S)
            log.warning("%s; starting another in %.0f s", cause, backoff_s)
            await asyncio.sleep(backoff_s)

    async def _run_once(self, number: int, worker: ManagedWorker) -> tuple[str, bool]:
        """Run a worker until it ends. Return why it ended, and whether it was ever ready."""
        fleet, member = self._router.fleet, None
        try:
            member = fleet.add(worker.role, await worker.start(), number)
            cause = await worker.wait()
        except Exception as error:
            if not self._has_started:
                raise
            cause = f"cannot run a {worker.role} worker: {error!r}"
        if member is None:
            return cause, False
        fleet.remove(member)
        return cause, member.has_served


@contextlib.asynccontextmanager
async def launch(
    place: Placer, config: WorkerConfig, on_progress: OnProgress
) -> AsyncIterator[Client]:
    """Run a deployment on a loopback port, and yield a client of it once all workers are ready."""
    router = Router(RouterConfig(key_file=config.key_file))
    with listen("127.0.0.1", 0) as listener:
        async with (
            router.serving(listener),
            contextlib.aclosing(_Supervisor(router)) as supervisor,
            Client(url_of(listener)) as client,
        ):
            await supervisor.start(place, on_progress)
            yield client
            await supervisor.drain(config.drain_timeout_s)


async def serve(
    place: Placer,
    config: RouterConfig,
    listener: socket.socket,
    on_progress: OnProgress,
    on_ready: Callable[[], None],
) -> None:
    """Serve until SIGINT, or until SIGTERM and the end of all requests and store writes."""
    router = Router(config)
    async with router.serving(listener), contextlib.aclosing(_Supervisor(router)) as supervisor:
        drain = functools.partial(supervisor.drain, config.drain_timeout_s)
        stopped = asyncio.create_task(until_stopped(drain))
        started = asyncio.create_task(supervisor.start(place, on_progress))
        try:
            await asyncio.wait([stopped, started], return_when=asyncio.FIRST_COMPLETED)
            if started.done():
                started.result()
                on_ready()
                await stopped
        finally:
            stopped.cancel()
            started.cancel()
            await asyncio.wait([stopped, started])
