"""Replies that wait for the rest of their list. Each choice may repeat its prompt."""

import asyncio
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import IO

_MAX_HELD_BYTES = 8 * 2**20

# With one thread, a file is never closed under a write that its cancelled caller left running.
_DISK = ThreadPoolExecutor(1, "kvferry-spool")


class Spool:
    """Bodies by position, in memory while they are small, and beyond that in a temporary file."""

    def __init__(self) -> None:
        self._held: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._held_bytes = 0
        self._extents: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        """The offset and size of each part of a body that is in the file."""
        self._file: IO[bytes] | None = None
        self._has_spilled = False

    async def append(self, position: int, part: bytes) -> None:
        self._held[position] += part
        self._held_bytes += len(part)
        if self._held_bytes > _MAX_HELD_BYTES:
            self._has_spilled = True
            await asyncio.wrap_future(_DISK.submit(self._spill))

    async def take(self, position: int) -> bytearray:
        """A whole body. Call it after the last `append`."""
        body = self._held.pop(position, bytearray())
        if extents := self._extents.pop(position, None):
            return await asyncio.wrap_future(_DISK.submit(self._read, extents, body))
        return body

    def close(self) -> None:
        if self._has_spilled:
            _DISK.submit(lambda: self._file and self._file.close())

    def _spill(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(prefix="kvferry-reply-")  # noqa: SIM115
        while self._held:
            position, data = self._held.popitem()
            self._extents[position].append((self._file.tell(), len(data)))
            self._file.write(data)
        self._held_bytes = 0

    def _read(self, extents: list[tuple[int, int]], end: bytearray) -> bytearray:
        assert self._file is not None
        body = bytearray()
        for offset, size_bytes in extents:
            self._file.seek(offset)
            body += self._file.read(size_bytes)
        body += end
        return body
