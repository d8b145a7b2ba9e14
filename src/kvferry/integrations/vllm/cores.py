"""Keeps the transceiver's threads off the one core that vLLM's main thread is bound to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def on_all_cores() -> Iterator[None]:
    """Threads that start within may use the parent process's cores too.

    On the CPU, OpenMP binds a rank's main thread to a single core, and a thread inherits the
    binding of the one that starts it. So every copy would take turns with the model there.
    """
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own | os.sched_getaffinity(os.getppid()))
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
