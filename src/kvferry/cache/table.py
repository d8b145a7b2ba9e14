"""The page table: a row of page numbers per index slot and layer group."""

import numpy as np
import numpy.typing as npt

from kvferry.cache.page import Page
from kvferry.memory import NO_PAGE

PageNumbers = npt.NDArray[np.int32]


def page_numbers(pages: list[Page | None]) -> list[int]:
    return [NO_PAGE if page is None else page.number for page in pages]


class PageTable:
    """Kept up to date as sequences grow, so that a batch is one gather. It widens on demand."""

    def __init__(self, num_groups: int, num_slots: int) -> None:
        self._rows = np.full((num_groups, num_slots, 0), NO_PAGE, np.int32)
        self.free_slots = list(reversed(range(num_slots)))

    def write(self, slot: int, group: int, start: int, pages: list[Page | None]) -> None:
        end, width = start + len(pages), self._rows.shape[2]
        if end > width:
            padding = ((0, 0), (0, 0), (0, max(end - width, width)))
            self._rows = np.pad(self._rows, padding, constant_values=NO_PAGE)
        self._rows[group, slot, start:end] = page_numbers(pages)

    def release(self, slot: int, num_pages: int) -> None:
        self._rows[:, slot, :num_pages] = NO_PAGE
        self.free_slots.append(slot)

    def gather(self, slots: list[int], num_pages: int) -> list[PageNumbers]:
        return [rows[slots, :num_pages] for rows in self._rows]
