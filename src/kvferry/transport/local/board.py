"""The board: a small array in shared memory, which an owner writes and its peers on the host read.

It tells a reader whether its mappings are current, and whether the owner still holds a hand-off's
pages. So a copy needs no reply from the owner's threads, however busy they are.
"""

import itertools
import mmap
import os

from kvferry.memory import host

_NUM_WORDS = 8192
"""Word 0 is the generation of the owner's geometry. Every other word is a lease id, or 0."""
_SIZE_BYTES = 8 * _NUM_WORDS


class BoardView:
    """A peer's board, mapped for reading. It is unmapped when this object is garbage collected."""

    def __init__(self, fd: int, access: int = mmap.ACCESS_READ) -> None:
        self._words = memoryview(mmap.mmap(fd, _SIZE_BYTES, access=access)).cast("q")

    @property
    def generation(self) -> int:
        return self._words[0]

    def shows(self, lease: int) -> bool:
        """Whether the lease is still in force."""
        return lease > _NUM_WORDS and self._words[lease % _NUM_WORDS] == lease


class Board(BoardView):
    """The owner's side of the board.

    A lease id is never reused, and is stored in word `lease % _NUM_WORDS` while it is in force.
    """

    def __init__(self) -> None:
        self.fd = host.memory_file("kvferry-board")
        os.ftruncate(self.fd, _SIZE_BYTES)
        super().__init__(self.fd, mmap.ACCESS_WRITE)
        self._free = list(range(1, _NUM_WORDS))
        self._serials = itertools.count(1)

    def show_generation(self, generation: int) -> None:
        self._words[0] = generation

    def show_lease(self) -> int:
        """Put a new lease on the board and return its id, or 0 if the board is full."""
        if not self._free:
            return 0
        word = self._free.pop()
        self._words[word] = lease = next(self._serials) * _NUM_WORDS + word
        return lease

    def end_lease(self, lease: int) -> None:
        self._words[lease % _NUM_WORDS] = 0
        self._free.append(lease % _NUM_WORDS)

    def close(self) -> None:
        # Other threads may still write to the board, so give them a private array.
        self._words = memoryview(bytearray(_SIZE_BYTES)).cast("q")
        os.close(self.fd)
