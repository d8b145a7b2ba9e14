"""The sequences that a cache has admitted: their states, index slots and pins."""

from collections.abc import Iterable

from kvferry.cache.config import CacheConfig
from kvferry.cache.holding import Holding
from kvferry.cache.sequence import Sequence, SequenceState, check_sequence
from kvferry.cache.stats import SlotCounts
from kvferry.cache.store import PageStore
from kvferry.cache.table import PageNumbers, PageTable
from kvferry.cache.usage import Usage
from kvferry.memory.arguments import warn


class Roster:
    """Makes every change of a sequence's state. A sequence that is in none of its dicts is WAITING,
    or else belongs to another manager."""

    def __init__(
        self, store: PageStore, table: PageTable, usage: Usage, config: CacheConfig
    ) -> None:
        self.corrupt_pages = 0
        self._store = store
        self._table = table
        self._usage = usage
        self._config = config
        self._pins = store.quotas[0].pins
        self._table_compactions = 0
        self._active: dict[Sequence, Holding] = {}
        self._loading: dict[Sequence, Holding] = {}
        self._suspended: dict[Sequence, Holding] = {}

    @property
    def has_free_slot(self) -> bool:
        return bool(self._table.free_slots)

    @property
    def holds_pages(self) -> bool:
        return bool(self._active or self._loading)

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    @property
    def num_suspended(self) -> int:
        return len(self._suspended)

    def slot_counts(self) -> SlotCounts:
        total = self._config.index_slots
        return SlotCounts(total, total - len(self._table.free_slots))

    def active(self, sequence: Sequence) -> Holding:
        try:
            return self._active[sequence]
        except (KeyError, TypeError):
            check_sequence(sequence)
            raise ValueError(f"{sequence} must be ACTIVE in this manager for this") from None

    def suspended(self, sequence: Sequence) -> Holding:
        check_sequence(sequence)
        if sequence not in self._suspended:
            raise ValueError(f"{sequence} must be SUSPENDED in this manager for this")
        return self._suspended[sequence]

    def page_tables(self, sequences: Iterable[Sequence]) -> list[PageNumbers]:
        sequences = list(sequences)  # first, since a generator may allocate and so move pages
        if self._table_compactions != self._store.num_compactions:
            self._table_compactions = self._store.num_compactions
            for holding in (self._active | self._loading).values():
                holding.changed(0)
        slots = []
        for sequence in sequences:
            holding = self.active(sequence)
            if sequence.index_slot is None:
                raise ValueError(f"{sequence} has released its index slot")
            if holding.stale_from is not None:
                stale = holding.stale_from, holding.num_pages
                self._table.write(sequence.index_slot, holding.pages, *stale)
                holding.stale_from = None
            slots.append(sequence.index_slot)
        return self._table.gather(slots)

    # Pins

    def is_pinned(self, sequence: Sequence) -> bool:
        return sequence in self._pins

    def pin(self, sequence: Sequence) -> None:
        check_sequence(sequence)
        self._pins[sequence] = (self._loading.get(sequence) or self.active(sequence)).page_ends()

    def unpin(self, sequence: Sequence) -> None:
        if self._pins.pop(sequence, None) is None and not self._is_ours_or_waiting(sequence):
            warn(f"unpin does nothing for {sequence!r:.80}, which is not this manager's")

    # States

    def start(
        self, sequence: Sequence, holding: Holding, is_pinned: bool = False, takes_slot: bool = True
    ) -> None:
        """Give an index slot to a sequence that now holds its pages. One must be free."""
        self._suspended.pop(sequence, None)
        sequence.index_slot = self._table.free_slots.pop() if takes_slot else None
        holding.stale_from = 0
        holding.fence = holding.last_copy()
        if is_pinned:
            self._pins[sequence] = holding.page_ends()
        if holding.fence > self._store.mover.reaped:
            sequence.state = SequenceState.LOADING
            self._loading[sequence] = holding
        else:
            self._activate(sequence, holding)

    def start_fork(self, sequence: Sequence, holding: Holding) -> None:
        """As `start`, but it waits for copies, because a fork is ACTIVE at once."""
        self._store.mover.wait(holding.last_copy())
        sequence.index_slot = self._table.free_slots.pop()
        self._activate(sequence, holding)

    def finish_loads(self) -> None:
        for group, page in self._store.mover.reap():
            self.corrupt_pages += 1
            for sequence, holding in list(self._loading.items()):
                if page.holders and page in holding.present()[group]:
                    self.free(sequence)
            self._store.discard(group, page)
        for sequence in list(self._loading):
            # Activating one calls the user's eviction policy, which may have freed another.
            loaded = self._loading.get(sequence)
            if loaded and loaded.fence <= self._store.mover.reaped:
                self._activate(sequence, self._loading.pop(sequence))

    def abandon_loads(self) -> None:
        """Make the LOADING sequences WAITING, so that nobody waits for copies that were dropped."""
        for sequence in list(self._loading):
            self.free(sequence)

    def suspend(self, sequence: Sequence) -> bool:
        holding = self.active(sequence)
        kept = [holding, *self._suspended.values()]
        counts = [sum(each.count(group) for each in kept) for group in range(len(holding.pages))]
        if sequence in self._pins or not self._store.can_keep_below(counts):
            return False
        holding.suspend()
        self._let_go(sequence, self._active.pop(sequence))
        self._suspended[sequence] = holding
        sequence.state = SequenceState.SUSPENDED
        return True

    def release_index_slot(self, sequence: Sequence) -> None:
        check_sequence(sequence)
        if sequence.index_slot is None:
            return
        if sequence not in self._active and sequence not in self._loading:
            raise _foreign(sequence)
        self._table.free_slots.append(sequence.index_slot)
        sequence.index_slot = None

    def free(self, sequence: Sequence) -> None:
        check_sequence(sequence)
        if holding := self._active.pop(sequence, None) or self._loading.pop(sequence, None):
            holding.offer_last_pages()
            self._let_go(sequence, holding)
        elif holding := self._suspended.pop(sequence, None):
            holding.end_suspension()
        elif sequence.state is not SequenceState.WAITING:
            raise _foreign(sequence)
        sequence.state = SequenceState.WAITING
        sequence.num_committed = sequence.capacity = 0

    def stop_offering_pages(self) -> None:
        for holding in (self._active | self._loading | self._suspended).values():
            holding.offers_pages = False

    def _activate(self, sequence: Sequence, holding: Holding) -> None:
        sequence.state = SequenceState.ACTIVE
        self._active[sequence] = holding
        try:
            self._usage.count_prompt(sequence)
            holding.fill_first_pages(self._usage.now)
        except BaseException:  # from a user's eviction policy
            self.free(sequence)
            raise

    def _let_go(self, sequence: Sequence, holding: Holding) -> None:
        self._pins.pop(sequence, None)
        if sequence.index_slot is not None:
            self._table.free_slots.append(sequence.index_slot)
            sequence.index_slot = None
        holding.release(self._usage.now)

    def _is_ours_or_waiting(self, sequence: object) -> bool:
        return isinstance(sequence, Sequence) and (
            sequence.state is SequenceState.WAITING
            or any(sequence in each for each in (self._active, self._loading, self._suspended))
        )


def _foreign(sequence: Sequence) -> ValueError:
    return ValueError(f"{sequence} belongs to another manager, or is a copy")
