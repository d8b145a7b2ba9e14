"""The scheduler's current load, and its totals since it started."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from kvferry.cache import CacheStats, Sequence
from kvferry.store import StoreStats


@dataclass
class HandoffTotals:
    completed: int = 0
    recomputed: int = 0
    size_bytes: int = 0
    num_tokens: int = 0
    seconds: float = 0.0
    failures: Counter[str] = field(default_factory=Counter)


class Origins(dict[str, int]):
    """Counts prompt tokens by where their KV came from. Each token is counted once."""

    def __init__(self) -> None:
        names = "device", "host", "disk", "store", "peer", "handoff", "computed"
        super().__init__(dict.fromkeys(names, 0))

    def count(self, sequence: Sequence, prompt_tokens: int, fetched_from: str) -> None:
        """Count a prompt whose cached and fetched tokens are committed, before any is computed."""
        for tier, num_tokens in sequence.num_loaded.items():
            self[tier.value] += num_tokens
        self["device"] += sequence.num_cached - sum(sequence.num_loaded.values())
        self[fetched_from] += sequence.num_committed - sequence.num_cached
        self["computed"] += prompt_tokens - sequence.num_committed


class SchedulerStats(Struct, frozen=True, kw_only=True):
    requests: int
    waiting: int
    preemptions: int
    open_handoffs: int
    quarantined_handoffs: int
    handoffs: HandoffTotals
    prompt_tokens: dict[str, int]
    store: StoreStats | None
    cache: CacheStats
    capacity_tokens: int
    max_request_tokens: int
