"""Detects buffers that share bytes, so that receiving KV into one would overwrite another.

All pages of a grid have the same layout, so these checks sample a few rows of the first pages. They
can miss an unusual overlap, but one that they report is always real.
"""

from collections.abc import Sequence

import numpy as np

from kvferry.memory.grid import Grid
from kvferry.memory.spans import Ints


def overlaps_itself(grids: Sequence[Grid]) -> bool:
    """Whether rows of one layer group share bytes, as when V is a slice of K, or K shifted."""
    for stride in {grid.page_stride for grid in grids}:
        alike = [grid for grid in grids if grid.page_stride == stride]
        addresses = np.concatenate([grid.addresses for grid in alike])
        shifts, offsets = np.divmod(addresses, max(stride, 1))
        order = np.lexsort((shifts, offsets))
        is_in_reach = np.diff(shifts[order]) < alike[0].num_pages
        if (is_in_reach & (np.diff(offsets[order]) == 0)).any():
            return True
    starts, ends = _ranges(grids, num_pages=2)
    return bool((starts[1:] < ends[:-1]).any())


def share_pages(grids: Sequence[Grid], others: Sequence[Grid]) -> bool:
    """Whether the pages with the same number in two layer groups overlap in memory."""
    for stride in {grid.page_stride for grid in grids} & {grid.page_stride for grid in others}:
        (starts, ends), (other_starts, other_ends) = (
            _ranges([grid for grid in side if grid.page_stride == stride], num_pages=1)
            for side in (grids, others)
        )
        # A range overlaps one of the others if more of them start before its end than end at or
        # before its start.
        num_started = other_starts.searchsorted(ends)
        if (num_started > other_ends.searchsorted(starts, "right")).any():
            return True
    return False


def _ranges(grids: Sequence[Grid], num_pages: int) -> tuple[Ints, Ints]:
    """Sample byte ranges from the first pages. Returns their sorted starts and sorted ends."""
    starts, ends = [], []
    for grid in grids:
        size, pages = grid.rows_per_page, np.arange(min(grid.num_pages, num_pages))
        if grid.token_stride == grid.row_bytes:
            rows, length = [0], size * grid.row_bytes
        else:
            rows, length = list({0, 1 % size, size - 1}), grid.row_bytes
        offsets = np.add.outer(pages * grid.page_stride, np.array(rows) * grid.token_stride)
        starts.append(np.add.outer(grid.addresses, offsets).ravel())
        ends.append(starts[-1] + length)
    return np.sort(np.concatenate(starts)), np.sort(np.concatenate(ends))
