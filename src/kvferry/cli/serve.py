"""The commands that run servers."""

import contextlib
import functools
import gc
import logging
import socket
import sys
from collections.abc import Coroutine
from typing import Annotated, Any

import uvloop
from msgspec import Meta, Struct

from kvferry.cli.progress import StartProgress
from kvferry.cli.settings import with_settings
from kvferry.serve.config import Port, WorkerConfig
from kvferry.serve.logs import configure_logging
from kvferry.serve.router.config import RouterConfig

logger = logging.getLogger(__name__)

PER_WORKER = ("role", "advertised_host", "handoff_port", "data_port")
"""Settings that several workers cannot share."""


class Address(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Port = 8000


class Shape(Struct, frozen=True):
    prefill: Annotated[int, Meta(ge=0, description="Prefill workers.")] = 1
    decode: Annotated[int, Meta(ge=0, description="Decode workers, or colocated ones.")] = 1
    colocated: bool = False
    ray: str | None = None


class Members(Struct, frozen=True):
    decode: Annotated[list[str], Meta(description="A decode worker's URL. Repeat for several.")]
    prefill: Annotated[
        list[str], Meta(description="A prefill worker's URL. With none, decode does both phases.")
    ] = []
    worker_events: Annotated[
        list[str],
        Meta(
            description="URL=tcp://HOST:PORT[,REPLAY]: a vLLM worker's KV events. Repeat for each."
        ),
    ] = []


@with_settings(omit=PER_WORKER)
def serve(address: Address, shape: Shape, config: WorkerConfig, routing: RouterConfig) -> None:
    """Start a router and its workers, and serve the OpenAI API."""
    from kvferry.integrations.ray_launcher import connect
    from kvferry.serve import launch
    from kvferry.serve.api import url_of

    configure_logging("router")
    configs = launch.worker_configs(config, shape.prefill, shape.decode, colocated=shape.colocated)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(address, config.api_key))
        place_workers = (
            stack.enter_context(connect(shape.ray)) if shape.ray else launch.place_workers
        )
        place = functools.partial(place_workers, configs)
        progress = stack.enter_context(StartProgress())

        def announce() -> None:
            progress.finish()
            message = f"Serving {config.name} at {url_of(listener)} after {progress.seconds:.1f} s"
            print(message, file=sys.stderr)

        _run(launch.serve(place, routing, listener, progress.update, announce))


@with_settings()
def worker(address: Address, config: WorkerConfig) -> None:
    """Run one worker, for use behind a router."""
    from kvferry.serve.worker import run_worker

    configure_logging(config.role)
    with _listen(address, config.api_key) as listener:
        run_worker(config, listener)


@with_settings()
def router(address: Address, members: Members, config: RouterConfig) -> None:
    """Route requests to kvferry or vLLM workers that were started separately."""
    from kvferry.serve.router.app import run_router

    configure_logging("router")
    with _listen(address, config.api_key) as listener:
        _run(run_router(config, listener, members.prefill, members.decode, members.worker_events))


def _run(main: Coroutine[Any, Any, None]) -> None:
    gc.freeze()  # Otherwise a full collection walks every module, and all streams wait for it.
    uvloop.run(main)


def _listen(address: Address, api_key: str | None) -> socket.socket:
    from kvferry import transport
    from kvferry.serve.api import listen

    listener = listen(address.host, address.port)
    if not api_key and not transport.Address(listener.getsockname()[0]).is_loopback:
        logger.warning("there is no --api-key, so anyone who reaches %s can use /v1", address.host)
    return listener
