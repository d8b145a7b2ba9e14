"""Objects that live in processes of their own, for benchmarks that need real peers."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

_Target = TypeVar("_Target")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

_target: Any = None


class Partner(Generic[_Target]):
    """Makes an object in a new process. `call(Class.method, ...)` runs a method on it there."""

    def __init__(
        self,
        make: Callable[_Arguments, _Target],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._made = self._process.submit(_make, make, args, kwargs)

    def start(
        self,
        method: Callable[Concatenate[_Target, _Arguments], _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Future[_Result]:
        self._made.result()
        return self._process.submit(_call, method, args, kwargs)

    def call(
        self,
        method: Callable[Concatenate[_Target, _Arguments], _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        return self.start(method, *args, **kwargs).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenExecutor):  # A peer's threads could block a normal exit.
            self._process.submit(os._exit, 0)
        self._process.shutdown()


def _make(make: Callable[..., object], args: Any, kwargs: Any) -> None:
    global _target
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # Libraries log to standard output, which must carry only the report.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _target = make(*args, **kwargs)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(method: Callable[..., _Result], args: Any, kwargs: Any) -> _Result:
    return method(_target, *args, **kwargs)
