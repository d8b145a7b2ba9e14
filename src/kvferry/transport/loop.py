"""The threads of an agent or a transceiver. Their number does not depend on the number of peers.

One thread runs an event loop, which does all the waiting: for sockets, for deadlines and for the
GPU. Work that keeps a core busy, such as a host copy, goes to a few workers as jobs of bounded
length. No worker waits on a peer for longer than one job, so a stalled peer delays no other.
"""

import asyncio
import contextlib
import os
import select
import selectors
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, cuda
from kvferry.transport.timer import Timer

_Result = TypeVar("_Result")

MAX_SOCKET_WORKERS = 4
"""One thread moves about 2 GB/s through a socket. Copies through a mapping start none of these."""
_MAX_MEMORY_WORKERS = 2

_MIN_PAUSE_S, _MAX_PAUSE_S = 50e-6, 500e-6
"""The bounds on the pause between polls of an event, which is a sixteenth of the wait so far."""
_FIRST_PAUSE_S = 200e-6
_SPIN_GAP_S, _SPIN_POLLS, _SPIN_PAUSE_S = 50e-6, 3, 1e-3
"""A caller is spinning if it polls `_SPIN_POLLS` times in a row, each within `_SPIN_GAP_S` of the
last. The loop then leaves the polling to it, until it has not polled for `_SPIN_PAUSE_S`."""
_BEAT_S, _MAX_BEAT_S = 0.1, 0.5
"""The loop wakes every `_BEAT_S`. A gap longer than `_MAX_BEAT_S` means that it was stalled."""


class _EventLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock skips the time during which the loop could not run.

    If this process is paused or starved of the GIL, its deadlines must not blame the peers.
    """

    def __init__(self, selector: selectors.BaseSelector) -> None:
        super().__init__(selector)
        self._last_beat = 0.0, time.monotonic()
        self._beat()

    def time(self) -> float:
        loop_time, system_time = self._last_beat
        return loop_time + min(time.monotonic() - system_time, _MAX_BEAT_S)

    def _beat(self) -> None:
        self._last_beat = self.time(), time.monotonic()
        self.call_later(_BEAT_S, self._beat)


class Pending(Protocol):
    """Work whose end can only be detected by polling, such as a GPU copy."""

    def query(self) -> bool:
        """Whether the work has ended."""


@dataclass(eq=False, slots=True)
class _Watch:
    event: Pending
    ended: Callable[[Exception | None], None]
    since: float


class Loop:
    """The event loop's thread and its workers.

    Await the coroutines on the loop's own thread. Any thread may call the other methods, except
    `start`.
    """

    def __init__(self, device: Device = HOST) -> None:
        self._device = device
        selector = selectors.EpollSelector()
        self._asyncio = _EventLoop(selector)
        self.now = self._asyncio.time
        self._epoll = select.epoll.fromfd(os.dup(selector.fileno()))
        self._muted: int | None = None
        """A descriptor that the loop has stopped waiting on, because a spinning caller reads it."""
        self._called_at, self._num_quick = 0.0, 0
        self._memory_workers = _Workers("kvferry-work", _MAX_MEMORY_WORKERS, device)
        self._socket_workers = _Workers("kvferry-stream", MAX_SOCKET_WORKERS, device)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._watches: dict[_Watch, bool] = {}
        self._timer = Timer()
        self._asyncio.add_reader(self._timer.fd, self._on_timer)
        self._closing = asyncio.Event()
        self._ending = threading.RLock()
        self._has_ended = False
        self._thread = threading.Thread(target=self._run, name="kvferry-links", daemon=True)
        self._thread.start()

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_backed_up(self) -> bool:
        """Whether a job from `socket_work` is waiting for a worker."""
        return self._socket_workers.is_backed_up

    def soon(self, callback: Callable[..., object], *args: object) -> bool:
        """Schedule a call on the loop's thread. Returns False if the loop has ended."""
        with self._ending:
            if not self._has_ended:
                self._asyncio.call_soon_threadsafe(callback, *args)
            return not self._has_ended

    def start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """On the loop's thread: start a task that `close` waits for."""
        task = self._asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def spawn(self, work: Callable[..., Coroutine[Any, Any, object]], *args: object) -> None:
        """Like `start`, but from any thread. It does nothing if the loop has ended."""
        self.soon(lambda: self.start(work(*args)))

    def wait(self, work: Callable[..., Coroutine[Any, Any, _Result]], *args: object) -> _Result:
        """Run a coroutine on the loop, and block the calling thread until it ends."""
        task: Future[asyncio.Task[_Result]] = Future()
        if not self.soon(lambda: self.start(work(*args)).add_done_callback(task.set_result)):
            raise KVFerryError("the agent is closed")
        return task.result().result()

    async def work(self, job: Callable[..., _Result], *args: object) -> _Result:
        """Run a job on a worker. If the task is cancelled, it still waits for the job's end."""
        return await uninterrupted(self._memory_workers.submit(partial(job, *args)))

    async def socket_work(self, job: Callable[..., _Result], *args: object) -> _Result:
        """Like `work`, but on the workers that move bytes through the network."""
        return await uninterrupted(self._socket_workers.submit(partial(job, *args)))

    async def ended(self, event: Pending) -> None:
        """Wait for an event. A cancelled task still waits, because the work cannot be stopped."""
        if not event.query():
            outcome: Future[Exception | None] = Future()
            self.watch(event, outcome.set_result)
            if error := await uninterrupted(outcome):
                raise error

    def watch(
        self, event: Pending, ended: Callable[[Exception | None], None]
    ) -> Callable[[], object]:
        """Call `ended` when the event ends, with the exception if its `query` raised one.

        Returns a function that cancels the watch. CUDA has no descriptor to wait on, so the loop
        polls. `ended` runs on whichever thread's `poll_events` first sees the end.
        """
        watch = _Watch(event, ended, time.monotonic())
        self._watches[watch] = True
        self._timer.set(_FIRST_PAUSE_S)
        return partial(self._watches.pop, watch, False)

    def poll_events(self) -> None:
        """Poll the watched events, and run the callbacks of those that ended on this thread."""
        for watch in tuple(self._watches):
            error = None
            try:
                if not watch.event.query():
                    continue
            except Exception as raised:
                error = raised
            if self._watches.pop(watch, False):
                watch.ended(error)

    def note_caller(self, fd: int) -> None:
        """Note that a caller has just read the descriptor `fd` and called `poll_events` itself.

        A caller that spins sees every message first, and the loop would only take the GIL from it.
        So the loop stops waiting on `fd` until its timer fires.
        """
        before, self._called_at = self._called_at, time.monotonic()
        self._num_quick = self._num_quick + 1 if self._called_at - before < _SPIN_GAP_S else 0
        if self._num_quick >= _SPIN_POLLS and self._muted is None:
            self._wait_for(fd, 0)
            self._muted = fd
        if self._muted is not None:
            self._timer.set(_SPIN_PAUSE_S if self._num_quick else _FIRST_PAUSE_S)

    def close(self, timeout_s: float) -> None:
        """Stop the threads once all tasks and watched events have ended, waiting up to `timeout_s`.

        If a network copy is stalled, the threads keep running after this returns.
        """
        self.soon(self._closing.set)
        self._thread.join(timeout_s)

    def _wait_for(self, fd: int, events: int) -> None:
        with contextlib.suppress(OSError, ValueError):  # the loop is closing
            self._epoll.modify(fd, events)

    def _on_timer(self) -> None:
        """Resume waiting on a muted descriptor, poll the events, and set the timer again."""
        self._timer.clear()
        if (fd := self._muted) is not None:
            self._muted = None
            self._wait_for(fd, select.EPOLLIN)
        self.poll_events()
        if watches := tuple(self._watches):
            waited_s = time.monotonic() - watches[-1].since
            self._timer.set(min(max(waited_s / 16, _MIN_PAUSE_S), _MAX_PAUSE_S))

    def _run(self) -> None:
        _prepare_thread(self._device)
        with self._epoll, contextlib.closing(self._timer), contextlib.closing(self._asyncio):
            self._asyncio.run_until_complete(self._serve())
        self._memory_workers.close()
        self._socket_workers.close()

    async def _serve(self) -> None:
        await self._closing.wait()
        await self._drain()
        with self._ending:
            self._has_ended = True
        await self._drain()  # work that was scheduled just before the flag was set

    async def _drain(self) -> None:
        await asyncio.sleep(0.001)
        while self._tasks or self._watches:
            self.poll_events()
            await asyncio.sleep(0.002)


