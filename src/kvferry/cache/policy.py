"""Eviction policies: which cached pages to keep longest."""

from collections.abc import Callable
from typing import Protocol


class EvictionPolicy(Protocol):
    """Says how much longer than under LRU each page of a prompt should stay.

    Time is counted in pages that sequences have asked for. Among pages of one priority, the one
    with the earliest `time of last release + grace` goes first, and of those the deepest.
    """

    def grace(self, hashes: list[bytes], now: int, capacity: int) -> list[int]:
        """Called once per admitted prompt, with the chained hash of each of its whole pages.

        `capacity` is how many pages per layer group all tiers hold together. The result has one
        entry per hash and must not rise along the prompt, because a page is useless without those
        before it. Pages past the prompt get the last entry.
        """


class LeastRecentlyUsed:
    def grace(self, hashes: list[bytes], now: int, capacity: int) -> list[int]:
        return [0] * len(hashes)


POLICIES: dict[str, Callable[[], EvictionPolicy]] = {
    "adaptive": LeastRecentlyUsed,
    "lru": LeastRecentlyUsed,
}
