"""Finds a full page's record by its number, so that a transceiver can keep checksums in it."""

from itertools import count

from kvferry.cache.page import Page
from kvferry.memory.layout import SealedPage


class SealedPages:
    """Maps device page numbers to sealed pages: those that are full and committed, so never change.

    An entry is a page and its index in its sequences. Only the pages of sequences that are about to
    be sent are noted, so other requests pay nothing. An entry may outlive its page, because `find`
    checks the page's own record. This object refers to nothing but pages, so a `KVMemory` does not
    keep its manager alive.
    """

    def __init__(self, num_groups: int) -> None:
        self._entries: list[dict[int, tuple[Page, int]]] = [{} for _ in range(num_groups)]

    def note(self, group: int, first_index: int, pages: list[Page], numbers: list[int]) -> None:
        self._entries[group].update(zip(numbers, zip(pages, count(first_index)), strict=True))

    def forget(self, group: int, numbers: list[int]) -> None:
        """Remove the entries for numbers that pages have moved away from.

        Otherwise a page that returned to its old number would be found before its bytes arrived.
        """
        if entries := self._entries[group]:
            for number in numbers:
                entries.pop(number, None)

    def clear(self) -> None:
        for entries in self._entries:
            entries.clear()

    def find(self, group: int, first_index: int, numbers: list[int]) -> list[SealedPage | None]:
        """Implements `KVMemory.sealed_pages`. It only reads, so any thread may call it."""
        get = self._entries[group].get
        return [
            page
            if (entry := get(number))
            and entry[1] == index
            and (page := entry[0]).number == number
            and not page.tier_index
            else None
            for index, number in enumerate(numbers, first_index)
        ]
