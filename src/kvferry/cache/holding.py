"""The pages of one admitted sequence."""

from kvferry.cache.config import CacheConfig
from kvferry.cache.match import Match
from kvferry.cache.page import GONE, Page
from kvferry.cache.ranking import release_ranked
from kvferry.cache.sequence import Sequence
from kvferry.cache.snapshots import Snapshots
from kvferry.cache.store import PageStore
from kvferry.cache.table import page_numbers
from kvferry.cache.window import count_pages, hidden_pages, torn_pages
from kvferry.memory import LayerGroup

_NO_PAGES = range(0)


class Holding:
    """`pages[group][token // tokens_per_page]`, which is None exactly in `hidden[group]`.

    A state group has one page instead, which is the sequence's alone.
    """

    def __init__(
        self,
        sequence: Sequence,
        store: PageStore,
        groups: tuple[LayerGroup, ...],
        config: CacheConfig,
        history: int,
    ) -> None:
        self.history = history
        """Tokens that were matched, or are to be handed over, before the first that it computes."""
        self.pages: list[list[Page | None]] = []
        self.num_pages = 0
        """In each group that is not state."""
        self.hidden = [_NO_PAGES] * len(groups)
        self.torn = self.hidden.copy()
        """Pages that are only partly written, and so must never be offered for reuse."""
        self.offers_pages = config.reuse != "off"
        self.snapshots: Snapshots | None = None
        self.fence = 0
        """The sequence stays LOADING until the tier copy of this number has ended."""
        self.stale_from: int | None = 0
        """Where its row of the page table starts to be out of date."""
        self._sequence = sequence
        self._store = store
        self._groups = groups
        self._reuse, self._tokens_per_page = config.reuse, config.tokens_per_page
        self._copies: list[tuple[int, Page | None, Page]] = []
        """Group, source and target of each page that is yet to be filled. None is zeros."""
        for group in store.windowed_groups:
            self.hidden[group] = hidden_pages(groups[group], history, config.tokens_per_page)

    def changed(self, index: int) -> None:
        self.stale_from = index if self.stale_from is None else min(index, self.stale_from)

    def count(self, group: int) -> int:
        has_snapshot = self.snapshots is not None and group in self.snapshots.held
        return len(self.pages[group]) - len(self.hidden[group]) + has_snapshot

    def present(self) -> list[list[Page]]:
        """Its pages, with any that it has yet to copy from or may rewind to."""
        present = [list(filter(None, pages)) for pages in self.pages]
        for group, source, _ in self._copies:
            present[group] += [source] if source else []
        for group, page in self.snapshots.held.items() if self.snapshots else ():
            present[group].append(page)
        return present

    def page_ends(self) -> list[int]:
        """For each group, the number of pages that its pool must keep for these to stay put."""
        return [max(page_numbers(pages), default=-1) + 1 for pages in self.pages]

    def last_copy(self) -> int:
        """The last copy between tiers that uses any of its pages."""
        if not self._store.mover.busy:
            return 0
        return max(map(self._store.mover.fence, range(len(self.pages)), self.present()))

    # Admission

    def take(self, match: Match, capacity: int) -> bool:
        """Hold the match's pages, and new ones up to `capacity` tokens; but no hidden ones."""
        num_pages, states = count_pages(capacity, self._tokens_per_page), self._store.state_groups
        shared, counts, sources = [], [], match.sources
        for group, gap in enumerate(self.hidden):
            pages = match.pages[group]
            found = [*filter(None, pages[: gap.start] + pages[gap.stop :] if gap else pages)]
            counts.append(1 if group in states else num_pages - len(gap) - len(found))
            if group in sources:
                found.append(sources[group])
            shared.append(found)
        if (fresh := self._store.acquire(shared, counts)) is None:
            return False
        for group, gap in enumerate(self.hidden):
            if group in sources:
                self._copies.append((group, shared[group].pop(), fresh[group][0]))
            elif group in states and not self.history:
                self._copies.append((group, None, fresh[group][0]))
            self.pages.append([*shared[group], *fresh[group]])
            if gap:
                self.pages[group][gap.start : gap.start] = [None] * len(gap)
        self.num_pages = num_pages
        if states:
            live = {group: fresh[group][0] for group in states}
            self.snapshots = Snapshots(self._sequence, self._store, live, self._reuse)
        return True

    def await_handoff(self) -> None:
        """A transceiver will write all from the match up to `history`."""
        span = self._sequence.num_cached, self.history, self._tokens_per_page
        self.torn = [torn_pages(group, *span) for group in self._groups]
        if self.snapshots and self.history:
            self.snapshots.awaited_at = self.history

    def match_for_fork(self) -> Match:
        num_tokens = self._sequence.num_committed
        if num_tokens < self.history or (self.snapshots and self.snapshots.awaited_at):
            raise ValueError("commit a hand-off's tokens before forking the sequence")
        index, filled = divmod(num_tokens, self._tokens_per_page)
        whole, sources = [], {}
        for number, (group, pages) in enumerate(zip(self._groups, self.pages, strict=True)):
            whole.append([] if group.state else pages[:index])
            if source := pages[0] if group.state else filled and pages[index]:
                sources[number] = source
        return Match(num_tokens, whole, sources)

    def fill_first_pages(self, now: int) -> None:
        """Copy the partly matched pages and the snapshots, now that they are on the device."""
        for group, source, target in self._copies:
            self._store.mover.copy(group, source, target)
        if self._copies:
            self._release_sources(now)

    # Running

    def grow(self, num_pages: int) -> bool:
        """Add pages that can be written at once, waiting if their old contents are on the move."""
        start = self.num_pages
        if (fresh := self._add_pages([[] for _ in self.pages], num_pages)) is None:
            return False
        for group, pages in enumerate(fresh):
            self._store.mover.wait(self._store.mover.fence(group, pages))
        self.changed(start)
        return True

    def commit(self, num_tokens: int, now: int) -> None:
        sequence, size = self._sequence, self._tokens_per_page
        if self.snapshots:
            self.snapshots.check_commit(num_tokens)
        start, end = sequence.num_committed // size, num_tokens // size
        sequence.num_committed = num_tokens
        if end > start and self.offers_pages:
            self._offer_whole_pages(start, end)
        for group in self._store.windowed_groups:
            self._slide(group, now)
        if self.snapshots:
            self.snapshots.advance(self.offers_pages, now)

    def trim(self, num_pages: int) -> None:
        for group in self._store.paged_groups:
            self._store.release(group, self.pages[group][num_pages:])
            del self.pages[group][num_pages:]
        self.num_pages = min(self.num_pages, num_pages)
        self.changed(num_pages)

    def note_sealed_pages(self, numbers: list[list[int]]) -> None:
        """Let a transceiver find the records of its full, committed pages by their numbers."""
        end = self._sequence.num_committed // self._tokens_per_page
        for group in self._store.paged_groups:
            for part in self._sound(group, 0, end):
                whole = list(filter(None, self.pages[group][part]))
                self._store.sealed.note(group, part.start, whole, numbers[group][part])

    # Leaving

    def suspend(self) -> None:
        """Ask that its pages be kept, in any tier, once they are released."""
        for pages in self.present():
            for page in pages:
                page.suspensions += 1

    def has_lost_pages(self) -> bool:
        return any(page.level == GONE for pages in self.present() for page in pages)

    def resume(self, num_pages: int) -> bool:
        """Hold its pages again, and new ones up to `num_pages`."""
        kept = self.present()
        if self._add_pages(kept, num_pages) is None:
            return False
        for group, pages in enumerate(kept):
            self._store.end_suspension(group, pages)
        return True

    def end_suspension(self) -> None:
        for group, pages in enumerate(self.present()):
            self._store.end_suspension(group, pages)

    def offer_last_pages(self) -> None:
        """Offer its state and its partly filled page, as nothing more will be written to them."""
        sequence = self._sequence
        if not self.offers_pages or sequence.num_committed <= sequence.num_cached:
            return
        if self.snapshots:
            self.snapshots.offer_live_state()
        index, num_tokens = divmod(sequence.num_committed, self._tokens_per_page)
        if not num_tokens or self._reuse != "partial":
            return
        # A probe of another manager may have hashed the chain in pages of another size.
        sequence.chain.advance(self._tokens_per_page)
        tokens = sequence.chain.slice(sequence.num_committed - num_tokens, sequence.num_committed)
        for group in self._store.paged_groups:
            if (page := self.pages[group][index]) and index not in self.torn[group]:
                self._store.offer(group, [page], index, [tokens], sequence)

    def release(self, now: int) -> None:
        if self._copies:
            self._release_sources(now)
        if self.snapshots:
            self.snapshots.release(now)
        for group in self._store.paged_groups:
            release_ranked(self._store, group, self.pages[group], 0, self._sequence, now)

    def _add_pages(self, kept: list[list[Page]], num_pages: int) -> list[list[Page]] | None:
        counts = [0 if group.state else num_pages - self.num_pages for group in self._groups]
        if (fresh := self._store.acquire(kept, counts)) is not None:
            for pages, more in zip(self.pages, fresh, strict=True):
                pages += more
            self.num_pages = num_pages
        return fresh

    def _release_sources(self, now: int) -> None:
        """A snapshot ranks anew when it is used. A partial page is superseded by its copy."""
        for group, source, _ in self._copies:
            if source and self.snapshots:
                index = max(self._sequence.num_cached - 1, 0) // self._tokens_per_page
                release_ranked(self._store, group, [source], index, self._sequence, now)
            elif source:
                self._store.release(group, [source])
        self._copies.clear()

    def _slide(self, group: int, now: int) -> None:
        """Let go of the pages that have fallen behind a window."""
        pages, start = self.pages[group], self.hidden[group].stop
        span = self._sequence.num_committed, self._tokens_per_page
        if (hidden := hidden_pages(self._groups[group], *span)).stop > start:
            behind = pages[start : hidden.stop]
            release_ranked(self._store, group, behind, start, self._sequence, now)
            pages[start : hidden.stop] = [None] * (hidden.stop - start)
            self.hidden[group] = hidden
            self.changed(start)

    def _offer_whole_pages(self, start: int, end: int) -> None:
        chain = self._sequence.chain
        chain.advance(self._tokens_per_page)
        for group in self._store.paged_groups:
            for part in self._sound(group, start, end):
                whole = list(filter(None, self.pages[group][part]))
                self._store.offer(group, whole, part.start, chain.pages[part], self._sequence)

    def _sound(self, group: int, start: int, end: int) -> list[slice]:
        """The parts of `[start, end)` that are neither hidden nor torn."""
        if not (self.hidden[group] or self.torn[group]):
            return [slice(start, end)]
        gaps = [gap for gap in (self.hidden[group], self.torn[group]) if gap]
        # Both begin at the sinks or at the match, so nothing between them is left to offer.
        first, last = min(gap.start for gap in gaps), max(gap.stop for gap in gaps)
        parts = slice(start, min(first, end)), slice(max(start, last), end)
        return [part for part in parts if part.start < part.stop]
