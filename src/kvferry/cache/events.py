"""What happens to reusable pages, for a router or an index outside the process."""

from msgspec import Struct

from kvferry.cache.config import Tier
from kvferry.cache.page import Page
from kvferry.cache.sequence import TOKEN_BYTES, Sequence, hash_page, unpack_tokens


class PageStored(Struct, frozen=True):
    """A whole page became reusable, on the device."""

    group: int
    hash: bytes
    parent: bytes | None
    """None for a sequence's first page."""
    tokens: tuple[int, ...]
    salt: str | None
    adapter: str | None


class PageMoved(Struct, frozen=True):
    group: int
    hash: bytes
    source: Tier
    target: Tier
    num_tokens: int


class PageRemoved(Struct, frozen=True):
    group: int
    hash: bytes
    tier: Tier


class Cleared(Struct, frozen=True):
    """Every page was removed, from every tier."""


CacheEvent = PageStored | PageMoved | PageRemoved | Cleared


class EventLog:
    """Collects events. Only whole pages in the prefix tree have any."""

    def __init__(self, tokens_per_page: int) -> None:
        self._tokens_per_page = tokens_per_page
        self.events: list[CacheEvent] = []

    def stored(self, group: int, pages: list[Page], sequence: Sequence) -> None:
        root = sequence.chain.hashes[0]
        for page, own in self._hashed(pages):
            parent = None if page.parent == root else page.parent
            tokens = unpack_tokens(page.tokens)
            self.events.append(
                PageStored(group, own, parent, tokens, sequence.salt, sequence.adapter)
            )

    def moved(self, group: int, pages: list[Page], source: Tier, target: Tier) -> None:
        self.events += [
            PageMoved(group, own, source, target, self._tokens_per_page)
            for _, own in self._hashed(pages)
        ]

    def removed(self, group: int, pages: list[Page], tier: Tier) -> None:
        self.events += [PageRemoved(group, own, tier) for _, own in self._hashed(pages)]

    def _hashed(self, pages: list[Page]) -> list[tuple[Page, bytes]]:
        whole = self._tokens_per_page * TOKEN_BYTES
        return [
            (page, hash_page(page.parent, page.tokens))
            for page in pages
            if page.parent is not None and len(page.tokens) == whole
        ]
