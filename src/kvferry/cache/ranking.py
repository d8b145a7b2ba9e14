"""The ranks at which a sequence lets go of its pages."""

from collections.abc import Sequence as List
from itertools import groupby

from kvferry.cache.page import PRIORITY_STEP, Page
from kvferry.cache.sequence import Priority, Sequence
from kvferry.cache.store import PageStore


def release_ranked(
    store: PageStore, group: int, pages: List[Page | None], start: int, sequence: Sequence, now: int
) -> None:
    """Let go of the sequence's pages from index `start` on.

    The deepest go first, so that of equal ranks they are the first to be evicted.
    """
    grace, end = sequence.chain.grace, len(pages)
    offsets = grace[start : start + end]
    if len(offsets) < end:
        offsets += [grace[-1] if grace else 0] * (end - len(offsets))
    if sequence.priorities:
        _raise_for_a_while(store, group, pages, start, sequence, [now + each for each in offsets])
        lasting = [each for each in sequence.priorities if each.duration_s is None]
        levels = _levels(lasting, len(sequence), range(start, start + end), store.tokens_per_page)
        offsets = [at + level * PRIORITY_STEP for at, level in zip(offsets, levels, strict=True)]
    for offset, run in groupby(reversed(offsets)):
        first = end - len(list(run))
        store.release(group, pages[first:end], now + offset)
        end = first


def _raise_for_a_while(
    store: PageStore,
    group: int,
    pages: List[Page | None],
    start: int,
    sequence: Sequence,
    times: list[int],
) -> None:
    for priority in sequence.priorities:
        if priority.duration_s is None or priority.start >= len(sequence):
            continue
        until_s, level = store.raises.clock() + priority.duration_s, priority.level
        end = min(priority.end or len(sequence), len(sequence))
        for index, (page, time) in enumerate(zip(pages, times, strict=True), start):
            if page is not None and index * store.tokens_per_page < end:
                store.raises.add(group, index, page, level, level * PRIORITY_STEP + time, until_s)


def _levels(
    priorities: list[Priority], length: int, pages: range, tokens_per_page: int
) -> list[int]:
    """A page has the highest level of any token from it on, since those need it."""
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
