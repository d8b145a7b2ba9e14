"""`Job`: work on the store's threads that its caller can give up on at any moment.

A read from a network may hang where nothing can interrupt it. So the medium never reads or writes
the caller's pages directly. Only the short copies to and from a staging buffer touch them, and a
job that has ended starts no more of those.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")

_POLL_S = 0.01


class JobEndedError(Exception):
    """Raised on a store thread to stop work for a job that has been cancelled or has timed out."""


class Job(Generic[_T]):
    """A lookup, load or save that runs in the background, as `KVStore` returns it.

    Once a job is done, it no longer touches any page. Any thread may call its methods.
    """

    def __init__(
        self, on_end: Callable[[bool], _T], wake: Callable[[], object], is_late: Callable[[], bool]
    ) -> None:
        """Internal: `on_end(was_late)` computes the result, and `wake` is called after that."""
        self._on_end, self._wake, self._is_late = on_end, wake, is_late
        self._changed = threading.Condition()
        self._num_copies = 0
        self._is_ending = False
        self._result: list[_T] = []

    def done(self) -> bool:
        """Whether the job has ended. An engine calls this once per step, until it is true.

        The job's deadline is checked only here and in `result`. If it has passed, this ends the job
        as `cancel` does.
        """
        if not self._is_ending and self._is_late():
            self._end(was_late=True)
        return bool(self._result)

    def result(self) -> _T:
        """Wait until the job has ended, and return its result.

        `find`, `load` and `save` each say what their result is. A fault of the store, a timeout or
        `cancel` never raises here: the result says how far the job got.
        """
        while not self.done():
            with self._changed:
                self._changed.wait_for(lambda: self._result, _POLL_S)
        return self._result[0]

    def cancel(self) -> None:
        """End the job now, unless it has ended. The caller may then reuse its pages.

        This waits only for copies to or from those pages that have begun, which take milliseconds.
        It never waits for the directory or the bucket.
        """
        self._end(was_late=False)

    def finish(self) -> None:
        """Internal: end the job because its work is over, whether that succeeded or failed."""
        self._end(was_late=False)

    def check(self) -> None:
        """Internal: raise `JobEndedError` if the job has ended or is ending."""
        if self._is_ending:
            raise JobEndedError

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Internal: wrap every access to the caller's pages in this. The job's end waits for it."""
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
