"""The one lock around all hand-off state, and the outcomes that wait for the engine's `poll`."""

import enum
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable

from kvferry.handoff.outcome import Failure, HandoffId, Progress, Receipt
from kvferry.memory.lifetime import Lifetime
from kvferry.memory.page_lists import PagesInUse

logger = logging.getLogger(__name__)

_IDS_PER_TRANSCEIVER = 1 << 40
_first_ids = itertools.cycle(range(_IDS_PER_TRANSCEIVER, 1 << 56, _IDS_PER_TRANSCEIVER))
"""Each transceiver draws ids from a range of its own, so that it can refuse another's."""


class Side(enum.IntEnum):
    """Which side of a hand-off an id belongs to. This is the id's lowest bit."""

    SOURCE = 0
    RECEIVER = 1


class Tracker:
    """Gives out hand-off ids, and collects their outcomes until the engine polls.

    The tracker is also the lock: enter it, with `with`, to read or change any hand-off state.
    Leaving it calls `on_progress` if there is a new outcome, after the lock has been released.
    """

    def __init__(self, pages: PagesInUse, on_progress: Callable[[], None] | None) -> None:
        self.progress = Progress()
        self.pages = pages
        self._recently_received: deque[HandoffId] = deque(maxlen=1024)
        self.lifetime = Lifetime("transceiver")
        self._on_progress = on_progress
        self._first_id = self._next_id = next(_first_ids)
        self._num_open = 0
        self._lock = threading.Lock()
        self._pollers: set[int] = set()
        """The threads that are inside `poll`."""
        self._is_announced = False
        """Whether `on_progress` has been called for the outcomes now waiting."""

    def new_id(self, side: Side) -> HandoffId:
        self._next_id += 2
        self._num_open += 1
        return HandoffId(self._next_id - 2 + side)

    def side_of(self, handoff: int) -> int | None:
        """The `Side` of an id, or None if this tracker did not give it out."""
        return handoff & 1 if self._first_id <= handoff < self._next_id else None

    def refuse(self, side: Side, failure: Failure) -> HandoffId:
        """Return the id of a new hand-off that has already failed and been released."""
        handoff = self.new_id(side)
        self.report_failed(handoff, failure)
        self.release(handoff)
        return handoff

    def report_sent(self, handoff: HandoffId, receipt: Receipt) -> None:
        self.progress.sent[handoff] = receipt

    def report_received(self, handoff: HandoffId, receipt: Receipt) -> None:
        self.progress.received[handoff] = receipt

    def report_failed(self, handoff: HandoffId, failure: Failure) -> None:
        self.progress.failed[handoff] = failure

    def was_received(self, handoff: HandoffId) -> bool:
        """Whether the hand-off has succeeded. Only the latest ones are remembered."""
        return handoff in self._recently_received or handoff in self.progress.received

    def release(self, handoff: HandoffId) -> None:
        """Report that no copy touches the hand-off's pages any more."""
        self._num_open -= 1
        self.progress.released.append(handoff)
        # Received pages count as in use until `poll`, so that no other hand-off can overwrite them
        # before the engine knows that they have arrived.
        if handoff not in self.progress.received:
            self.pages.free(handoff)

    def poll(self, catch_up: Callable[[], None]) -> Progress:
        """Return the waiting outcomes. With none, this skips the lock, so a caller may spin."""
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
                self._recently_received.append(handoff)
        return progress

    def __enter__(self) -> None:
        self.lifetime.check_process()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        # A thread that is inside `poll` is about to return the outcomes, so it needs no wake-up.
        is_news = not self._is_announced and threading.get_ident() not in self._pollers
        is_news = is_news and bool(self.progress)
        self._is_announced |= is_news
        self._lock.release()
        if is_news and self._on_progress is not None:
            try:
                self._on_progress()
            except BaseException as error:  # the network's thread must survive the callback
                is_main = threading.current_thread() is threading.main_thread()
                if is_main and not isinstance(error, Exception):
                    raise
                logger.exception("on_progress raised")
