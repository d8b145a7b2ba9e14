"""Keeps kvferry's threads from being confined to the one core of a rank's main thread."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def on_all_cores() -> Iterator[None]:
    """Let the threads that start in this context run on the parent process's cores too.

    In vLLM on the CPU, OpenMP binds a rank's main thread to a single core, and a new thread
    inherits its starter's binding. Without this, every copy would share that core with the model.
    """
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own | os.sched_getaffinity(os.getppid()))
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
