"""The page table: a row of page numbers per index slot and layer group."""

import numpy as np
import numpy.typing as npt

from kvferry.cache.page import Page
from kvferry.cache.stats import SlotCounts
from kvferry.memory import NO_PAGE, LayerGroup
from kvferry.memory.host import require_host_bytes

PageNumbers = npt.NDArray[np.int32]
_FREE_SLOT_BYTES = 48
_MANY_SLOTS = 1 << 20


def page_numbers(pages: list[Page | None]) -> list[int]:
    return [NO_PAGE if page is None else page.number for page in pages]


class PageTable:
    """One array per layer group, which widens on demand, and the list of free index slots.

    Only the changed part of a row is rewritten, so a batch's table costs one gather per group.
    """

    def __init__(self, groups: tuple[LayerGroup, ...], num_slots: int) -> None:
        if num_slots > _MANY_SLOTS:
            require_host_bytes(num_slots * _FREE_SLOT_BYTES, f"index_slots={num_slots:,}")
        self._is_state = [group.state for group in groups]
        self._rows = [np.full((num_slots, int(g.state)), NO_PAGE, np.int32) for g in groups]
        self._lengths = [0] * num_slots
        self._free_slots = list(reversed(range(num_slots)))

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def take_slot(self) -> int:
        return self._free_slots.pop()

    def free_slot(self, slot: int) -> None:
        self._free_slots.append(slot)

    def slot_counts(self) -> SlotCounts:
        total = len(self._lengths)
        return SlotCounts(total, total - len(self._free_slots))

    def write(self, slot: int, pages: list[list[Page | None]], start: int, end: int) -> None:
        """Make a slot's rows equal to `pages`, of length `end`. They already are before `start`."""
        for group, (rows, own) in enumerate(zip(self._rows, pages, strict=True)):
            if self._is_state[group]:
                rows[slot] = page_numbers(own)
                continue
            if end > (width := rows.shape[1]):
                padding = (0, 0), (0, max(end - width, width))
                rows = self._rows[group] = np.pad(rows, padding, constant_values=NO_PAGE)
            rows[slot, start:end] = page_numbers(own[start:])
            rows[slot, end : self._lengths[slot]] = NO_PAGE
        self._lengths[slot] = end

    def gather(self, slots: list[int]) -> list[PageNumbers]:
        width = max((self._lengths[slot] for slot in slots), default=0)
        tables = zip(self._rows, self._is_state, strict=True)
        return [rows[slots, : 1 if is_state else width] for rows, is_state in tables]
