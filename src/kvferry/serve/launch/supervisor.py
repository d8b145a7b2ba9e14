"""Run workers behind a router: wait until all are ready, replace any that dies, stop them all."""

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
    """A worker that can be started again after each death."""

    role: Role

    async def start(self) -> str:
        """Begin a life, and return its URL."""

    async def wait(self) -> str:
        """Wait for the end of that life, and return its cause."""

    async def stop(self) -> None: ...


Placer = Callable[[], Awaitable[Sequence[ManagedWorker]]]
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
        self._keepers = [asyncio.create_task(self._keep(*one)) for one in enumerate(self._workers)]
        while not self._is_ready():
            on_progress([worker.status for worker in self._router.fleet.workers])
            ended, _ = await asyncio.wait(self._keepers, timeout=0.05)
            for keeper in ended:
                keeper.result()
        self._has_started = self._router.is_open = True

    async def drain(self, timeout_s: float) -> None:
        """Wait for the last request, and for the workers' writes to the store, which hold pages."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._router.drain()
                while any(
                    status.ready and status.store and status.pages.held
                    for status in await self._router.fleet.statuses()
                ):
                    await asyncio.sleep(0.05)

    async def aclose(self) -> None:
        await self._router.fleet.aclose()  # or it would report each worker as lost
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    def _is_ready(self) -> bool:
        fleet = self._router.fleet
        for worker in fleet.workers:
            for refusal in filter(None, worker.meetings.values()):
                raise KVFerryError(f"the decode worker {refusal}")
        num_prefill = sum(worker.role == "prefill" for worker in self._workers)
        decodes = fleet.decode_workers()
        prefills = fleet.prefill_workers()
        if (len(prefills), len(decodes)) != (num_prefill, len(self._workers) - num_prefill):
            return False
        # The nodes of a Ray cluster may hold different releases, whose workers never meet.
        return all(
            decode.can_fetch_from(prefill) or decode.handoff_protocol != prefill.handoff_protocol
            for decode in decodes
            for prefill in prefills
        )

    async def _keep(self, number: int, worker: ManagedWorker) -> NoReturn:
        backoff_s = 0.0
        while True:
            cause, has_served = await self._live(number, worker)
            if not self._has_started:
                raise KVFerryError(cause)
            backoff_s = 0 if has_served else min(2 * backoff_s + 1, _MAX_BACKOFF_S)
            log.warning("%s; starting another in %.0f s", cause, backoff_s)
            await asyncio.sleep(backoff_s)

    async def _live(self, number: int, worker: ManagedWorker) -> tuple[str, bool]:
        """Run one life of a worker. Return why it ended, and whether it was ever ready."""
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
    """Run a private deployment for the length of the block, which begins once it is ready."""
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
    """Serve until SIGINT, or until SIGTERM and the end of the last request and its writes."""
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
