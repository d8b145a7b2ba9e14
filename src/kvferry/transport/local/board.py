"""A few pages that an owner writes and the peers on its host read.

They tell a reader that its mappings are current, and that the owner still holds a hand-off's pages.
So a copy needs nothing from the owner's threads, however busy they are.
"""

import itertools
import mmap
import os

from kvferry.memory import host

_NUM_WORDS = 8192
"""The first is the generation of the owner's geometry. Each other is a lease, or 0."""
_SIZE_BYTES = 8 * _NUM_WORDS


class BoardView:
    """A peer's board. It is unmapped when the last reference to it goes."""

    def __init__(self, fd: int, access: int = mmap.ACCESS_READ) -> None:
        self._words = memoryview(mmap.mmap(fd, _SIZE_BYTES, access=access)).cast("q")

    @property
    def generation(self) -> int:
        return self._words[0]

    def shows(self, lease: int) -> bool:
        return lease > _NUM_WORDS and self._words[lease % _NUM_WORDS] == lease


class Board(BoardView):
    """A lease is a number that is never used twice, and that says which word shows it."""

    def __init__(self) -> None:
        self.fd = host.memory_file("kvferry-board")
        os.ftruncate(self.fd, _SIZE_BYTES)
        super().__init__(self.fd, mmap.ACCESS_WRITE)
        self._free = list(range(1, _NUM_WORDS))
        self._serials = itertools.count(1)

    def show_generation(self, generation: int) -> None:
        self._words[0] = generation

    def show_lease(self) -> int:
        """A new lease, or 0 if the board is full."""
        if not self._free:
            return 0
        word = self._free.pop()
        self._words[word] = lease = next(self._serials) * _NUM_WORDS + word
        return lease

    def end_lease(self, lease: int) -> None:
        self._words[lease % _NUM_WORDS] = 0
        self._free.append(lease % _NUM_WORDS)

    def close(self) -> None:
        self._words = memoryview(bytearray(_SIZE_BYTES)).cast("q")  # for latecomers to write to
        os.close(self.fd)
