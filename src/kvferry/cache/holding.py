"""The pages of one admitted sequence."""

from itertools import groupby

from kvferry.cache.match import Match
from kvferry.cache.page import GONE, PRIORITY_STEP, Page
from kvferry.cache.sequence import Sequence
from kvferry.cache.store import PageStore
from kvferry.cache.table import page_numbers
from kvferry.cache.window import count_pages, hidden_pages
from kvferry.memory import LayerGroup


class Holding:
    """`pages[group][token // tokens_per_page]`, which is None exactly in `hidden[group]`."""

    def __init__(
        self,
        sequence: Sequence,
        store: PageStore,
        groups: tuple[LayerGroup, ...],
        tokens_per_page: int,
        history: int,
    ) -> None:
        self.history = history
        """Tokens that were matched, or are to be handed over, before the first that it computes."""
        self.pages: list[list[Page | None]] = []
        self.hidden = [hidden_pages(group, history, tokens_per_page) for group in groups]
        self.torn = [range(0)] * len(groups)
        """Pages that are only partly written, and so must never be offered for reuse."""
        self.offers_pages = True
        self.fence = 0
        """The sequence stays LOADING until the tier copy of this number has ended."""
        self.stale_from: int | None = 0
        """Where its row of the page table starts to be out of date."""
        self._sequence = sequence
        self._store = store
        self._groups = groups
        self._tokens_per_page = tokens_per_page

    @property
    def num_pages(self) -> int:
        return len(self.pages[0])

    def changed(self, index: int) -> None:
        self.stale_from = index if self.stale_from is None else min(index, self.stale_from)

    def count(self, group: int) -> int:
        return self.num_pages - len(self.hidden[group])

    def present(self) -> list[list[Page]]:
        return [list(filter(None, pages)) for pages in self.pages]

    def page_ends(self) -> list[int]:
        """For each group, the number of pages that its pool must keep for these to stay put."""
        return [max(page_numbers(pages), default=-1) + 1 for pages in self.pages]

    def last_copy(self) -> int:
        """The last copy between tiers that uses any of its pages."""
        if not self._store.mover.busy:
            return 0
        return max(map(self._store.mover.fence, range(len(self.pages)), self.present()))

    def take(self, match: Match, capacity: int) -> bool:
        """Hold the match's pages, and new ones up to `capacity` tokens; but no hidden ones."""
        num_pages = count_pages(capacity, self._tokens_per_page)
        shared, counts = [], []
        for group, gap in enumerate(self.hidden):
            pages = match.pages[group]
            shared.append(list(filter(None, pages[: gap.start] + pages[gap.stop :])))
            counts.append(num_pages - len(gap) - len(shared[group]))
        for group, source in match.partial.items():
            shared[group].append(source)
        if (fresh := self._store.acquire(shared, counts)) is None:
            return False
        for group, gap in enumerate(self.hidden):
            if group in match.partial:
                self._store.mover.copy(group, shared[group][-1], fresh[group][0])
                self._store.release(group, [shared[group].pop()])
            self.pages.append([*shared[group], *fresh[group]])
            self.pages[group][gap.start : gap.start] = [None] * len(gap)
        return True

    def grow(self, num_pages: int) -> bool:
        """Add pages that can be written at once, waiting if their old contents are on the move."""
        start = self.num_pages
        fresh = self._store.acquire([[] for _ in self.pages], [num_pages - start] * len(self.pages))
        if fresh is None:
            return False
        for group, pages in enumerate(fresh):
            self._store.mover.wait(self._store.mover.fence(group, pages))
            self.pages[group] += pages
        self.changed(start)
        return True

    def trim(self, num_pages: int) -> None:
        for group, pages in enumerate(self.pages):
            self._store.release(group, filter(None, pages[num_pages:]))
            del pages[num_pages:]
        self.changed(num_pages)

    def slide(self, num_tokens: int, now: int) -> None:
        """Let go of the pages that have fallen behind a window."""
        for group, old in enumerate(self.hidden):
            hidden = hidden_pages(self._groups[group], num_tokens, self._tokens_per_page)
            if hidden.stop > old.stop:
                self.release(group, old.stop, hidden.stop, now)
                self.pages[group][old.stop : hidden.stop] = [None] * (hidden.stop - old.stop)
                self.hidden[group] = hidden
                self.changed(old.stop)

    def suspend(self) -> None:
        """Ask that its pages be kept, in any tier, once they are released."""
        for pages in self.present():
            for page in pages:
                page.suspensions += 1

    def has_lost_pages(self) -> bool:
        return any(page.level == GONE for pages in self.present() for page in pages)

    def resume(self, num_pages: int) -> bool:
        """Hold its pages again, and new ones up to `num_pages`."""
        fresh = self._store.acquire(self.present(), [num_pages - self.num_pages] * len(self.pages))
        if fresh is None:
            return False
        self.end_suspension()
        for group, pages in enumerate(fresh):
            self.pages[group] += pages
        return True

    def end_suspension(self) -> None:
        for group, pages in enumerate(self.present()):
            self._store.end_suspension(group, pages)

    def offer_whole_pages(self, start: int, end: int) -> None:
        if not self.offers_pages:
            return
        chain = self._sequence.chain
        chain.advance(self._tokens_per_page)
        for group, pages in enumerate(self.pages):
            for part in self._sound(group, start, end):
                whole = list(filter(None, pages[part]))
                self._store.offer(group, whole, part.start, chain.pages[part], self._sequence)

    def note_sealed_pages(self, numbers: list[list[int]]) -> None:
        """Let a transceiver find the records of its full, committed pages by their numbers."""
        end = self._sequence.num_committed // self._tokens_per_page
        for group, pages in enumerate(self.pages):
            for part in self._sound(group, 0, end):
                whole = list(filter(None, pages[part]))
                self._store.sealed.note(group, part.start, whole, numbers[group][part])

    def offer_last_page(self) -> None:
        """Offer the page that is partly filled, now that nothing more will be written to it."""
        sequence = self._sequence
        index, num_tokens = divmod(sequence.num_committed, self._tokens_per_page)
        if not self.offers_pages or not num_tokens or sequence.num_committed <= sequence.num_cached:
            return
        # A probe of another manager may have hashed the chain in pages of another size.
        sequence.chain.advance(self._tokens_per_page)
        tokens = sequence.chain.slice(sequence.num_committed - num_tokens, sequence.num_committed)
        for group, pages in enumerate(self.pages):
            if (page := pages[index]) and index not in self.torn[group]:
                self._store.offer(group, [page], index, [tokens], sequence)

    def release(self, group: int, start: int, end: int, now: int) -> None:
        """Let go of some pages, deepest first, so that of equal ranks the deepest leaves first."""
        pages = self.pages[group]
        for offset, run in groupby(reversed(self._rank_offsets(start, end))):
            first = end - len(list(run))
            self._store.release(group, filter(None, pages[first:end]), now + offset)
            end = first

    def _sound(self, group: int, start: int, end: int) -> list[slice]:
        """The parts of `[start, end)` that are neither hidden nor torn."""
        gaps = [gap for gap in (self.hidden[group], self.torn[group]) if gap]
        if not gaps:
            return [slice(start, end)]
        # Both begin at the sinks or at the match, so nothing between them is left to offer.
        first, last = min(gap.start for gap in gaps), max(gap.stop for gap in gaps)
        parts = slice(start, min(first, end)), slice(max(start, last), end)
        return [part for part in parts if part.start < part.stop]

    def _rank_offsets(self, start: int, end: int) -> list[int]:
        grace = self._sequence.chain.grace
        offsets = grace[start:end]
        offsets += [grace[-1] if grace else 0] * (end - start - len(offsets))
        if not self._sequence.priorities:
            return offsets
        levels = _priority_levels(self._sequence, range(start, end), self._tokens_per_page)
        return [each + level * PRIORITY_STEP for each, level in zip(offsets, levels, strict=True)]


def _priority_levels(sequence: Sequence, pages: range, tokens_per_page: int) -> list[int]:
    """A page has the highest level of any token from it on, since those need it."""
    length = len(sequence)
    ends = []
    covered_from = length
    for priority in sorted(sequence.priorities, key=lambda each: -(each.end or length)):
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
