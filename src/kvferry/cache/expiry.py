"""Tracks the priorities that have a duration, and finds the pages whose rank must fall."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from kvferry.cache.page import Page


@dataclass(slots=True)
class _Record:
    group: int
    index: int
    """The page's index in the sequences that use it."""
    lasting_rank: int
    """The page's rank once all its temporary priorities have expired."""
    due_s: float = float("inf")
    """When the first of them expires."""
    levels: dict[float, tuple[float, int]] = field(default_factory=dict)
    """By priority level: when the priority expires, and the rank that it gives until then."""


class ExpiringPriorities:
    """The pages whose rank is raised until some time. Other pages cost nothing here."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.records: dict[Page, _Record] = {}
        self._heap: list[tuple[float, int, Page]] = []
        self._order = count()

    def add(
        self, group: int, index: int, page: Page, level: float, rank: int, until_s: float
    ) -> None:
        """Give a page `rank` until `until_s`. The page must not be in an eviction queue."""
        if (record := self.records.get(page)) is None:
            record = self.records[page] = _Record(group, index, page.rank)
        record.levels[level] = max(record.levels.get(level, (until_s, rank)), (until_s, rank))
        page.rank = max(page.rank, rank)
        if until_s < record.due_s:
            self._schedule(page, record, until_s)

    def note_release(self, pages: Iterable[Page], rank: int) -> None:
        """Note a rank that does not expire, to which these pages can fall back."""
        for record in filter(None, map(self.records.get, pages)):
            record.lasting_rank = max(record.lasting_rank, rank)

    def inherit(self, old: Page, new: Page) -> None:
        """Give a held page the lasting rank and the priorities of the page that it replaces."""
        record = self.records.get(old)
        lasting_rank = record.lasting_rank if record else old.rank
        self.note_release([new], lasting_rank)
        new.rank = max(new.rank, lasting_rank)
        if record:
            for level, (until_s, rank) in record.levels.items():
                self.add(record.group, record.index, new, level, rank, until_s)

    def forget(self, pages: list[Page]) -> None:
        for page in pages:
            self.records.pop(page, None)

    def expire(self) -> dict[tuple[int, int], list[Page]]:
        """The pages whose rank is to fall now, by group and new rank, and in sequence order."""
        now_s, fallen = self.clock(), []
        while self._heap and self._heap[0][0] <= now_s:
            due_s, _, page = heapq.heappop(self._heap)
            if (record := self.records.get(page)) is None or record.due_s != due_s:
                continue
            record.levels = {at: each for at, each in record.levels.items() if each[0] > now_s}
            if record.levels:
                self._schedule(page, record, min(record.levels.values())[0])
            else:
                del self.records[page]
            rank = max([record.lasting_rank, *(rank for _, rank in record.levels.values())])
            if rank != page.rank:
                fallen.append((record, page, rank))
        by_rank: dict[tuple[int, int], list[Page]] = {}
        for record, page, rank in sorted(fallen, key=lambda each: each[0].index):
            by_rank.setdefault((record.group, rank), []).append(page)
        return by_rank

    def _schedule(self, page: Page, record: _Record, due_s: float) -> None:
        record.due_s = due_s
        heapq.heappush(self._heap, (due_s, next(self._order), page))
        if len(self._heap) > 2 * len(self.records) + 1024:  # most entries are of dropped pages
            self._heap = sorted((r.due_s, next(self._order), p) for p, r in self.records.items())
