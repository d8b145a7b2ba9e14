"""The engine's main loop, and the thread-safe methods through which other threads use it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from kvferry.cache import KVCacheManager
from kvferry.engine.choice import Choice
from kvferry.engine.coalescing import OutputCoalescer
from kvferry.engine.limits import SchedulerConfig
from kvferry.engine.pacing import Pacer
from kvferry.engine.request import Output, Prefix, Request, RequestId
from kvferry.engine.scheduler import Scheduler
from kvferry.engine.stats import SchedulerStats
from kvferry.engine.step import Step, StepHandle
from kvferry.handoff.core import HandoffCore
from kvferry.memory import record_event
from kvferry.store import KVStore

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

# The loop polls, because nothing wakes it when a deadline passes, a load from a lower tier ends,
# or a pause in decoding is over.
_BUSY_POLL_S = 0.001
_IDLE_POLL_S = 0.25


class Engine:
    """Runs the scheduler's steps on a model.

    One thread calls `run`. Any thread may call the other methods, even while the model runs. The
    caller must set `wake` whenever the transceiver or the store makes progress.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: KVCacheManager,
        launch: Callable[[Step], StepHandle],
        transceiver: HandoffCore,
        wake: threading.Event,
        pacer: Pacer,
        store: KVStore | None,
    ) -> None:
        self._record_event = partial(record_event, cache.memory.device)
        self._scheduler = Scheduler(
            config, cache, transceiver, time.monotonic, self._record_event, store
        )
        self.source = self._scheduler.source
        """Identifies this engine. With a request's label, a receiver derives the ticket from it."""
        self._run_step = launch
        # Running ahead means launching a step before the previous one is completed. On the CPU a
        # launch computes the whole step, so that would only delay the previous step's tokens.
        self._runs_ahead = cache.memory.device.is_cuda
        self._wake = wake
        self._pacer = pacer
        self._lock = threading.Lock()
        self._between_steps: deque[Callable[[], None]] = deque()
        self._accepted: deque[Choice] = deque()

    @property
    def is_idle(self) -> bool:
        with self._locked():
            return self._scheduler.is_idle

    def submit(self, request: Request) -> RequestId:
        """Queue a request without blocking. Raises `RefusedError` or `QueueFullError`.

        Its ticket is claimed without waiting for the step in flight, which could outlast the lease.
        """
        choice = self._scheduler.accept(request, len(self._accepted))
        self._accepted.append(choice)
        self._queue_if_unlocked()
        return choice.request_id

    def cancel(self, request_id: RequestId, index: int | None = None) -> None:
        self._later(partial(self._scheduler.cancel, request_id, index))

    def with_cache(self, action: Callable[[KVCacheManager], _T]) -> Future[_T]:
        """Run `action`, such as a resize, on the engine's thread before its next step."""
        return self._call_later(lambda: action(self._scheduler.cache))

    def lend(self, prompt: list[int], salt: str | None) -> Future[Prefix | None]:
        """Offer a prompt's cached prefix to a peer, until it is fetched, declined or expires."""
        return self._call_later(partial(self._scheduler.lend, prompt, salt))

    def stats(self) -> SchedulerStats:
        with self._locked():
            return self._scheduler.stats()

    def run(self, emit: Callable[[list[Output]], object], until: Callable[[], bool]) -> None:
        """Run steps and pass their outputs to `emit`, until `until()` is true between steps."""
        running: StepHandle | None = None
        coalescer = OutputCoalescer(emit)
        while not until():
            self._wake.clear()
            with self._locked():
                # Actions that are queued meanwhile wait for the next iteration, so that a chain of
                # them cannot keep the lock for ever.
                for _ in range(len(self._between_steps)):
                    self._queue_accepted()  # a cancel must find its request
                    self._between_steps.popleft()()
                may_decode, step = self._pacer.may_decode(), None
                if self._runs_ahead or not running:
                    step = self._scheduler.schedule(may_decode)
                busy = self._scheduler.needs_polling or not may_decode
                # If nothing runs, the queued prompts are waiting for decode to fetch earlier ones
                # and free their pages. Reporting them would slow decode, and so prolong the wait.
                self._pacer.show_backlog(self._scheduler.num_to_send if step or running else 0)
            if step and may_decode:
                self._pacer.note_decode_step()
            # If a step ends before the next is launched, the GPU is waiting for the host.
            is_behind = step is not None and running is not None and running.has_ended()
            flush = partial(self._flush, coalescer, may_delay=is_behind)
            flush()
            if step is None and running is None:
                self._wake.wait(_BUSY_POLL_S if busy else _IDLE_POLL_S)
                continue
            running = self._advance(running, step, flush)
            flush()
        flush = partial(self._flush, coalescer, may_delay=False)
        if running:
            self._advance(running, None, flush)
        flush()

    def _advance(
        self, running: StepHandle | None, step: Step | None, flush: Callable[[], None]
    ) -> StepHandle | None:
        """Launch `step`, complete the `running` step, and then queue the sampling of `step`.

        Sampling comes last because penalties and grammars need the previous step's tokens. With
        grammars, those tokens are flushed early, so that the HTTP thread writes them while this
        thread waits for the masks. Otherwise it would take the GIL during the next launch.
        """
        try:
            try:
                launched = None if step is None else self._run_step(step)
            finally:
                if running:
                    result = running.result()
                    with self._locked():
                        self._scheduler.complete(result)
            if launched:
                launched.draw(before_masks=flush)
        except Exception as error:
            logger.exception("a step failed, and its requests with it")
            self._record_event().synchronize()  # raises, and ends the worker, if the device is lost
            with self._locked():
                self._scheduler.abort(f"the model failed to run: {type(error).__name__}")
            return None
        return launched

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Take the lock, and queue the requests that `submit` could not, before and after."""
        try:
            with self._lock:
                self._queue_accepted()
                yield
        finally:
            self._queue_if_unlocked()

    def _queue_if_unlocked(self) -> None:
        while self._accepted and self._lock.acquire(blocking=False):
            try:
                self._queue_accepted()
            finally:
                self._lock.release()

    def _queue_accepted(self) -> None:
        while self._accepted:
            self._scheduler.add(self._accepted.popleft())
            self._wake.set()

    def _flush(self, coalescer: OutputCoalescer, *, may_delay: bool) -> None:
        with self._locked():
            outputs = self._scheduler.take_outputs()
        coalescer.post(outputs, may_delay=may_delay)

    def _later(self, action: Callable[[], None]) -> None:
        self._between_steps.append(action)
        self._wake.set()

    def _call_later(self, action: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

        self._later(run)
        return future
