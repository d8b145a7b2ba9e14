"""The sequences that a cache has admitted: their states, index slots and pins."""

from collections.abc import Iterable

from kvferry.cache.config import Tier
from kvferry.cache.page_cache import PageCache
from kvferry.cache.sequence import Sequence, SequenceState, check_sequence
from kvferry.cache.sequence_pages import SequencePages
from kvferry.cache.stats import CacheStats
from kvferry.cache.table import PageNumbers, PageTable
from kvferry.memory.arguments import warn


class SequenceRegistry:
    """Makes every change of a sequence's `state` and `index_slot`.

    There is one dict per state. A sequence that is in none of them is WAITING, or else belongs to
    another manager.
    """

    def __init__(self, cache: PageCache, table: PageTable) -> None:
        self._cache = cache
        self._mover = cache.mover
        self._quota = cache.device_quota
        self._table = table
        self._usage = cache.usage
        self._corrupt_pages = 0
        self._compactions_seen = 0
        self._active: dict[Sequence, SequencePages] = {}
        self._loading: dict[Sequence, SequencePages] = {}
        self._suspended: dict[Sequence, SequencePages] = {}

    @property
    def has_free_slot(self) -> bool:
        return self._table.has_free_slot

    @property
    def holds_pages(self) -> bool:
        return bool(self._active or self._loading)

    @property
    def busy(self) -> bool:
        return self._mover.busy or bool(self._loading)

    def active(self, sequence: Sequence) -> SequencePages:
        """The pages of an ACTIVE sequence. Raises for any other."""
        try:
            return self._active[sequence]
        except (KeyError, TypeError):
            check_sequence(sequence)
            raise ValueError(f"{sequence} must be ACTIVE in this manager") from None

    def stats(self) -> CacheStats:
        tiers = self._cache.tier_stats()
        return CacheStats(
            pages=tiers[Tier.DEVICE].pages,
            index_slots=self._table.slot_counts(),
            tiers=tiers,
            queried_tokens=self._usage.queried_tokens,
            hit_tokens=self._usage.hit_tokens,
            suspended_sequences=len(self._suspended),
            corrupt_pages=self._corrupt_pages,
        )

    # Active sequences

    def reserve(self, sequence: Sequence, num_tokens: int) -> bool:
        pages = self.active(sequence)
        start = pages.num_pages
        if not pages.reserve(num_tokens):
            return False
        if pages.num_pages > start:
            self._usage.count_growth(sequence, start, pages.num_pages)
            if self._quota.is_pinned(sequence):
                self._quota.pin(sequence, pages.page_ends())
        return True

    def rewind(self, sequence: Sequence, num_tokens: int) -> None:
        pages = self.active(sequence)
        if self._quota.is_pinned(sequence):
            raise ValueError("cannot rewind a pinned sequence")
        pages.rewind(num_tokens)

    def page_numbers(self, sequence: Sequence) -> list[PageNumbers]:
        return self.active(sequence).numbers(for_transfer=self._quota.is_pinned(sequence))

    def page_tables(self, sequences: Iterable[Sequence]) -> list[PageNumbers]:
        sequences = list(sequences)  # first, since a generator may allocate and so move pages
        if self._compactions_seen != self._mover.num_compactions:
            self._compactions_seen = self._mover.num_compactions
            for pages in (self._active | self._loading).values():
                pages.mark_stale(0)
        slots = []
        for sequence in sequences:
            pages = self.active(sequence)
            if sequence.index_slot is None:
                raise ValueError(f"{sequence} has released its index slot")
            if pages.stale_from is not None:
                pages.update_table(self._table, sequence.index_slot)
            slots.append(sequence.index_slot)
        return self._table.gather(slots)

    def pin(self, sequence: Sequence) -> None:
        check_sequence(sequence)
        pages = self._loading.get(sequence) or self.active(sequence)
        self._quota.pin(sequence, pages.page_ends())

    def unpin(self, sequence: Sequence) -> None:
        if not self._quota.unpin(sequence) and not self._is_ours_or_waiting(sequence):
            warn(f"unpin does nothing for {sequence!r:.80}, which is not this manager's")

    # Changes of state

    def start(
        self,
        sequence: Sequence,
        pages: SequencePages,
        is_pinned: bool = False,
        takes_slot: bool = True,
    ) -> None:
        """Make a sequence that holds its pages ACTIVE or LOADING. A slot must be free for it."""
        sequence.index_slot = self._table.take_slot() if takes_slot else None
        if is_pinned:
            self._quota.pin(sequence, pages.page_ends())
        if pages.is_loaded:
            self._activate(sequence, pages)
        else:
            sequence.state = SequenceState.LOADING
            self._loading[sequence] = pages

    def start_fork(self, sequence: Sequence, pages: SequencePages) -> None:
        """Like `start`, but block until tier copies end, because a fork is ACTIVE at once."""
        pages.wait_until_loaded()
        sequence.index_slot = self._table.take_slot()
        self._activate(sequence, pages)

    def finish_loads(self, timeout_s: float) -> None:
        """Activate the sequences whose copies have ended, and free any that got a corrupt page."""
        self._mover.drain(timeout_s)
        for group, page in self._mover.reap():
            self._corrupt_pages += 1
            for sequence, pages in list(self._loading.items()):
                if page.holders and page in pages.all_pages()[group]:
                    self.free(sequence)
            self._cache.discard(group, page)
        for sequence in list(self._loading):
            # Activating a sequence calls the user's eviction policy, which may free another.
            loading = self._loading.get(sequence)
            if loading and loading.is_loaded:
                self._activate(sequence, self._loading.pop(sequence))

    def abandon_loads(self) -> None:
        """Make the LOADING sequences WAITING, so that nobody waits for copies that were dropped."""
        for sequence in list(self._loading):
            self.free(sequence)

    def suspend(self, sequence: Sequence) -> bool:
        pages = self.active(sequence)
        kept = [pages, *self._suspended.values()]
        groups = range(len(self._cache.groups))
        counts = [sum(each.count(group) for each in kept) for group in groups]
        if self._quota.is_pinned(sequence) or not self._cache.fits_in_lower_tiers(counts):
            return False
        pages.suspend()
        self._release(sequence, self._active.pop(sequence))
        self._suspended[sequence] = pages
        sequence.state = SequenceState.SUSPENDED
        return True

    def resume(self, sequence: Sequence, num_tokens: int) -> bool:
        check_sequence(sequence)
        if (pages := self._suspended.get(sequence)) is None:
            raise ValueError(f"{sequence} must be SUSPENDED in this manager to be resumed")
        if pages.has_lost_pages():
            self.free(sequence)
            return False
        if not self.has_free_slot or not pages.resume(num_tokens):
            return False
        self.start(sequence, self._suspended.pop(sequence))
        return True

    def release_index_slot(self, sequence: Sequence) -> None:
        check_sequence(sequence)
        if sequence.index_slot is None:
            return
        if sequence not in self._active and sequence not in self._loading:
            raise _foreign(sequence)
        self._table.free_slot(sequence.index_slot)
        sequence.index_slot = None

    def free(self, sequence: Sequence) -> None:
        check_sequence(sequence)
        if pages := self._active.pop(sequence, None) or self._loading.pop(sequence, None):
            pages.cache_last_pages()
            self._release(sequence, pages)
        elif pages := self._suspended.pop(sequence, None):
            pages.end_suspension()
        elif sequence.state is not SequenceState.WAITING:
            raise _foreign(sequence)
        sequence.state = SequenceState.WAITING
        sequence.num_committed = sequence.capacity = 0

    def stop_caching(self) -> None:
        """Keep every sequence that is admitted now from making any more pages reusable."""
        for pages in (self._active | self._loading | self._suspended).values():
            pages.stop_caching()

    def _activate(self, sequence: Sequence, pages: SequencePages) -> None:
        sequence.state = SequenceState.ACTIVE
        self._active[sequence] = pages
        try:
            self._usage.count_prompt(sequence, self._cache.capacity)
            pages.fill_first_pages()
        except BaseException:  # from a user's eviction policy
            self.free(sequence)
            raise

    def _release(self, sequence: Sequence, pages: SequencePages) -> None:
        self._quota.unpin(sequence)
        if sequence.index_slot is not None:
            self._table.free_slot(sequence.index_slot)
            sequence.index_slot = None
        pages.release()

    def _is_ours_or_waiting(self, sequence: object) -> bool:
        return isinstance(sequence, Sequence) and (
            sequence.state is SequenceState.WAITING
            or any(sequence in each for each in (self._active, self._loading, self._suspended))
        )


def _foreign(sequence: Sequence) -> ValueError:
    return ValueError(f"{sequence} belongs to another manager, or is a copy")
