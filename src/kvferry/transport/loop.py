"""The threads of an agent or a transceiver. Their number does not depend on its peers.

One thread runs an event loop, which does all the waiting: for sockets, for deadlines and for the
GPU. Work that keeps a core busy, such as a host copy, goes to a few workers in bounded pieces. No
worker waits on a peer for longer than one such piece, so a stalled peer holds up nobody else.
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
"""One thread moves about 2 GB/s through a socket. `local` starts none of these."""
_MAX_MEMORY_WORKERS = 2

_MIN_PAUSE_S, _MAX_PAUSE_S = 50e-6, 500e-6
"""Between two looks at an event. In this range the pause is a sixteenth of the wait so far."""
_FIRST_PAUSE_S = 200e-6
_SPIN_GAP_S, _SPIN_LOOKS, _SPIN_PAUSE_S = 50e-6, 3, 1e-3
"""A caller that looks so soon, so many times running, is spinning. The loop then sleeps so long."""
_BEAT_S, _MAX_BEAT_S = 0.1, 0.5
"""The loop wakes this often. Time beyond the second figure means that it was held up."""


class _EventLoop(asyncio.SelectorEventLoop):
    """Its clock skips the time in which it could not run, so no deadline blames a peer for that."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        super().__init__(selector)
        self._last_beat = 0.0, time.monotonic()
        self._beat()

    def time(self) -> float:
        ours, systems = self._last_beat
        return ours + min(time.monotonic() - systems, _MAX_BEAT_S)

    def _beat(self) -> None:
        self._last_beat = self.time(), time.monotonic()
        self.call_later(_BEAT_S, self._beat)


class Pending(Protocol):
    def query(self) -> bool:
        """Whether the work has ended."""


@dataclass(eq=False, slots=True)
class _Watch:
    event: Pending
    ended: Callable[[Exception | None], None]
    since: float


class Loop:
    """Coroutines must be awaited on the loop's own thread. Any thread may call the rest."""

    def __init__(self, device: Device = HOST) -> None:
        self._device = device
        selector = selectors.EpollSelector()
        self._asyncio = _EventLoop(selector)
        self.now = self._asyncio.time
        self._epoll = select.epoll.fromfd(os.dup(selector.fileno()))
        self._muted: int | None = None
        self._called_at, self._num_quick = 0.0, 0
        self._memory_workers = _Workers("kvferry-work", _MAX_MEMORY_WORKERS, device)
        self._socket_workers = _Workers("kvferry-stream", MAX_SOCKET_WORKERS, device)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._watches: dict[_Watch, bool] = {}
        self._timer = Timer()  # asyncio's are a millisecond coarse, longer than most copies
        self._asyncio.add_reader(self._timer.fd, self._look_again)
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
        return len(self._socket_workers.unfinished) > MAX_SOCKET_WORKERS

    def soon(self, callback: Callable[..., object], *args: object) -> bool:
        """Have the loop's thread make a call. Returns False if the loop has ended."""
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
        self.soon(lambda: self.start(work(*args)))

    def wait(self, work: Callable[..., Coroutine[Any, Any, _Result]], *args: object) -> _Result:
        """Run a coroutine, and block this thread until it ends."""
        task: Future[asyncio.Task[_Result]] = Future()
        if not self.soon(lambda: self.start(work(*args)).add_done_callback(task.set_result)):
            raise KVFerryError("the agent is closed")
        return task.result().result()

    async def work(self, job: Callable[..., _Result], *args: object) -> _Result:
        """Run a job on a worker. If the task is cancelled, it still waits for the job's end."""
        return await uninterrupted(self._memory_workers.submit(partial(job, *args)))

    async def socket_work(self, job: Callable[..., _Result], *args: object) -> _Result:
        """As `work`, on the workers that move bytes through the network."""
        return await uninterrupted(self._socket_workers.submit(partial(job, *args)))

    async def ended(self, event: Pending) -> None:
        """Wait for work that cannot be stopped, even if the task is cancelled."""
        if not event.query():
            outcome: Future[Exception | None] = Future()
            self.watch(event, outcome.set_result)
            if error := await uninterrupted(outcome):
                raise error

    def watch(
        self, event: Pending, ended: Callable[[Exception | None], None]
    ) -> Callable[[], object]:
        """Call `ended` once the event has ended or raised. Returns a function that gives up.

        CUDA has no descriptor to wait on, so the loop polls. So does any thread that calls `look`.
        """
        watch = _Watch(event, ended, time.monotonic())
        self._watches[watch] = True
        self._timer.set(_FIRST_PAUSE_S)
        return partial(self._watches.pop, watch, False)

    def look(self) -> None:
        """Report the watched events that have ended, on this thread."""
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
        """A caller has just read a descriptor that the loop waits on, and has called `look`.

        If it is spinning it will see all news first, and the loop would only take the GIL from it.
        """
        before, self._called_at = self._called_at, time.monotonic()
        self._num_quick = self._num_quick + 1 if self._called_at - before < _SPIN_GAP_S else 0
        if self._num_quick >= _SPIN_LOOKS and self._muted is None:
            self._wait_for(fd, 0)
            self._muted = fd
        if self._muted is not None:
            self._timer.set(_SPIN_PAUSE_S if self._num_quick else _FIRST_PAUSE_S)

    def close(self, timeout_s: float) -> None:
        """End the threads once every task and event has. A stalled network copy outlives this."""
        self.soon(self._closing.set)
        self._thread.join(timeout_s)

    def _wait_for(self, fd: int, events: int) -> None:
        with contextlib.suppress(OSError, ValueError):  # the loop is closing
            self._epoll.modify(fd, events)

    def _look_again(self) -> None:
        self._timer.clear()
        if (fd := self._muted) is not None:
            self._muted = None
            self._wait_for(fd, select.EPOLLIN)
        self.look()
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
        await self._drain()  # what was asked for just before that

    async def _drain(self) -> None:
        await asyncio.sleep(0.001)
        while self._tasks or self._watches:
            self.look()
            await asyncio.sleep(0.002)


async def uninterrupted(outcome: "Future[_Result] | asyncio.Future[_Result]") -> _Result:
    """Await something that touches memory. A cancel takes effect only once it has ended."""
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
    # Writing to a dead peer raises SIGPIPE, which kills a program that has not set it aside.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


class _Workers:
    """Threads that start when there is work for them.

    A `ThreadPoolExecutor` takes no more work once the main thread has ended, and an engine may
    well run on another thread, or close its transceiver from an exit handler.
    """

    def __init__(self, name: str, limit: int, device: Device) -> None:
        self._name = name
        self._limit = limit
        self._device = device
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        outcome: Future[_Result] = Future()
        self.unfinished.add(outcome)
        outcome.add_done_callback(self.unfinished.discard)
        if len(self._threads) < min(len(self.unfinished), self._limit):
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
            del taken  # it may hold a large plan, and the next one may be long in coming
