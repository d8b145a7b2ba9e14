"""Copies between tiers, in the background."""

import logging
import numbers
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import repeat

from msgspec import Struct

from kvferry.cache.page import Page
from kvferry.cache.storage import Storage
from kvferry.memory import record_event
from kvferry.memory.arguments import wrong_type

logger = logging.getLogger(__name__)


class _Job(Struct, frozen=True):
    number: int
    group: int
    pages: list[Page]
    corrupt: Future[list[int]]


class Mover:
    """Runs copies one after another on a thread, and on CUDA a stream, of its own.

    The books change when a copy is queued, not when it ends. Among the copies that is safe,
    because they keep their order. Only the model can get ahead of them, so each device page has a
    *fence*: the last job that reads or writes it. Without storage there is nothing to copy.
    """

    def __init__(self, storage: Storage | None, num_groups: int) -> None:
        self._storage = storage
        self._fences: list[dict[int, int]] = [{} for _ in range(num_groups)]
        self._jobs: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "kvferry-tiers")
        self.reaped = 0
        """Jobs up to this number have ended, and `reap` has reported their failures."""

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(
        self, group: int, pages: list[Page], source: int, sources: list[int], target: int
    ) -> None:
        """Queue the copy of `pages`, which were at `sources`, to the numbers that they have now."""
        if (storage := self._storage) is None:
            return
        targets = [page.number for page in pages]

        after = record_event(storage.device)

        def run() -> list[int]:
            try:
                storage.wait(after)
                return storage.transfer(group, source, sources, target, targets)
            except Exception:
                # The books already say that the pages have moved, so they must be dropped.
                logger.exception("%d pages were lost in a copy between tiers", len(targets))
                return list(range(len(targets)))

        number = self.reaped + len(self._jobs) + 1
        try:
            future = self._thread.submit(run)
        except RuntimeError:
            # Once the main thread has ended, executors take no work. The cache may still be in use
            # on another thread or in an exit handler, so the copy is made here, in its turn.
            self.wait(number - 1)
            # If instead its thread failed to start, the executor has queued the copy after all.
            self._thread.shutdown(cancel_futures=True)
            future = Future()
            future.set_result(run())
        self._jobs.append(_Job(number, group, pages.copy(), future))
        if source == 0 or target == 0:
            self._fences[group].update(zip(targets if source else sources, repeat(number)))

    def fence(self, group: int, pages: list[Page]) -> int:
        """The job that must end before the model touches these device pages."""
        if not (fences := self._fences[group]):
            return 0
        return max((fences.get(page.number, 0) for page in pages), default=0)

    def wait(self, fence: int) -> None:
        if fence > self.reaped:
            self._jobs[fence - self.reaped - 1].corrupt.result()

    def drain(self, timeout_s: float) -> None:
        if timeout_s is not None and not isinstance(timeout_s, numbers.Real):
            raise wrong_type("timeout_s", "a number of seconds", timeout_s)
        if timeout_s and timeout_s > 0 and self._jobs:
            wait([self._jobs[-1].corrupt], float(min(timeout_s, threading.TIMEOUT_MAX / 2)))

    def copy(self, group: int, source: Page | None, target: Page) -> None:
        """Copy one device page, or with no source clear it, in order with the model's work."""
        if self._storage is None:
            return
        self.wait(self.fence(group, [source or target, target]))
        if source is None:
            self._storage.clear(group, target.number)
        else:
            self._storage.copy(group, 0, [source.number], [target.number])

    def compact(self, group: int, level: int, sources: list[int], targets: list[int]) -> None:
        """Move pages within a pool that is about to shrink, and end every copy that uses it."""
        self.wait(self.reaped + len(self._jobs))
        if self._storage is None or not sources:
            return
        if event := self._storage.copy(group, level, sources, targets):
            self._storage.wait(event)
        if level == 0 and self._jobs:
            # A page that came back corrupt must stay fenced until `reap` has said so.
            fences = self._fences[group]
            fences.update(zip(targets, [fences.get(number, 0) for number in sources], strict=True))

    def reap(self) -> list[tuple[int, Page]]:
        """Retire the jobs that have ended. Returns the corrupt pages, each with its group."""
        corrupt = []
        while self._jobs and self._jobs[0].corrupt.done():
            job = self._jobs.popleft()
            self.reaped = job.number
            corrupt += [(job.group, job.pages[position]) for position in job.corrupt.result()]
        if not self._jobs:
            for fences in self._fences:
                fences.clear()
        return corrupt

    def close(self) -> None:
        """Wait for the copy that is running, and drop the others."""
        self._thread.shutdown(cancel_futures=True)
        self.reaped += len(self._jobs)
        self._jobs.clear()
