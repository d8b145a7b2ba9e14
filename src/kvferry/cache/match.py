"""Finding the longest prefix that every layer group can resume from."""

from collections import Counter
from itertools import zip_longest

from msgspec import Struct

from kvferry.cache.chain import TOKEN_BYTES, HashChain
from kvferry.cache.config import CacheConfig
from kvferry.cache.page import Page
from kvferry.cache.store import PageStore
from kvferry.cache.window import hidden_pages
from kvferry.memory import LayerGroup

_MAX_SEEN_PAGES = 1 << 18


class Match(Struct, frozen=True):
    num_tokens: int
    pages: list[list[Page | None]]
    """For each group, the whole pages that match. Hidden ones may be None."""
    sources: dict[int, Page] = {}
    """By group, a page to copy: the one with the tokens after those, or a snapshot of state."""

    def count_by_level(self, tokens_per_page: int) -> Counter[int]:
        """Its tokens by the lowest tier that any of their pages is in."""
        columns = zip_longest(*self.pages)
        levels = [max((page.level for page in pages if page), default=0) for pages in columns]
        counts = Counter({at: count * tokens_per_page for at, count in Counter(levels).items()})
        last_level = max((page.level for page in self.sources.values()), default=0)
        counts[last_level] += self.num_tokens - counts.total()
        return counts


class Matcher:
    """Looks only: it holds no page, and leaves the order of eviction alone.

    `history` is the number of tokens that will be there before the first is computed. It exceeds
    the match in a hand-off, and then windowed groups need less of the prefix.
    """

    def __init__(
        self, groups: tuple[LayerGroup, ...], store: PageStore, config: CacheConfig
    ) -> None:
        self._groups = groups
        self._paged = [number for number, group in enumerate(groups) if not group.state]
        self._states = [number for number, group in enumerate(groups) if group.state]
        self._has_windows = any(group.window for group in groups)
        self._trees, self._mover = store.trees, store.mover
        self._tokens_per_page, self._reuse = config.tokens_per_page, config.reuse
        self._seen: tuple[set[bytes], set[bytes]] = set(), set()
        """With only state groups, no page shows what prompts share, so their hashes are kept."""

    def match(self, chain: HashChain, max_tokens: int, history: int) -> list[Match]:
        """The best match; then the next best, if the best needs room for a page to copy from."""
        if self._reuse == "off" or (history and not self._paged):
            return [self.nothing()]
        chain.advance(self._tokens_per_page)
        if self._states and not history:  # a hand-off brings its own state
            return [self._at_a_snapshot(chain, max_tokens)]
        whole = self._whole_pages(chain, max_tokens, history)
        longer = self._partial_page(whole, chain, max_tokens, history)
        return [longer, whole] if longer else [whole]

    def nothing(self) -> Match:
        return Match(0, [[] for _ in self._groups])

    def plan_snapshots(self, chain: HashChain, num_cached: int, history: int) -> list[int]:
        """Where a prompt that is being admitted should leave snapshots of its state.

        One goes where it parts from an earlier prompt, as a third is likely to part there too.
        The other goes before its last token, which a repeat of the prompt must run again. After a
        hand-off, the first is the state that it brought.
        """
        size, last = self._tokens_per_page, len(chain.tokens) - 1
        if self._reuse == "off":
            return []
        end = last if self._reuse == "partial" else last - last % size
        if history:
            positions = [history] if self._reuse == "partial" or not history % size else []
            return [*positions, end] if end > history else positions
        shared = self._whole_pages(chain, last, 0).num_tokens if self._paged else self._see(chain)
        positions = [shared] if num_cached + size <= shared < end else []
        return [*positions, end] if end > num_cached else []

    def _see(self, chain: HashChain) -> int:
        """How many tokens an earlier prompt began with too."""
        if len(self._seen[0]) > _MAX_SEEN_PAGES:
            self._seen = set(), self._seen[0]
        (recent, older), hashes = self._seen, chain.hashes[1:]
        unseen = (at for at, each in enumerate(hashes) if each not in recent and each not in older)
        count = next(unseen, len(hashes))
        recent.update(hashes)
        return count * self._tokens_per_page

    def _at_a_snapshot(self, chain: HashChain, max_tokens: int) -> Match:
        """Go back and forth between the pages and the snapshots, until both reach one position."""
        while True:
            match = self._whole_pages(chain, max_tokens, 0)
            match = self._partial_page(match, chain, max_tokens, 0) or match
            max_tokens, snapshots = self._last_snapshot(chain, match.num_tokens)
            if max_tokens == match.num_tokens:
                return Match(max_tokens, match.pages, match.sources | snapshots)

    def _last_snapshot(self, chain: HashChain, max_tokens: int) -> tuple[int, dict[int, Page]]:
        """The last position up to `max_tokens` at which every state group has a snapshot."""
        size, parents = self._tokens_per_page, chain.parents
        trees = [self._trees[group] for group in self._states]
        for index in reversed(range(-(-max_tokens // size))):
            if (parent := parents[index]) not in trees[0]:
                continue
            tokens = chain.slice(index * size, min(max_tokens, (index + 1) * size))
            for start in trees[0].starts_of(parent, tokens):
                found = [page for tree in trees if (page := tree.get(parent, start))]
                if len(found) == len(trees):
                    position = index * size + len(start) // TOKEN_BYTES
                    return position, dict(zip(self._states, found, strict=True))
        return 0, {}

    def _whole_pages(self, chain: HashChain, max_tokens: int, history: int) -> Match:
        count = max_tokens // self._tokens_per_page
        found: list[list[Page | None]] = [[] for _ in self._groups]
        for number in self._paged:
            gaps = self._groups[number].window is not None
            found[number] = self._trees[number].find(chain.parents, chain.pages[:count], gaps)
            count = len(found[number])
        if self._has_windows:
            while (missing := self._last_missing(found, count, history)) is not None:
                count = missing
            if count and not any(found[number][count - 1] for number in self._paged):
                count = 0  # Every group hides that prefix: nothing was found at all.
        for pages in found:
            del pages[count:]
        return Match(count * self._tokens_per_page, found)

    def _partial_page(
        self, match: Match, chain: HashChain, max_tokens: int, history: int
    ) -> Match | None:
        """Extend `match` into the next page, if every group has a start of it."""
        if self._reuse != "partial":
            return None
        start, size = match.num_tokens, self._tokens_per_page
        index, most = start // size, min(max_tokens - start, size - 1)
        parent, tokens = chain.parents[index], chain.slice(start, start + most)
        sources = {}
        for number in self._paged:
            if not history or index not in hidden_pages(self._groups[number], history, size):
                page, num_shared = self._trees[number].closest(parent, tokens)
                # A few tokens are computed sooner than loaded, unless a snapshot depends on them.
                if not page or not num_shared or not (self._states or self._is_ready(number, page)):
                    return None
                sources[number], most = page, min(most, num_shared)
        return Match(start + most, match.pages, sources) if sources or not self._paged else None

    def _is_ready(self, group: int, page: Page) -> bool:
        return not page.level and self._mover.fence(group, [page]) <= self._mover.reaped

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
