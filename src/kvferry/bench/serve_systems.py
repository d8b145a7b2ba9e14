"""The servers that the benchmarks compare, started with the commands a user would type."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import psutil
from msgspec import Struct

from kvferry.bench.serve_load import Driver
from kvferry.errors import KVFerryError
from kvferry.serve.client import Client, ServerError

logger = logging.getLogger(__name__)

_START_TIMEOUT_S = 900.0
_KVFERRY = (sys.executable, "-m", "kvferry")


class Command(Struct, frozen=True):
    arguments: tuple[str, ...]
    env: Mapping[str, str] = {}


class System(Struct, frozen=True):
    """The commands that together serve the API on `port`."""

    name: str
    commands: tuple[Command, ...]
    port: int
    worker_ports: tuple[int, ...] = ()
    """The ports of vLLM's prefill and decode servers, if the system is such a pair."""


class _Process(NamedTuple):
    popen: psutil.Popen
    log: IO[bytes]


def kvferry_system(name: str, model: str, *flags: str) -> System:
    port = free_port()
    arguments = (*_KVFERRY, "serve", model, "--port", str(port), *flags)
    return System(name, (Command(arguments),), port)


def router_system(name: str, worker_ports: tuple[int, ...], *flags: str) -> System:
    """Our router, in front of a prefill and a decode worker that are started separately."""
    port, (prefill, decode) = free_port(), (f"http://127.0.0.1:{each}" for each in worker_ports)
    members = ("--prefill", prefill, "--decode", decode)
    router = Command((*_KVFERRY, "router", "--port", str(port), *members, *flags))
    return System(name, (router,), port, worker_ports)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Running(NamedTuple):
    """A system that has started and is ready."""

    name: str
    driver: Driver
    start_s: float
    """The time from the command to the first 200 from /health."""
    processes: Sequence[_Process]

    def pause(self) -> None:
        """Stop its processes: an idle server spins, which would slow the one being measured."""
        _signal(self._members(), signal.SIGSTOP)

    async def resume(self) -> None:
        _signal(self._members(), signal.SIGCONT)
        await asyncio.sleep(0.5)
        while not await _is_healthy(self.driver.client):
            _require_alive(self.name, self.processes)
            await asyncio.sleep(0.05)

    def restore_cores(self) -> None:
        """Undo NixlConnector's move of every rank to the last core, where they would compete."""
        for member in self._members():
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                if binding := member.environ().get("VLLM_CPU_OMP_THREADS_BIND"):
                    cores = set(map(int, binding.split(",")))
                    for thread in member.threads():
                        if cores.isdisjoint(os.sched_getaffinity(thread.id)):
                            os.sched_setaffinity(thread.id, cores)

    def _members(self) -> list[psutil.Process]:
        return [member for process in self.processes for member in _family(process.popen)]


@contextlib.asynccontextmanager
async def running(*systems: System) -> AsyncIterator[list[Running]]:
    """Start the systems all at once, wait until each is ready, and stop them on leaving."""
    started_at = time.perf_counter()
    async with contextlib.AsyncExitStack() as stack:
        launched = [
            [stack.enter_context(_started(command)) for command in system.commands]
            for system in systems
        ]
        ready = []
        for system, processes in zip(systems, launched, strict=True):
            client = await stack.enter_async_context(Client(f"http://127.0.0.1:{system.port}"))
            while not await _is_healthy(client):
                _require_alive(system.name, processes)
                if time.perf_counter() - started_at > _START_TIMEOUT_S:
                    raise KVFerryError(f"{system.name} is not ready after {_START_TIMEOUT_S:.0f} s")
                await asyncio.sleep(0.05)
            start_s = time.perf_counter() - started_at
            logger.info("%s is ready after %.1f s", system.name, start_s)
            ready.append(Running(system.name, await Driver.connect(client), start_s, processes))
        gc.freeze()  # A full collection in this process would look like a stall of the server.
        yield ready


@contextlib.contextmanager
def _started(command: Command) -> Iterator[_Process]:
    with tempfile.TemporaryFile() as log:
        try:
            env = {**os.environ, **command.env}
            popen = psutil.Popen(
                command.arguments, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise KVFerryError(f"cannot run {command.arguments[0]}: {error.strerror}") from None
        try:
            yield _Process(popen, log)
        finally:
            family = _family(popen)
            _signal(family, signal.SIGCONT)
            _signal([popen], signal.SIGTERM)
            _signal(psutil.wait_procs(family, timeout=10)[1], signal.SIGKILL)


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _signal(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _require_alive(name: str, processes: Sequence[_Process]) -> None:
    for popen, log in processes:
        if (code := popen.poll()) is not None:
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
            raise KVFerryError(f"{name} has exited with {code}: {lines[-1] if lines else ''}")


async def _is_healthy(client: Client) -> bool:
    try:
        await client.get("/health")
    except ServerError:
        return False
    return True
