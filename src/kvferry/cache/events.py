"""What happens to reusable pages, for a router or an index outside the process."""

from array import array
from collections.abc import Callable
from hashlib import sha256

from msgspec import Struct

from kvferry.cache.chain import TOKEN_BYTES
from kvferry.cache.config import Tier
from kvferry.cache.page import Page
from kvferry.cache.sequence import Sequence
from kvferry.memory import Content


class PageStored(Struct, frozen=True):
    """A whole page became reusable, on the device; or, in a state group, a snapshot.

    A snapshot's `tokens` are those between the last whole page before it and its position.
    """

    group: int
    hash: bytes
    parent: bytes | None
    """None for a sequence's first page."""
    tokens: tuple[int, ...]
    salt: str | None
    adapter: str | None
    contents: tuple[Content, ...] = ()
    """Those of the sequence's contents that start in this page."""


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
    """Collects events. Only whole pages and snapshots in the prefix tree have any."""

    def __init__(self, tokens_per_page: int, listener: Callable[[list[CacheEvent]], None]) -> None:
        self._listener = listener
        self._tokens_per_page = tokens_per_page
        self.events: list[CacheEvent] = []

    def deliver(self) -> None:
        """Each event is delivered once, even if the listener raises or calls the manager."""
        if self.events:
            events, self.events = self.events, []
            self._listener(events)

    def stored(
        self,
        group: int,
        pages: list[Page],
        start: int,
        sequence: Sequence,
        is_snapshot: bool = False,
    ) -> None:
        chain = sequence.chain
        for index, page in enumerate(pages, start):
            tokens = tuple(array("I", page.tokens))
            is_whole = len(tokens) == self._tokens_per_page
            if page.parent is None or not (is_whole or is_snapshot):
                continue
            name = (
                chain.hashes[index + 1] if is_whole else sha256(page.parent + page.tokens).digest()
            )
            page.hash, parent = name, chain.hashes[index] if index else None
            scope = sequence.salt, sequence.adapter, chain.contents_from(index)
            self.events.append(PageStored(group, name, parent, tokens, *scope))

    def moved(self, group: int, pages: list[Page], source: Tier, target: Tier) -> None:
        self.events += [
            PageMoved(group, page.hash, source, target, len(page.tokens) // TOKEN_BYTES)
            for page in pages
            if page.hash and page.parent
        ]

    def removed(self, group: int, pages: list[Page], tier: Tier) -> None:
        self.events += [PageRemoved(group, p.hash, tier) for p in pages if p.hash and p.parent]
