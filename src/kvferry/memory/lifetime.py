"""Guards objects that own resources against use after `close`, after a fork, or through a copy."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn, Self

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import warn

_num_forks = 0
"""How many forks separate this process from the original one. Comparing it detects a fork more
cheaply than asking for the pid."""


def _count_fork() -> None:
    global _num_forks
    _num_forks += 1


os.register_at_fork(after_in_child=_count_fork)


class ClosedError(KVFerryError, ValueError):
    """An object was used after its `close`. As with a closed file, this is also a ValueError."""


class Lifetime:
    """Tracks whether an object is usable: not closed, and still in the process that made it.

    A forked child shares the parent's host pools and files, but has its own copy of the
    bookkeeping. Anything that the child did with them would therefore damage the parent's cache.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_closed = False
        self._num_forks = _num_forks

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the object."""
        return self._num_forks != _num_forks

    @property
    def is_open(self) -> bool:
        return not (self.is_closed or self.is_inherited)

    def check(self) -> None:
        """Raise if the object is closed, or if this is a forked child."""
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
        """Warn, from `__del__`, that the object was never closed.

        `is_finalizing` is a default argument because `__del__` may run after this module's globals
        are gone.
        """
        if not is_finalizing() and self.is_open:
            warnings.warn(
                f"a {self.name} was dropped without close(), so it keeps its memory until the "
                "process ends: use it in a with statement",
                ResourceWarning,
                stacklevel=3,
            )


class HarmlessLifetime(Lifetime):
    """The lifetime of an object that owns no resource, and so still works after a close or fork."""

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
    """A base class that prevents copies, which would become second owners of the same resources."""

    def __copy__(self) -> Self:
        warn(f"a {type(self).__name__} cannot be copied, so this is the same object")
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled or deep-copied, because what it holds "
            "exists only once and in this process: make another where it is needed"
        )
