"""The one lock around the hand-off's state, and the news that it has for the engine."""

import enum
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable

from kvferry.handoff.outcome import Failure, HandoffId, Progress
from kvferry.memory.lifetime import Lifetime
from kvferry.memory.page_lists import PagesInUse

logger = logging.getLogger(__name__)

_IDS_EACH = 1 << 40
_first_ids = itertools.cycle(range(_IDS_EACH, 1 << 56, _IDS_EACH))
"""Each transceiver has ids of its own, so that it can refuse another's."""


class Side(enum.IntEnum):
    """The last bit of a hand-off's id."""

    SOURCE = 0
    RECEIVER = 1


class Ledger:
    """Hold it, with `with`, while any hand-off state is read or changed."""

    def __init__(self, pages: PagesInUse, on_progress: Callable[[], None] | None) -> None:
        self.progress = Progress()
        self.pages = pages
        self.recently_received: deque[HandoffId] = deque(maxlen=1024)
        self.lifetime = Lifetime("transceiver")
        self._on_progress = on_progress
        self._first_id = self._next_id = next(_first_ids)
        self._num_open = 0
        self._lock = threading.Lock()
        self._pollers: set[int] = set()
        self._is_announced = False

    def mint(self, side: Side) -> HandoffId:
        self._next_id += 2
        self._num_open += 1
        return HandoffId(self._next_id - 2 + side)

    def side_of(self, handoff: int) -> int | None:
        """None for an id that is not ours."""
        return handoff & 1 if self._first_id <= handoff < self._next_id else None

    def refuse(self, side: Side, failure: Failure) -> HandoffId:
        """A hand-off that ends as it begins."""
        handoff = self.mint(side)
        self.progress.failed[handoff] = failure
        self.release(handoff)
        return handoff

    def release(self, handoff: HandoffId) -> None:
        self._num_open -= 1
        self.progress.released.append(handoff)
        if handoff not in self.progress.received:  # else nothing may overwrite it before `poll`
            self.pages.free(handoff)

    def poll(self, catch_up: Callable[[], None]) -> Progress:
        """Takes no lock unless there is news, so a caller may spin on it."""
        self.lifetime.check_process()
        if self._num_open and not self.progress:
            self._pollers.add(thread := threading.get_ident())
            try:
                catch_up()
            finally:
                self._pollers.discard(thread)
        if not self.progress:
            return Progress()
        with self:
            progress, self.progress, self._is_announced = self.progress, Progress(), False
            for handoff in progress.received:
                self.pages.free(handoff)
                self.recently_received.append(handoff)
        return progress

    def __enter__(self) -> None:
        self.lifetime.check_process()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        # A thread that is inside `poll` is about to take the news itself.
        is_news = not self._is_announced and threading.get_ident() not in self._pollers
        is_news = is_news and bool(self.progress)
        self._is_announced |= is_news
        self._lock.release()
        if is_news and self._on_progress is not None:
            try:
                self._on_progress()
            except BaseException as error:  # this may be the thread that keeps every deadline
                is_main = threading.current_thread() is threading.main_thread()
                if is_main and not isinstance(error, Exception):
                    raise
                logger.exception("on_progress raised")
