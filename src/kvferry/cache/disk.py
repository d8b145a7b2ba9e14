"""The disk tier's storage: a scratch file in the place of each pool."""

import contextlib
import os
import tempfile
import zlib

from kvferry.errors import KVFerryError
from kvferry.memory import OutOfMemoryError


class ScratchFile:
    """Keeps pages in a file with no name, which disappears however the process ends.

    Checksums stay in memory. A page whose write failed has none, and so reads as corrupt.
    """

    retired_bytes = 0

    def __init__(self, directory: str | None, page_bytes: int, chunk_size: int) -> None:
        directory = directory and os.path.expanduser(os.fsdecode(directory))
        try:
            self._file = tempfile.TemporaryFile(  # noqa: SIM115 (open until close)
                buffering=0, prefix="kvferry-", dir=directory
            )
        except OSError as error:
            raise KVFerryError(
                f"cannot keep the disk cache in {directory or tempfile.gettempdir()!r}: "
                f"{error.strerror}"
            ) from error
        self._page_bytes = page_bytes
        self._chunk_size = chunk_size
        self._size_bytes = 0
        self._checksums: dict[int, int] = {}

    def resize_as_owner(self, num_chunks: int) -> None:
        """Resize the file. Space is allocated now, so a full disk shows here and not in a write."""
        size_bytes, descriptor = num_chunks * self._chunk_size, self._file.fileno()
        if size_bytes > self._size_bytes:
            try:
                os.posix_fallocate(descriptor, self._size_bytes, size_bytes - self._size_bytes)
            except OSError as error:
                os.ftruncate(descriptor, self._size_bytes)
                raise OutOfMemoryError(f"the disk cache cannot grow: {error.strerror}") from error
        else:
            os.ftruncate(descriptor, size_bytes)
        self._size_bytes = size_bytes

    def write(self, number: int, page: memoryview) -> None:
        self._checksums.pop(number, None)
        with contextlib.suppress(OSError):
            if os.pwrite(self._file.fileno(), page, number * self._page_bytes) == len(page):
                self._checksums[number] = zlib.crc32(page)

    def read(self, number: int, page: memoryview) -> bool:
        """Read a page into `page`. Returns False unless it matches what was written."""
        try:
            size = os.preadv(self._file.fileno(), [page], number * self._page_bytes)
        except OSError:
            return False
        return size == len(page) and zlib.crc32(page) == self._checksums.get(number)

    def move(self, sources: list[int], targets: list[int]) -> None:
        page = memoryview(bytearray(self._page_bytes))
        for source, target in zip(sources, targets, strict=True):
            if self.read(source, page):
                self.write(target, page)
            else:
                self._checksums.pop(target, None)

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):
            self._file.truncate(0)  # A forked child's descriptor would keep the space in use.
