"""The servers that the benchmarks compare, started with the commands a user would type."""

import asyncio
import contextlib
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
    name: str
    commands: tuple[Command, ...]
    port: int
    worker_ports: tuple[int, ...] = ()
    """Of vLLM's prefill and decode."""


class _Process(NamedTuple):
    popen: psutil.Popen
    log: IO[bytes]


def kvferry_system(name: str, model: str, *flags: str) -> System:
    port = free_port()
    arguments = (*_KVFERRY, "serve", model, "--port", str(port), *flags)
    return System(name, (Command(arguments),), port)


def router_system(name: str, worker_ports: tuple[int, ...], *flags: str) -> System:
    """Our router before a prefill and a decode worker that are started apart from it."""
    port, (prefill, decode) = free_port(), (f"http://127.0.0.1:{each}" for each in worker_ports)
    members = ("--prefill", prefill, "--decode", decode)
    router = Command((*_KVFERRY, "router", "--port", str(port), *members, *flags))
    return System(name, (router,), port, worker_ports)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Running:
    """A system that serves."""

    def __init__(
        self, name: str, driver: Driver, processes: Sequence[_Process], start_s: float
    ) -> None:
        self.name = name
        self.driver = driver
        self.start_s = start_s
        """From the command to the first 200 from /health."""
        self._processes = processes

    def pause(self) -> None:
        """Idle servers poll and spin, which would slow the one that is being measured."""
        for process in self._processes:
            _signal(_family(process.popen), signal.SIGSTOP)

    def restore_cores(self) -> None:
        """NixlConnector moves every rank to the last core, where the two would compete."""
        for member in (each for process in self._processes for each in _family(process.popen)):
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                if binding := member.environ().get("VLLM_CPU_OMP_THREADS_BIND"):
                    cores = set(map(int, binding.split(",")))
                    for thread in member.threads():
                        if cores.isdisjoint(os.sched_getaffinity(thread.id)):
                            os.sched_setaffinity(thread.id, cores)

    async def resume(self) -> None:
        for process in self._processes:
            _signal(_family(process.popen), signal.SIGCONT)
        await asyncio.sleep(0.5)
        while not await _is_healthy(self.driver.client):
            _require_alive(self.name, self._processes)
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def running(*systems: System) -> AsyncIterator[list[Running]]:
    """Start them all at once, and wait until each serves."""
    started_at = time.perf_counter()
    async with contextlib.AsyncExitStack() as stack:
        launched = [
            [stack.enter_context(started(command)) for command in system.commands]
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
            ready.append(Running(system.name, await Driver.connect(client), processes, start_s))
        yield ready


@contextlib.contextmanager
def started(command: Command) -> Iterator[_Process]:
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
