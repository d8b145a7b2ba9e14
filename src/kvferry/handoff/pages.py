"""Checks the page lists that an engine passes.

A checksum cannot tell that the right bytes went to the wrong page, or were overwritten there.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from kvferry.handoff.outcome import HandoffId
from kvferry.memory.arguments import as_int_array, wrong_type
from kvferry.memory.grid import Grid
from kvferry.memory.spans import Ints

Pages: TypeAlias = Sequence[ArrayLike]
"""For each layer group, the page of tokens 0 to `tokens_per_page`, then the next, and so on."""

_Sets: TypeAlias = dict[int, set[int]]
"""Page numbers by address space. Layer groups that lie in the same memory have one between them."""


class PagesInUse:
    """The pages of open hand-offs. Any number may read a page, or else one may write it."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        self._grids = grids
        self._spaces = [next(n for n, g in enumerate(grids) if g.aliases(each)) for each in grids]
        self._overlapping = [index for index, grid in enumerate(grids) if grid.overlaps_itself()]
        self._reads: dict[HandoffId, _Sets] = {}
        self._writes: dict[HandoffId, _Sets] = {}
        self._all_written: _Sets = defaultdict(set)

    def read_lists(self, pages: Pages) -> list[Ints]:
        """Our own copy of a caller's page lists."""
        if not isinstance(pages, Iterable):
            raise wrong_type("pages", "a list of pages for each layer group", pages)
        lists = list(pages)
        if len(lists) != len(self._grids) or any(np.isscalar(each) for each in lists):
            raise ValueError(
                f"expected {len(self._grids)} list(s) of pages, one for each layer group"
            )
        return [as_int_array(each, "a list of pages") for each in lists]

    def take(
        self, handoff: HandoffId, lists: list[Ints], total: int, tokens: range, is_written: bool
    ) -> None:
        """Raises ValueError unless each token has a place of its own that is free for this use."""
        if is_written and self._overlapping:
            raise ValueError(f"layer group {self._overlapping[0]} overlaps itself in memory")
        taken: _Sets = {}
        for grid, space, pages in zip(self._grids, self._spaces, lists, strict=True):
            if not (parts := grid.needed(total, tokens.start, tokens.stop)):
                continue
            grid.check_pages(pages, parts)
            unique = set(used := _numbers(grid, pages, parts))
            kept = grid.needed(total, 0, tokens.start - tokens.start % grid.layout.tokens_per_page)
            if len(unique) < len(used) or not unique.isdisjoint(_numbers(grid, pages, kept)):
                _check_rows(grid, pages, parts, grid.needed(total, 0, tokens.start))
            readers = [each.get(space, ()) for each in self._reads.values()] if is_written else []
            for other in (self._all_written[space], *readers):
                if shared := unique.intersection(other):
                    raise ValueError(f"page {min(shared)} is in a hand-off that is not released")
            if shared := unique.intersection(taken.get(space, ())):
                raise ValueError(f"page {min(shared)} is named for two groups that share memory")
            taken[space] = taken[space] | unique if space in taken else unique
        (self._writes if is_written else self._reads)[handoff] = taken
        for space, unique in taken.items() if is_written else ():
            self._all_written[space] |= unique

    def free(self, handoff: HandoffId) -> None:
        self._reads.pop(handoff, None)
        for space, unique in self._writes.pop(handoff, {}).items():
            self._all_written[space] -= unique


def _numbers(grid: Grid, pages: Ints, parts: Sequence[range]) -> list[int]:
    numbers: list[int] = []
    for part in parts:
        numbers += pages[grid.page_span(part.start, part.stop)].tolist()
    return numbers


def _check_rows(grid: Grid, pages: Ints, parts: list[range], kept: list[range]) -> None:
    """A ring of pages rightly names one twice: for the window's oldest rows, and for its newest."""
    size = grid.layout.tokens_per_page
    tokens = np.concatenate([np.arange(part.start, part.stop) for part in parts + kept])
    rows = pages[tokens // size] * size + tokens % size
    used, others = np.split(rows, [sum(map(len, parts))])
    rows, counts = np.unique(np.append(used, np.unique(others)), return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"page {rows[counts.argmax()] // size} is named twice in one prompt")
