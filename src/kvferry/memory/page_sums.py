"""Computes the checksums of pages to be sent, reusing those saved from earlier hand-offs."""

from collections.abc import Sequence

import numpy as np

from kvferry.memory.checksum import Words
from kvferry.memory.grid import Grid, TokenRuns
from kvferry.memory.layout import KVMemory, SealedPage
from kvferry.memory.spans import Ints


class PageSums:
    """The checksum of each plane in each page, for the tokens of one grid that are to be sent.

    The caller runs the checksum kernel on `rows` and passes the result to `fill`. A full page in a
    cache saves its checksums, so `rows` leaves out the pages that have been sent before.
    """

    def __init__(self, memory: KVMemory, grid: Grid, pages: Ints, parts: Sequence[range]) -> None:
        runs, size = TokenRuns.of(parts, grid), grid.rows_per_page
        self._key = key = grid.first_buffer
        self._records: list[SealedPage | None] = []
        for part in parts if memory.sealed_pages and not grid.is_state else ():
            assert memory.sealed_pages is not None
            span = grid.page_span(part.start, part.stop)
            self._records += memory.sealed_pages(grid.group, span.start, pages[span].tolist())
        for run in np.flatnonzero(runs.num_tokens < size).tolist() if self._records else ():
            self._records[run] = None  # saved checksums cover a whole page, not a part
        self._saved = [r.sums.get(key) if r and r.sums else None for r in self._records]
        self._fresh: Ints | slice = slice(None)
        if any(self._saved):
            self._fresh = np.flatnonzero([sums is None for sums in self._saved])
            runs = TokenRuns(runs.first_tokens[self._fresh], runs.num_tokens[self._fresh])
        self.rows = grid.rows(slice(None), runs, pages)

    def fill(self, computed: Words | None) -> None:
        """Combine the new checksums of `rows` (None if it is empty) with the saved ones."""
        num_planes = len(self.rows.planes)
        sums = np.empty((0, num_planes), np.uint32) if computed is None else computed
        if any(self._saved):
            blank = bytes(4 * num_planes)
            joined = bytearray().join([saved or blank for saved in self._saved])
            fresh, sums = sums, np.frombuffer(joined, np.uint32).reshape(-1, num_planes)
            sums[self._fresh] = fresh
        self._sums, self._totals = sums, bytes(sums.sum(axis=1, dtype=np.uint32).data)

    def of_planes(self, planes: Ints) -> bytes:
        """For each page, the combined checksum of these planes. No kernel runs for this."""
        if len(planes) == self._sums.shape[1]:
            return self._totals
        return bytes(self._sums.take(planes, axis=1).sum(axis=1, dtype=np.uint32).data)

    def keep(self) -> None:
        """Save the new checksums on their pages. Call this only after a receiver verified them."""
        for run, record in enumerate(self._records):
            if record is not None and self._saved[run] is None:
                record.sums = (record.sums or {}) | {self._key: self._sums[run].tobytes()}
