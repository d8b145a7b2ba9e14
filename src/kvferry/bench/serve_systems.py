"""The servers that `kvferry bench serve` compares, started with the commands a user would type."""

import asyncio
import contextlib
import ctypes.util
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import psutil
from msgspec import Struct

from kvferry.bench.serve_load import Driver
from kvferry.errors import KVFerryError
from kvferry.serve.client import Client, ServerError
from kvferry.serve.launch.cores import share_cores

VLLM_CONNECTORS = {
    "kvferry": {
        "kv_connector": "KVFerryConnector",
        "kv_connector_module_path": "kvferry.integrations.vllm",
    },
    "nixl": {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"},
}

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


def vllm_system(python: str, model: str, dtype: str) -> System:
    """vLLM's CPU backend in eager mode, on every core."""
    port, (share,) = free_port(), share_cores(1)
    return System("vllm-eager", (vllm_command(python, model, dtype, port, share.cores),), port)


def vllm_pair_system(python: str, model: str, dtype: str, connector: str = "nixl") -> System:
    """Two of those over a connector, with the cores divided as ours are, behind our router."""
    transfer, worker_ports = dict(VLLM_CONNECTORS[connector]), (free_port(), free_port())
    port, commands, members = free_port(), [], []
    for role, share, worker_port in zip(
        ("prefill", "decode"), share_cores(2), worker_ports, strict=True
    ):
        worker = vllm_command(python, model, dtype, worker_port, share.cores)
        env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), "UCX_NET_DEVICES": "lo"}
        transfer["kv_role"] = "kv_producer" if role == "prefill" else "kv_consumer"
        arguments = (*worker.arguments, "--kv-transfer-config", json.dumps(transfer))
        commands.append(Command(arguments, {**worker.env, **env}))
        members += [f"--{role}", f"http://127.0.0.1:{worker_port}"]
    router = Command((*_KVFERRY, "router", "--port", str(port), *members))
    return System(f"vllm-{connector}", (*commands, router), port, worker_ports)


def vllm_command(python: str, model: str, dtype: str, port: int, cores: Sequence[int]) -> Command:
    env = {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
    }
    # vLLM's manual advises both libraries for speed. The second comes with vLLM.
    intel_openmp = Path(python).absolute().parent.parent.glob("lib/libiomp5.so")
    preloads = [ctypes.util.find_library("tcmalloc_minimal"), *intel_openmp]
    env["LD_PRELOAD"] = ":".join(str(library) for library in preloads if library)
    server = (python, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1")
    options = ("--port", str(port), "--model", model, "--dtype", dtype, "--enforce-eager")
    return Command((*server, *options), env)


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
async def running(system: System) -> AsyncIterator[Running]:
    started_at = time.perf_counter()
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(command)) for command in system.commands]
        async with Client(f"http://127.0.0.1:{system.port}") as client:
            while not await _is_healthy(client):
                _require_alive(system.name, processes)
                if time.perf_counter() - started_at > _START_TIMEOUT_S:
                    raise KVFerryError(f"{system.name} is not ready after {_START_TIMEOUT_S:.0f} s")
                await asyncio.sleep(0.05)
            start_s = time.perf_counter() - started_at
            logger.info("%s is ready after %.1f s", system.name, start_s)
            yield Running(system.name, await Driver.connect(client), processes, start_s)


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
