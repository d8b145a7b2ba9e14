"""The order in which one pool's cached pages are evicted."""

import heapq
from collections.abc import Iterator

from kvferry.cache.page import Page


class EvictionQueue:
    """Evicts the lowest retention first, then the earliest queued, then the latest in its sequence.

    A sequence releases its pages in a few batches of equal retention. The heap contains those
    batches, so a heap operation is paid per batch and not per page. A page that is removed stays in
    its batch's list and is skipped later, because its `batch_id` no longer matches.
    """

    def __init__(self, batch_ids: Iterator[int]) -> None:
        """`batch_ids` counts up from 1, and is shared by all the queues that a page can be in."""
        self._heap: list[tuple[int, int, list[Page]]] = []
        self._batch_ids = batch_ids
        self._num_listed = 0
        """The entries in all batches, stale ones included."""
        self.num_pages = 0

    def push(self, retention: int, pages: list[Page]) -> None:
        """Queue `pages`, which are in sequence order. The queue keeps and changes this list."""
        batch_id = next(self._batch_ids)
        for page in pages:
            page.batch_id = batch_id
        heapq.heappush(self._heap, (retention, batch_id, pages))
        self.num_pages += len(pages)
        self._num_listed += len(pages)
        if self._num_listed > 2 * self.num_pages + 1024:
            self._sweep()

    def remove(self, pages: list[Page]) -> None:
        for page in pages:
            page.batch_id = 0
        self.num_pages -= len(pages)

    def lowest_retention(self) -> int:
        """The retention of the next page to leave. The queue must not be empty."""
        while True:
            retention, batch_id, pages = self._heap[0]
            while pages and pages[-1].batch_id != batch_id:
                pages.pop()
                self._num_listed -= 1
            if pages:
                return retention
            heapq.heappop(self._heap)

    def pop(self, max_pages: int, max_retention: int) -> list[tuple[int, list[Page]]]:
        """Take up to `max_pages`, none above `max_retention`, as (retention, pages) batches."""
        batches, heap = [], self._heap
        wanted = lacking = min(max_pages, self.num_pages)
        while lacking and heap[0][0] <= max_retention:
            retention, batch_id, pages = heap[0]
            if len(pages) > lacking:
                tail = pages[-lacking:]
                del pages[-lacking:]
            else:
                tail = heapq.heappop(heap)[2]
            self._num_listed -= len(tail)
            taken = []
            for page in tail:
                if page.batch_id == batch_id:
                    taken.append(page)
            if taken:
                batches.append((retention, taken))
                lacking -= len(taken)
        self.num_pages -= wanted - lacking
        return batches

    def _sweep(self) -> None:
        """Drop the stale entries, so that a hot prefix does not grow the queue for ever."""
        batches = (
            (retention, batch_id, [page for page in pages if page.batch_id == batch_id])
            for retention, batch_id, pages in self._heap
        )
        self._heap = [entry for entry in batches if entry[2]]
        heapq.heapify(self._heap)
        self._num_listed = self.num_pages
