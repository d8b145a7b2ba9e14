"""The cache manager: the verbs that a scheduler uses."""

from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
from msgspec.structs import replace

from kvferry.cache.config import CacheConfig, Tier
from kvferry.cache.events import CacheEvent, EventLog
from kvferry.cache.holding import Holding
from kvferry.cache.match import Match, Matcher
from kvferry.cache.policy import POLICIES
from kvferry.cache.sequence import Sequence, SequenceState
from kvferry.cache.sizing import longest_sequence, plan_tiers
from kvferry.cache.stats import CacheStats, SlotCounts
from kvferry.cache.storage import Storage
from kvferry.cache.store import PageStore
from kvferry.cache.table import PageNumbers, PageTable, page_numbers
from kvferry.cache.window import count_pages, torn_pages
from kvferry.errors import KVFerryError
from kvferry.memory import Device, KVMemory, LayerGroup, OutOfMemoryError, Pool


class KVCacheManager:
    """Pages for sequences, with prefix reuse, under one byte quota per tier.

    Without a `device` it keeps the books alone. One thread at a time may call it. On CUDA, call it
    with the model's stream current: its copies are ordered against that stream's work.

    A verb that returns False or None for lack of room holds nothing new. Pages that are not pinned
    may change their numbers in `poll`, `resize` and any verb that allocates, so read page tables
    after a step's last allocation.
    """

    def __init__(
        self,
        groups: Iterable[LayerGroup],
        config: CacheConfig,
        device: Device | str | None = None,
        *,
        on_events: Callable[[list[CacheEvent]], None] | None = None,
    ) -> None:
        self.groups = tuple(groups)
        if not self.groups:
            raise ValueError("a cache needs at least one layer group")
        device = None if device is None else Device.parse(device)
        self.config = config
        self.tokens_per_page = config.tokens_per_page
        self._page_bytes = [group.token_bytes * config.tokens_per_page for group in self.groups]
        self._plans = plan_tiers(config, self._page_bytes, device)
        self._storage = Storage(device, config, self._page_bytes, self._plans) if device else None
        self._on_events = on_events
        self._log = EventLog(config.tokens_per_page) if on_events else None
        self._store = PageStore(self._plans, self._page_bytes, self._storage, self._log)
        self._device = self._store.quotas[0]
        self._matcher = Matcher(self.groups, self._store, config)
        self._table = PageTable(len(self.groups), config.index_slots)
        self._table_compactions = 0
        eviction = config.eviction
        self._policy = POLICIES[eviction]() if isinstance(eviction, str) else eviction
        self._holdings: dict[Sequence, Holding] = {}
        self._loading: dict[Sequence, Holding] = {}
        self._suspended: dict[Sequence, Holding] = {}
        self._now = 0
        self._capacity = self._store.capacity()
        self._queried_tokens = self._hit_tokens = self._corrupt_pages = 0
        try:
            for quota in self._store.quotas:
                if quota.tier is not Tier.DISK:
                    quota.fill()
            if self._storage is not None:
                self._storage.warm_up()
        except BaseException:
            self.close()
            raise

    @property
    def pools(self) -> list[Pool]:
        """The device's pools, one per layer group. Their addresses never change."""
        if self._storage is None:
            raise ValueError("this manager only keeps the books: give it a device to have memory")
        return self._storage.device_pools

    @property
    def memory(self) -> KVMemory:
        """Where the pages lie, for a model runner or a transceiver."""
        memory = KVMemory.from_pools(self.groups, self.pools, self.tokens_per_page)
        return replace(memory, sealed_pages=self._store.sealed.find)

    # Admission

    def can_hold(self, num_tokens: int, step_tokens: int | None = None) -> bool:
        """Whether a sequence could reach that length if it had the device's quota to itself.

        One that is committed every `step_tokens` needs less, as its windows let pages go.
        """
        return num_tokens <= self.max_tokens(step_tokens)

    def max_tokens(self, step_tokens: int | None = None) -> int:
        """The greatest length for which `can_hold` is true."""
        plan, quota_bytes = self._plans[0], self._device.size_bytes
        return longest_sequence(self.groups, self.tokens_per_page, plan, quota_bytes, step_tokens)

    def probe(self, sequence: Sequence) -> int:
        """How many of its tokens are cached, in any tier. It holds and changes nothing."""
        return self._matcher.match(sequence.chain, len(sequence) - 1, 0)[0].num_tokens

    def prepare_context(
        self,
        sequence: Sequence,
        num_tokens: int | None = None,
        step_tokens: int | None = None,
        handoff: bool = False,
    ) -> bool:
        """Admit a waiting sequence: match its prefix, and give it an index slot and pages.

        It gets room for `num_tokens` (all its tokens by default), but for no more than
        `step_tokens` past the match. Its last token is never matched, as a model must run it.

        With `handoff`, all tokens from `num_cached` to the last but one will be written by a
        transceiver. Windowed groups get no pages for those that the last token cannot see, and the
        sequence is pinned.
        """
        self._expect(sequence, SequenceState.WAITING)
        length = len(sequence)
        end = length if num_tokens is None else num_tokens
        history = length - 1 if handoff else 0
        if end < history or (step_tokens is not None and (step_tokens < 1 or handoff)):
            raise ValueError(
                f"num_tokens must be at least {history}, and step_tokens positive and not given "
                f"for a hand-off: got {num_tokens} and {step_tokens}"
            )
        if not self._table.free_slots:
            return False
        for match in self._matcher.match(sequence.chain, min(end, length - 1), history):
            capacity = end if step_tokens is None else min(end, match.num_tokens + step_tokens)
            if holding := self._hold(sequence, match, max(match.num_tokens, history), capacity):
                holding.offers_pages = self.config.reuse != "off"
                self._start(sequence, holding)
                if handoff:
                    span = (match.num_tokens, history, self.tokens_per_page)
                    holding.torn = [torn_pages(group, *span) for group in self.groups]
                    self.pin(sequence)
                return True
        return False

    def fork(self, parent: Sequence) -> Sequence | None:
        """A sequence with the parent's tokens that shares its committed pages.

        The one page that both will write next is copied.
        """
        origin = self._holding(parent)
        index, filled = divmod(parent.num_committed, self.tokens_per_page)
        if parent.num_committed < origin.history:
            raise ValueError("commit a hand-off's tokens before forking the sequence")
        if not self._table.free_slots:
            return None
        child = Sequence(
            [0], salt=parent.salt, adapter=parent.adapter, priorities=parent.priorities
        )
        child.chain.copy_from(parent.chain)
        partial = {g: page for g, row in enumerate(origin.pages) if filled and (page := row[index])}
        match = Match(parent.num_committed, [row[:index] for row in origin.pages], partial)
        holding = self._hold(child, match, parent.num_committed, parent.capacity)
        if holding is None:
            return None
        holding.torn, holding.offers_pages = origin.torn, origin.offers_pages
        self._store.mover.wait(holding.last_copy())
        child.index_slot = self._table.free_slots.pop()
        self._activate(child, holding)
        return child

    # Running

    def resize_context(self, sequence: Sequence, num_tokens: int) -> bool:
        """Give an active sequence room for `num_tokens` in all."""
        holding = self._holding(sequence)
        start, end = holding.num_pages, count_pages(num_tokens, self.tokens_per_page)
        if end > start:
            if not holding.grow(end):
                return False
            # The prompt's own pages were counted at admission.
            self._now += max(0, end - max(start, len(sequence.chain.grace)))
            if sequence in self._device.pins:
                self.pin(sequence)
        sequence.capacity = max(sequence.capacity, num_tokens)
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """Declare that the KV of the first `num_tokens` is written, or queued on the stream.

        Whole pages become reusable at once, and pages behind a window are let go.
        """
        holding = self._holding(sequence)
        if not sequence.num_committed <= num_tokens <= min(sequence.capacity, len(sequence)):
            raise ValueError(
                f"cannot commit {num_tokens} tokens of {sequence}: it has room for "
                f"{sequence.capacity}"
            )
        size = self.tokens_per_page
        start, end = sequence.num_committed // size, num_tokens // size
        sequence.num_committed = num_tokens
        if end > start:
            holding.offer_whole_pages(start, end)
        holding.slide(num_tokens, self._now)

    def rewind(self, sequence: Sequence, num_tokens: int) -> None:
        """Drop the tokens and the room past `num_tokens`: rejected drafts, not yet committed."""
        holding = self._holding(sequence)
        if not max(sequence.num_committed, holding.history, 1) <= num_tokens <= len(sequence):
            raise ValueError(f"cannot rewind {sequence} to {num_tokens} tokens")
        if sequence in self._device.pins:
            raise ValueError("cannot rewind a pinned sequence")
        sequence.chain.truncate(num_tokens, self.tokens_per_page)
        sequence.capacity = min(sequence.capacity, num_tokens)
        holding.trim(count_pages(sequence.capacity, self.tokens_per_page))

    def pages(self, sequence: Sequence) -> list[PageNumbers]:
        """Per layer group, its page numbers by `token // tokens_per_page`; NO_PAGE if hidden."""
        holding = self._holding(sequence)
        if sequence in self._device.pins:
            holding.note_sealed_pages()
        return [np.array(page_numbers(row), np.int32) for row in holding.pages]

    def page_tables(self, sequences: Iterable[Sequence]) -> list[PageNumbers]:
        """Per layer group, a row as in `pages` for each sequence, padded with NO_PAGE."""
        if self._table_compactions != self._store.num_compactions:
            self._table_compactions = self._store.num_compactions
            for holding in (self._holdings | self._loading).values():
                holding.changed(0)
        slots = []
        for sequence in sequences:
            holding = self._holding(sequence)
            if sequence.index_slot is None:
                raise ValueError(f"{sequence} has released its index slot")
            if holding.stale_from is not None:
                self._table.write(sequence.index_slot, holding.pages, holding.stale_from)
                holding.stale_from = None
            slots.append(sequence.index_slot)
        return self._table.gather(slots)

    def pin(self, sequence: Sequence) -> None:
        """Keep its pages where they are, for a transfer, until `unpin` or `free_resources`."""
        holding = self._loading.get(sequence) or self._holding(sequence)
        ends = [max(page_numbers(pages), default=-1) + 1 for pages in holding.pages]
        self._device.pins[sequence] = ends

    def unpin(self, sequence: Sequence) -> None:
        self._device.pins.pop(sequence, None)

    # Leaving

    def release_index_slot(self, sequence: Sequence) -> None:
        """Give up its row of the page table and keep its pages. Idempotent."""
        if sequence.index_slot is None:
            return
        if sequence not in self._holdings and sequence not in self._loading:
            raise ValueError(f"{sequence} belongs to another manager")
        self._table.free_slots.append(sequence.index_slot)
        sequence.index_slot = None

    def free_resources(self, sequence: Sequence) -> None:
        """Give up all that it holds, in any state. Committed pages stay cached. Idempotent."""
        if holding := self._suspended.pop(sequence, None):
            holding.end_suspension()
        elif holding := self._holdings.get(sequence) or self._loading.get(sequence):
            if self.config.reuse == "partial":
                holding.offer_last_page()
            self._let_go(sequence, holding)
        elif sequence.state is not SequenceState.WAITING:
            raise ValueError(f"{sequence} belongs to another manager")
        sequence.state = SequenceState.WAITING
        sequence.num_committed = sequence.capacity = 0

    def suspend(self, sequence: Sequence) -> bool:
        """Free an active sequence's index slot, and let its pages move to lower tiers.

        They move only as others need the room, and are the last to leave the cache. False if it is
        pinned, or the lower tiers could not keep it beside the other suspended sequences.
        """
        holding = self._holding(sequence)
        kept = [holding, *self._suspended.values()]
        counts = [sum(each.count(group) for each in kept) for group in range(len(self.groups))]
        if sequence in self._device.pins or not self._store.can_keep_below(counts):
            return False
        holding.suspend()
        self._let_go(sequence, holding)
        self._suspended[sequence] = holding
        sequence.state = SequenceState.SUSPENDED
        return True

    def resume(self, sequence: Sequence, num_tokens: int = 0) -> bool:
        """Bring a suspended sequence back, with the room that it had or for `num_tokens`.

        False if there is no room yet; or if a page was lost after all, to a shrink or a full disk,
        and then the sequence is WAITING, to be admitted anew.
        """
        self._expect(sequence, SequenceState.SUSPENDED)
        holding = self._suspended[sequence]
        if holding.has_lost_pages():
            self.free_resources(sequence)
            return False
        capacity = max(sequence.capacity, num_tokens)
        num_pages = count_pages(capacity, self.tokens_per_page)
        if not self._table.free_slots or not holding.resume(num_pages):
            return False
        sequence.capacity = capacity
        self._start(sequence, self._suspended.pop(sequence))
        return True

    # The whole cache

    @property
    def busy(self) -> bool:
        """Whether copies between tiers are under way, so that `poll` will soon have work."""
        return self._store.mover.busy

    def poll(self, timeout_s: float = 0.0) -> None:
        """Finish loads, go on with a shrink, and deliver events. Call it once a step.

        A scheduler with nothing else to do can wait up to `timeout_s` for the copies under way.
        """
        if self._store.mover.busy:
            self._store.mover.drain(timeout_s)
            self._finish_loads()
        for quota in self._store.quotas:
            quota.settle()
        if self._on_events and self._log and self._log.events:
            events, self._log.events = self._log.events, []
            self._on_events(events)

    def resize(self, size_bytes: int, tier: Tier = Tier.DEVICE, *, step_bytes: int = 0) -> bool:
        """Change a tier's quota. Growth is all or nothing.

        With `step_bytes` it adds at most that much memory, and returns False if more is to come.

        A shrink evicts cached pages and moves the rest off the pools' tails. What held and pinned
        pages stand in the way of, `poll` returns later; meanwhile the new quota already binds.
        """
        level = next((at for at, plan in enumerate(self._plans) if plan.tier == tier), None)
        if level is None:
            raise KVFerryError(f"this cache has no {tier} tier: give it a size when it starts")
        self._plans[level].check(size_bytes, self._page_bytes)
        quota = self._store.quotas[level]
        old_bytes, quota.size_bytes = quota.size_bytes, size_bytes
        try:
            if size_bytes > old_bytes and tier != Tier.DISK:
                quota.size_bytes = min(size_bytes, old_bytes + (step_bytes or size_bytes))
                quota.fill()
        except OutOfMemoryError:
            quota.size_bytes = old_bytes
            raise
        finally:
            quota.settle()
        self._capacity = self._store.capacity()
        return quota.size_bytes == size_bytes

    def clear(self) -> None:
        """Forget every prefix. Sequences under way go on, and leave nothing behind for reuse."""
        self._store.clear()
        for holding in (self._holdings | self._loading | self._suspended).values():
            holding.offers_pages = False

    def stats(self) -> CacheStats:
        tiers = self._store.tier_stats()
        num_slots = self.config.index_slots
        return CacheStats(
            pages=tiers[Tier.DEVICE].pages,
            index_slots=SlotCounts(num_slots, num_slots - len(self._table.free_slots)),
            tiers=tiers,
            queried_tokens=self._queried_tokens,
            hit_tokens=self._hit_tokens,
            suspended_sequences=len(self._suspended),
            corrupt_pages=self._corrupt_pages,
        )

    def close(self) -> None:
        """Return the memory and the files. Idempotent."""
        self._store.mover.close()
        self._store.sealed.clear()
        if self._storage is not None:
            self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _expect(self, sequence: Sequence, state: SequenceState) -> None:
        if sequence.state is not state:
            raise ValueError(f"{sequence} must be {state.name} for this")

    def _holding(self, sequence: Sequence) -> Holding:
        try:
            return self._holdings[sequence]
        except KeyError:
            raise ValueError(f"{sequence} must be ACTIVE in this manager for this") from None

    def _hold(
        self, sequence: Sequence, match: Match, history: int, capacity: int
    ) -> Holding | None:
        holding = Holding(sequence, self._store, self.groups, self.tokens_per_page, history)
        if not holding.take(match, capacity):
            return None
        sequence.num_cached = sequence.num_committed = match.num_tokens
        sequence.capacity = capacity
        return holding

    def _start(self, sequence: Sequence, holding: Holding) -> None:
        sequence.index_slot = self._table.free_slots.pop()
        holding.stale_from = 0
        holding.fence = holding.last_copy()
        if holding.fence > self._store.mover.reaped:
            sequence.state = SequenceState.LOADING
            self._loading[sequence] = holding
        else:
            self._activate(sequence, holding)

    def _activate(self, sequence: Sequence, holding: Holding) -> None:
        sequence.state = SequenceState.ACTIVE
        self._holdings[sequence] = holding
        chain = sequence.chain
        if not chain.counted:
            chain.counted = True
            self._queried_tokens += len(sequence)
            self._hit_tokens += sequence.num_cached
            chain.grace = self._policy.grace(chain.hashes[1:], self._now, self._capacity)
            self._now += len(chain.pages)

    def _finish_loads(self) -> None:
        for group, page in self._store.mover.reap():
            self._corrupt_pages += 1
            for sequence, holding in list(self._loading.items()):
                if page.holders and page in holding.pages[group]:
                    self.free_resources(sequence)
            self._store.discard(group, page)
        for sequence, holding in list(self._loading.items()):
            if holding.fence <= self._store.mover.reaped:
                self._activate(sequence, self._loading.pop(sequence))

    def _let_go(self, sequence: Sequence, holding: Holding) -> None:
        self.unpin(sequence)
        self.release_index_slot(sequence)
        del (self._holdings if sequence.state is SequenceState.ACTIVE else self._loading)[sequence]
        for group in range(len(self.groups)):
            holding.release(group, 0, holding.num_pages, self._now)
