"""What happens to reusable pages, for a router or an index outside the process."""

from array import array
from collections.abc import Callable
from hashlib import sha256

from msgspec import Struct

from kvferry.cache.chain import TOKEN_BYTES
from kvferry.cache.config import Tier
from kvferry.cache.journal import Journal
from kvferry.cache.page import Page
from kvferry.cache.sequence import Sequence
from kvferry.memory import Content


class PageStored(Struct, frozen=True):
    """A whole page, or in a state group a snapshot, became reusable. It is on the device."""

    group: int
    """The index of the page's layer group."""
    hash: bytes
    """Identifies the page in its group. It covers the salt, the adapter and all tokens so far."""
    parent: bytes | None
    """The hash of the whole page before this one, or None for a sequence's first page."""
    tokens: tuple[int, ...]
    """The page's own tokens. For a snapshot, the tokens between `parent` and its position."""
    salt: str | None
    """The `salt` of the sequence that wrote the page."""
    adapter: str | None
    """The `adapter` of the sequence that wrote the page."""
    contents: tuple[Content, ...] = ()
    """Those of the sequence's contents that start in this page."""


class PageMoved(Struct, frozen=True):
    """A reusable page moved to another tier: down when evicted, or to the device on a hit."""

    group: int
    """The index of the page's layer group."""
    hash: bytes
    """The page's hash, as in its `PageStored`."""
    source: Tier
    """The tier that the page left."""
    target: Tier
    """The tier that the page is in now."""
    num_tokens: int
    """The length of `tokens` in the page's `PageStored`."""


class PageRemoved(Struct, frozen=True):
    """A reusable page left the cache."""

    group: int
    """The index of the page's layer group."""
    hash: bytes
    """The page's hash, as in its `PageStored`."""
    tier: Tier
    """The tier that the page was last in."""


class Cleared(Struct, frozen=True):
    """`KVCacheManager.clear` removed every reusable page. No `PageRemoved` is sent for them."""


CacheEvent = PageStored | PageMoved | PageRemoved | Cleared
"""Any of the events that a manager passes to `on_events`."""


def snapshot_hash(parent: bytes, tokens: bytes) -> bytes:
    """The hash of a snapshot whose position is inside a page."""
    return sha256(parent + tokens).digest()


class EventLog:
    """Gives reusable whole pages and snapshots their `hash`, and reports what happens to them.

    Events are built only if there is a `listener`. A `journal` gets only the hashes.
    """

    def __init__(
        self,
        tokens_per_page: int,
        listener: Callable[[list[CacheEvent]], None] | None,
        journal: Journal | None,
    ) -> None:
        self._listener = listener
        self._journal = journal
        self._page_bytes = tokens_per_page * TOKEN_BYTES
        self._events: list[CacheEvent] = []

    def deliver(self) -> None:
        """Each event is delivered once, even if the listener raises or calls the manager."""
        if self._events and self._listener is not None:
            events, self._events = self._events, []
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
        if pages and len(pages[0].tokens) == self._page_bytes:
            names = chain.hashes[start + 1 : start + 1 + len(pages)]
        elif is_snapshot:
            names = [snapshot_hash(chain.parents[start], pages[0].tokens)]
        else:
            return  # A partly filled page is inserted on its own, and gets no hash or event.
        for page, name in zip(pages, names, strict=True):
            page.hash = name
        if self._journal:
            self._journal.note(group, True, pages)
        if self._listener is None:
            return
        for index, (page, name) in enumerate(zip(pages, names, strict=True), start):
            if page.parent is not None:
                parent = chain.hashes[index] if index else None
                tokens = tuple(array("I", page.tokens))
                scope = sequence.salt, sequence.adapter, chain.contents_from(index)
                self._events.append(PageStored(group, name, parent, tokens, *scope))

    def moved(self, group: int, pages: list[Page], source: Tier, target: Tier) -> None:
        if self._listener is not None:
            self._events += [
                PageMoved(group, page.hash, source, target, len(page.tokens) // TOKEN_BYTES)
                for page in pages
                if page.hash and page.parent
            ]

    def removed(self, group: int, pages: list[Page], tier: Tier) -> None:
        if self._journal:
            self._journal.note(group, False, pages)
        if self._listener is not None:
            self._events += [PageRemoved(group, p.hash, tier) for p in pages if p.hash and p.parent]

    def cleared(self) -> None:
        if self._journal:
            self._journal.note_clear()
        if self._listener is not None:
            self._events.append(Cleared())
