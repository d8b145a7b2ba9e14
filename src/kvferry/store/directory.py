"""A store in a directory, which any number of one user's processes may use at once.

An object is written under a temporary name and then renamed. There is no `fsync`, because an object
that a power cut leaves incomplete fails its checksum and is only a miss.
"""

import contextlib
import errno
import fcntl
import io
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from kvferry.errors import KVFerryError
from kvferry.store.medium import MAX_LISTED, ROOT, DamagedError, Entry
from kvferry.store.quota import UNFINISHED, USAGE_FILE, Quota

_UNREADABLE = errno.EIO, errno.EISDIR, errno.ELOOP, errno.EACCES, errno.ENXIO
"""Errors that concern a single file. They count as damage, since rewriting the file cures them."""


class _File(io.FileIO):
    """Implements `Reader`. Anything but a regular file counts as empty, so a FIFO cannot block."""

    def __init__(self, path: str) -> None:
        super().__init__(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
        status = os.fstat(self.fileno())
        self.size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else 0
        if self.size_bytes:
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)


class Directory:
    """Implements `Medium`."""

    def __init__(self, location: str, size_bytes: int) -> None:
        self._root = os.path.join(os.path.abspath(os.path.expanduser(location)), ROOT)
        self._quota = Quota(self._root, size_bytes, self.walk, self._unlink)
        try:
            Path(self._root).parent.mkdir(0o700, parents=True, exist_ok=True)
            Path(self._root).mkdir(0o700, exist_ok=True)
            # If another user owned the root, they could make it a symlink to any folder of ours,
            # and eviction would then delete our files there.
            for owner in {os.stat(self._root).st_uid, os.lstat(self._root).st_uid} - {os.geteuid()}:
                raise PermissionError(errno.EPERM, f"it belongs to the user with id {owner}")
        except OSError as error:
            raise KVFerryError(f"cannot keep a store in {location!r}: {error.strerror}") from None

    def list(self, folders: Sequence[str]) -> list[str]:
        paths = []
        for folder in folders:
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(self._at(folder)) as entries,
            ):
                paths += [f"{folder}/{each.name}" for each in islice(entries, MAX_LISTED)]
        return paths

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[_File]:
        try:
            with _File(self._at(path)) as file:
                yield file
        except OSError as error:
            if error.errno in _UNREADABLE:
                raise DamagedError(f"it cannot be read: {error.strerror}") from None
            raise

    def write(
        self, path: str, size_bytes: int, parts: Iterable[bytes | memoryview], used_at_ns: int
    ) -> None:
        temporary = f"{UNFINISHED}/{secrets.token_hex(16)}"
        try:
            with self._begin(temporary, size_bytes) as file:
                for part in parts:
                    file.write(part)
                file.flush()
                os.utime(file.fileno(), ns=(used_at_ns, used_at_ns))
                with self._quota.locked():
                    self._quota.remove(path)
                    self._make_folders(path)
                    os.rename(self._at(temporary), self._at(path))
        except BaseException as error:
            with contextlib.suppress(OSError), self._quota.locked():
                self._quota.remove(temporary)
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    self._quota.evict(size_bytes)  # the disk is full before the quota is
            raise

    def touch(self, path: str, used_at_ns: int) -> bool:
        try:
            os.utime(self._at(path), ns=(used_at_ns, used_at_ns))
        except FileNotFoundError:
            return False
        except OSError:  # a store that is mounted read-only can still be read
            return os.path.exists(self._at(path))
        return True

    def delete(self, path: str) -> None:
        with self._quota.locked():
            self._quota.remove(path)

    def walk(self, folder: str = "") -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._at(folder)) as entries:
            for entry in entries:
                path = folder + entry.name
                if entry.is_dir(follow_symlinks=False):
                    yield from self.walk(path + "/")
                elif path != USAGE_FILE:
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        yield Entry(status.st_mtime_ns, path, status.st_size)

    def remove_abandoned(self) -> int:
        with self._quota.locked():
            return self._quota.remove_abandoned()

    def recount(self) -> None:
        """Recompute the bytes in use, after deleting files that the quota never counted."""
        with self._quota.locked():
            self._quota.rescan()

    def close(self) -> None:
        return

    def _begin(self, path: str, size_bytes: int) -> io.BufferedWriter:
        """Reserve quota for a new file, create it and lock it.

        The file gets its full size at once, so that a rescan counts what was reserved.
        """
        with self._quota.locked(), contextlib.ExitStack() as on_failure:
            if self._is_disk_full(size_bytes):
                self._quota.evict(size_bytes)
            self._quota.reserve(size_bytes)
            self._make_folders(path)
            descriptor = os.open(self._at(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            file = on_failure.enter_context(open(descriptor, "wb"))
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate(size_bytes)
            on_failure.pop_all()
        return file

    def _is_disk_full(self, size_bytes: int) -> bool:
        """Whether a file would not fit, with a margin for files that others are still writing."""
        disk = os.statvfs(self._root)
        spare_bytes = min(16 * size_bytes, disk.f_blocks * disk.f_frsize // 4)
        return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < size_bytes + spare_bytes

    def _make_folders(self, path: str) -> None:
        """Create the folders of a path, and delete any file that is in the place of one."""
        for folder in Path(path).parents[:-1]:
            if os.path.isfile(self._at(str(folder))):
                self._quota.remove(str(folder))
        for folder in reversed(Path(path).parents):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._at(str(folder)), 0o700)

    def _unlink(self, path: str) -> None:
        try:
            os.unlink(self._at(path))
        except IsADirectoryError:
            shutil.rmtree(self._at(path))
        with contextlib.suppress(OSError):  # stop at the first folder that is not empty
            for folder in () if path.startswith(UNFINISHED) else Path(path).parents[:-1]:
                os.rmdir(self._at(str(folder)))

    def _at(self, path: str) -> str:
        return f"{self._root}/{path}"
