"""The page numbers of one pool: one layer group in one tier."""

from typing import Protocol

from kvferry.cache.eviction import EvictionQueue
from kvferry.cache.page import GONE, Page
from kvferry.memory.host import require_host_bytes

_NOBODY = Page(0)
_FREE_PAGE_BYTES = 48
"""The bookkeeping for a free page: an integer, and an entry in each of two lists."""
_MANY_PAGES = 1 << 20


class Backing(Protocol):
    """The memory behind an allocator: a `Pool`, or on the disk tier a `ScratchFile`."""

    @property
    def retired_bytes(self) -> int: ...

    def resize_as_owner(self, num_chunks: int) -> None:
        """Grow or shrink to `num_chunks`. Raises `OutOfMemoryError` if it cannot grow."""


class PageAllocator:
    """Hands out page numbers. Each one below `capacity` is free, cached (in `queue`) or held."""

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
        """The free numbers. The next to be used is at the end."""
        self._occupants: list[Page] = []
        """The page at each number. An entry means nothing while its number is free."""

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
        """Give existing pages new numbers in this pool, and return those."""
        numbers = self._take(len(pages))
        for page, number in zip(pages, numbers, strict=True):
            page.number = number
            self._occupants[number] = page
        return numbers

    def drop(self, pages: list[Page]) -> None:
        """Free the numbers of pages that leave the cache."""
        free = self.free
        for page in pages:
            free.append(page.number)
            page.tier_index = GONE

    def free_numbers(self, numbers: list[int], reuse_last: bool) -> None:
        """Free the numbers that pages had before they moved to another tier."""
        if reuse_last:
            self.free[:0] = reversed(numbers)
        else:
            self.free += numbers

    def prefer_low_numbers(self) -> None:
        self.free.sort(reverse=True)

    def grow(self, num_chunks: int) -> None:
        """Grow to `num_chunks`, or raise `OutOfMemoryError` and change nothing."""
        capacity = num_chunks * self.chunk_size // self.page_bytes
        if (added := capacity - self.capacity) > _MANY_PAGES:
            require_host_bytes(added * _FREE_PAGE_BYTES, f"the bookkeeping for {added:,} pages")
        if self.backing is not None:
            self.backing.resize_as_owner(num_chunks)
        self.free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self._occupants += [_NOBODY] * (capacity - self.capacity)
        self.num_chunks, self.capacity = num_chunks, capacity

    def vacate_tail(self, num_chunks: int) -> tuple[list[int], list[int]]:
        """Renumber the pages past the first `num_chunks`. Returns their old and new numbers.

        The caller must copy the pages' bytes, and then call `shrink`.
        """
        capacity = num_chunks * self.chunk_size // self.page_bytes
        sources = sorted(set(range(capacity, self.capacity)).difference(self.free))
        self.free = sorted((number for number in self.free if number < capacity), reverse=True)
        return sources, self.place([self._occupants[number] for number in sources])

    def shrink(self, num_chunks: int) -> None:
        capacity = num_chunks * self.chunk_size // self.page_bytes
        del self._occupants[capacity:]
        self.num_chunks, self.capacity = num_chunks, capacity
        if self.backing is not None:
            self.backing.resize_as_owner(num_chunks)

    def _take(self, count: int) -> list[int]:
        keep = len(self.free) - count
        numbers = self.free[keep:]
        del self.free[keep:]
        numbers.reverse()
        return numbers
