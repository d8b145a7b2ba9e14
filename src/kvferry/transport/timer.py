"""A timer with microsecond resolution, for polling the GPU from an event loop.

asyncio's own timers have a resolution of a millisecond, which is longer than most copies.
"""

import contextlib
import os
import struct
import time

from kvferry.memory.host import last_error, libc


class Timer:
    """A file descriptor that becomes readable after a delay. Any thread may set it."""

    def __init__(self) -> None:
        self.fd: int = libc().timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise last_error()
        self._set = libc().timerfd_settime

    def set(self, seconds: float) -> None:
        """Replace any earlier setting. The delay must be above zero, and under a second."""
        self._set(self.fd, 0, struct.pack("4l", 0, 0, 0, int(seconds * 1e9)), None)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):  # another thread has set it again
            os.read(self.fd, 8)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        os.close(fd)
