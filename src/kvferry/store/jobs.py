"""Work on the store's threads that its caller can give up on at any moment.

A read from a network may hang where nothing can interrupt it. So no read or write of the medium
involves the caller's pages. Only the short copies between those and a staging buffer do, and a job
that has ended starts no more of them.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")

_POLL_S = 0.01


class JobEndedError(Exception):
    """Stops a thread whose job has been cancelled, or has run out of time."""


class Job(Generic[_T]):
    """A lookup, a load or a save. Once it is done, it no longer touches any page."""

    def __init__(
        self, on_end: Callable[[bool], _T], wake: Callable[[], object], is_late: Callable[[], bool]
    ) -> None:
        """Internal. `on_end` gives the result, and is told whether the deadline ended the job."""
        self._on_end, self._wake, self._is_late = on_end, wake, is_late
        self._changed = threading.Condition()
        self._num_copies = 0
        self._is_ending = False
        self._result: list[_T] = []

    def done(self) -> bool:
        """Whether it has ended. The deadline is checked here, so call this until it is true."""
        if not self._is_ending and self._is_late():
            self._end(was_late=True)
        return bool(self._result)

    def result(self) -> _T:
        """Wait for the end. A fault of the store is never raised: it gives a smaller result."""
        while not self.done():
            with self._changed:
                self._changed.wait_for(lambda: self._result, _POLL_S)
        return self._result[0]

    def cancel(self) -> None:
        """End it now. This waits only for copies that have begun, which take milliseconds."""
        self._end(was_late=False)

    def check(self) -> None:
        """Internal: raise if there is no point in going on."""
        if self._is_ending:
            raise JobEndedError

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Internal: the caller's pages may be touched only inside this."""
        with self._changed:
            self.check()
            self._num_copies += 1
        try:
            yield
        finally:
            with self._changed:
                self._num_copies -= 1
                self._changed.notify_all()

    def _end(self, *, was_late: bool) -> None:
        with self._changed:
            self._is_ending = True
            self._changed.wait_for(lambda: not self._num_copies)
            if self._result:
                return
            self._result.append(self._on_end(was_late))
            self._changed.notify_all()
        self._wake()
