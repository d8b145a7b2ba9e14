"""Runs a worker process: starts HTTP, loads the model, serves, and drains on SIGTERM."""

import asyncio
import gc
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import uvloop
from aiohttp import web

from kvferry.serve.api import serving, url_of
from kvferry.serve.config import WorkerConfig
from kvferry.serve.sharing import Sharing
from kvferry.serve.worker.loading import load
from kvferry.serve.worker.routes import worker_app
from kvferry.serve.worker.status import DRAINING
from kvferry.serve.worker.worker import Worker
from kvferry.transport import load_key
from kvferry.transport.key import derive_token

logger = logging.getLogger(__name__)


class Shutdown:
    """Tells the engine's loop when to stop. Signal handlers call it, so it takes no lock."""

    def __init__(self) -> None:
        self.at_once = False
        self.draining_since_s: float | None = None

    def drain(self) -> None:
        """Refuse new requests, and stop when the others have ended. A second call stops now."""
        self.at_once |= self.draining_since_s is not None
        self.draining_since_s = time.monotonic()

    def stop(self) -> None:
        self.at_once = True


def run_worker(
    config: WorkerConfig, listener: socket.socket, sharing: Sharing | None = None
) -> None:
    """Serve until SIGINT, or until SIGTERM and the end of all requests and hand-offs.

    Call it on the main thread. A failure to start is raised as a `KVFerryError`.
    """
    shutdown = Shutdown()
    # While loading there is nothing to drain, and nothing that looks at `shutdown`.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    gc.disable()  # Loading makes a million long-lived objects, and scanning them only costs time.

    def on_ready() -> None:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGTERM, lambda *_: shutdown.drain())
        signal.signal(signal.SIGINT, lambda *_: shutdown.stop())

    try:
        serve_worker(config, listener, shutdown, on_ready, sharing)
    except KeyboardInterrupt:
        logger.info("stopped while starting")
    finally:
        gc.unfreeze()  # Otherwise Triton's bindings report frozen objects as leaks at exit.


def serve_worker(
    config: WorkerConfig,
    listener: socket.socket,
    shutdown: Shutdown,
    on_ready: Callable[[], None],
    sharing: Sharing | None = None,
) -> None:
    """The model loads and runs on this thread, and HTTP is answered on another."""
    key = load_key(config.key_file)
    url = url_of(listener, config.advertised_host)
    worker = Worker(config, url)
    app = worker_app(worker, derive_token(key, "admin"))
    # HTTP starts first and yet stops first, so that no route finds the cache closed.
    with ExitStack() as resources, _http_thread(app, listener) as loop:
        host = listener.getsockname()[0]
        parts = resources.enter_context(load(config, host, key, worker.set_stage, sharing, url))
        worker.start_serving(parts)
        on_ready()
        logger.info("%s worker serves %s on %s", config.role, config.name, url)
        parts.engine.run(
            emit=lambda outputs: loop.call_soon_threadsafe(worker.dispatch, outputs),
            until=partial(_should_stop, worker, shutdown),
        )


def _should_stop(worker: Worker, shutdown: Shutdown) -> bool:
    if shutdown.at_once or shutdown.draining_since_s is None:
        return shutdown.at_once
    if worker.stage != DRAINING:
        worker.set_stage(DRAINING)
    if time.monotonic() - shutdown.draining_since_s > worker.config.drain_timeout_s:
        logger.warning("dropping the requests that outlasted --drain-timeout-s")
        return True
    return worker.is_idle


@contextmanager
def _http_thread(
    app: web.Application, listener: socket.socket
) -> Iterator[asyncio.AbstractEventLoop]:
    loop, stop = uvloop.new_event_loop(), asyncio.Event()

    async def serve() -> None:
        async with serving(app, listener):
            await stop.wait()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    thread = threading.Thread(target=run, name="kvferry-http", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
