"""Limits the bytes in a directory, over all the processes that write to it.

The processes share one counter in a locked file. It rises before a file is created and falls after
one is deleted, so a process that is killed leaves it too high, never too low. Eviction has to scan
the directory for the least recently used objects, and each such scan also corrects the counter.
"""

import contextlib
import errno
import fcntl
import heapq
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kvferry.store.medium import Entry

USAGE_FILE = "usage"
UNFINISHED = "unfinished"
"""The folder of files that are being written. Each is locked for as long as its writer lives."""

_COUNTER = struct.Struct("<qq")
"""The bytes in use and their bitwise complement. If the two disagree, the file is damaged."""
_BLOCK_BYTES = 4096
_LOCK_WAIT_S = 30.0
_MAX_CANDIDATES = 16_384
# A scan's list of candidates for eviction expires after this many times the scan's own duration.
_RESCAN_FACTOR = 100


def charged_bytes(size_bytes: int) -> int:
    """What a file counts for: its disk blocks, plus one for each of the two folders above it."""
    return size_bytes + -size_bytes % _BLOCK_BYTES + 2 * _BLOCK_BYTES


class Quota:
    """The shared counter, and eviction. Call the other methods only inside `locked`."""

    def __init__(
        self,
        root: str,
        size_bytes: int,
        walk: Callable[[], Iterator[Entry]],
        unlink: Callable[[str], None],
    ) -> None:
        self._root, self._size_bytes = root, size_bytes
        self._walk, self._unlink = walk, unlink
        self._threads = threading.Lock()
        self._file = -1
        self._used_bytes = 0
        self._candidates: list[Entry] = []
        """The least recently used objects at the last scan, with the very oldest last."""
        self._rescan_at_s = 0.0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock out other threads and processes, and read the counter.

        The counter's file is opened each time, since a user may delete the whole store meanwhile.
        """
        with self._threads:
            os.makedirs(self._root, 0o700, exist_ok=True)
            self._file = os.open(f"{self._root}/{USAGE_FILE}", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                self._lock_file()
                data = os.pread(self._file, _COUNTER.size, 0).ljust(_COUNTER.size, b"\0")
                self._used_bytes, complement = _COUNTER.unpack(data)
                if self._used_bytes != ~complement or self._used_bytes < 0:
                    self.rescan()
                yield
            finally:
                # Closing alone would leave the lock with any child that was forked meanwhile.
                with contextlib.suppress(OSError):
                    fcntl.flock(self._file, fcntl.LOCK_UN)
                os.close(self._file)

    def reserve(self, size_bytes: int) -> None:
        """Count a file that is about to be made, and evict others to make room for it."""
        needed = charged_bytes(size_bytes)
        if needed + charged_bytes(0) > self._size_bytes:
            raise OSError(errno.EFBIG, f"an object of {size_bytes} bytes exceeds the store's size")
        if not self._evict_down_to(self._size_bytes - needed):
            raise OSError(errno.EBUSY, "objects that are being written fill the store's size")
        self._set(self._used_bytes + needed)

    def evict(self, size_bytes: int) -> None:
        """Evict this many bytes of objects, or all objects if there are fewer."""
        self._evict_down_to(self._used_bytes - size_bytes)

    def remove_abandoned(self) -> int:
        """Delete what writers left when they were killed. Returns the number of files."""
        count = 0
        for path in Path(self._root, UNFINISHED).glob("*"):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.remove(f"{UNFINISHED}/{path.name}")
                count += 1
        return count

    def remove(self, path: str, used_at_ns: int | None = None) -> None:
        """Delete a file and subtract its size. With `used_at_ns`, only if unused since then."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(f"{self._root}/{path}")
            if used_at_ns in (None, status.st_mtime_ns):
                self._unlink(path)
                self._set(self._used_bytes - charged_bytes(status.st_size))

    def _evict_down_to(self, size_bytes: int) -> bool:
        while self._used_bytes > size_bytes:
            if self._candidates and time.monotonic() < self._rescan_at_s:
                oldest = self._candidates.pop()
                self.remove(oldest.path, oldest.used_at_ns)
                continue
            self.rescan()
            if not self._candidates:
                break
        return self._used_bytes <= size_bytes

    def rescan(self) -> None:
        """Walk the directory to correct the counter, and to find candidates for eviction."""
        started_s, used_bytes = time.monotonic(), charged_bytes(0)

        def counted() -> Iterator[Entry]:
            nonlocal used_bytes
            for entry in self._walk():
                used_bytes += charged_bytes(entry.size_bytes)
                if not entry.path.startswith(UNFINISHED):
                    yield entry

        self.remove_abandoned()
        self._candidates = heapq.nsmallest(_MAX_CANDIDATES, counted())[::-1]
        self._rescan_at_s = started_s + 1 + _RESCAN_FACTOR * (time.monotonic() - started_s)
        self._set(used_bytes)

    def _set(self, used_bytes: int) -> None:
        self._used_bytes = used_bytes
        os.pwrite(self._file, _COUNTER.pack(used_bytes, ~used_bytes), 0)

    def _lock_file(self) -> None:
        """Take the `flock`. The wait is bounded, because a stopped process may be holding it."""
        deadline_s = time.monotonic() + _LOCK_WAIT_S
        while time.monotonic() < deadline_s:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.001)
        raise TimeoutError(errno.ETIMEDOUT, "another process keeps the store locked")
