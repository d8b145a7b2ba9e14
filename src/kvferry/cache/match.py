"""Finding the longest prefix that every layer group can supply."""

from msgspec import Struct

from kvferry.cache.config import CacheConfig
from kvferry.cache.page import Page
from kvferry.cache.sequence import HashChain
from kvferry.cache.store import PageStore
from kvferry.cache.window import hidden_pages
from kvferry.memory import LayerGroup


class Match(Struct, frozen=True):
    num_tokens: int
    pages: list[list[Page | None]]
    """For each group, the whole pages that match. Hidden ones may be None."""
    partial: dict[int, Page] = {}
    """By group, the page to copy the tokens after those from."""


class Matcher:
    """Looks only: it holds no page, and leaves the order of eviction alone.

    `history` is the number of tokens that will be there before the first is computed. It exceeds
    the match in a hand-off, and then windowed groups need less of the prefix.
    """

    def __init__(
        self, groups: tuple[LayerGroup, ...], store: PageStore, config: CacheConfig
    ) -> None:
        self._groups = groups
        self._has_windows = any(group.window for group in groups)
        self._trees, self._mover = store.trees, store.mover
        self._tokens_per_page, self._reuse = config.tokens_per_page, config.reuse

    def match(self, chain: HashChain, max_tokens: int, history: int) -> list[Match]:
        """The best match; then the next best, if the best needs room for a page to copy from."""
        if self._reuse == "off":
            return [Match(0, [[] for _ in self._groups])]
        chain.advance(self._tokens_per_page)
        whole = self._whole_pages(chain, max_tokens, history)
        longer = self._reuse == "partial" and self._partial_page(whole, chain, max_tokens, history)
        return [longer, whole] if longer else [whole]

    def _whole_pages(self, chain: HashChain, max_tokens: int, history: int) -> Match:
        count = max_tokens // self._tokens_per_page
        found: list[list[Page | None]] = []
        for number, tree in enumerate(self._trees):
            gaps = self._groups[number].window is not None
            found.append(tree.find(chain.hashes, chain.pages[:count], gaps))
            count = len(found[-1])
        if self._has_windows:
            while (missing := self._last_missing(found, count, history)) is not None:
                count = missing
            if count and not any(pages[count - 1] for pages in found):
                count = 0  # Every group hides that prefix: nothing was found at all.
        for pages in found:
            del pages[count:]
        return Match(count * self._tokens_per_page, found)

    def _partial_page(
        self, match: Match, chain: HashChain, max_tokens: int, history: int
    ) -> Match | None:
        """Extend `match` into the next page, if the device has a start of it for every group."""
        start = match.num_tokens
        index = start // self._tokens_per_page
        tokens = chain.slice(start, min(max_tokens, start + self._tokens_per_page - 1))
        partial, most = {}, self._tokens_per_page
        for number, tree in enumerate(self._trees):
            if index not in hidden_pages(self._groups[number], history, self._tokens_per_page):
                page, num_shared = tree.closest(chain.hashes[index], tokens)
                if page is None or page.level or not num_shared:
                    return None
                if self._mover.fence(number, [page]) > self._mover.reaped:
                    return None  # It is still being loaded, and may turn out to be corrupt.
                partial[number], most = page, min(most, num_shared)
        return Match(start + most, match.pages, partial) if partial else None

    def _last_missing(self, found: list[list[Page | None]], count: int, history: int) -> int | None:
        """A page that a match of `count` pages would need and that some window lacks.

        Any shorter match that still includes that page needs it too.
        """
        num_tokens = max(count * self._tokens_per_page, history)
        for group, pages in zip(self._groups, found, strict=True):
            if group.window is not None:
                hidden = hidden_pages(group, num_tokens, self._tokens_per_page)
                for needed in (range(min(hidden.start, count)), range(hidden.stop, count)):
                    for index in reversed(needed):
                        if pages[index] is None:
                            return index
        return None
