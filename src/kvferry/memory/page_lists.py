"""Checks the lists of pages that an engine passes for a copy.

A checksum cannot detect that the right bytes went to the wrong page, or that another copy overwrote
them there. So such mistakes are refused before the copy starts.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from kvferry.memory.arguments import as_int_array, wrong_type
from kvferry.memory.grid import Grid
from kvferry.memory.jit import compiled
from kvferry.memory.overlap import overlaps_itself, share_pages
from kvferry.memory.spans import Ints

Pages: TypeAlias = Sequence[ArrayLike]
"""One list of page numbers for each layer group, in token order. A state group has one page."""

_Use: TypeAlias = list[tuple[int, Ints]]
"""The pages that one copy uses, as pairs of a layer group and its page numbers."""

_NONE = np.empty(0, np.int64)


class PagesInUse:
    """Tracks the pages of copies in progress. A page may have many readers or a single writer."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        groups = [[g for g in grids if g.group == n] for n in range(grids[-1].group + 1)]
        self._grids = grids
        # All the grids of a group use the same page list, so the one with the fewest pages is
        # checked on behalf of the others.
        self._group_grids = [min(group, key=lambda grid: grid.num_pages) for group in groups]
        self._grid_indices = [grids.index(grid) for grid in self._group_grids]
        self._sharers = [
            {n for n, other in enumerate(groups) if other is group or share_pages(group, other)}
            for group in groups
        ]
        """For each layer group, the groups whose pages are the same memory, itself included."""
        self._overlapping = [n for n, group in enumerate(groups) if overlaps_itself(group)]
        self._reads: dict[int, _Use] = {}
        self._writes: dict[int, _Use] = {}
        _find_conflicts(_NONE, _NONE, _NONE)  # compile the loop now, so that no copy waits for that

    def read_lists(self, pages: Pages) -> list[Ints]:
        """Check and copy a caller's page lists, and return one list for each grid."""
        if not hasattr(pages, "__iter__"):
            raise wrong_type("pages", "a list of pages for each layer group", pages)
        lists, count = list(pages), len(self._group_grids)
        if len(lists) != count or isinstance(lists[0], (int, np.integer)):
            raise ValueError(f"expected {count} list(s) of pages, one for each layer group")
        arrays = [as_int_array(each, "a list of pages") for each in lists]
        for grid in self._group_grids:
            if grid.is_state and (num_pages := len(arrays[grid.group])) > 1:
                raise ValueError(
                    f"layer group {grid.group} is state: it has 1 page, not {num_pages}"
                )
        return [arrays[grid.group] for grid in self._grids]

    def take(
        self, user: int, lists: list[Ints], total: int, tokens: range, is_written: bool
    ) -> None:
        """Record that the copy `user` reads or writes `tokens` of a prompt of `total` tokens.

        Raises ValueError if two tokens would share a row, or if a page conflicts with another copy.
        """
        if is_written and self._overlapping:
            raise ValueError(f"layer group {self._overlapping[0]} overlaps itself in memory")
        taken: _Use = []
        conflicting = [taken, *self._writes.values(), *(self._reads.values() if is_written else ())]
        for grid, index, sharers in zip(
            self._group_grids, self._grid_indices, self._sharers, strict=True
        ):
            if not (parts := grid.needed(total, 0, tokens.stop, tokens.start)):
                continue
            pages, num_cached = lists[index], 0 if grid.is_state else tokens.start
            kept = grid.needed(total, 0, num_cached - num_cached % grid.rows_per_page)
            used = grid.check_pages(pages, parts)
            others = [each for use in conflicting for group, each in use if group in sharers]
            has_repeats, shared = _find_conflicts(
                used,
                grid.pages_of(pages, kept) if kept else _NONE,
                np.concatenate(others) if others else _NONE,
            )
            if has_repeats:
                _check_rows(grid, pages, parts, grid.needed(total, 0, num_cached))
            if shared >= 0 and any(group in sharers and shared in each for group, each in taken):
                raise ValueError(f"page {shared} is named for two groups that share memory")
            if shared >= 0:
                raise ValueError(f"page {shared} is in a hand-off that is not released")
            taken.append((grid.group, used))
        (self._writes if is_written else self._reads)[user] = taken

    def free(self, user: int) -> None:
        self._reads.pop(user, None)
        self._writes.pop(user, None)


@compiled
def _find_conflicts(used: Ints, kept: Ints, others: Ints) -> tuple[bool, int]:
    """Return whether a page in `used` is repeated or in `kept`, and one in `others`, or else -1."""
    seen = set(used)
    has_repeats, shared = len(seen) < len(used), -1
    for page in kept:
        has_repeats |= page in seen
    for page in others:
        shared = page if shared < 0 and page in seen else shared
    return has_repeats, shared


def _check_rows(grid: Grid, pages: Ints, parts: list[range], kept: list[range]) -> None:
    """Raise if two tokens have the same row of the same page.

    A repeated page is not always a mistake. An engine that keeps a window in a ring of pages uses
    one page for both the window's oldest tokens and its newest.
    """
    size = grid.rows_per_page
    tokens = np.concatenate([np.arange(part.start, part.stop) for part in parts + kept])
    rows = pages[tokens // size] * size + tokens % size
    used, others = np.split(rows, [sum(map(len, parts))])
    rows, counts = np.unique(np.append(used, np.unique(others)), return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"page {rows[counts.argmax()] // size} is named twice in one prompt")
