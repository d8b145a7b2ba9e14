"""Tracks the priorities that have a duration, and finds the pages whose retention must fall."""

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
    lasting_retention: int
    """The page's retention once all its temporary priorities have expired."""
    due_s: float = float("inf")
    """When the first of them expires."""
    levels: dict[float, tuple[float, int]] = field(default_factory=dict)
    """By priority level: when the priority expires, and the retention that it gives until then."""


class ExpiringPriorities:
    """The pages whose retention is raised until some time. Other pages cost nothing here."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.records: dict[Page, _Record] = {}
        self._heap: list[tuple[float, int, Page]] = []
        self._order = count()

    def add(
        self, group: int, index: int, page: Page, level: float, retention: int, until_s: float
    ) -> None:
        """Give a page `retention` until `until_s`. The page must not be in an eviction queue."""
        if (record := self.records.get(page)) is None:
            record = self.records[page] = _Record(group, index, page.retention)
        record.levels[level] = max(
            record.levels.get(level, (until_s, retention)), (until_s, retention)
        )
        page.retention = max(page.retention, retention)
        if until_s < record.due_s:
            self._schedule(page, record, until_s)

    def note_release(self, pages: Iterable[Page], retention: int) -> None:
        """Note a retention that does not expire, to which these pages can fall back."""
        for record in filter(None, map(self.records.get, pages)):
            record.lasting_retention = max(record.lasting_retention, retention)

    def inherit(self, old: Page, new: Page) -> None:
        """Give a held page the lasting retention and the priorities of the page it replaces."""
        record = self.records.get(old)
        lasting_retention = record.lasting_retention if record else old.retention
        self.note_release([new], lasting_retention)
        new.retention = max(new.retention, lasting_retention)
        if record:
            for level, (until_s, retention) in record.levels.items():
                self.add(record.group, record.index, new, level, retention, until_s)

    def forget(self, pages: list[Page]) -> None:
        for page in pages:
            self.records.pop(page, None)

    def expire(self) -> dict[tuple[int, int], list[Page]]:
        """The pages whose retention falls now, in sequence order, by (group, new retention)."""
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
            retention = max(
                [record.lasting_retention, *(retention for _, retention in record.levels.values())]
            )
            if retention != page.retention:
                fallen.append((record, page, retention))
        by_retention: dict[tuple[int, int], list[Page]] = {}
        for record, page, retention in sorted(fallen, key=lambda each: each[0].index):
            by_retention.setdefault((record.group, retention), []).append(page)
        return by_retention

    def _schedule(self, page: Page, record: _Record, due_s: float) -> None:
        record.due_s = due_s
        heapq.heappush(self._heap, (due_s, next(self._order), page))
        if len(self._heap) > 2 * len(self.records) + 1024:  # most entries are of dropped pages
            self._heap = sorted((r.due_s, next(self._order), p) for p, r in self.records.items())
