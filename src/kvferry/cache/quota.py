"""One tier's byte quota, which its layer groups share by passing chunks to each other."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial

from kvferry.cache.allocator import PageAllocator
from kvferry.cache.config import Tier
from kvferry.cache.page import SUSPENDED_RANK
from kvferry.memory import OutOfMemoryError

_SLACK_SHARE = 64
"""Passing chunks stalls the device and makes peers map anew, so a group with cached pages of its
own borrows only once the others can spare this fraction of the quota beyond what it lacks."""


class Quota:
    """Decides which group grows, shrinks or loses cached pages.

    Pages leave in one order across all groups. A group whose pages keep coming first in that order
    is left with free ones, and its chunks go to the others. Lists are indexed by group.
    """

    def __init__(
        self,
        tier: Tier,
        size_bytes: int,
        allocators: list[PageAllocator],
        evict: Callable[[int, int, int], bool],
        compact: Callable[[int, list[int], list[int]], None],
        mix: Callable[[int], list[int]],
    ) -> None:
        """The callbacks are `evict(group, max_pages, max_rank)`, which says whether it freed any
        page; `compact(group, sources, targets)`; and `mix(num_pages)`, as in `page_mix`."""
        self.tier = tier
        self.size_bytes = size_bytes
        self.mapped_bytes = 0
        self.allocators = allocators
        self.pins: dict[object, list[int]] = {}
        """For each pin, the number of pages that its pools must keep for its pages to stay put."""
        self._evict = evict
        self._compact = compact
        self._mix = mix

    @property
    def retired_bytes(self) -> int:
        return sum(each.backing.retired_bytes for each in self.allocators if each.backing)

    def bytes_for(self, num_pages: list[int]) -> int:
        return sum(map(PageAllocator.bytes_for, self.allocators, num_pages))

    def can_hold_more(self, extra: list[int]) -> bool:
        """Whether evicting and passing chunks can make room to hold `extra` more pages."""
        fits_as_it_is = all(map(PageAllocator.can_hold_more, self.allocators, extra))
        if fits_as_it_is and self.mapped_bytes <= self.size_bytes:
            return True
        held = [each.num_held + more for each, more in zip(self.allocators, extra, strict=True)]
        if self.bytes_for(held) > self.size_bytes:
            return not any(extra)
        if fits_as_it_is:
            return True
        floors = [max(count, self._pinned(group)) for group, count in enumerate(held)]
        return self.bytes_for(floors) + self.retired_bytes <= self.size_bytes

    def make_room(self, needs: list[int], max_rank: int = SUSPENDED_RANK) -> bool:
        """Get `needs` pages free, evicting none that ranks above `max_rank`."""
        has_memory = True
        while short := self._shortages(needs):
            try:
                if has_memory and self.mapped_bytes < self.size_bytes and self._grow(short):
                    continue
            except OutOfMemoryError:
                has_memory = False
            if len(needs) == 1:
                self._evict(0, short[0], max_rank)
                return needs[0] <= len(self.allocators[0].free)
            # What a peer still maps is on its way back: borrowing more would not help.
            lenders = self._lenders(needs) if has_memory and not self.retired_bytes else {}
            if not self._reclaim(short, lenders, needs, max_rank):
                return False
        return True

    def resize(self, size_bytes: int, step_bytes: int) -> bool:
        """Take a new quota, or one step of growth towards it. True if it is reached."""
        old_bytes = self.size_bytes
        maps_more = size_bytes > old_bytes and self.tier is not Tier.DISK
        if maps_more and step_bytes < 0:
            raise ValueError(f"step_bytes must be positive, or 0 for no limit, not {step_bytes}")
        self.size_bytes = size_bytes
        try:
            if maps_more:
                self.size_bytes = min(size_bytes, old_bytes + (step_bytes or size_bytes))
                self.fill()
        except BaseException:
            self.size_bytes = old_bytes
            raise
        finally:
            self.settle()
        return self.size_bytes == size_bytes

    def fill(self) -> None:
        """Map the whole quota, aiming at room for the same number of tokens in every group."""
        counts = range(1, self.size_bytes + 1)
        most = bisect_right(counts, self.size_bytes, key=lambda n: self.bytes_for(self._mix(n)))
        mix = self._mix(most) if most else [1] * len(self.allocators)
        wanted = zip(mix, self.allocators, strict=True)
        self._grow({group: count - each.capacity for group, (count, each) in enumerate(wanted)})
        self._grow(dict.fromkeys(range(len(self.allocators)), self.size_bytes))

    def settle(self) -> None:
        """Shrink to the quota, or as near to it as held and pinned pages allow for now."""
        nothing = [0] * len(self.allocators)
        while (excess := self.mapped_bytes - self.size_bytes) > 0:
            if not self._take_from(self._lenders(nothing), nothing, excess, {}, SUSPENDED_RANK):
                for allocator in self.allocators:
                    allocator.free.sort(reverse=True)  # Keeps new pins off the tail.
                return

    def _shortages(self, needs: list[int]) -> dict[int, int]:
        short = {}
        for group, allocator in enumerate(self.allocators):
            if needs[group] > len(allocator.free):
                short[group] = needs[group] - len(allocator.free)
        return short

    def _grow(self, short: dict[int, int]) -> bool:
        """Add pages out of the quota that no group has, as far as it goes."""
        grown = False
        for group, num_pages in short.items():
            allocator = self.allocators[group]
            unassigned = self.size_bytes - self.mapped_bytes - self.retired_bytes
            num_chunks = min(
                allocator.chunks_for(allocator.capacity + num_pages),
                allocator.num_chunks + unassigned // allocator.chunk_size,
            )
            if num_chunks > allocator.num_chunks:
                added = num_chunks - allocator.num_chunks
                allocator.grow(num_chunks)
                self.mapped_bytes += added * allocator.chunk_size
                grown = True
        return grown

    def _pinned(self, group: int) -> int:
        return max((pin[group] for pin in self.pins.values()), default=0)

    def _lenders(self, needs: list[int]) -> dict[int, int]:
        """The groups that could give up a chunk, each with the chunks that its pins keep."""
        lenders = {}
        for group, allocator in enumerate(self.allocators):
            floor = allocator.chunks_for(self._pinned(group))
            least = max(floor, allocator.chunks_for(allocator.num_held + needs[group]))
            if least < allocator.num_chunks and needs[group] <= len(allocator.free):
                lenders[group] = floor
        return lenders

    def _reclaim(
        self, short: dict[int, int], lenders: dict[int, int], needs: list[int], max_rank: int
    ) -> bool:
        wanted = self.size_bytes // _SLACK_SHARE
        for group, num_pages in short.items():
            allocator = self.allocators[group]
            wanted += allocator.bytes_for(allocator.capacity + num_pages) - allocator.size_bytes
        return self._take_from(lenders, needs, wanted, short, max_rank)

    def _take_from(
        self,
        lenders: dict[int, int],
        needs: list[int],
        wanted_bytes: int,
        short: dict[int, int],
        max_rank: int,
    ) -> bool:
        """Take one step towards `wanted_bytes`: evict a run of pages, or shrink. False if stuck."""
        spare, candidates = {}, dict(short)
        for group, floor in lenders.items():
            allocator = self.allocators[group]
            used = allocator.chunks_for(allocator.num_used + needs[group])
            spare[group] = allocator.num_chunks - max(used, floor)
            if used > floor:
                candidates[group] = 0
        lacking = wanted_bytes - sum(
            count * self.allocators[group].chunk_size for group, count in spare.items()
        )
        queues = ((self.allocators[group].queue, group) for group in candidates)
        ranks = sorted((queue.lowest_rank(), group) for queue, group in queues if queue.num_pages)
        if lacking > 0 and ranks and ranks[0][0] <= max_rank:
            victim = ranks[0][1]
            num_pages = short.get(victim) or -(-lacking // self.allocators[victim].page_bytes)
            runner_up = ranks[1][0] if len(ranks) > 1 else max_rank
            return self._evict(victim, num_pages, min(runner_up, max_rank))
        for group, count in spare.items():
            allocator = self.allocators[group]
            if (count := min(count, -(-wanted_bytes // allocator.chunk_size))) > 0:
                allocator.shrink(allocator.num_chunks - count, partial(self._compact, group))
                self.mapped_bytes -= count * allocator.chunk_size
                wanted_bytes -= count * allocator.chunk_size
        return any(spare.values())
