"""One tier's byte quota, which its layer groups share by passing chunks to each other."""

from bisect import bisect_right

from msgspec import Struct

from kvferry.cache.allocator import PageAllocator
from kvferry.cache.config import Tier
from kvferry.cache.page import SUSPENDED_RETENTION
from kvferry.cache.sizing import TierPlan, longest_sequence, page_mix
from kvferry.memory import LayerGroup

_SLACK_SHARE = 64
"""Passing chunks stalls the device and makes peers map the pool again, so it should be rare. A
group that could evict its own pages takes chunks only once the other groups can spare what it
lacks, plus the quota divided by this number."""


class Evict(Struct, frozen=True):
    """An action that evicts up to `max_pages` of a group, none of them above `max_retention`."""

    group: int
    max_pages: int
    max_retention: int


class Shrink(Struct, frozen=True):
    """An action that takes chunks from some groups. If it names none, nothing can be done."""

    num_chunks: dict[int, int]
    """By group, the number of chunks that its pool keeps."""


class Quota:
    """Decides which group grows, shrinks or loses cached pages. It moves no page itself.

    Pages are evicted in one order across all groups. A group whose pages keep coming first in that
    order is left with free pages, and its chunks go to the others. Lists are indexed by group.
    """

    def __init__(
        self,
        plan: TierPlan,
        groups: tuple[LayerGroup, ...],
        tokens_per_page: int,
        allocators: list[PageAllocator],
    ) -> None:
        self.tier = plan.tier
        self.size_bytes = plan.size_bytes
        self.mapped_bytes = 0
        """The size of all the pools together. It exceeds `size_bytes` until a shrink ends."""
        self.allocators = allocators
        self._plan = plan
        self._groups = groups
        self._tokens_per_page = tokens_per_page
        self._pins: dict[object, list[int]] = {}

    @property
    def retired_bytes(self) -> int:
        """Chunks that the pools have given up, but that a peer still maps. They still count."""
        return sum(each.backing.retired_bytes for each in self.allocators if each.backing)

    def bytes_for(self, num_pages: list[int]) -> int:
        return sum(map(PageAllocator.bytes_for, self.allocators, num_pages))

    def max_tokens(self, step_tokens: int | None) -> int:
        shape = self._groups, self._tokens_per_page
        return longest_sequence(*shape, self._plan, self.size_bytes, step_tokens)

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
        floors = [max(count, self._pinned_end(group)) for group, count in enumerate(held)]
        return self.bytes_for(floors) + self.retired_bytes <= self.size_bytes

    def shortages(self, needs: list[int]) -> dict[int, int]:
        """For each group with fewer than `needs` free pages, how many it lacks."""
        short = {}
        for group, allocator in enumerate(self.allocators):
            if needs[group] > len(allocator.free):
                short[group] = needs[group] - len(allocator.free)
        return short

    # Pins

    def pin(self, owner: object, page_ends: list[int]) -> None:
        """Keep each group's pool from shrinking below that many pages, until `unpin`."""
        self._pins[owner] = page_ends

    def unpin(self, owner: object) -> bool:
        """Returns whether there was a pin."""
        return self._pins.pop(owner, None) is not None

    def is_pinned(self, owner: object) -> bool:
        return owner in self._pins

    # Changing the pools' sizes

    def check_resize(self, size_bytes: int, step_bytes: int) -> None:
        self._plan.check(size_bytes, [allocator.page_bytes for allocator in self.allocators])
        if self._maps_more(size_bytes) and step_bytes < 0:
            raise ValueError(f"step_bytes must be positive, or 0 for no limit, not {step_bytes}")

    def resize(self, size_bytes: int, step_bytes: int) -> bool:
        """Set the quota and map any growth, up to `step_bytes`. True if the size was reached."""
        if not self._maps_more(size_bytes):
            self.size_bytes = size_bytes
            return True
        old_bytes = self.size_bytes
        try:
            self.size_bytes = min(size_bytes, old_bytes + (step_bytes or size_bytes))
            self.fill()
        except BaseException:
            self.size_bytes = old_bytes
            raise
        return self.size_bytes == size_bytes

    def fill(self) -> None:
        """Map the whole quota, aiming at room for the same number of tokens in every group."""

        def mix_for(num_pages: int) -> list[int]:
            return page_mix(self._groups, self._tokens_per_page, num_pages)

        counts = range(1, self.size_bytes + 1)
        most = bisect_right(counts, self.size_bytes, key=lambda n: self.bytes_for(mix_for(n)))
        mix = mix_for(most) if most else [1] * len(self.allocators)
        wanted = zip(mix, self.allocators, strict=True)
        self.grow({group: count - each.capacity for group, (count, each) in enumerate(wanted)})
        self.grow(dict.fromkeys(range(len(self.allocators)), self.size_bytes))

    def grow(self, short: dict[int, int]) -> bool:
        """Add the pages that groups lack, as far as the unused quota goes. True if any grew."""
        if self.mapped_bytes >= self.size_bytes:
            return False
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

    def shrink(self, group: int, num_chunks: int) -> None:
        """Cut a group's pool to `num_chunks`, once its tail has been vacated."""
        allocator = self.allocators[group]
        removed = allocator.num_chunks - num_chunks
        allocator.shrink(num_chunks)
        self.mapped_bytes -= removed * allocator.chunk_size

    # Planning. The tier carries out one action, and then asks again.

    def plan_room(
        self, short: dict[int, int], needs: list[int], max_retention: int, can_map: bool
    ) -> Evict | Shrink:
        """The next action towards `needs` free pages, of which the groups lack `short`."""
        # Chunks that a peer still maps will soon be free, so taking more would not help.
        donors = self._donors(needs) if can_map and not self.retired_bytes else {}
        wanted = self.size_bytes // _SLACK_SHARE
        for group, num_pages in short.items():
            allocator = self.allocators[group]
            wanted += allocator.bytes_for(allocator.capacity + num_pages) - allocator.size_bytes
        return self._plan_action(donors, needs, wanted, short, max_retention)

    def plan_shrink(self) -> Evict | Shrink:
        """The next action towards pools that fit in the quota."""
        needs, excess = [0] * len(self.allocators), self.mapped_bytes - self.size_bytes
        return self._plan_action(self._donors(needs), needs, excess, {}, SUSPENDED_RETENTION)

    def _plan_action(
        self,
        donors: dict[int, int],
        needs: list[int],
        wanted_bytes: int,
        short: dict[int, int],
        max_retention: int,
    ) -> Evict | Shrink:
        """Evict until the donors' free chunks come to `wanted_bytes`, and then shrink them."""
        spare, candidates = {}, dict(short)
        for group, floor in donors.items():
            allocator = self.allocators[group]
            used = allocator.chunks_for(allocator.num_used + needs[group])
            spare[group] = allocator.num_chunks - max(used, floor)
            if used > floor:
                candidates[group] = 0
        lacking = wanted_bytes - sum(
            count * self.allocators[group].chunk_size for group, count in spare.items()
        )
        queues = ((self.allocators[group].queue, group) for group in candidates)
        lowest = sorted(
            (queue.lowest_retention(), group) for queue, group in queues if queue.num_pages
        )
        if lacking > 0 and lowest and lowest[0][0] <= max_retention:
            victim = lowest[0][1]
            num_pages = short.get(victim) or -(-lacking // self.allocators[victim].page_bytes)
            runner_up = lowest[1][0] if len(lowest) > 1 else max_retention
            return Evict(victim, num_pages, min(runner_up, max_retention))
        kept = {}
        for group, count in spare.items():
            allocator = self.allocators[group]
            if (count := min(count, -(-wanted_bytes // allocator.chunk_size))) > 0:
                kept[group] = allocator.num_chunks - count
                wanted_bytes -= count * allocator.chunk_size
        return Shrink(kept)

    def _donors(self, needs: list[int]) -> dict[int, int]:
        """The groups that could give up a chunk, each with how many its pinned pages keep."""
        donors = {}
        for group, allocator in enumerate(self.allocators):
            floor = allocator.chunks_for(self._pinned_end(group))
            least = max(floor, allocator.chunks_for(allocator.num_held + needs[group]))
            if least < allocator.num_chunks and needs[group] <= len(allocator.free):
                donors[group] = floor
        return donors

    def _pinned_end(self, group: int) -> int:
        return max((page_ends[group] for page_ends in self._pins.values()), default=0)

    def _maps_more(self, size_bytes: int) -> bool:
        """Whether that quota maps memory at once. The disk tier grows only as it fills."""
        return size_bytes > self.size_bytes and self.tier is not Tier.DISK
