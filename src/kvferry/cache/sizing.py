"""Turns a cache's settings into each tier's quota and chunk size."""

import sys
from bisect import bisect_left
from functools import lru_cache

from msgspec import Struct

from kvferry.cache.config import CacheConfig, Tier
from kvferry.cache.window import count_pages, peak_pages
from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, LayerGroup, granularity

_CHUNKS_PER_QUOTA = 256
"""Few enough chunks to map and to export quickly, and enough that rounding loses under 0.4%."""
_GROWTH = 8
"""By default, `resize` can raise a quota to this many times its first size."""
_MAX_CHUNKS = 2 * _CHUNKS_PER_QUOTA * _GROWTH
TOKENS_PER_STATE = 1024
"""A size that is given in tokens includes one page of recurrent state for this many."""


class TierPlan(Struct, frozen=True):
    """A tier's first quota, the most that it can grow to, and the size of its pools' chunks."""

    tier: Tier
    size_bytes: int
    max_bytes: int
    chunk_size: int | None
    """None if there is no memory behind the pages, and so a chunk can be exactly one page."""

    def chunk_for(self, page_bytes: int) -> int:
        return self.chunk_size or page_bytes

    def bytes_for(self, counts: list[int], page_bytes: list[int]) -> int:
        """The bytes that `counts` pages of each group take, in whole chunks."""
        chunks = [self.chunk_for(size) for size in page_bytes]
        return sum(
            -(-num_pages * size // chunk) * chunk
            for num_pages, size, chunk in zip(counts, page_bytes, chunks, strict=True)
        )

    def check(self, size_bytes: int, page_bytes: list[int]) -> None:
        """Refuse a quota that this tier cannot have. A tier below the device may have 0."""
        least = self.bytes_for([1] * len(page_bytes), page_bytes)
        if size_bytes < least and (size_bytes or self.tier is Tier.DEVICE):
            raise KVFerryError(
                f"a {self.tier} cache of {size_bytes:,} bytes is too small for one page: "
                f"give it at least {least:,} bytes"
            )
        if size_bytes > sys.maxsize and self.tier is not Tier.DISK:
            raise KVFerryError(f"no machine has the {size_bytes:,} bytes of this {self.tier} cache")
        if size_bytes > self.max_bytes:
            raise KVFerryError(
                f"the {self.tier} cache can have at most {self.max_bytes:,} bytes, "
                f"not {size_bytes:,}: that limit is fixed when it starts"
            )


def page_mix(groups: tuple[LayerGroup, ...], tokens_per_page: int, num_pages: int) -> list[int]:
    """How many pages each group starts with, in a cache for `num_pages` pages of tokens.

    A state group gets a page for one sequence, a page for one snapshot, and another for every
    `TOKENS_PER_STATE` tokens. Later the groups pass chunks to each other, as traffic demands.
    """
    num_states = 2 + num_pages * tokens_per_page // TOKENS_PER_STATE
    return [num_states if group.state else num_pages for group in groups]


def bytes_for_tokens(groups: tuple[LayerGroup, ...], tokens_per_page: int, num_tokens: int) -> int:
    """The bytes that a cache of `num_tokens` takes, before it is rounded up to chunks."""
    counts = page_mix(groups, tokens_per_page, count_pages(num_tokens, tokens_per_page))
    return sum(
        n * group.page_bytes(tokens_per_page) for n, group in zip(counts, groups, strict=True)
    )


def plan_tiers(
    config: CacheConfig, groups: tuple[LayerGroup, ...], device: Device | None
) -> list[TierPlan]:
    page_bytes = [group.page_bytes(config.tokens_per_page) for group in groups]
    size, num_tokens = config.tokens_per_page, config.num_tokens or 0
    size_bytes = (
        bytes_for_tokens(groups, size, num_tokens) if num_tokens else config.size_bytes or 0
    )
    first = _plan(Tier.DEVICE, size_bytes, config.max_size_bytes, device)
    if num_tokens:
        counts = page_mix(groups, size, count_pages(num_tokens, size))
        size_bytes = first.bytes_for(counts, page_bytes)
        max_bytes = config.max_size_bytes or _GROWTH * size_bytes
        first = TierPlan(Tier.DEVICE, size_bytes, max_bytes, first.chunk_size)
    lower = {Tier.HOST: config.host_size_bytes, Tier.DISK: config.disk_size_bytes}
    host = None if device is None else HOST
    plans = [first, *(_plan(tier, size, None, host) for tier, size in lower.items() if size)]
    for plan in plans:
        plan.check(plan.size_bytes, page_bytes)
    return plans


@lru_cache(maxsize=64)
def longest_sequence(
    groups: tuple[LayerGroup, ...],
    tokens_per_page: int,
    plan: TierPlan,
    quota_bytes: int,
    step_tokens: int | None,
) -> int:
    """The most tokens that one sequence can reach in a quota, committed every `step_tokens`."""
    page_bytes = [group.page_bytes(tokens_per_page) for group in groups]

    def overflows(num_tokens: int) -> bool:
        counts = [peak_pages(group, num_tokens, step_tokens, tokens_per_page) for group in groups]
        return quota_bytes < plan.bytes_for(counts, page_bytes)

    return bisect_left(range(1, 2**31), True, key=overflows)


def _plan(tier: Tier, size_bytes: int, max_bytes: int | None, device: Device | None) -> TierPlan:
    max_bytes = max_bytes or _GROWTH * size_bytes
    if device is None:
        return TierPlan(tier, size_bytes, max_bytes, None)
    unit = granularity(device)
    wanted = max(size_bytes // _CHUNKS_PER_QUOTA, min(max_bytes // _MAX_CHUNKS, size_bytes // 16))
    return TierPlan(tier, size_bytes, max_bytes, max(wanted // unit, 1) * unit)
