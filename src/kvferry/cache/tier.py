"""One tier of the cache: it makes room by moving its pages to the tiers below, or dropping them."""

from kvferry.cache.allocator import PageAllocator
from kvferry.cache.events import EventLog
from kvferry.cache.expiry import ExpiringPriorities
from kvferry.cache.mover import Mover
from kvferry.cache.page import SUSPENDED_RETENTION, Page
from kvferry.cache.prefix import PrefixTree
from kvferry.cache.quota import Evict, Quota, Shrink
from kvferry.cache.sealed import SealedPages
from kvferry.cache.stats import PageCounts, TierStats
from kvferry.memory import OutOfMemoryError

_HEADROOM_SHARE = 32
"""With a lower tier, one page in this many on the device is emptied ahead of need, so that a
growing sequence seldom has to wait for a page's old contents to be copied out."""


class CacheTier:
    """The device, host or disk tier. Its `Quota` decides what to evict, and the tier does it.

    A tier knows only the tiers below it. Lists are indexed by layer group.
    """

    def __init__(
        self,
        index: int,
        quota: Quota,
        lower: list["CacheTier"],
        trees: list[PrefixTree],
        expiring: ExpiringPriorities,
        sealed: SealedPages,
        mover: Mover,
        log: EventLog | None,
    ) -> None:
        self.name = quota.tier
        self.quota = quota
        self.queues = [allocator.queue for allocator in quota.allocators]
        self._index = index
        """The `tier_index` of the pages here: 0 on the device."""
        self._allocators = quota.allocators
        self._lower = lower
        self._trees = trees
        self._expiring = expiring
        self._sealed = sealed
        self._mover = mover
        self._log = log
        self._moved_in_pages = self._evicted_pages = 0

    def allocate(self, counts: list[int]) -> list[list[Page]]:
        """New pages, for which `make_room` must have succeeded."""
        return list(map(PageAllocator.allocate, self._allocators, counts))

    def make_room(self, needs: list[int], max_retention: int = SUSPENDED_RETENTION) -> bool:
        """Get `needs` pages free, evicting none above `max_retention`. False if that fails."""
        quota, has_memory = self.quota, True
        while short := quota.shortages(needs):
            try:
                if has_memory and quota.grow(short):
                    continue
            except OutOfMemoryError:
                has_memory = False
            if len(needs) == 1:  # With one group, there is no other to take chunks from.
                self._evict(0, short[0], max_retention)
                return needs[0] <= len(self._allocators[0].free)
            if not self._carry_out(quota.plan_room(short, needs, max_retention, has_memory)):
                return False
        return True

    def keep_headroom(self) -> None:
        """Start moving cached pages down if a group has less than half of its headroom free."""
        wanted = [allocator.capacity // _HEADROOM_SHARE for allocator in self._allocators]
        is_low = any(
            2 * len(allocator.free) < need and allocator.queue.num_pages
            for allocator, need in zip(self._allocators, wanted, strict=True)
        )
        if is_low and any(tier.quota.size_bytes for tier in self._lower):
            self.make_room(wanted)

    def enqueue(self, group: int, pages: list[Page]) -> None:
        """Queue pages that have no holders for eviction. Drop any that nobody could use again."""
        by_retention: dict[int, list[Page]] = {}
        useless = []
        for page in pages:
            if page.suspensions:
                by_retention.setdefault(SUSPENDED_RETENTION, []).append(page)
            elif page.parent is None:
                useless.append(page)
            else:
                by_retention.setdefault(page.retention, []).append(page)
        for retention, batch in by_retention.items():
            self.queues[group].push(retention, batch)
        if useless:
            self.drop(group, useless)

    def move(self, group: int, pages: list[Page], target: "CacheTier") -> None:
        """Move pages that are in no queue to a tier that has room. The bytes follow later."""
        sources = [page.number for page in pages]
        target._receive(group, pages)
        self._mover.submit(group, pages, self._index, sources, target._index)
        if self._index == 0:
            self._sealed.forget(group, sources)
        # Device pages are reused last, or the model would wait for the copy that still reads them.
        self._allocators[group].free_numbers(sources, reuse_last=self._index == 0)
        if self._log:
            self._log.moved(group, pages, self.name, target.name)

    def drop(self, group: int, pages: list[Page]) -> None:
        """Remove pages that are in no queue from the cache."""
        if self._log:
            self._log.removed(group, pages, self.name)
        if self._expiring.records:
            self._expiring.forget(pages)
        self._trees[group].remove(pages)
        self._allocators[group].drop(pages)

    def resize(self, size_bytes: int, step_bytes: int) -> bool:
        """Take a new quota, or one step of growth towards it. Returns whether it was reached."""
        self.quota.check_resize(size_bytes, step_bytes)
        try:
            return self.quota.resize(size_bytes, step_bytes)
        finally:
            self.shrink_to_quota()  # This also unmaps what a failed growth had mapped.

    def shrink_to_quota(self) -> None:
        """Unmap what exceeds the quota, as far as held and pinned pages allow for now."""
        while self.quota.mapped_bytes > self.quota.size_bytes:
            if not self._carry_out(self.quota.plan_shrink()):
                for allocator in self._allocators:
                    allocator.prefer_low_numbers()  # This keeps new pins off the pool's tail.
                return

    def stats(self) -> TierStats:
        total = sum(allocator.capacity for allocator in self._allocators)
        free = sum(len(allocator.free) for allocator in self._allocators)
        cached = sum(queue.num_pages for queue in self.queues)
        return TierStats(
            quota_bytes=self.quota.size_bytes,
            size_bytes=self.quota.mapped_bytes + self.quota.retired_bytes,
            pages=PageCounts(total, free, cached, total - free - cached),
            moved_in_pages=self._moved_in_pages,
            evicted_pages=self._evicted_pages,
        )

    def _carry_out(self, action: Evict | Shrink) -> bool:
        """Take an action that the quota planned. Returns False if it freed nothing."""
        if isinstance(action, Evict):
            return self._evict(action.group, action.max_pages, action.max_retention)
        for group, num_chunks in action.num_chunks.items():
            sources, targets = self._allocators[group].vacate_tail(num_chunks)
            if self._index == 0:
                self._sealed.forget(group, sources)
            self._mover.compact(group, self._index, sources, targets)
            self.quota.shrink(group, num_chunks)
        return bool(action.num_chunks)

    def _evict(self, group: int, max_pages: int, max_retention: int) -> bool:
        """Evict the next pages in the queue. Returns False if there were none.

        Each goes to the first lower tier that can make room without evicting a page of a higher
        retention, or else is dropped.
        """
        batches, dropped = self.queues[group].pop(max_pages, max_retention), []
        for retention, pages in batches:
            self._evicted_pages += len(pages)
            for lower in self._lower:
                if moving := pages[: lower._room_for(group, len(pages), retention)]:
                    pages = pages[len(moving) :]
                    self.move(group, moving, lower)
                    lower.queues[group].push(retention, moving)
            dropped += pages
        self.drop(group, dropped)
        return bool(batches)

    def _room_for(self, group: int, num_pages: int, retention: int) -> int:
        """Try to make room for pages of this `retention`, and return how many pages are free."""
        needs = [num_pages if other == group else 0 for other in range(len(self.queues))]
        self.make_room(needs, max_retention=retention)
        return len(self._allocators[group].free)

    def _receive(self, group: int, pages: list[Page]) -> None:
        self._allocators[group].place(pages)
        index = self._index
        for page in pages:
            page.tier_index = index
        self._moved_in_pages += len(pages)
