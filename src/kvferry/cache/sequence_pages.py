"""The pages of one admitted sequence, from its prefix match to their release."""

import numpy as np

from kvferry.cache.config import Reuse
from kvferry.cache.match import Match
from kvferry.cache.page import GONE, Page
from kvferry.cache.page_cache import PageCache
from kvferry.cache.retention import release_pages
from kvferry.cache.sequence import Sequence
from kvferry.cache.snapshots import Snapshots
from kvferry.cache.table import PageNumbers, PageTable, page_numbers
from kvferry.cache.window import count_pages, hidden_pages, incomplete_pages

_NO_PAGES = range(0)


class SequencePages:
    """Holds one sequence's pages, and keeps its counts of cached, committed and reserved tokens.

    A token's page is `_pages[group][token // tokens_per_page]`. That is None exactly for the
    indexes in `_hidden[group]`, which lie behind the group's sliding window. A state group has one
    page instead, which no other sequence shares.
    """

    def __init__(
        self, sequence: Sequence, cache: PageCache, reuse: Reuse, first_computed: int
    ) -> None:
        self.num_pages = 0
        """The length of the page list in each group that is not a state group."""
        self.stale_from: int | None = 0
        """The first index at which the sequence's row of the page table is out of date."""
        self._sequence = sequence
        self._cache = cache
        self._reuse, self._tokens_per_page = reuse, cache.tokens_per_page
        self._first_computed = first_computed
        """The first token that the model will run. Those before it are matched or handed off."""
        self._pages: list[list[Page | None]] = []
        self._hidden = [_NO_PAGES] * len(cache.groups)
        self._incomplete = self._hidden.copy()
        """By group, the pages that a hand-off does not fill, which must never become reusable."""
        self._is_caching = reuse != "off"
        """Whether committed pages are made reusable."""
        self._snapshots: Snapshots | None = None
        self._awaited_copy = 0
        """The sequence stays LOADING until the tier copy with this id has ended."""
        self._fills: list[tuple[int, Page | None, Page]] = []
        """Group, source and target of each new page that starts as a copy. None means zeros."""
        for group in cache.windowed_groups:
            span = first_computed, cache.tokens_per_page
            self._hidden[group] = hidden_pages(cache.groups[group], *span)

    def count(self, group: int) -> int:
        """How many pages the sequence has in a group, with the snapshot that it holds."""
        has_snapshot = self._snapshots is not None and group in self._snapshots.held
        return len(self._pages[group]) - len(self._hidden[group]) + has_snapshot

    def all_pages(self) -> list[list[Page]]:
        """By group, the sequence's pages and any that it has yet to copy from or may rewind to."""
        found = [list(filter(None, pages)) for pages in self._pages]
        for group, source, _ in self._fills:
            found[group] += [source] if source else []
        for group, page in self._snapshots.held.items() if self._snapshots else ():
            found[group].append(page)
        return found

    def page_ends(self) -> list[int]:
        """By group, one more than the highest page number. A smaller pool would move a page."""
        return [max(page_numbers(pages), default=-1) + 1 for pages in self._pages]

    def numbers(self, for_transfer: bool) -> list[PageNumbers]:
        """The page numbers by group. For a transfer, full pages also go into `SealedPages`."""
        numbers = [page_numbers(pages) for pages in self._pages]
        if for_transfer:
            end = self._sequence.num_committed // self._tokens_per_page
            for group in self._cache.paged_groups:
                for part in self._complete_parts(group, 0, end):
                    whole = list(filter(None, self._pages[group][part]))
                    self._cache.sealed.note(group, part.start, whole, numbers[group][part])
        return [np.fromiter(each, np.int32, len(each)) for each in numbers]

    def mark_stale(self, index: int) -> None:
        self.stale_from = index if self.stale_from is None else min(index, self.stale_from)

    def update_table(self, table: PageTable, slot: int) -> None:
        table.write(slot, self._pages, self.stale_from or 0, self.num_pages)
        self.stale_from = None

    # Admission

    def hold(self, match: Match, capacity: int) -> bool:
        """Hold the match's pages and allocate the rest of `capacity` tokens, except hidden pages.

        Returns False, and holds nothing, if there is no room.
        """
        cache, sequence, states = self._cache, self._sequence, self._cache.state_groups
        num_pages = count_pages(capacity, self._tokens_per_page)
        # This is counted first, because holding a page moves it to the device.
        loaded = match.tokens_by_tier(self._tokens_per_page) if cache.lower_tiers else {}
        shared, counts, sources = [], [], match.sources
        for group, gap in enumerate(self._hidden):
            pages = match.pages[group]
            found = [*filter(None, pages[: gap.start] + pages[gap.stop :] if gap else pages)]
            counts.append(1 if group in states else num_pages - len(gap) - len(found))
            if group in sources:
                found.append(sources[group])
            shared.append(found)
        if (fresh := cache.hold(shared, counts)) is None:
            return False
        for group, gap in enumerate(self._hidden):
            if group in sources:
                self._fills.append((group, shared[group].pop(), fresh[group][0]))
            elif group in states and not self._first_computed:
                self._fills.append((group, None, fresh[group][0]))
            self._pages.append([*shared[group], *fresh[group]])
            if gap:
                self._pages[group][gap.start : gap.start] = [None] * len(gap)
        self.num_pages = num_pages
        if states:
            live = {group: fresh[group][0] for group in states}
            self._snapshots = Snapshots(sequence, cache, live, self._reuse)
        sequence.num_loaded = {cache.lower_tiers[at]: n for at, n in loaded.items() if at}
        sequence.num_cached = sequence.num_committed = match.num_tokens
        sequence.capacity = capacity
        self._awaited_copy = self._last_copy()
        return True

    def want_snapshots(self, positions: list[int]) -> None:
        if self._snapshots:
            self._snapshots.want(positions)

    def expect_handoff(self) -> None:
        """Note that a transceiver will write the KV from the match to the first computed token."""
        span = self._sequence.num_cached, self._first_computed, self._tokens_per_page
        self._incomplete = [incomplete_pages(group, *span) for group in self._cache.groups]
        if self._snapshots and self._first_computed:
            self._snapshots.expect_handoff(self._first_computed)

    def match_for_fork(self) -> Match:
        """The committed tokens as a match, from which a forked sequence can be admitted."""
        num_tokens = self._sequence.num_committed
        if num_tokens < self._first_computed or (self._snapshots and self._snapshots.awaited_at):
            raise ValueError("commit a hand-off's tokens before forking the sequence")
        index, filled = divmod(num_tokens, self._tokens_per_page)
        whole, sources = [], {}
        for number, (group, pages) in enumerate(zip(self._cache.groups, self._pages, strict=True)):
            whole.append([] if group.state else pages[:index])
            if source := pages[0] if group.state else filled and pages[index]:
                sources[number] = source
        return Match(num_tokens, whole, sources)

    def inherit(self, parent: "SequencePages") -> None:
        """A fork may make reusable only the pages that its parent could."""
        self._incomplete, self._is_caching = parent._incomplete, parent._is_caching

    @property
    def is_loaded(self) -> bool:
        """Whether every tier copy that used these pages has ended and has been checked."""
        return self._awaited_copy <= self._cache.mover.last_reaped

    def wait_until_loaded(self) -> None:
        self._cache.mover.wait(self._awaited_copy)

    def fill_first_pages(self) -> None:
        """Copy the partly matched pages and the snapshots, now that they are on the device."""
        for group, source, target in self._fills:
            self._cache.mover.copy(group, source, target)
        if self._fills:
            self._release_sources()

    # Running

    def reserve(self, num_tokens: int) -> bool:
        """Make room for `num_tokens` in all. Returns False if the pages cannot be had.

        The model may write the new pages at once, so this blocks while their old contents are being
        copied to a lower tier.
        """
        if num_tokens > (start := self.num_pages) * self._tokens_per_page:
            if (fresh := self._add_pages([[] for _ in self._pages], num_tokens)) is None:
                return False
            for group, pages in enumerate(fresh):
                self._cache.mover.wait(self._cache.mover.last_copy(group, pages))
            self.mark_stale(start)
        self._sequence.capacity = max(self._sequence.capacity, num_tokens)
        return True

    def commit(self, num_tokens: int) -> None:
        sequence, size = self._sequence, self._tokens_per_page
        if not sequence.num_committed <= num_tokens <= min(sequence.capacity, len(sequence)):
            raise ValueError(
                f"cannot commit {num_tokens} tokens of {sequence}: it has room for "
                f"{sequence.capacity}"
            )
        if self._snapshots:
            self._snapshots.check_commit(num_tokens)
        start, end = sequence.num_committed // size, num_tokens // size
        sequence.num_committed = num_tokens
        if end > start and self._is_caching:
            self._cache_whole_pages(start, end)
        for group in self._cache.windowed_groups:
            self._slide_window(group)
        if self._snapshots:
            self._snapshots.after_commit(self._is_caching)

    def next_snapshot(self) -> int | None:
        return self._snapshots.wanted[0] if self._snapshots and self._snapshots.wanted else None

    def snapshot(self) -> bool:
        return not self._snapshots or self._snapshots.hold(self._is_caching)

    def rewind(self, num_tokens: int) -> None:
        sequence = self._sequence
        least = max(sequence.num_committed, self._first_computed, 1)
        if not least <= num_tokens <= len(sequence):
            raise ValueError(
                f"cannot rewind {sequence} to {num_tokens} tokens: give {least} to {len(sequence)}"
            )
        if num_tokens < len(sequence) and any(num_tokens < each.end for each in sequence.contents):
            raise ValueError(f"cannot rewind {sequence} to {num_tokens} tokens, into its contents")
        if self._snapshots:
            self._snapshots.rewind(num_tokens)
        sequence.chain.truncate(num_tokens)
        sequence.capacity = min(sequence.capacity, num_tokens)
        num_pages = count_pages(sequence.capacity, self._tokens_per_page)
        for group in self._cache.paged_groups:
            self._cache.release(group, self._pages[group][num_pages:])
            del self._pages[group][num_pages:]
        self.num_pages = min(self.num_pages, num_pages)
        self.mark_stale(num_pages)

    def stop_caching(self) -> None:
        self._is_caching = False

    # Leaving

    def suspend(self) -> None:
        """Mark the pages so that, once released, they are the last to leave any tier."""
        for pages in self.all_pages():
            for page in pages:
                page.suspensions += 1

    def has_lost_pages(self) -> bool:
        return any(page.tier_index == GONE for pages in self.all_pages() for page in pages)

    def resume(self, num_tokens: int) -> bool:
        """Hold the pages again, with room for at least `num_tokens`. False if there is no room."""
        kept, capacity = self.all_pages(), max(self._sequence.capacity, num_tokens)
        if self._add_pages(kept, capacity) is None:
            return False
        for group, pages in enumerate(kept):
            self._cache.end_suspension(group, pages)
        self._sequence.capacity = capacity
        self.stale_from = 0
        self._awaited_copy = self._last_copy()
        return True

    def end_suspension(self) -> None:
        for group, pages in enumerate(self.all_pages()):
            self._cache.end_suspension(group, pages)

    def cache_last_pages(self) -> None:
        """Make the state and the partly filled page reusable, as the sequence has ended."""
        sequence = self._sequence
        if not self._is_caching or sequence.num_committed <= sequence.num_cached:
            return
        if self._snapshots:
            self._snapshots.cache_live_state()
        index, num_tokens = divmod(sequence.num_committed, self._tokens_per_page)
        if not num_tokens or self._reuse != "partial":
            return
        # A probe of another manager may have hashed the chain in pages of another size.
        sequence.chain.advance(self._tokens_per_page)
        tokens = sequence.chain.slice(sequence.num_committed - num_tokens, sequence.num_committed)
        for group in self._cache.paged_groups:
            if (page := self._pages[group][index]) and index not in self._incomplete[group]:
                self._cache.insert(group, [page], index, [tokens], sequence)

    def release(self) -> None:
        if self._fills:
            self._release_sources()
        if self._snapshots:
            self._snapshots.release()
        for group in self._cache.paged_groups:
            release_pages(self._cache, group, self._pages[group], 0, self._sequence)

    def _last_copy(self) -> int:
        """The id of the last queued tier copy that reads or writes any of these pages, or 0."""
        if not (mover := self._cache.mover).busy:
            return 0
        return max(map(mover.last_copy, range(len(self._pages)), self.all_pages()))

    def _add_pages(self, kept: list[list[Page]], num_tokens: int) -> list[list[Page]] | None:
        """Hold `kept`, and append and return new pages up to `num_tokens`. None if no room."""
        num_pages = count_pages(num_tokens, self._tokens_per_page)
        counts = [0 if group.state else num_pages - self.num_pages for group in self._cache.groups]
        if (fresh := self._cache.hold(kept, counts)) is not None:
            for pages, more in zip(self._pages, fresh, strict=True):
                pages += more
            self.num_pages = num_pages
        return fresh

    def _release_sources(self) -> None:
        """Release the pages that were held only to be copied from.

        Resuming from a snapshot counts as a use, so its sources get a new retention. Any other
        partly matched page keeps its old retention, because its copy supersedes it.
        """
        for group, source, _ in self._fills:
            if source and self._snapshots:
                index = max(self._sequence.num_cached - 1, 0) // self._tokens_per_page
                release_pages(self._cache, group, [source], index, self._sequence)
            elif source:
                self._cache.release(group, [source])
        self._fills.clear()

    def _slide_window(self, group: int) -> None:
        """Release the pages that have fallen behind a group's window."""
        pages, start = self._pages[group], self._hidden[group].stop
        span = self._sequence.num_committed, self._tokens_per_page
        if (hidden := hidden_pages(self._cache.groups[group], *span)).stop > start:
            release_pages(self._cache, group, pages[start : hidden.stop], start, self._sequence)
            pages[start : hidden.stop] = [None] * (hidden.stop - start)
            self._hidden[group] = hidden
            self.mark_stale(start)

    def _cache_whole_pages(self, start: int, end: int) -> None:
        chain = self._sequence.chain
        chain.advance(self._tokens_per_page)
        for group in self._cache.paged_groups:
            for part in self._complete_parts(group, start, end):
                whole = list(filter(None, self._pages[group][part]))
                self._cache.insert(group, whole, part.start, chain.pages[part], self._sequence)

    def _complete_parts(self, group: int, start: int, end: int) -> list[slice]:
        """The parts of the page indexes `[start, end)` that are neither hidden nor incomplete."""
        if not (self._hidden[group] or self._incomplete[group]):
            return [slice(start, end)]
        gaps = [gap for gap in (self._hidden[group], self._incomplete[group]) if gap]
        # The two gaps can be treated as one: each begins at the sink tokens or at the match, so no
        # page between them is left to make reusable.
        first, last = min(gap.start for gap in gaps), max(gap.stop for gap in gaps)
        parts = slice(start, min(first, end)), slice(max(start, last), end)
        return [part for part in parts if part.start < part.stop]
