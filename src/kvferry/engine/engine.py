"""The loop that runs the scheduler's steps, and its thread-safe door."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from kvferry.cache import KVCacheManager
from kvferry.engine.limits import SchedulerConfig
from kvferry.engine.request import Output, Request, RequestId
from kvferry.engine.scheduler import Scheduler, SchedulerStats
from kvferry.engine.step import Sample, Step
from kvferry.handoff.core import HandoffCore
from kvferry.memory import Event, record_event

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

# The cache manager has no thread to announce the end of a load, so it is polled.
_BUSY_POLL_S = 0.001
_IDLE_POLL_S = 0.25


class Engine:
    """One thread calls `run`. Any thread may call the rest, also while the model runs.

    `wake` must be set whenever the transceiver has news.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: KVCacheManager,
        run_step: Callable[[Step], list[Sample]],
        transceiver: HandoffCore,
        wake: threading.Event,
    ) -> None:
        self._fence = partial(record_event, cache.memory.device)
        self._scheduler = Scheduler(config, cache, transceiver, time.monotonic, self._fence)
        self.source = self._scheduler.source
        """What a receiver needs, beside a request's label, to know its ticket ahead."""
        self._run_step = run_step
        self._wake = wake
        self._lock = threading.Lock()
        self._between_steps: deque[Callable[[], None]] = deque()
        self._last_step: Event = self._fence()

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return self._scheduler.is_idle

    def submit(self, request: Request) -> RequestId:
        """A ticket is claimed here and now, so that no long step can outlast its lease."""
        with self._lock:
            request_id = self._scheduler.add(request)
        self._wake.set()
        return request_id

    def cancel(self, request_id: RequestId, index: int | None = None) -> None:
        self._later(partial(self._scheduler.cancel, request_id, index))

    def with_cache(self, action: Callable[[KVCacheManager], _T]) -> Future[_T]:
        """Run `action`, such as a resize, on the engine's thread before its next step."""
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action(self._scheduler.cache))
                except Exception as error:
                    future.set_exception(error)

        self._later(run)
        return future

    def stats(self) -> SchedulerStats:
        with self._lock:
            return self._scheduler.stats()

    def run(self, emit: Callable[[list[Output]], object], until: Callable[[], bool]) -> None:
        """Run steps and pass on their outputs. `until` is asked before each step or pause."""
        while not until():
            self._wake.clear()
            with self._lock:
                # Later ones wait for the next turn, so that a chain of them cannot keep the lock.
                for _ in range(len(self._between_steps)):
                    self._between_steps.popleft()()
                step = self._scheduler.schedule()
                busy = self._scheduler.cache.busy
            # Only now, or turning the last step's tokens into text would delay planning this one.
            self._flush(emit)
            if step is None:
                self._wake.wait(_BUSY_POLL_S if busy else _IDLE_POLL_S)
                continue
            self._execute(step)
            if not step.draws:
                # Nothing has waited for the GPU. Send the tickets, and stay one step ahead at most.
                self._flush(emit)
                previous, self._last_step = self._last_step, self._fence()
                previous.synchronize()
        self._flush(emit)

    def _execute(self, step: Step) -> None:
        try:
            samples = self._run_step(step)
        except Exception as error:
            logger.exception("a step failed, and its requests with it")
            self._fence().synchronize()  # raises, and ends the worker, if the device is lost
            with self._lock:
                self._scheduler.abort(f"the model failed to run: {type(error).__name__}")
        else:
            with self._lock:
                self._scheduler.complete(samples)

    def _flush(self, emit: Callable[[list[Output]], object]) -> None:
        with self._lock:
            outputs = self._scheduler.take_outputs()
        if outputs:
            emit(outputs)

    def _later(self, action: Callable[[], None]) -> None:
        self._between_steps.append(action)
        self._wake.set()
