"""A thread that runs jobs in order."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import ParamSpec

logger = logging.getLogger(__name__)

_Arguments = ParamSpec("_Arguments")


class JobThread:
    """Unlike an executor's, it does not keep the process alive: a copy can stall for ever."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(
        self, job: Callable[_Arguments, object], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> None:
        self._jobs.put(partial(job, *args, **kwargs))

    def shutdown(self) -> None:
        """End after the jobs submitted so far."""
        self._jobs.put(None)

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except Exception:
                logger.exception("a job of %s failed", self._thread.name)
            del job  # it may hold a large plan, and the next one may be long in coming
