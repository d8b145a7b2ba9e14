"""Keeps the saves of one `KVStore` from writing an object twice, or skipping a damaged one."""

import threading
from collections.abc import Callable

from kvferry.store.names import Name

_SUSPECT_S = 600.0
_MAX_SUSPECTS = 4096


class WriteTracker:
    """Which objects are being written, and which are suspect.

    A load stops at the first damaged object, so nobody has checked those after it. They are
    *suspect* for `_SUSPECT_S`: the next save writes them again although they exist.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.num_stored = 0
        """How many objects saves have written or found stored. Deadlines take this as progress."""
        self._clock = clock
        self._lock = threading.Lock()
        self._writing: set[str] = set()
        self._damaged: dict[str, float] = {}
        """The prefix hash of each damaged object, and when the damage was found."""
        self._rewritten: set[str] = set()
        """The paths of suspect objects that have been written again since the latest damage."""

    def count_stored(self) -> None:
        self.num_stored += 1

    def note_damage(self, name: Name) -> None:
        """Make this object, and those after it in any prompt, suspect."""
        with self._lock:
            if len(self._damaged) + len(self._rewritten) > _MAX_SUSPECTS:
                self._damaged.clear()
            self._rewritten.clear()
            self._damaged[name.prefix] = self._clock()

    def follows_damage(self, name: Name) -> bool:
        found_at_s = self._damaged.get(name.prefix)
        return found_at_s is not None and self._clock() - found_at_s < _SUSPECT_S

    def is_rewritten(self, name: Name) -> bool:
        return name.path in self._rewritten

    def begin(self, name: Name, *, is_suspect: bool) -> bool:
        """Reserve an object for writing. False if another save is writing it or has replaced it."""
        with self._lock:
            if name.path in self._writing or (is_suspect and self.is_rewritten(name)):
                return False
            self._writing.add(name.path)
            return True

    def end(self, name: Name, *, is_rewritten: bool) -> None:
        with self._lock:
            self._writing.remove(name.path)
            if is_rewritten and len(self._rewritten) <= _MAX_SUSPECTS:
                self._rewritten.add(name.path)
