"""The hashes of the pages that enter and leave a cache, for a reader on another thread.

A `CacheEvent` describes one page with its tokens. A journal entry only lists hashes that exist
already, so keeping one costs the cache's thread little even for a long prompt.
"""

from collections import deque
from typing import NamedTuple

from kvferry.cache.page import Page
from kvferry.cache.prefix import PrefixTree
from kvferry.memory import LayerGroup


class Entry(NamedTuple):
    """Whole pages or snapshots of one layer group that became reusable, or left the cache."""

    group: int
    is_stored: bool
    hashes: list[bytes]
    parents: list[bytes]
    """For each snapshot, the hash of the whole pages before the one that it ends in."""


Entries = deque[Entry | None]
"""One reader's queue. A None in it means that the cache was emptied."""


class Journal:
    """Appends each change of a cache to the queue of every reader.

    Only the cache's thread may call its methods. Any thread may pop from the left of a queue.
    """

    def __init__(self) -> None:
        self._readers: list[Entries] = []
        self._groups: tuple[LayerGroup, ...] = ()
        self._trees: list[PrefixTree] = []

    def attach(self, groups: tuple[LayerGroup, ...], trees: list[PrefixTree]) -> None:
        self._groups, self._trees = groups, trees

    def open(self, reader: Entries) -> None:
        """Give a reader all that is cached now, and from then on every change."""
        reader.append(None)
        for group, tree in enumerate(self._trees):
            reader.append(self._entry(group, True, list(tree)))
        self._readers.append(reader)

    def close(self, reader: Entries) -> None:
        self._readers = [each for each in self._readers if each is not reader]

    def note(self, group: int, is_stored: bool, pages: list[Page]) -> None:
        """Record that pages were cached or dropped. They must be in their prefix tree now."""
        if self._readers and (entry := self._entry(group, is_stored, pages)).hashes:
            for reader in self._readers:
                reader.append(entry)

    def note_clear(self) -> None:
        for reader in self._readers:
            reader.append(None)

    def _entry(self, group: int, is_stored: bool, pages: list[Page]) -> Entry:
        hashes = [page.hash for page in pages if page.hash and page.parent]
        snapshots = pages if self._groups[group].state else ()
        parents = [page.parent for page in snapshots if page.hash and page.parent]
        return Entry(group, is_stored, hashes, parents)
