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


class _Copy(Struct, frozen=True):
    id: int
    group: int
    pages: list[Page]
    corrupt: Future[list[int]]
    """The positions in `pages` of those that did not arrive intact."""


class Mover:
    """Runs tier copies in order, on its own thread and, on CUDA, its own stream.

    The bookkeeping changes when a copy is queued, not when it ends. That is safe among the copies,
    because they keep their order, but the model could get ahead of them. So copies have ids that
    count up from 1, and the mover notes the last copy that reads or writes each device page. The
    model may use the page once that copy has ended. Without storage, nothing is copied.
    """

    def __init__(self, storage: Storage | None, num_groups: int) -> None:
        self._storage = storage
        self._last_copies: list[dict[int, int]] = [{} for _ in range(num_groups)]
        """By group and device page number, the id of the last copy that uses the page."""
        self._copies: deque[_Copy] = deque()
        self._thread = ThreadPoolExecutor(1, "kvferry-tiers")
        self.last_reaped = 0
        """Copies up to this id have ended, and `reap` has reported their corrupt pages."""
        self.num_compactions = 0
        """Rises whenever held pages may have changed their numbers."""

    @property
    def busy(self) -> bool:
        return bool(self._copies)

    def submit(
        self, group: int, pages: list[Page], source: int, sources: list[int], target: int
    ) -> None:
        """Queue a copy between the tiers with the indexes `source` and `target`.

        `pages` already have their new numbers, and `sources` are their old ones.
        """
        if (storage := self._storage) is None:
            return
        targets = [page.number for page in pages]

        after = record_event(storage.device)

        def run() -> list[int]:
            try:
                storage.wait(after)
                return storage.transfer(group, source, sources, target, targets)
            except Exception:
                # The pages are already recorded as moved, so they must be dropped.
                logger.exception("%d pages were lost in a copy between tiers", len(targets))
                return list(range(len(targets)))

        copy_id = self.last_reaped + len(self._copies) + 1
        try:
            future = self._thread.submit(run)
        except RuntimeError:
            # Once the main thread has ended, executors take no work. The cache may still be in use
            # on another thread or in an exit handler, so copy here, after the earlier copies.
            self.wait(copy_id - 1)
            # If the cause was that its thread could not start, the executor has queued the copy
            # all the same, so cancel that.
            self._thread.shutdown(cancel_futures=True)
            future = Future()
            future.set_result(run())
        self._copies.append(_Copy(copy_id, group, pages.copy(), future))
        if source == 0 or target == 0:
            on_device = targets if source else sources
            self._last_copies[group].update(zip(on_device, repeat(copy_id)))

    def last_copy(self, group: int, pages: list[Page]) -> int:
        """The id of the copy that must end before the model uses these device pages, or 0."""
        if not (last := self._last_copies[group]):
            return 0
        return max((last.get(page.number, 0) for page in pages), default=0)

    def is_ready(self, group: int, page: Page) -> bool:
        """Whether a page is on the device, and every tier copy that used it has been reaped."""
        return not page.tier_index and self.last_copy(group, [page]) <= self.last_reaped

    def wait(self, copy_id: int) -> None:
        if copy_id > self.last_reaped:
            self._copies[copy_id - self.last_reaped - 1].corrupt.result()

    def drain(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for all the queued copies to end."""
        if timeout_s is not None and not isinstance(timeout_s, numbers.Real):
            raise wrong_type("timeout_s", "a number of seconds", timeout_s)
        if timeout_s and timeout_s > 0 and self._copies:
            wait([self._copies[-1].corrupt], float(min(timeout_s, threading.TIMEOUT_MAX / 2)))

    def copy(self, group: int, source: Page | None, target: Page) -> None:
        """Copy one device page, or with no source clear it, in order with the model's work."""
        if self._storage is None:
            return
        self.wait(self.last_copy(group, [source or target, target]))
        if source is None:
            self._storage.clear(group, target.number)
        else:
            self._storage.copy(group, 0, [source.number], [target.number])

    def compact(self, group: int, tier_index: int, sources: list[int], targets: list[int]) -> None:
        """Wait for all tier copies, and then move pages within a pool that is about to shrink."""
        self.num_compactions += 1
        self.wait(self.last_reaped + len(self._copies))
        if self._storage is None or not sources:
            return
        if event := self._storage.copy(group, tier_index, sources, targets):
            self._storage.wait(event)
        if tier_index == 0 and self._copies:
            # A page may have come back corrupt, so under its new number too it must stay unused
            # until `reap` has checked its copy.
            last = self._last_copies[group]
            last.update(zip(targets, [last.get(number, 0) for number in sources], strict=True))

    def reap(self) -> list[tuple[int, Page]]:
        """Retire the copies that have ended. Returns the corrupt pages, each with its group."""
        corrupt = []
        while self._copies and self._copies[0].corrupt.done():
            ended = self._copies.popleft()
            self.last_reaped = ended.id
            corrupt += [(ended.group, ended.pages[position]) for position in ended.corrupt.result()]
        if not self._copies:
            for last in self._last_copies:
                last.clear()
        return corrupt

    def close(self) -> None:
        """Wait for the copy that is running, and drop the others."""
        self._thread.shutdown(cancel_futures=True)
        self.last_reaped += len(self._copies)
        self._copies.clear()