async def uninterrupted(outcome: "Future[_Result] | asyncio.Future[_Result]") -> _Result:
    """Await work that touches memory. A cancellation is raised only after the work has ended."""
    future, cancel = asyncio.wrap_future(outcome), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancel = error
    if cancel is not None:
        future.exception()  # marks an error as seen
        raise cancel
    return future.result()


def _prepare_thread(device: Device) -> None:
    cuda.bind_thread(device)
    # Writing to a dead peer raises SIGPIPE, which kills a program that does not ignore it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


class _Workers:
    """A small pool of threads, which start when there is work for them.

    We cannot use `ThreadPoolExecutor`, which takes no more work once the main thread has ended. An
    engine may run on another thread, or close its transceiver from an exit handler.
    """

    def __init__(self, name: str, limit: int, device: Device) -> None:
        self._name = name
        self._limit = limit
        self._device = device
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []

    @property
    def is_backed_up(self) -> bool:
        return len(self._unfinished) > self._limit

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        outcome: Future[_Result] = Future()
        self._unfinished.add(outcome)
        outcome.add_done_callback(self._unfinished.discard)
        if len(self._threads) < min(len(self._unfinished), self._limit):
            self._threads.append(threading.Thread(target=self._run, name=self._name, daemon=True))
            self._threads[-1].start()
        self._jobs.put((job, outcome))
        return outcome

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _run(self) -> None:
        _prepare_thread(self._device)
        while (taken := self._jobs.get()) is not None:
            try:
                taken[1].set_result(taken[0]())
            except Exception as error:
                taken[1].set_exception(error)
            del taken  # do not keep a large plan alive while waiting for the next job
