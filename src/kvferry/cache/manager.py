"""The cache manager: the verbs that a scheduler uses."""

import time
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
from msgspec.structs import replace

from kvferry.cache.config import CacheConfig, Tier, check_arguments
from kvferry.cache.events import CacheEvent, EventLog
from kvferry.cache.holding import Holding
from kvferry.cache.journal import Journal
from kvferry.cache.match import Match, Matcher
from kvferry.cache.roster import Roster
from kvferry.cache.sequence import Sequence, SequenceState, check_sequence
from kvferry.cache.sizing import longest_sequence, plan_tiers
from kvferry.cache.stats import CacheStats
from kvferry.cache.storage import Storage
from kvferry.cache.store import PageStore
from kvferry.cache.table import PageNumbers, PageTable, page_numbers
from kvferry.cache.usage import Usage
from kvferry.cache.window import count_pages
from kvferry.errors import KVFerryError
from kvferry.memory import Device, KVMemory, LayerGroup, Pool
from kvferry.memory.arguments import as_int, as_size, warn
from kvferry.memory.lifetime import HarmlessLifetime, Lifetime, Unique


class KVCacheManager(Unique):
    """Pages for sequences, with prefix reuse, under one byte quota per tier.

    Without a `device` it keeps the books alone. One thread at a time may call it. On CUDA, call it
    with the model's stream current: its copies are ordered against that stream's work.

    A verb that returns False or None for lack of room holds nothing new. Pages that are not pinned
    may change their numbers in `poll`, `resize` and any verb that allocates, so read page tables
    after a step's last allocation. With a state group, `commit` allocates too.

    After `close`, only the verbs that let go of something or report on the books still work. In a
    forked child the verbs raise, because the memory is the parent's.
    """

    def __init__(
        self,
        groups: Iterable[LayerGroup],
        config: CacheConfig,
        device: Device | str | None = None,
        *,
        on_events: Callable[[list[CacheEvent]], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
        journal: Journal | None = None,
    ) -> None:
        self.groups = tuple(groups)
        check_arguments(self.groups, config, on_events, clock)
        device = None if device is None else Device.parse(device)
        self.config = config
        self.tokens_per_page = config.tokens_per_page
        self._page_bytes = [group.page_bytes(config.tokens_per_page) for group in self.groups]
        self._plans = plan_tiers(config, self.groups, device)
        table = PageTable(self.groups, config.index_slots)
        self._storage = Storage(device, config, self._page_bytes, self._plans) if device else None
        listener = on_events if callable(on_events) else None
        is_logged = listener is not None or journal is not None
        self._log = EventLog(config.tokens_per_page, listener, journal) if is_logged else None
        self._store = PageStore(
            self._plans, self.groups, config.tokens_per_page, self._storage, self._log, clock
        )
        if isinstance(journal, Journal):
            journal.attach(self.groups, self._store.trees)
        self._matcher = Matcher(self.groups, self._store, config)
        self._usage = Usage(config.eviction, self._store.capacity())
        self._roster = Roster(self._store, table, self._usage, config)
        self._lifetime = (Lifetime if device else HarmlessLifetime)("cache manager")
        try:
            for quota in self._store.quotas:
                if quota.tier is not Tier.DISK:
                    quota.fill()
            if self._storage is not None:
                self._storage.belong_to(self.close)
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
        if step_tokens is not None and (step_tokens := as_int(step_tokens, "step_tokens")) < 1:
            warn(f"step_tokens is {step_tokens}, so the answer is for a prompt in a single step")
            step_tokens = None
        plan, quota_bytes = self._plans[0], self._store.quotas[0].size_bytes
        return longest_sequence(self.groups, self.tokens_per_page, plan, quota_bytes, step_tokens)

    def probe(self, sequence: Sequence) -> int:
        """How many of its tokens are cached, in any tier. It holds and changes nothing."""
        self._lifetime.check_process()
        check_sequence(sequence)
        return self._matcher.match(sequence.chain, len(sequence) - 1, 0)[0].num_tokens

    def prepare_context(
        self,
        sequence: Sequence,
        num_tokens: int | None = None,
        step_tokens: int | None = None,
        handoff: bool = False,
        *,
        handoff_tokens: int | None = None,
        max_cached: int | None = None,
    ) -> bool:
        """Admit a waiting sequence: match its prefix, and give it an index slot and pages.

        It gets room for `num_tokens` (all its tokens by default), but for no more than
        `step_tokens` past the match. Its last token is never matched, as a model must run it.
        Nor is any token from `max_cached` on, for an engine that needs the logits of those too.

        With `handoff`, all tokens from `num_cached` to the last but one will be written by a
        transceiver. Windowed groups get no pages for those that the last token cannot see, and the
        sequence is pinned. `handoff_tokens` moves the end: to all tokens, or to a shorter prefix.

        Recurrent state starts as a copy of the snapshot that was matched, or else as zeros.
        """
        self._lifetime.check()
        check_sequence(sequence)
        if sequence.state is not SequenceState.WAITING:
            raise ValueError(f"{sequence} must be WAITING for this")
        length = len(sequence)
        end = length if num_tokens is None else as_int(num_tokens, "num_tokens")
        step_tokens = None if step_tokens is None else as_int(step_tokens, "step_tokens")
        last = length - 1 if handoff_tokens is None else as_int(handoff_tokens, "handoff_tokens")
        if not 0 <= last <= length or (handoff_tokens is not None and not handoff):
            raise ValueError(f"handoff_tokens needs handoff=True, and is from 0 to {length}")
        history = last if handoff else 0
        if end < history or (step_tokens is not None and (step_tokens < 1 or handoff)):
            raise ValueError(
                f"num_tokens must be at least {history}, and step_tokens positive and not given "
                f"for a hand-off: got {num_tokens} and {step_tokens}"
            )
        if (most := last if max_cached is None else as_int(max_cached, "max_cached")) < 0:
            raise ValueError(f"max_cached must be at least 0, not {max_cached}")
        if not self._roster.has_free_slot:
            return False
        matches = self._matcher.match(sequence.chain, min(end, last, most), history)
        # Without room for a snapshot beside its copy, it is better to wait than to compute the
        # whole prompt again, unless no sequence is left to make room.
        if matches[-1].sources and not self._roster.holds_pages:
            matches.append(self._matcher.nothing())
        for match in matches:
            capacity = end if step_tokens is None else min(end, match.num_tokens + step_tokens)
            if holding := self._hold(sequence, match, max(match.num_tokens, history), capacity):
                if holding.snapshots:
                    plan = self._matcher.plan_snapshots(sequence.chain, match.num_tokens, history)
                    holding.snapshots.wanted = plan
                if handoff:
                    holding.await_handoff()
                self._roster.start(sequence, holding, is_pinned=bool(handoff))
                return True
        return False

    def fork(self, parent: Sequence) -> Sequence | None:
        """A sequence with the parent's tokens that shares its committed pages.

        The one page that both will write next is copied, and so is recurrent state.
        """
        origin = self._holding(parent)
        match = origin.match_for_fork()
        if not self._roster.has_free_slot:
            return None
        child = parent.branch()
        holding = self._hold(child, match, parent.num_committed, parent.capacity)
        if holding is None:
            return None
        holding.torn, holding.offers_pages = origin.torn, origin.offers_pages
        self._roster.start_fork(child, holding)
        return child

    def pin_prefix(self, sequence: Sequence, max_tokens: int) -> bool:
        """Internal: hold and pin what is cached of a waiting sequence, for someone else to read.

        It gets no index slot, and is no query in the statistics. False if nothing was held.
        """
        self._lifetime.check()
        for match in self._matcher.match(sequence.chain, max_tokens, 0):
            size = match.num_tokens
            if size and (holding := self._hold(sequence, match, size, size)):
                sequence.chain.counted = True
                self._roster.start(sequence, holding, is_pinned=True, takes_slot=False)
                return True
        return False

    # Running

    def resize_context(self, sequence: Sequence, num_tokens: int) -> bool:
        """Give an active sequence room for `num_tokens` in all."""
        holding = self._holding(sequence)
        num_tokens = as_int(num_tokens, "num_tokens")
        start, end = holding.num_pages, count_pages(num_tokens, self.tokens_per_page)
        if end > start:
            if not holding.grow(end):
                return False
            self._usage.count_growth(sequence, start, end)
            if self._roster.is_pinned(sequence):
                self._roster.pin(sequence)
        sequence.capacity = max(sequence.capacity, num_tokens)
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """Declare that the KV of the first `num_tokens` is written, or queued on the stream.

        Whole pages become reusable at once, and pages behind a window are let go. Recurrent state
        must be that after exactly these tokens, because a snapshot of it may be kept.
        """
        holding = self._holding(sequence)
        num_tokens = as_int(num_tokens, "num_tokens")
        if not sequence.num_committed <= num_tokens <= min(sequence.capacity, len(sequence)):
            raise ValueError(
                f"cannot commit {num_tokens} tokens of {sequence}: it has room for "
                f"{sequence.capacity}"
            )
        holding.commit(num_tokens, self._usage.now)

    def next_snapshot(self, sequence: Sequence) -> int | None:
        """The position at which the sequence's next step should end, if its state is wanted there.

        A step may run past it, and then leaves a snapshot that fewer prompts can use.
        """
        snapshots = self._holding(sequence).snapshots
        return snapshots.wanted[0] if snapshots and snapshots.wanted else None

    def snapshot(self, sequence: Sequence) -> bool:
        """Keep a copy of the state after the committed tokens. False if there is no room.

        Other sequences can reuse it, and until the next commit this one can `rewind` to it. Of
        the snapshots that it takes past its prompt, only the latest stays cached.
        """
        holding = self._holding(sequence)
        return not holding.snapshots or holding.snapshots.hold(holding.offers_pages)

    def rewind(self, sequence: Sequence, num_tokens: int) -> None:
        """Drop the tokens and the room past `num_tokens`: rejected drafts, not yet committed.

        Recurrent state that may have run those tokens goes back only to a `snapshot`.
        """
        holding = self._holding(sequence)
        num_tokens = as_int(num_tokens, "num_tokens")
        if not max(sequence.num_committed, holding.history, 1) <= num_tokens <= len(sequence):
            raise ValueError(f"cannot rewind {sequence} to {num_tokens} tokens")
        if self._roster.is_pinned(sequence):
            raise ValueError("cannot rewind a pinned sequence")
        if num_tokens < len(sequence) and any(num_tokens < each.end for each in sequence.contents):
            raise ValueError(f"cannot rewind {sequence} to {num_tokens} tokens, into its contents")
        if holding.snapshots:
            holding.snapshots.rewind(num_tokens)
        sequence.chain.truncate(num_tokens)
        sequence.capacity = min(sequence.capacity, num_tokens)
        holding.trim(count_pages(sequence.capacity, self.tokens_per_page))

    def pages(self, sequence: Sequence) -> list[PageNumbers]:
        """Per layer group, its page numbers by `token // tokens_per_page`; NO_PAGE if hidden.

        A state group has one page.
        """
        holding = self._holding(sequence)
        numbers = [page_numbers(row) for row in holding.pages]
        if self._roster.is_pinned(sequence):
            holding.note_sealed_pages(numbers)
        return [np.fromiter(row, np.int32, len(row)) for row in numbers]

    def page_tables(self, sequences: Iterable[Sequence]) -> list[PageNumbers]:
        """Per layer group, a row as in `pages` for each sequence, padded with NO_PAGE."""
        self._lifetime.check()
        return self._roster.page_tables(sequences)

    def pin(self, sequence: Sequence) -> None:
        """Keep its pages where they are, for a transfer, until `unpin` or `free_resources`."""
        self._lifetime.check()
        self._roster.pin(sequence)

    def unpin(self, sequence: Sequence) -> None:
        self._lifetime.check_process()
        self._roster.unpin(sequence)

    # Leaving

    def release_index_slot(self, sequence: Sequence) -> None:
        """Give up its row of the page table and keep its pages. Idempotent."""
        self._lifetime.check_process()
        self._roster.release_index_slot(sequence)

    def free_resources(self, sequence: Sequence) -> None:
        """Give up all that it holds, in any state. Committed pages stay cached. Idempotent."""
        self._lifetime.check_process()
        self._roster.free(sequence)

    def suspend(self, sequence: Sequence) -> bool:
        """Free an active sequence's index slot, and let its pages move to lower tiers.

        They move only as others need the room, and are the last to leave the cache. False if it is
        pinned, or the lower tiers could not keep it beside the other suspended sequences.
        """
        self._lifetime.check()
        return self._roster.suspend(sequence)

    def resume(self, sequence: Sequence, num_tokens: int = 0) -> bool:
        """Bring a suspended sequence back, with the room that it had or for `num_tokens`.

        False if there is no room yet; or if a page was lost after all, to a shrink or a full disk,
        and then the sequence is WAITING, to be admitted anew.
        """
        self._lifetime.check()
        holding = self._roster.suspended(sequence)
        capacity = max(sequence.capacity, as_int(num_tokens, "num_tokens"))
        if holding.has_lost_pages():
            self._roster.free(sequence)
            return False
        num_pages = count_pages(capacity, self.tokens_per_page)
        if not self._roster.has_free_slot or not holding.resume(num_pages):
            return False
        sequence.capacity = capacity
        self._roster.start(sequence, holding)
        return True

    # The whole cache

    @property
    def busy(self) -> bool:
        """Whether copies between tiers are under way, so that `poll` will soon have work."""
        return self._store.mover.busy or self._roster.is_loading

    def poll(self, timeout_s: float = 0.0) -> None:
        """Finish loads and shrinks, expire priorities, and deliver events. Call it once a step.

        A scheduler with nothing else to do can wait up to `timeout_s` for the copies under way.
        """
        self._lifetime.check_process()
        if self.busy:
            self._store.mover.drain(timeout_s)
            self._roster.finish_loads()
        if self._storage is None or not self._lifetime.is_closed:
            for quota in self._store.quotas:
                quota.settle()
        if self._store.raises.records:
            self._store.expire_priorities()
        if self._log:
            self._log.deliver()

    def resize(self, size_bytes: int, tier: Tier = Tier.DEVICE, *, step_bytes: int = 0) -> bool:
        """Change a tier's quota. Growth is all or nothing.

        With `step_bytes` it adds at most that much memory, and returns False if more is to come.

        A shrink evicts cached pages and moves the rest off the pools' tails. What held and pinned
        pages stand in the way of, `poll` returns later; meanwhile the new quota already binds.
        """
        self._lifetime.check()
        size_bytes = as_size(size_bytes, "size_bytes")
        step_bytes = 0 if step_bytes is None else as_size(step_bytes, "step_bytes")
        level = next((at for at, plan in enumerate(self._plans) if plan.tier == tier), None)
        if level is None:
            raise KVFerryError(f"this cache has no {tier} tier: give it a size when it starts")
        self._plans[level].check(size_bytes, self._page_bytes)
        is_done = self._store.quotas[level].resize(size_bytes, step_bytes)
        self._usage.capacity = self._store.capacity()
        return is_done

    def clear(self) -> None:
        """Forget every prefix. Sequences under way go on, and leave nothing behind for reuse."""
        self._lifetime.check_process()
        self._store.clear()
        self._roster.stop_offering_pages()

    def stats(self) -> CacheStats:
        tiers = self._store.tier_stats()
        return CacheStats(
            pages=tiers[Tier.DEVICE].pages,
            index_slots=self._roster.slot_counts(),
            tiers=tiers,
            queried_tokens=self._usage.queried_tokens,
            hit_tokens=self._usage.hit_tokens,
            suspended_sequences=self._roster.num_suspended,
            corrupt_pages=self._roster.corrupt_pages,
        )

    def close(self) -> None:
        """Return the memory and the files. Idempotent, and in a forked child it does nothing."""
        if self._lifetime.is_inherited:
            return
        self._lifetime.is_closed = True
        self._store.close()
        self._roster.abandon_loads()
        if self._storage is not None:
            self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if lifetime := getattr(self, "_lifetime", None):  # the constructor may have raised
            lifetime.warn_if_open()

    def _holding(self, sequence: Sequence) -> Holding:
        self._lifetime.check()
        return self._roster.active(sequence)

    def _hold(
        self, sequence: Sequence, match: Match, history: int, capacity: int
    ) -> Holding | None:
        holding = Holding(sequence, self._store, self.groups, self.config, history)
        levels = match.count_by_level(self.tokens_per_page) if len(self._plans) > 1 else {}
        if not holding.take(match, capacity):
            return None
        sequence.num_loaded = {self._plans[at].tier: count for at, count in levels.items() if at}
        sequence.num_cached = sequence.num_committed = match.num_tokens
        sequence.capacity = capacity
        return holding
