"""`KVCacheManager`, the cache's public face. It checks each call and passes it down."""

import time
from collections.abc import Callable, Iterable
from typing import Self

from msgspec.structs import replace

from kvferry.cache.admission import Admission, read_limits
from kvferry.cache.config import CacheConfig, Tier, check_manager_arguments
from kvferry.cache.events import CacheEvent, EventLog
from kvferry.cache.journal import Journal
from kvferry.cache.page_cache import PageCache
from kvferry.cache.registry import SequenceRegistry
from kvferry.cache.sequence import Sequence
from kvferry.cache.sequence_pages import SequencePages
from kvferry.cache.sizing import plan_tiers
from kvferry.cache.stats import CacheStats
from kvferry.cache.storage import Storage
from kvferry.cache.table import PageNumbers, PageTable
from kvferry.memory import Device, KVMemory, LayerGroup, Pool
from kvferry.memory.arguments import as_int, as_size, warn
from kvferry.memory.lifetime import HarmlessLifetime, Lifetime, Unique


class KVCacheManager(Unique):
    """Gives sequences pages for their KV, and reuses prefixes, under one byte quota per tier.

    `groups` describes the model's layers, and `device` is where their KV lies, such as `"cuda:0"`.
    Without a device, the manager does the bookkeeping and allocates no KV memory. `poll` passes
    cache events to `on_events`. `clock` gives the seconds by which priorities expire. `journal` is
    for kvferry's own server. Raises `OutOfMemoryError` if the quotas cannot be allocated.

    One thread at a time may call the manager. On CUDA, call it with the model's stream current,
    because its copies are ordered against that stream's work.

    A method that returns False or None for lack of room holds nothing new. A method raises
    `ValueError` if its sequence is in the wrong state or belongs to another manager. Pages that are
    not pinned may change their numbers in `poll`, `resize` and any method that allocates, so read
    page tables after a step's last allocation. With a state group, `commit` allocates too.

    Use the manager in a `with` statement, or call `close`. In a forked child its methods raise,
    because the memory is the parent's.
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
        """The layer groups. Every list with an entry per group is in this order."""
        check_manager_arguments(self.groups, config, on_events, clock)
        device = None if device is None else Device.parse(device)
        self.config = config
        """The settings that the manager started with. `stats` has the current quotas."""
        self.tokens_per_page = config.tokens_per_page
        """The same as `config.tokens_per_page`."""
        plans = plan_tiers(config, self.groups, device)
        table = PageTable(self.groups, config.index_slots)
        self._storage = Storage(device, config, self.groups, plans) if device else None
        listener = on_events if callable(on_events) else None
        is_logged = listener is not None or journal is not None
        self._log = EventLog(config.tokens_per_page, listener, journal) if is_logged else None
        self._cache = PageCache(plans, self.groups, config, self._storage, self._log, clock)
        if isinstance(journal, Journal):
            self._cache.attach_journal(journal)
        self._registry = SequenceRegistry(self._cache, table)
        self._admission = Admission(self._cache, self._registry, config.reuse)
        self._lifetime = (Lifetime if device else HarmlessLifetime)("cache manager")
        try:
            self._cache.map_memory()
            if self._storage is not None:
                self._storage.belong_to(self.close)
                self._storage.warm_up()
        except BaseException:
            self.close()
            raise

    @property
    def pools(self) -> list[Pool]:
        """The device's pools, one per layer group. Raises `ValueError` without a device."""
        if self._storage is None:
            raise ValueError("this manager has no KV memory, because it was given no device")
        return self._storage.device_pools

    @property
    def memory(self) -> KVMemory:
        """The layout and addresses of the device's pages, for a model runner or a transceiver.

        The result stays valid through resizes. Raises `ValueError` without a device.
        """
        memory = KVMemory.from_pools(self.groups, self.pools, self.tokens_per_page)
        return replace(memory, sealed_pages=self._cache.sealed.find)

    # Admission

    def can_hold(self, num_tokens: int, step_tokens: int | None = None) -> bool:
        """Whether a sequence could reach `num_tokens` if it had the device's quota to itself.

        Give `step_tokens` if the sequence is committed at least that often. It then needs fewer
        pages, because each commit releases those behind a sliding window.
        """
        return num_tokens <= self.max_tokens(step_tokens)

    def max_tokens(self, step_tokens: int | None = None) -> int:
        """The greatest length for which `can_hold` is true."""
        if step_tokens is not None and (step_tokens := as_int(step_tokens, "step_tokens")) < 1:
            warn(f"step_tokens is {step_tokens}, so the answer is for a prompt in a single step")
            step_tokens = None
        return self._cache.max_tokens(step_tokens)

    def probe(self, sequence: Sequence) -> int:
        """Return how many leading tokens of the sequence are cached, in any tier.

        The last token never counts. A probe holds no page and does not delay any eviction.
        """
        self._lifetime.check_process()
        return self._admission.probe(sequence)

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
        """Admit a WAITING sequence: match its prefix, and give it an index slot and pages.

        Returns False if there is no room or no free slot. Otherwise `sequence.num_cached` is the
        length of the match, and the sequence is ACTIVE, or LOADING until a later `poll`. Recurrent
        state starts as a copy of the snapshot that was matched, or else as zeros.

        The sequence gets room for `num_tokens` (all its tokens by default), but for no more than
        `step_tokens` past the match. Its last token is not matched, because the model must run
        that token for its logits. `max_cached` limits the match to that many tokens, for an engine
        that needs the logits of earlier tokens too.

        With `handoff`, a transceiver will write the KV from `num_cached` up to `handoff_tokens`,
        which by default is all tokens but the last. The match may reach `handoff_tokens`, even if
        that includes the last token. The sequence is pinned, and windowed groups get no pages for
        KV that later tokens cannot attend to. `step_tokens` is not allowed then.
        """
        self._lifetime.check()
        limits = read_limits(sequence, num_tokens, step_tokens, handoff, handoff_tokens, max_cached)
        return self._admission.admit(sequence, limits)

    def fork(self, parent: Sequence) -> Sequence | None:
        """Return an ACTIVE sequence with the tokens of `parent` that shares its committed pages.

        The partly filled page that both will write next is copied, and so is recurrent state.
        Returns None if there is no room or no free slot. Raises `ValueError` unless `parent` is
        ACTIVE and has committed any hand-off's tokens.
        """
        self._lifetime.check()
        return self._admission.fork(parent)

    def pin_prefix(self, sequence: Sequence, max_tokens: int) -> bool:
        """Internal: hold and pin the cached prefix of a WAITING sequence, for a loan or a save."""
        self._lifetime.check()
        return self._admission.pin_prefix(sequence, max_tokens)

    # Running

    def resize_context(self, sequence: Sequence, num_tokens: int) -> bool:
        """Give an ACTIVE sequence room for at least `num_tokens` in all.

        Returns False if the pages cannot be had: suspend or free another sequence, and try again.
        """
        self._lifetime.check()
        return self._registry.reserve(sequence, as_int(num_tokens, "num_tokens"))

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """Declare that the KV of the first `num_tokens` is written, or queued on the stream.

        Whole pages become reusable at once, and pages behind a window are released. Recurrent state
        must be that after exactly these tokens, because a snapshot of it may be kept. Raises
        `ValueError` for fewer tokens than before, or more than the sequence has or has room for.
        """
        self._pages_of(sequence).commit(as_int(num_tokens, "num_tokens"))

    def next_snapshot(self, sequence: Sequence) -> int | None:
        """Return the next token count at which to commit for a snapshot of state, or None.

        A step may run past that position, and then leaves a snapshot that fewer prompts can use.
        """
        return self._pages_of(sequence).next_snapshot()

    def snapshot(self, sequence: Sequence) -> bool:
        """Keep a copy of the state after the committed tokens. Returns False if there is no room.

        Other sequences can reuse the copy, and until its next commit this one can `rewind` to it.
        Of the snapshots that a sequence takes past its prompt, only the latest stays cached.
        Without a state group, this does nothing and returns True.
        """
        return self._pages_of(sequence).snapshot()

    def rewind(self, sequence: Sequence, num_tokens: int) -> None:
        """Drop the tokens and the room past `num_tokens`, as for rejected draft tokens.

        Raises `ValueError` if the sequence is pinned, or if this would drop committed tokens or cut
        into a `Content`. Recurrent state that may have run the tokens needs a `snapshot` first.
        """
        self._lifetime.check()
        self._registry.rewind(sequence, as_int(num_tokens, "num_tokens"))

    def pages(self, sequence: Sequence) -> list[PageNumbers]:
        """Return an ACTIVE sequence's page numbers, as one int32 array per layer group.

        Token `t` is in entry `t // tokens_per_page`, which is `NO_PAGE` behind a sliding window. A
        state group has one page.
        """
        self._lifetime.check()
        return self._registry.page_numbers(sequence)

    def page_tables(self, sequences: Iterable[Sequence]) -> list[PageNumbers]:
        """Return one int32 array per layer group, with a row as in `pages` for each sequence.

        Short rows are padded with `NO_PAGE`. Each sequence must be ACTIVE and have an index slot.
        """
        self._lifetime.check()
        return self._registry.page_tables(sequences)

    def pin(self, sequence: Sequence) -> None:
        """Keep an ACTIVE or LOADING sequence's pages in place until `unpin` or `free_resources`.

        Pin a sequence while a transfer uses its pages. `commit` still releases any behind a window.
        """
        self._lifetime.check()
        self._registry.pin(sequence)

    def unpin(self, sequence: Sequence) -> None:
        """Let the sequence's pages move again. Idempotent: pins are not counted."""
        self._lifetime.check_process()
        self._registry.unpin(sequence)

    # Leaving

    def release_index_slot(self, sequence: Sequence) -> None:
        """Free the sequence's row of the page table, but keep its pages. Idempotent."""
        self._lifetime.check_process()
        self._registry.release_index_slot(sequence)

    def free_resources(self, sequence: Sequence) -> None:
        """Release the sequence's pages, pin and index slot, in any state, and make it WAITING.

        Its committed pages stay cached until they are evicted. Idempotent.
        """
        self._lifetime.check_process()
        self._registry.free(sequence)

    def suspend(self, sequence: Sequence) -> bool:
        """Free an ACTIVE sequence's index slot, and let its pages move to lower tiers.

        The pages move only as others need the room, and are the last to leave the cache. Returns
        False if the sequence is pinned, or would not fit in the lower tiers beside the other
        suspended sequences.
        """
        self._lifetime.check()
        return self._registry.suspend(sequence)

    def resume(self, sequence: Sequence, num_tokens: int = 0) -> bool:
        """Make a SUSPENDED sequence ACTIVE or LOADING, with room for at least `num_tokens`.

        Returns False if there is no room or no free slot yet. It also returns False if a page was
        lost to a shrink or a full disk, and then the sequence is WAITING, to be admitted anew.
        """
        self._lifetime.check()
        return self._registry.resume(sequence, as_int(num_tokens, "num_tokens"))

    # The whole cache

    @property
    def busy(self) -> bool:
        """Whether copies between tiers are under way, so that `poll` will soon have work."""
        return self._registry.busy

    def poll(self, timeout_s: float = 0.0) -> None:
        """Finish loads and shrinks, expire priorities, and deliver events. Call it once a step.

        A scheduler with nothing else to do can wait up to `timeout_s` for the copies under way.
        """
        self._lifetime.check_process()
        if self._registry.busy:
            self._registry.finish_loads(timeout_s)
        self._cache.poll(may_shrink=self._storage is None or not self._lifetime.is_closed)
        if self._log:
            self._log.deliver()

    def resize(self, size_bytes: int, tier: Tier = Tier.DEVICE, *, step_bytes: int = 0) -> bool:
        """Change a tier's quota to `size_bytes`.

        Growth is all or nothing, and raises `OutOfMemoryError` if it fails. With `step_bytes`, a
        call adds at most that much memory and returns False if it must be repeated. In every other
        case the result is True.

        A shrink evicts cached pages and moves the rest off the pools' tails. The new quota binds at
        once, but memory that held or pinned pages block is returned by a later `poll`.

        Raises `KVFerryError` if the cache has no such tier, or the size is outside its limits.
        """
        self._lifetime.check()
        size_bytes = as_size(size_bytes, "size_bytes")
        step_bytes = 0 if step_bytes is None else as_size(step_bytes, "step_bytes")
        return self._cache.resize(tier, size_bytes, step_bytes)

    def clear(self) -> None:
        """Forget every cached prefix. Admitted sequences go on, but leave nothing for reuse."""
        self._lifetime.check_process()
        self._cache.clear()
        self._registry.stop_caching()

    def stats(self) -> CacheStats:
        """Return the current use of pages and index slots, and totals since the start."""
        return self._registry.stats()

    def close(self) -> None:
        """Return the memory and the files. Idempotent, and in a forked child it does nothing.

        The methods that only release something or report on the bookkeeping still work afterwards.
        """
        if self._lifetime.is_inherited:
            return
        self._lifetime.is_closed = True
        self._cache.close()
        self._registry.abandon_loads()
        if self._storage is not None:
            self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if lifetime := getattr(self, "_lifetime", None):  # the constructor may have raised
            lifetime.warn_if_open()

    def _pages_of(self, sequence: Sequence) -> SequencePages:
        self._lifetime.check()
        return self._registry.active(sequence)
