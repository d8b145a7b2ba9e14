"""Works out the retention of each page that a sequence releases, which orders it for eviction."""

import math
from collections.abc import Sequence as List
from itertools import groupby

from kvferry.cache.page import PRIORITY_STEP, Page
from kvferry.cache.page_cache import PageCache
from kvferry.cache.sequence import Priority, Sequence


def release_pages(
    cache: PageCache, group: int, pages: List[Page | None], start: int, sequence: Sequence
) -> None:
    """Release `pages`, which are the sequence's from its page index `start` on.

    The last pages are released first, so that among equal retentions they are evicted first.
    """
    grace, end, now = sequence.chain.grace, len(pages), cache.usage.now
    offsets = grace[start : start + end]
    if len(offsets) < end:
        offsets += [grace[-1] if grace else 0] * (end - len(offsets))
    if sequence.priorities:
        _add_expiring(cache, group, pages, start, sequence, [now + each for each in offsets])
        lasting = [each for each in sequence.priorities if each.duration_s is None]
        levels = _levels(lasting, len(sequence), range(start, start + end), cache.tokens_per_page)
        offsets = [at + level * PRIORITY_STEP for at, level in zip(offsets, levels, strict=True)]
    for offset, equal in groupby(reversed(offsets)):
        first = end - len(list(equal))
        cache.release(group, pages[first:end], now + offset)
        end = first


def _add_expiring(
    cache: PageCache,
    group: int,
    pages: List[Page | None],
    start: int,
    sequence: Sequence,
    times: list[int],
) -> None:
    """Apply the priorities that have a duration. `times` are the pages' retentions at level 0."""
    length, now_s = len(sequence), cache.expiring.clock()
    expiring = [
        (each.duration_s, each.level, min(each.end or length, length))
        for each in sequence.priorities
        if each.duration_s is not None and each.start < length
    ]
    # Of the priorities with one level, a page needs only the one that lasts longest. So those come
    # first, and no page is visited twice for a level.
    num_done: dict[int, int] = {}
    for duration_s, level, end in sorted(expiring, reverse=True):
        first, stop = num_done.get(level, 0), math.ceil(end / cache.tokens_per_page) - start
        for at in range(first, min(stop, len(pages))):
            if (page := pages[at]) is not None:
                retention = level * PRIORITY_STEP + times[at]
                cache.expiring.add(group, start + at, page, level, retention, now_s + duration_s)
        num_done[level] = max(first, stop)


def _levels(
    priorities: list[Priority], length: int, pages: range, tokens_per_page: int
) -> list[int]:
    """The priority level of each page.

    A page takes the highest level of any token in it or after it, because later tokens cannot be
    reused without the page. A token that no priority covers has level 0.
    """
    ends = []
    covered_from = length
    for priority in sorted(priorities, key=lambda each: -(each.end or length)):
        if priority.start < length:
            ends.append((min(priority.end or length, length), priority.level))
            if ends[-1][0] >= covered_from:
                covered_from = min(covered_from, priority.start)
    ends.append((covered_from, 0))
    ends.sort()
    levels, level = [], None
    for index in reversed(pages):
        while ends and ends[-1][0] > index * tokens_per_page:
            other = ends.pop()[1]
            level = other if level is None else max(level, other)
        levels.append(level or 0)
    return levels[::-1]
