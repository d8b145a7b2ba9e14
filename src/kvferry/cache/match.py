"""Finds the longest cached prefix that every layer group can resume from."""

from collections import Counter
from itertools import zip_longest

from msgspec import Struct

from kvferry.cache.chain import TOKEN_BYTES, HashChain
from kvferry.cache.config import Reuse
from kvferry.cache.page import Page
from kvferry.cache.page_cache import PageCache
from kvferry.cache.window import hidden_pages

_MAX_SEEN_PAGES = 1 << 18


class Match(Struct, frozen=True):
    """The cached pages for a sequence's first `num_tokens`."""

    num_tokens: int
    pages: list[list[Page | None]]
    """For each group, the whole pages that match. Those behind a window may be None."""
    sources: dict[int, Page] = {}
    """By group, a page to copy and not share: a partly matched last page, or a snapshot."""

    def tokens_by_tier(self, tokens_per_page: int) -> Counter[int]:
        """Count the matched tokens by the index of the slowest tier that has a page of theirs."""
        columns = zip_longest(*self.pages)
        tiers = [max((page.tier_index for page in pages if page), default=0) for pages in columns]
        counts = Counter({at: count * tokens_per_page for at, count in Counter(tiers).items()})
        last_tier = max((page.tier_index for page in self.sources.values()), default=0)
        counts[last_tier] += self.num_tokens - counts.total()
        return counts


class Matcher:
    """Searches the prefix trees. It holds no page, and leaves the order of eviction alone.

    In its methods, `handoff_end` is the number of tokens that a hand-off will complete, or 0 if
    there is none. Windowed groups then need only the pages visible from that position.
    """

    def __init__(self, cache: PageCache, reuse: Reuse) -> None:
        self._groups = cache.groups
        self._paged, self._states = cache.paged_groups, cache.state_groups
        self._has_windows = bool(cache.windowed_groups)
        self._trees, self._mover = cache.trees, cache.mover
        self._tokens_per_page, self._reuse = cache.tokens_per_page, reuse
        self._seen: tuple[set[bytes], set[bytes]] = set(), set()
        """The page hashes of recent and of older prompts. They are kept only if all groups are
        state groups, as then no cached page shows what prompts have in common."""

    def match(self, chain: HashChain, max_tokens: int, handoff_end: int) -> list[Match]:
        """Return the matches to try, longest first.

        A match that ends inside a page needs room for both that page and its copy, so the match in
        whole pages follows it as a fallback.
        """
        if self._reuse == "off" or (handoff_end and not self._paged):
            return [self.empty_match()]
        chain.advance(self._tokens_per_page)
        if self._states and not handoff_end:  # a hand-off brings its own state
            return [self._at_a_snapshot(chain, max_tokens)]
        whole = self._whole_pages(chain, max_tokens, handoff_end)
        longer = self._partial_page(whole, chain, max_tokens, handoff_end)
        return [longer, whole] if longer else [whole]

    def empty_match(self) -> Match:
        return Match(0, [[] for _ in self._groups])

    def plan_snapshots(self, chain: HashChain, num_cached: int, handoff_end: int) -> list[int]:
        """The positions at which a prompt that is being admitted should leave snapshots.

        The first is where the prompt diverges from an earlier one, as a third prompt is likely to
        diverge there too. The second is before the last token, which a repeat of the prompt must
        run again. With a hand-off, the first is instead where the hand-off ends.
        """
        size, last = self._tokens_per_page, len(chain.tokens) - 1
        if self._reuse == "off":
            return []
        end = last if self._reuse == "partial" else last - last % size
        if handoff_end:
            positions = [handoff_end] if self._reuse == "partial" or not handoff_end % size else []
            return [*positions, end] if end > handoff_end else positions
        if self._paged:
            shared = self._whole_pages(chain, last, 0).num_tokens
        else:
            shared = self._remember(chain)
        positions = [shared] if num_cached + size <= shared < end else []
        return [*positions, end] if end > num_cached else []

    def _remember(self, chain: HashChain) -> int:
        """Note a prompt's hashes, and return how many leading tokens an earlier prompt shared."""
        if len(self._seen[0]) > _MAX_SEEN_PAGES:
            self._seen = set(), self._seen[0]
        (recent, older), hashes = self._seen, chain.hashes[1:]
        unseen = (at for at, each in enumerate(hashes) if each not in recent and each not in older)
        count = next(unseen, len(hashes))
        recent.update(hashes)
        return count * self._tokens_per_page

    def _at_a_snapshot(self, chain: HashChain, max_tokens: int) -> Match:
        """Alternately shorten the page match and the snapshot match, until they end together."""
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

    def _whole_pages(self, chain: HashChain, max_tokens: int, handoff_end: int) -> Match:
        count = max_tokens // self._tokens_per_page
        found: list[list[Page | None]] = [[] for _ in self._groups]
        for number in self._paged:
            gaps = self._groups[number].window is not None
            found[number] = self._trees[number].find(chain.parents, chain.pages[:count], gaps)
            count = len(found[number])
        if self._has_windows:
            while (missing := self._last_missing(found, count, handoff_end)) is not None:
                count = missing
            if count and not any(found[number][count - 1] for number in self._paged):
                count = 0  # The prefix is behind every window, so no page was really found.
        for pages in found:
            del pages[count:]
        return Match(count * self._tokens_per_page, found)

    def _partial_page(
        self, match: Match, chain: HashChain, max_tokens: int, handoff_end: int
    ) -> Match | None:
        """Extend `match` into the next page, if every group has that page's first tokens cached."""
        if self._reuse != "partial":
            return None
        start, size = match.num_tokens, self._tokens_per_page
        index, most = start // size, min(max_tokens - start, size - 1)
        parent, tokens = chain.parents[index], chain.slice(start, start + most)
        sources = {}
        for number in self._paged:
            if not handoff_end or index not in hidden_pages(
                self._groups[number], handoff_end, size
            ):
                page, num_shared = self._trees[number].closest(parent, tokens)
                if not page or not num_shared:
                    return None
                # Computing a few tokens is faster than loading them, unless a snapshot needs them.
                if not (self._states or self._mover.is_ready(number, page)):
                    return None
                sources[number], most = page, min(most, num_shared)
        return Match(start + most, match.pages, sources) if sources or not self._paged else None

    def _last_missing(
        self, found: list[list[Page | None]], count: int, handoff_end: int
    ) -> int | None:
        """The index of a page that a windowed group lacks, but needs for a match of `count` pages.

        Any shorter match that includes that page needs it too, so the next length to try is this
        index. None means that no page is missing.
        """
        num_tokens = max(count * self._tokens_per_page, handoff_end)
        for group, pages in zip(self._groups, found, strict=True):
            if group.window is not None:
                hidden = hidden_pages(group, num_tokens, self._tokens_per_page)
                for needed in (range(min(hidden.start, count)), range(hidden.stop, count)):
                    for index in reversed(needed):
                        if pages[index] is None:
                            return index
        return None
