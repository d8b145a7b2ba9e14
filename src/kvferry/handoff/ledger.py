"""The one lock around the hand-off's state, and the news that it has for the engine."""

import itertools
import logging
import threading
from collections.abc import Callable

from kvferry.handoff.outcome import Failure, HandoffId, Progress

logger = logging.getLogger(__name__)


class Ledger:
    """Entering it takes a turn: one verb or one event at a time, whatever the thread."""

    def __init__(self, on_progress: Callable[[], None] | None) -> None:
        self.progress = Progress()
        self._on_progress = on_progress
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._is_announced = False

    def mint(self) -> HandoffId:
        return HandoffId(next(self._ids))

    def refuse(self, failure: Failure) -> HandoffId:
        """A hand-off that ends as it begins."""
        handoff = self.mint()
        self.progress.failed[handoff] = failure
        self.progress.released.append(handoff)
        return handoff

    def take(self) -> Progress:
        progress, self.progress, self._is_announced = self.progress, Progress(), False
        return progress

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        is_news = bool(self.progress) and not self._is_announced
        self._is_announced |= is_news
        self._lock.release()
        if is_news and self._on_progress is not None:
            try:
                self._on_progress()
            except Exception:  # this may be the thread that keeps every deadline
                logger.exception("on_progress raised")
