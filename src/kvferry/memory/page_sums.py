"""The checksums of pages that are about to be sent, taken once however often that happens."""

from collections.abc import Sequence

import numpy as np

from kvferry.memory.checksum import Words
from kvferry.memory.grid import Grid, Runs
from kvferry.memory.layout import KVMemory, SealedPage
from kvferry.memory.spans import Ints


class PageSums:
    """The checksum of each plane of a grid in each page, as far as decode attends to it.

    A full page of a cache keeps its sums, so `rows` has only the pages that were never sent before.
    """

    def __init__(self, memory: KVMemory, grid: Grid, pages: Ints, parts: Sequence[range]) -> None:
        runs, size = Runs.of(parts, grid), grid.rows_per_page
        self._name = name = grid.first_buffer
        self._records: list[SealedPage | None] = []
        for part in parts if memory.sealed_pages and not grid.is_state else ():
            assert memory.sealed_pages is not None
            span = grid.page_span(part.start, part.stop)
            self._records += memory.sealed_pages(grid.group, span.start, pages[span].tolist())
        for run in np.flatnonzero(runs.num_tokens < size).tolist() if self._records else ():
            self._records[run] = None  # a record's sums are those of the whole page
        self._kept = [r.sums.get(name) if r and r.sums else None for r in self._records]
        self._fresh: Ints | slice = slice(None)
        if any(self._kept):
            self._fresh = np.flatnonzero([sums is None for sums in self._kept])
            runs = Runs(runs.first_tokens[self._fresh], runs.num_tokens[self._fresh])
        self.rows = grid.rows(slice(None), runs, pages)

    def fill(self, taken: Words | None) -> None:
        """Set the sums of `rows`, if it has any."""
        num_planes = len(self.rows.planes)
        sums = np.empty((0, num_planes), np.uint32) if taken is None else taken
        if any(self._kept):
            blank = bytes(4 * num_planes)
            joined = bytearray().join([kept or blank for kept in self._kept])
            fresh, sums = sums, np.frombuffer(joined, np.uint32).reshape(-1, num_planes)
            sums[self._fresh] = fresh
        self._sums, self._totals = sums, bytes(sums.sum(axis=1, dtype=np.uint32).data)

    def of_planes(self, planes: Ints) -> bytes:
        """For each page, the checksum of these planes. It launches nothing."""
        if len(planes) == self._sums.shape[1]:
            return self._totals
        return bytes(self._sums.take(planes, axis=1).sum(axis=1, dtype=np.uint32).data)

    def keep(self) -> None:
        """Leave the sums with their pages. Call it only once a receiver has found them right."""
        for run, record in enumerate(self._records):
            if record is not None and self._kept[run] is None:
                record.sums = (record.sums or {}) | {self._name: self._sums[run].tobytes()}
