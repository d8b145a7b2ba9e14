"""What a cache contains, and what it has done since it started."""

from msgspec import Struct

from kvferry.cache.config import Tier


class PageCounts(Struct, frozen=True):
    """The pages of one tier, summed over its layer groups."""

    total: int
    """The pages that the tier's pools have memory for now: `free + cached + held`."""
    free: int
    """Pages that contain nothing."""
    cached: int
    """Pages that can be evicted: reusable ones, and those of SUSPENDED sequences."""
    held: int
    """Pages that ACTIVE or LOADING sequences use, and so cannot be evicted."""


class SlotCounts(Struct, frozen=True):
    """The index slots, which are the rows of the page table."""

    total: int
    """`CacheConfig.index_slots`."""
    used: int
    """Slots that sequences have now."""


class TierStats(Struct, frozen=True):
    """The size and the traffic of one tier."""

    quota_bytes: int
    """The tier's quota, as last set by the config or by `resize`."""
    size_bytes: int
    """The memory or disk space in use, including chunks that only a peer still maps. It exceeds
    the quota until a shrink ends."""
    pages: PageCounts
    """The tier's pages now."""
    moved_in_pages: int
    """Pages that have come from other tiers since the start."""
    evicted_pages: int
    """Pages that have been evicted since the start, to a lower tier or out of the cache."""


class CacheStats(Struct, frozen=True):
    """The result of `KVCacheManager.stats`."""

    pages: PageCounts
    """The device's pages: `total`, `free`, `cached` (evictable) and `held` (in use)."""
    index_slots: SlotCounts
    """The rows of the page table: `total` and `used`."""
    tiers: dict[Tier, TierStats]
    """For each tier that the cache has: `quota_bytes`, `size_bytes` in use, `pages`, and the totals
    `moved_in_pages` and `evicted_pages`."""
    queried_tokens: int
    """The tokens of all admitted prompts. A sequence counts once, however often it is admitted."""
    hit_tokens: int
    """How many of `queried_tokens` were found in the cache, in any tier."""
    suspended_sequences: int
    """How many sequences are SUSPENDED now."""
    corrupt_pages: int
    """Pages that were dropped for a wrong checksum on disk, or a failed copy between tiers."""
