"""The page numbers of one pool: one layer group in one tier."""

from collections.abc import Callable
from typing import Protocol

from kvferry.cache.eviction import EvictionQueue
from kvferry.cache.page import Page
from kvferry.memory.host import require_host_bytes

_NOBODY = Page(0)
_FREE_PAGE_BYTES = 48
"""What a free page takes in the books: an integer, and an entry in each of two lists."""
_MANY_PAGES = 1 << 20


class Backing(Protocol):
    """What an allocator needs of a pool, or of a file that stands for one."""

    @property
    def retired_bytes(self) -> int: ...

    def claim(self, num_chunks: int) -> None: ...


class PageAllocator:
    """Every number below `capacity` is free, cached (in `queue`) or held."""

    def __init__(
        self, page_bytes: int, chunk_size: int, backing: Backing | None, queue: EvictionQueue
    ) -> None:
        self.page_bytes = page_bytes
        self.chunk_size = chunk_size
        self.backing = backing
        self.queue = queue
        self.num_chunks = 0
        self.capacity = 0
        self.free: list[int] = []
        """Taken from the end."""
        self._occupants: list[Page] = []
        """By number; meaningless where the number is free."""

    @property
    def size_bytes(self) -> int:
        return self.num_chunks * self.chunk_size

    @property
    def num_used(self) -> int:
        return self.capacity - len(self.free)

    @property
    def num_held(self) -> int:
        return self.num_used - self.queue.num_pages

    def can_hold_more(self, num_pages: int) -> bool:
        return num_pages <= len(self.free) + self.queue.num_pages

    def chunks_for(self, num_pages: int) -> int:
        return -(-num_pages * self.page_bytes // self.chunk_size)

    def bytes_for(self, num_pages: int) -> int:
        return self.chunks_for(num_pages) * self.chunk_size

    def allocate(self, count: int) -> list[Page]:
        """New pages, each with one holder."""
        pages, occupants = list(map(Page, self._take(count))), self._occupants
        for page in pages:
            occupants[page.number] = page
        return pages

    def place(self, pages: list[Page]) -> list[int]:
        """Give existing pages numbers here."""
        numbers = self._take(len(pages))
        for page, number in zip(pages, numbers, strict=True):
            page.number = number
            self._occupants[number] = page
        return numbers

    def grow(self, num_chunks: int) -> None:
        """All or nothing: the backing may raise OutOfMemoryError."""
        capacity = num_chunks * self.chunk_size // self.page_bytes
        if (added := capacity - self.capacity) > _MANY_PAGES:
            require_host_bytes(added * _FREE_PAGE_BYTES, f"keeping the books of {added:,} pages")
        if self.backing is not None:
            self.backing.claim(num_chunks)
        self.free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self._occupants += [_NOBODY] * (capacity - self.capacity)
        self.num_chunks, self.capacity = num_chunks, capacity

    def shrink(self, num_chunks: int, copy: Callable[[list[int], list[int]], None]) -> None:
        """Give up the tail, after moving its pages to free numbers by `copy(sources, targets)`."""
        capacity = num_chunks * self.chunk_size // self.page_bytes
        sources = sorted(set(range(capacity, self.capacity)).difference(self.free))
        self.free = sorted((number for number in self.free if number < capacity), reverse=True)
        copy(sources, self.place([self._occupants[number] for number in sources]))
        del self._occupants[capacity:]
        self.num_chunks, self.capacity = num_chunks, capacity
        if self.backing is not None:
            self.backing.claim(num_chunks)

    def _take(self, count: int) -> list[int]:
        keep = len(self.free) - count
        numbers = self.free[keep:]
        del self.free[keep:]
        numbers.reverse()
        return numbers
