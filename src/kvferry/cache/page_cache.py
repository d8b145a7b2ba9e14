"""All the pages of a cache, in every tier: holding them, releasing them and making them reusable.

This is the counterpart of vLLM's `BlockPool`.
"""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as List
from itertools import count, groupby, repeat
from operator import attrgetter

from kvferry.cache.allocator import PageAllocator
from kvferry.cache.config import CacheConfig, Tier
from kvferry.cache.events import EventLog
from kvferry.cache.eviction import EvictionQueue
from kvferry.cache.expiry import ExpiringPriorities
from kvferry.cache.journal import Journal
from kvferry.cache.mover import Mover
from kvferry.cache.page import GONE, LOWEST_RETENTION, Page
from kvferry.cache.prefix import PrefixTree
from kvferry.cache.quota import Quota
from kvferry.cache.sealed import SealedPages
from kvferry.cache.sequence import Sequence
from kvferry.cache.sizing import TierPlan
from kvferry.cache.stats import TierStats
from kvferry.cache.storage import Storage
from kvferry.cache.tier import CacheTier
from kvferry.cache.usage import Usage
from kvferry.errors import KVFerryError
from kvferry.memory import LayerGroup


class PageCache:
    """Counts each page's holders, and decides which pages are in the prefix trees.

    A page with holders is on the device. Any other page is in the eviction queue of exactly one
    tier, or has been dropped. Lists of lists are indexed by layer group.
    """

    def __init__(
        self,
        plans: list[TierPlan],
        groups: tuple[LayerGroup, ...],
        config: CacheConfig,
        storage: Storage | None,
        log: EventLog | None,
        clock: Callable[[], float],
    ) -> None:
        self.groups = groups
        self.tokens_per_page = config.tokens_per_page
        self.state_groups = [number for number, group in enumerate(groups) if group.state]
        self.paged_groups = [number for number, group in enumerate(groups) if not group.state]
        self.windowed_groups = [number for number, group in enumerate(groups) if group.window]
        self.lower_tiers = {index: plan.tier for index, plan in enumerate(plans) if index}
        """The tiers below the device, by `Page.tier_index`."""
        self.usage = Usage(config.eviction)
        self.expiring = ExpiringPriorities(clock)
        self.trees = [PrefixTree() for _ in groups]
        self.mover = Mover(storage, len(groups))
        self.sealed = SealedPages(len(groups))
        self._log = log
        self._page_bytes = [group.page_bytes(config.tokens_per_page) for group in groups]
        self._tiers: list[CacheTier] = []
        shared, batch_ids = (self.trees, self.expiring, self.sealed, self.mover, log), count(1)
        # The slowest tier is made first, because each tier refers to those below it.
        for index, plan in reversed(list(enumerate(plans))):
            backings = storage.backings[index] if storage else repeat(None)
            allocators = [
                PageAllocator(size, plan.chunk_for(size), backing, EvictionQueue(batch_ids))
                for size, backing in zip(self._page_bytes, backings, strict=False)
            ]
            quota = Quota(plan, groups, config.tokens_per_page, allocators)
            self._tiers = [CacheTier(index, quota, self._tiers, *shared), *self._tiers]
        self._device = self._tiers[0]
        self.device_quota = self._device.quota
        self.capacity = self._count_capacity()
        """How many pages per layer group fit in the quotas of all tiers together."""

    def attach_journal(self, journal: Journal) -> None:
        journal.attach(self.groups, self.trees)

    # Pages

    def hold(self, shared: list[list[Page]], counts: list[int]) -> list[list[Page]] | None:
        """Hold `shared`, loading any that are in lower tiers, and return `counts` new pages.

        Returns None, and holds nothing, if there is no room. If the quota shows that beforehand,
        nothing is evicted either.
        """
        device = self._device
        idle, extra = {}, counts.copy()
        for group, pages in enumerate(shared):
            if pages:
                idle[group] = [page for page in pages if not page.holders]
                extra[group] += len(idle[group])
        if not self.device_quota.can_hold_more(extra):
            return None
        # The wanted pages leave their queues first, so that making room cannot evict them.
        loads, needs = [], counts.copy()
        for group, pages in idle.items():
            for tier, part in self._by_tier(pages):
                tier.queues[group].remove(part)
                if tier is not device:
                    loads.append((tier, group, part))
                    needs[group] += len(part)
        if not device.make_room(needs):
            for group, pages in idle.items():
                self._enqueue(group, pages)
            return None
        for pages in shared:
            for page in pages:
                page.holders += 1
        fresh = device.allocate(counts)
        for tier, group, pages in loads:
            tier.move(group, pages, device)
        if self.lower_tiers:
            device.keep_headroom()
        return fresh

    def release(
        self, group: int, pages: List[Page | None], retention: int = LOWEST_RETENTION
    ) -> None:
        """Drop a hold on each page. A page keeps the highest retention that it was ever given."""
        # Most pages are reusable and take this retention, so they can be queued as one batch.
        at_this_retention, others = [], []
        if self.expiring.records:
            self.expiring.note_release(filter(None, pages), retention)
        for page in pages:
            if page is None:
                continue
            page.holders = holders = page.holders - 1
            if page.retention <= retention:
                page.retention = retention
                if not holders and not page.suspensions and page.parent is not None:
                    at_this_retention.append(page)
                    continue
            if not holders:
                others.append(page)
        if at_this_retention:
            self._device.queues[group].push(retention, at_this_retention)
        if others:
            self._device.enqueue(group, others)

    def end_suspension(self, group: int, pages: list[Page]) -> None:
        """Note that a suspended sequence no longer needs these pages. Some may be gone already."""
        for page in pages:
            page.suspensions -= 1
        idle = [p for p in pages if not (p.holders or p.suspensions or p.tier_index == GONE)]
        self._dequeue(group, idle)
        self._enqueue(group, idle)

    def insert(
        self, group: int, pages: list[Page], start: int, tokens: list[bytes], sequence: Sequence
    ) -> None:
        """Make a sequence's pages, from its page index `start` on, reusable.

        A page is left out if the tree has a longer page that begins with the same tokens, or an
        equal page that is in use.
        """
        tree = self.trees[group]
        parents = sequence.chain.parents[start : start + len(pages)]
        for page, parent in tree.add_only_children(pages, parents, tokens):
            other = tree.overlapping(parent, page.tokens)
            if other is not None and len(other.tokens) <= len(page.tokens):
                # Even of equal pages the new one is better: it is on the device, and about to get
                # a new retention.
                if not other.holders and not other.suspensions:
                    self._replace(group, other, page)
                elif other.tokens == page.tokens:
                    continue
            elif other is not None:
                continue
            tree.add(page, parent)
        if self._log:
            self._log.stored(group, pages, start, sequence)

    def insert_snapshot(
        self, group: int, page: Page, index: int, tokens: bytes, sequence: Sequence
    ) -> None:
        """Make a snapshot reusable. It is the state after `tokens` of the page at `index`."""
        tree, parent = self.trees[group], sequence.chain.parents[index]
        if other := tree.get(parent, tokens):
            if other.holders or other.suspensions:
                return
            self._replace(group, other, page)
        page.tokens = tokens
        tree.add(page, parent)
        if self._log:
            self._log.stored(group, [page], index, sequence, is_snapshot=True)

    def discard(self, group: int, page: Page) -> None:
        """Drop a page that has no holders, unless it is gone already."""
        if page.tier_index != GONE:
            self._dequeue(group, [page])
            self._tiers[page.tier_index].drop(group, [page])

    def clear(self) -> None:
        """Empty the prefix trees. Pages in use stay with their sequences, but cannot be matched."""
        for group, tree in enumerate(self.trees):
            pages = list(tree)
            tree.remove(pages)
            idle = [page for page in pages if not page.holders and not page.suspensions]
            self._dequeue(group, idle)
            self._enqueue(group, idle)  # This drops them, as they are no longer in the tree.
        if self._log:
            self._log.cleared()

    # Tiers

    def map_memory(self) -> None:
        """Allocate the whole quota of the device and the host. The disk tier grows as it fills."""
        for tier in self._tiers:
            if tier.name is not Tier.DISK:
                tier.quota.fill()

    def max_tokens(self, step_tokens: int | None) -> int:
        return self.device_quota.max_tokens(step_tokens)

    def resize(self, name: Tier, size_bytes: int, step_bytes: int) -> bool:
        if (tier := next((each for each in self._tiers if each.name == name), None)) is None:
            raise KVFerryError(f"this cache has no {name} tier: give it a size when it starts")
        is_done = tier.resize(size_bytes, step_bytes)
        self.capacity = self._count_capacity()
        return is_done

    def poll(self, may_shrink: bool) -> None:
        """Continue unfinished shrinks, and lower the retention of pages whose priority expired."""
        if may_shrink:
            for tier in self._tiers:
                tier.shrink_to_quota()
        if self.expiring.records:
            for (group, retention), pages in self.expiring.expire().items():
                idle = [page for page in pages if not (page.holders or page.suspensions)]
                self._dequeue(group, idle)
                for page in pages:
                    page.retention = retention
                self._enqueue(group, idle)

    def fits_in_lower_tiers(self, counts: list[int]) -> bool:
        """Whether the quotas below the device together are enough for `counts` pages."""
        lower = [tier.quota for tier in self._tiers[1:]]
        return bool(lower) and lower[0].bytes_for(counts) <= sum(q.size_bytes for q in lower)

    def tier_stats(self) -> dict[Tier, TierStats]:
        return {tier.name: tier.stats() for tier in self._tiers}

    def close(self) -> None:
        self.mover.close()
        self.sealed.clear()

    def _count_capacity(self) -> int:
        page_bytes = sum(self._page_bytes[g] for g in self.paged_groups or self.state_groups)
        return sum(tier.quota.size_bytes for tier in self._tiers) // page_bytes

    def _replace(self, group: int, old: Page, new: Page) -> None:
        self.expiring.inherit(old, new)
        self.discard(group, old)

    def _dequeue(self, group: int, pages: list[Page]) -> None:
        for tier, part in self._by_tier(pages):
            tier.queues[group].remove(part)

    def _enqueue(self, group: int, pages: list[Page]) -> None:
        for tier, part in self._by_tier(pages):
            tier.enqueue(group, part)

    def _by_tier(self, pages: list[Page]) -> Iterable[tuple[CacheTier, list[Page]]]:
        if not self.lower_tiers:
            return [(self._device, pages)] if pages else ()
        parts: dict[CacheTier, list[Page]] = {}
        for index, part in groupby(pages, attrgetter("tier_index")):
            parts.setdefault(self._tiers[index], []).extend(part)
        return parts.items()
