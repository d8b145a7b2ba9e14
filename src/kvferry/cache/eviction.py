"""The order in which one pool's cached pages leave."""

import heapq
from collections.abc import Iterator

from kvferry.cache.page import Page


class EvictionQueue:
    """Lowest rank first; among equals, the earliest queued, and of those the deepest page.

    A sequence releases its pages in a few runs of equal rank, so the heap holds runs, and its
    logarithm is paid per run and not per page. A page that is taken back stays in its run and is
    skipped later, because its `run` no longer matches.
    """

    def __init__(self, runs: Iterator[int]) -> None:
        """`runs` counts up from 1, and is shared by all the queues that a page can pass through."""
        self._heap: list[tuple[int, int, list[Page]]] = []
        self._runs = runs
        self._num_listed = 0
        self.num_pages = 0

    def push(self, rank: int, pages: list[Page]) -> None:
        """Queue `pages`, which are in the order of their sequence. The list becomes the queue's."""
        run = next(self._runs)
        for page in pages:
            page.run = run
        heapq.heappush(self._heap, (rank, run, pages))
        self.num_pages += len(pages)
        self._num_listed += len(pages)
        if self._num_listed > 2 * self.num_pages + 1024:
            self._sweep()

    def remove(self, pages: list[Page]) -> None:
        for page in pages:
            page.run = 0
        self.num_pages -= len(pages)

    def lowest_rank(self) -> int:
        """The rank of the next page to leave. The queue must not be empty."""
        while True:
            rank, run, pages = self._heap[0]
            while pages and pages[-1].run != run:
                pages.pop()
                self._num_listed -= 1
            if pages:
                return rank
            heapq.heappop(self._heap)

    def pop(self, max_pages: int, max_rank: int) -> list[tuple[int, list[Page]]]:
        """Take the next pages, but none that ranks above `max_rank`, as runs with their ranks."""
        runs, heap = [], self._heap
        wanted = lacking = min(max_pages, self.num_pages)
        while lacking and heap[0][0] <= max_rank:
            rank, run, pages = heap[0]
            if len(pages) > lacking:
                tail = pages[-lacking:]
                del pages[-lacking:]
            else:
                tail = heapq.heappop(heap)[2]
            self._num_listed -= len(tail)
            taken = []
            for page in tail:
                if page.run == run:
                    taken.append(page)
            if taken:
                runs.append((rank, taken))
                lacking -= len(taken)
        self.num_pages -= wanted - lacking
        return runs

    def _sweep(self) -> None:
        """Forget the skipped entries, so that a hot prefix does not grow the queue for ever."""
        runs = (
            (rank, run, [page for page in pages if page.run == run])
            for rank, run, pages in self._heap
        )
        self._heap = [entry for entry in runs if entry[2]]
        heapq.heapify(self._heap)
        self._num_listed = self.num_pages
