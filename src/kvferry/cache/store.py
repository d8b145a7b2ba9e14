"""The life of pages: allocated, shared, cached, moved between tiers and dropped."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as List
from functools import partial
from itertools import count, groupby, repeat
from operator import attrgetter

from kvferry.cache.allocator import PageAllocator
from kvferry.cache.config import Tier
from kvferry.cache.events import EventLog
from kvferry.cache.eviction import EvictionQueue
from kvferry.cache.expiry import Raises
from kvferry.cache.mover import Mover
from kvferry.cache.page import GONE, LOWEST_RANK, SUSPENDED_RANK, Page
from kvferry.cache.prefix import PrefixTree
from kvferry.cache.quota import Quota
from kvferry.cache.sealed import SealedPages
from kvferry.cache.sequence import Sequence
from kvferry.cache.sizing import TierPlan, page_mix
from kvferry.cache.stats import PageCounts, TierStats
from kvferry.cache.storage import Storage
from kvferry.memory import LayerGroup

_HEADROOM_SHARE = 32
"""With a lower tier, this fraction of the device is emptied ahead of need, so that a growing
sequence seldom has to wait for a page's old contents to be copied out."""


class PageStore:
    """A page with holders is on the device. Any other is in its pool's eviction queue, or gone.

    Tiers are exclusive: a page is in one of them. Lists of lists are indexed by layer group.
    """

    def __init__(
        self,
        plans: list[TierPlan],
        groups: tuple[LayerGroup, ...],
        tokens_per_page: int,
        storage: Storage | None,
        log: EventLog | None,
        clock: Callable[[], float],
    ) -> None:
        page_bytes = [group.page_bytes(tokens_per_page) for group in groups]
        self.tokens_per_page = tokens_per_page
        self.state_groups = [number for number, group in enumerate(groups) if group.state]
        self.paged_groups = [number for number, group in enumerate(groups) if not group.state]
        self.windowed_groups = [number for number, group in enumerate(groups) if group.window]
        self.raises = Raises(clock)
        self.trees = [PrefixTree() for _ in page_bytes]
        self.mover = Mover(storage, len(page_bytes))
        self.sealed = SealedPages(len(page_bytes))
        self.quotas: list[Quota] = []
        self.num_compactions = 0
        """Rises whenever held pages may have changed their numbers."""
        self._log = log
        self._moved_in = [0] * len(plans)
        self._evicted = [0] * len(plans)
        runs, mix = count(1), partial(page_mix, groups, tokens_per_page)
        for level, plan in enumerate(plans):
            backings = storage.backings[level] if storage else repeat(None)
            allocators = [
                PageAllocator(size, plan.chunk_for(size), backing, EvictionQueue(runs))
                for size, backing in zip(page_bytes, backings, strict=False)
            ]
            evict, compact = partial(self._evict, level), partial(self._compact, level)
            self.quotas.append(Quota(plan.tier, plan.size_bytes, allocators, evict, compact, mix))

    def acquire(self, shared: list[list[Page]], counts: list[int]) -> list[list[Page]] | None:
        """Hold `shared`, loading what is in lower tiers, and allocate `counts` new pages.

        All or nothing, and a refusal that can be foreseen changes nothing at all.
        """
        device = self.quotas[0]
        idle, extra = {}, counts.copy()
        for group, pages in enumerate(shared):
            if pages:
                idle[group] = [page for page in pages if not page.holders]
                extra[group] += len(idle[group])
        if not device.can_hold_more(extra):
            return None
        loads, needs = [], counts.copy()
        for group, pages in idle.items():
            for level, part in self._by_level(pages):
                self.quotas[level].allocators[group].queue.remove(part)
                if level:
                    loads.append((group, part, level))
                    needs[group] += len(part)
        if not device.make_room(needs):
            for group, pages in idle.items():
                self._requeue(group, pages)
            return None
        for pages in shared:
            for page in pages:
                page.holders += 1
        fresh = list(map(PageAllocator.allocate, device.allocators, counts))
        for group, pages, level in loads:
            self._move(group, pages, level, 0)
        if len(self.quotas) > 1:
            self._keep_headroom()
        return fresh

    def release(self, group: int, pages: List[Page | None], rank: int = LOWEST_RANK) -> None:
        """Drop a hold on each page. A page keeps the highest rank that it was ever given."""
        usual, others = [], []
        if self.raises.records:
            self.raises.note_release(filter(None, pages), rank)
        for page in pages:
            if page is None:
                continue
            page.holders = holders = page.holders - 1
            if page.rank <= rank:
                page.rank = rank
                if not holders and not page.suspensions and page.parent is not None:
                    usual.append(page)
                    continue
            if not holders:
                others.append(page)
        if usual:
            self.quotas[0].allocators[group].queue.push(rank, usual)
        if others:
            self._shelve(0, group, others)

    def end_suspension(self, group: int, pages: list[Page]) -> None:
        """A suspended sequence no longer needs these pages, some of which may be gone."""
        for page in pages:
            page.suspensions -= 1
        idle = [
            page for page in pages if not (page.holders or page.suspensions or page.level == GONE)
        ]
        self._dequeue(group, idle)
        self._requeue(group, idle)

    def offer(
        self, group: int, pages: list[Page], start: int, tokens: list[bytes], sequence: Sequence
    ) -> None:
        """Make a sequence's pages from index `start` on reusable, unless the tree has better."""
        tree = self.trees[group]
        parents = sequence.chain.parents[start : start + len(pages)]
        for page, parent in tree.add_only_children(pages, parents, tokens):
            rival = tree.rival(parent, page.tokens)
            if rival is not None and len(rival.tokens) <= len(page.tokens):
                # Of equals ours is the better: it is on the device, and about to be ranked anew.
                if not rival.holders and not rival.suspensions:
                    self._replace(group, rival, page)
                elif rival.tokens == page.tokens:
                    continue
            elif rival is not None:
                continue
            tree.add(page, parent)
        if self._log:
            self._log.stored(group, pages, start, sequence)

    def offer_snapshot(
        self, group: int, page: Page, index: int, tokens: bytes, sequence: Sequence
    ) -> None:
        """Make the state after `tokens`, which begin the sequence's page `index`, reusable."""
        tree, parent = self.trees[group], sequence.chain.parents[index]
        if rival := tree.get(parent, tokens):
            if rival.holders or rival.suspensions:
                return
            self._replace(group, rival, page)
        page.tokens = tokens
        tree.add(page, parent)
        if self._log:
            self._log.stored(group, [page], index, sequence, is_snapshot=True)

    def expire_priorities(self) -> None:
        for (group, rank), pages in self.raises.expire().items():
            idle = [page for page in pages if not (page.holders or page.suspensions)]
            self._dequeue(group, idle)
            for page in pages:
                page.rank = rank
            self._requeue(group, idle)

    def discard(self, group: int, page: Page) -> None:
        """Drop a page that has no holders, if it is still there."""
        if page.level != GONE:
            self._dequeue(group, [page])
            self._drop(page.level, group, [page])

    def clear(self) -> None:
        """Empty the prefix trees. Pages in use stay, but only for those that use them."""
        for group, tree in enumerate(self.trees):
            pages = list(tree)
            tree.remove(pages)
            idle = [page for page in pages if not page.holders and not page.suspensions]
            self._dequeue(group, idle)
            self._requeue(group, idle)
        if self._log:
            self._log.cleared()

    def close(self) -> None:
        self.mover.close()
        self.sealed.clear()

    def capacity(self) -> int:
        """Pages per layer group that the quotas of all tiers come to."""
        groups = self.paged_groups or self.state_groups
        page_bytes = sum(self._allocator(0, group).page_bytes for group in groups)
        return sum(quota.size_bytes for quota in self.quotas) // page_bytes

    def can_keep_below(self, counts: list[int]) -> bool:
        """Whether the lower tiers together have room for that many pages."""
        if len(self.quotas) == 1:
            return False
        lower = self.quotas[1:]
        return lower[0].bytes_for(counts) <= sum(quota.size_bytes for quota in lower)

    def tier_stats(self) -> dict[Tier, TierStats]:
        stats = {}
        for level, quota in enumerate(self.quotas):
            total = sum(allocator.capacity for allocator in quota.allocators)
            free = sum(len(allocator.free) for allocator in quota.allocators)
            cached = sum(allocator.queue.num_pages for allocator in quota.allocators)
            stats[quota.tier] = TierStats(
                quota_bytes=quota.size_bytes,
                size_bytes=quota.mapped_bytes + quota.retired_bytes,
                pages=PageCounts(total, free, cached, total - free - cached),
                moved_in_pages=self._moved_in[level],
                evicted_pages=self._evicted[level],
            )
        return stats

    def _allocator(self, level: int, group: int) -> PageAllocator:
        return self.quotas[level].allocators[group]

    def _replace(self, group: int, old: Page, new: Page) -> None:
        self.raises.inherit(old, new)
        self.discard(group, old)

    def _dequeue(self, group: int, pages: list[Page]) -> None:
        for level, part in self._by_level(pages):
            self._allocator(level, group).queue.remove(part)

    def _requeue(self, group: int, pages: list[Page]) -> None:
        for level, part in self._by_level(pages):
            self._shelve(level, group, part)

    def _shelve(self, level: int, group: int, pages: list[Page]) -> None:
        """Queue pages that nobody holds, or drop them if nobody could use them again."""
        runs: dict[int, list[Page]] = {}
        useless = []
        for page in pages:
            if page.suspensions:
                runs.setdefault(SUSPENDED_RANK, []).append(page)
            elif page.parent is None:
                useless.append(page)
            else:
                runs.setdefault(page.rank, []).append(page)
        for rank, run in runs.items():
            self._allocator(level, group).queue.push(rank, run)
        if useless:
            self._drop(level, group, useless)

    def _drop(self, level: int, group: int, pages: list[Page]) -> None:
        if self._log:
            self._log.removed(group, pages, self.quotas[level].tier)
        if self.raises.records:
            self.raises.forget(pages)
        self.trees[group].remove(pages)
        free = self._allocator(level, group).free
        for page in pages:
            free.append(page.number)
            page.level = GONE

    def _evict(self, level: int, group: int, max_pages: int, max_rank: int) -> bool:
        """Move the next pages to the first tier below that has nothing better, or drop them."""
        runs = self._allocator(level, group).queue.pop(max_pages, max_rank)
        dropped, lower_levels = [], range(level + 1, len(self.quotas))
        for rank, pages in runs:
            self._evicted[level] += len(pages)
            for lower in lower_levels:
                needs = [len(pages) if other == group else 0 for other in range(len(self.trees))]
                self.quotas[lower].make_room(needs, max_rank=rank)
                allocator = self._allocator(lower, group)
                if moving := pages[: len(allocator.free)]:
                    pages = pages[len(moving) :]
                    self._move(group, moving, level, lower)
                    allocator.queue.push(rank, moving)
            dropped += pages
        self._drop(level, group, dropped)
        return bool(runs)

    def _move(self, group: int, pages: list[Page], source: int, target: int) -> None:
        sources = [page.number for page in pages]
        self._allocator(target, group).place(pages)
        for page in pages:
            page.level = target
        self.mover.submit(group, pages, source, sources, target)
        free = self._allocator(source, group).free
        if source == 0:
            self.sealed.forget(group, sources)
            free[:0] = reversed(sources)  # Last to be reused, as the copy is still reading them.
        else:
            free += sources
        self._moved_in[target] += len(pages)
        if self._log:
            self._log.moved(group, pages, self.quotas[source].tier, self.quotas[target].tier)

    def _compact(self, level: int, group: int, sources: list[int], targets: list[int]) -> None:
        if level == 0:
            self.sealed.forget(group, sources)
        self.mover.compact(group, level, sources, targets)
        self.num_compactions += 1

    def _keep_headroom(self) -> None:
        device = self.quotas[0]
        wanted = [allocator.capacity // _HEADROOM_SHARE for allocator in device.allocators]
        is_low = any(
            2 * len(allocator.free) < need and allocator.queue.num_pages
            for allocator, need in zip(device.allocators, wanted, strict=True)
        )
        if is_low and any(quota.size_bytes for quota in self.quotas[1:]):
            device.make_room(wanted)

    def _by_level(self, pages: list[Page]) -> Iterable[tuple[int, list[Page]]]:
        if len(self.quotas) == 1:
            return [(0, pages)] if pages else ()
        levels: dict[int, list[Page]] = {}
        for level, run in groupby(pages, attrgetter("level")):
            levels.setdefault(level, []).extend(run)
        return levels.items()
