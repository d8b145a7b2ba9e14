"""Runs the workers of `kvferry serve --ray` on a Ray cluster.

Ray places each worker on a node, and brings it back if its node or its actor dies. Ray carries no
requests and no KV: the router calls the workers over HTTP, and they hand off to each other.
"""

import asyncio
import contextlib
import functools
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from kvferry.errors import KVFerryError, import_extra
from kvferry.memory.host import memory_file
from kvferry.serve.config import WorkerConfig
from kvferry.serve.launch import ManagedWorker, WorkerProcess, place_workers
from kvferry.transport.key import load_key

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 5.0


class _WorkerActor:
    """Reserves a node's resources for one worker, a child process that dies with this actor."""

    def __init__(self, config: WorkerConfig, key: bytes) -> None:
        # The key file exists only in memory, so that no copy of the key outlives the actor.
        descriptor = memory_file("kvferry-key")
        os.fchmod(descriptor, 0o600)
        os.write(descriptor, key)
        self._config = replace(config, key_file=f"/proc/{os.getpid()}/fd/{descriptor}")
        self._worker: WorkerProcess | None = None

    async def start(self) -> str:
        await self.stop()
        host = import_extra("ray", "ray").util.get_node_ip_address()
        (self._worker,) = await place_workers([self._config], host)
        return await self._worker.start()

    async def wait(self) -> str:
        return await self._worker.wait() if self._worker else "Ray has restarted a worker's actor"

    async def stop(self) -> None:
        if self._worker:
            await self._worker.stop()


class _RayWorker:
    """The launcher's handle on one `_WorkerActor`. It implements `ManagedWorker`."""

    def __init__(self, ray: ModuleType, config: WorkerConfig, key: bytes) -> None:
        self.role = config.role
        self._errors = ray.exceptions
        self._actor: Any = (
            ray.remote(_WorkerActor)
            .options(
                num_cpus=config.threads,
                num_gpus=int(config.device == "cuda"),
                max_restarts=-1,
                scheduling_strategy="SPREAD",
            )
            .remote(config, key)
        )

    async def start(self) -> str:
        try:
            # Ray retries the call until the actor is up again, on whichever node has room.
            return str(await self._actor.start.options(max_task_retries=-1).remote())
        except self._errors.RayError as error:
            cause = str(getattr(error, "cause", None) or error).strip().splitlines()[-1]
            raise KVFerryError(f"Ray could not start the {self.role} worker: {cause}") from None

    async def wait(self) -> str:
        try:
            return str(await self._actor.wait.remote())
        except self._errors.RayError:
            return f"the {self.role} worker was lost with its Ray actor or node"

    async def stop(self) -> None:
        # If this fails, the worker still ends with the Ray job: Ray kills the actor, and the kernel
        # then kills its child.
        with contextlib.suppress(self._errors.RayError, TimeoutError):
            await asyncio.wait_for(self._actor.stop.remote(), _CONNECT_TIMEOUT_S)


@contextlib.contextmanager
def connect(
    address: str,
) -> Iterator[Callable[[list[WorkerConfig]], Awaitable[Sequence[ManagedWorker]]]]:
    """Join a cluster as a job, and yield the function that places workers on it."""
    _check_reachable(address)
    ray = import_extra("ray", "ray")
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise KVFerryError(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield functools.partial(_place, ray)
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail fast on an address where nothing listens, which `ray.init` would retry for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("write it as HOST:PORT, or auto")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        raise KVFerryError(f"no Ray cluster at {address}: {error}") from None


async def _place(ray: ModuleType, configs: list[WorkerConfig]) -> list[_RayWorker]:
    first, resources = configs[0], ray.cluster_resources()
    if first.device not in ("auto", "cpu", "cuda"):
        raise KVFerryError(
            f"Ray picks each GPU: use --device auto, cpu or cuda, not {first.device}"
        )
    if first.device == "cuda" and not resources.get("GPU"):
        raise KVFerryError("--device cuda was asked for, but the Ray cluster has no GPU")
    device = "cuda" if first.device != "cpu" and resources.get("GPU") else "cpu"
    threads = first.threads or 1
    for name, each in (("CPU", threads), ("GPU", int(device == "cuda"))):
        needed, present = each * len(configs), resources.get(name, 0)
        if needed > present:
            log.warning("waiting for nodes: %d %ss are needed, Ray has %d", needed, name, present)
    placed = {"device": device, "threads": threads, "served_model_name": first.name}
    key = load_key(first.key_file)
    return [_RayWorker(ray, _with_absolute_paths(replace(c, **placed)), key) for c in configs]


def _with_absolute_paths(config: WorkerConfig) -> WorkerConfig:
    """An actor has another working directory, so a relative path would lead elsewhere there."""
    model = config.model if os.path.isdir(config.model) else None
    paths = {"model": model, "store": config.store, "disk_cache_dir": config.disk_cache_dir}
    absolute = {
        name: os.path.abspath(path)
        for name, path in paths.items()
        if path and "://" not in path and not path.startswith("~")
    }
    return replace(config, **absolute)
