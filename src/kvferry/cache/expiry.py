"""Priorities that last only for a while."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from kvferry.cache.page import Page


@dataclass(slots=True)
class _Record:
    group: int
    lasting_rank: int
    """The page's rank once all its raises have expired."""
    due_s: float = float("inf")
    raises: dict[float, tuple[float, int]] = field(default_factory=dict)
    """By priority level: when the raise expires, and the rank that it gives."""


class Raises:
    """The pages whose rank is raised until some time. Other pages cost nothing here."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.records: dict[Page, _Record] = {}
        self._heap: list[tuple[float, int, Page]] = []
        self._order = count()

    def add(self, group: int, page: Page, level: float, rank: int, until_s: float) -> None:
        """The page must not be in an eviction queue."""
        record = self.records.get(page) or self.records.setdefault(page, _Record(group, page.rank))
        record.raises[level] = max(record.raises.get(level, (until_s, rank)), (until_s, rank))
        page.rank = max(page.rank, rank)
        if until_s < record.due_s:
            self._schedule(page, record, until_s)

    def note_release(self, pages: Iterable[Page], rank: int) -> None:
        for record in filter(None, map(self.records.get, pages)):
            record.lasting_rank = max(record.lasting_rank, rank)

    def transfer(self, old: Page, new: Page) -> None:
        if record := self.records.pop(old, None):
            self.records[new] = record
            self._schedule(new, record, record.due_s)

    def forget(self, pages: list[Page]) -> None:
        for page in pages:
            self.records.pop(page, None)

    def expire(self) -> list[tuple[int, Page, int]]:
        """The pages whose rank is to fall now, each with its group and its new rank."""
        now_s, fallen = self.clock(), []
        while self._heap and self._heap[0][0] <= now_s:
            due_s, _, page = heapq.heappop(self._heap)
            if (record := self.records.get(page)) is None or record.due_s != due_s:
                continue
            record.raises = {at: each for at, each in record.raises.items() if each[0] > now_s}
            if record.raises:
                self._schedule(page, record, min(record.raises.values())[0])
            else:
                del self.records[page]
            rank = max([record.lasting_rank, *(rank for _, rank in record.raises.values())])
            if rank != page.rank:
                fallen.append((record.group, page, rank))
        return fallen

    def _schedule(self, page: Page, record: _Record, due_s: float) -> None:
        record.due_s = due_s
        heapq.heappush(self._heap, (due_s, next(self._order), page))
        if len(self._heap) > 2 * len(self.records) + 1024:  # most entries are of dropped pages
            self._heap = sorted((r.due_s, next(self._order), p) for p, r in self.records.items())
