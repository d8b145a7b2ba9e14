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


def snapshot_hash(parent: bytes, tokens: bytes) -> bytes:
    """The name of a snapshot whose position is inside a page."""
    return sha256(parent + tokens).digest()


class EventLog:
    """Names whole pages and snapshots in the prefix tree, and reports what happens to them.

    Events are built only for a `listener`. A `journal` is told the names alone.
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
            return  # A partly filled page is offered alone, and has no name.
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
