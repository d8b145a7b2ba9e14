"""Finding a full page's record by its number, so that a transceiver can keep checksums in it."""

from itertools import count

from kvferry.cache.page import Page
from kvferry.memory.layout import SealedPage


class SealedPages:
    """Full, committed device pages by their number, each with its index in its sequences.

    Only the pages of sequences that are about to be sent are noted, so other requests pay nothing.
    An entry stays when its page is dropped, because `find` sees that in the page itself. This
    object refers to nothing but pages, so a `KVMemory` does not keep its manager alive.
    """

    def __init__(self, num_groups: int) -> None:
        self._entries: list[dict[int, tuple[Page, int]]] = [{} for _ in range(num_groups)]

    def note(self, group: int, first_index: int, pages: list[Page], numbers: list[int]) -> None:
        self._entries[group].update(zip(numbers, zip(pages, count(first_index)), strict=True))

    def forget(self, group: int, numbers: list[int]) -> None:
        """Call it when pages move away from these numbers.

        A page that later returns to its old number is there in the books before its bytes are.
        """
        if entries := self._entries[group]:
            for number in numbers:
                entries.pop(number, None)

    def clear(self) -> None:
        for entries in self._entries:
            entries.clear()

    def find(self, group: int, first_index: int, numbers: list[int]) -> list[SealedPage | None]:
        """`KVMemory.sealed_pages`. It only reads, so any thread may call it."""
        get = self._entries[group].get
        return [
            page
            if (entry := get(number))
            and entry[1] == index
            and (page := entry[0]).number == number
            and not page.level
            else None
            for index, number in enumerate(numbers, first_index)
        ]
