"""What a cache holds, and what it has done since it started."""

from msgspec import Struct

from kvferry.cache.config import Tier


class PageCounts(Struct, frozen=True):
    """Summed over layer groups. `total` is `free + cached + held`."""

    total: int
    free: int
    cached: int
    """Evictable, as suspended sequences' pages are too."""
    held: int


class SlotCounts(Struct, frozen=True):
    total: int
    used: int


class TierStats(Struct, frozen=True):
    quota_bytes: int
    size_bytes: int
    """What it occupies, with chunks that a peer still maps. Above the quota until a shrink ends."""
    pages: PageCounts
    moved_in_pages: int
    """From other tiers."""
    evicted_pages: int
    """To a lower tier, or out of the cache."""


class CacheStats(Struct, frozen=True):
    pages: PageCounts
    """On the device."""
    index_slots: SlotCounts
    tiers: dict[Tier, TierStats]
    queried_tokens: int
    """In admitted prompts, each counted once however often it is preempted."""
    hit_tokens: int
    suspended_sequences: int
    corrupt_pages: int
    """Read from disk with a wrong checksum, or lost in a copy between tiers, and so missed."""
