"""Eviction policies: which cached pages to keep longest."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Protocol


class EvictionPolicy(Protocol):
    """Says how much longer than under LRU each page of a prompt should stay cached.

    Give an object with this method as `CacheConfig.eviction`. Time is counted in pages that
    sequences have asked for. Among pages of one priority level, the one with the earliest
    `time of last release + grace` is evicted first, and of those the latest in its sequence.
    """

    def grace(self, hashes: list[bytes], now: int, capacity: int) -> list[int]:
        """Return the extra time that each whole page of a newly admitted prompt should stay.

        This is called once per prompt, with the chained hash of each whole page. `now` is the
        current time, and `capacity` is how many pages per layer group fit in all tiers together.
        The result has one entry per hash and must not rise along the prompt, because a page is
        useless without those before it. Pages past the prompt get the last entry.
        """


class LeastRecentlyUsed:
    def grace(self, hashes: list[bytes], now: int, capacity: int) -> list[int]:
        return [0] * len(hashes)


_MAX_USES = 4
"""Uses are counted only up to this, so that a page that was once popular does not linger."""
_HISTORY_PER_PAGE = 16
"""Entries in one generation of the history, per page of the cache. It bounds memory."""
_DEPTHS = [*range(1, 8), *(step << shift for shift in range(28) for step in range(8, 16))]
"""The depths (lengths in pages) at which a prompt is sampled. From 8 on, each is at most an eighth
past the one before."""
_DENSE_DEPTH = 16
"""Up to this depth, every page is sampled."""


class Adaptive:
    """Keeps a page that was used `n` times for `mean gap between uses * ln(n)` longer.

    If gaps are exponential with mean `g`, the odds that a page of age `a` will be used again fall
    as `exp(-a / g)`; and they are about proportional to `n`. So `a - g * ln(n)` orders pages by
    those odds. `g` is measured as traffic goes by, in the cache's own time, so nothing depends on
    the request rate or the page size. Without reuse, or with immediate reuse only, this is LRU.

    Uses are remembered past eviction, or a small cache would never see a second use. A page is
    never used more often than the one before it, so a few sampled pages stand for all of a prompt,
    and the lookups grow with the logarithm of its length.
    """

    def __init__(self) -> None:
        # The history has two generations, and the older is dropped when the recent one is full.
        # Each maps a page's hash to `time of last use * _MAX_USES + uses - 1`.
        self._recent: dict[bytes, int] = {}
        self._older: dict[bytes, int] = {}
        self._sum_of_gaps = self._num_gaps = 0

    def grace(self, hashes: list[bytes], now: int, capacity: int) -> list[int]:
        if len(self._recent) > _HISTORY_PER_PAGE * capacity:
            self._recent, self._older = {}, self._recent
            self._sum_of_gaps, self._num_gaps = self._sum_of_gaps // 2, self._num_gaps // 2
        keys = hashes[:_DENSE_DEPTH]
        if len(hashes) > _DENSE_DEPTH:
            depths = _DEPTHS[_DENSE_DEPTH : bisect_right(_DEPTHS, len(hashes))]
            keys += [hashes[depth - 1] for depth in depths]
        recent, older = self._recent, self._older
        gap = self._sum_of_gaps / max(self._num_gaps, 1)
        depth_by_uses: dict[int, int] = {}  # For each number of uses, the last depth that has it.
        uses, reached, num_known, sum_of_gaps = _MAX_USES, 0, 0, 0
        first_use = now * _MAX_USES
        for key in keys:
            if (entry := recent.get(key)) is None and (entry := older.get(key)) is None:
                break
            then, earlier = divmod(entry, _MAX_USES)
            if earlier + 2 < uses:
                uses = earlier + 2
            recent[key] = first_use + uses - 1
            depth = _DEPTHS[num_known]
            sum_of_gaps += (depth - reached) * (now - then)
            depth_by_uses[uses] = reached = depth
            num_known += 1
        self._sum_of_gaps += sum_of_gaps
        self._num_gaps += reached
        for key in keys[num_known:]:
            recent[key] = first_use
        depth_by_uses[uses if keys and num_known == len(keys) else 1] = len(hashes)
        grace: list[int] = []
        for uses, depth in depth_by_uses.items():
            grace += [round(gap * math.log(uses))] * (depth - len(grace))
        return grace


POLICIES: dict[str, Callable[[], EvictionPolicy]] = {
    "adaptive": Adaptive,
    "lru": LeastRecentlyUsed,
}
