"""When and where something that holds memory, files or sockets may be used."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn, Self

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import warn

_num_forks = 0
"""Between the first process and this one. It is cheaper to compare than to ask for the pid."""


def _count_fork() -> None:
    global _num_forks
    _num_forks += 1


os.register_at_fork(after_in_child=_count_fork)


class ClosedError(KVFerryError, ValueError):
    """Something was used after its `close`. It is a ValueError too, as for a closed file."""


class Lifetime:
    """Lasts until `is_closed` is set, and only in the process where it began.

    A forked child shares the parent's host pools and files but has its own copy of the books, so
    whatever it did with them would damage the parent's cache.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_closed = False
        self._num_forks = _num_forks

    @property
    def is_inherited(self) -> bool:
        return self._num_forks != _num_forks

    @property
    def is_open(self) -> bool:
        return not (self.is_closed or self.is_inherited)

    def check(self) -> None:
        """Raise unless it is open, in its own process."""
        if self.is_closed or self._num_forks != _num_forks:
            self.check_process()
            raise ClosedError(f"the {self.name} is closed, and cannot be used again")

    def check_process(self) -> None:
        """Raise in a forked child. This is the check for calls that are harmless after a close."""
        if self._num_forks != _num_forks:
            raise KVFerryError(
                f"the {self.name} belongs to the process that this one was forked from: "
                "make another in this process"
            )

    def warn_if_open(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """For `__del__`, which may run after this module's globals are gone."""
        if not is_finalizing() and self.is_open:
            warnings.warn(
                f"a {self.name} was dropped without close(), so it keeps its memory until the "
                "process ends: use it in a with statement",
                ResourceWarning,
                stacklevel=3,
            )


class HarmlessLifetime(Lifetime):
    """Of something that holds no resource, and so still works after a close or a fork."""

    @property
    def is_inherited(self) -> bool:
        return False

    def check(self) -> None:
        if self.is_closed:
            warn(f"the {self.name} is used after its close()")

    def check_process(self) -> None:
        return

    def warn_if_open(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        return


class Unique:
    """A base for objects that own resources, of which a copy would be a second owner."""

    def __copy__(self) -> Self:
        warn(f"a {type(self).__name__} cannot be copied, so this is the same object")
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled or deep-copied, because what it holds "
            "exists only once and in this process: make another where it is needed"
        )
