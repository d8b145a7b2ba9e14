"""What happens to reusable pages, for a router or an index outside the process."""

from array import array
from collections.abc import Callable

from msgspec import Struct

from kvferry.cache.config import Tier
from kvferry.cache.page import Page
from kvferry.cache.sequence import Sequence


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

    def __init__(self, tokens_per_page: int, listener: Callable[[list[CacheEvent]], None]) -> None:
        self._listener = listener
        self._tokens_per_page = tokens_per_page
        self.events: list[CacheEvent] = []

    def deliver(self) -> None:
        """Each event is delivered once, even if the listener raises or calls the manager."""
        if self.events:
            events, self.events = self.events, []
            self._listener(events)

    def stored(self, group: int, pages: list[Page], start: int, sequence: Sequence) -> None:
        for index, page in enumerate(pages, start):
            tokens = tuple(array("I", page.tokens))
            if page.parent is not None and len(tokens) == self._tokens_per_page:
                page.hash = sequence.chain.hashes[index + 1]
                parent = page.parent if index else None
                self.events.append(
                    PageStored(group, page.hash, parent, tokens, sequence.salt, sequence.adapter)
                )

    def moved(self, group: int, pages: list[Page], source: Tier, target: Tier) -> None:
        size = self._tokens_per_page
        self.events += [PageMoved(group, name, source, target, size) for name in _names(pages)]

    def removed(self, group: int, pages: list[Page], tier: Tier) -> None:
        self.events += [PageRemoved(group, name, tier) for name in _names(pages)]


def _names(pages: list[Page]) -> list[bytes]:
    return [page.hash for page in pages if page.hash and page.parent]
