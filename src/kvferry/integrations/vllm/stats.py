"""Reports hand-offs and the store in vLLM's log and its `/metrics`.

Each rank reports its own share of the transfers, and the scheduler connector reports the lookups.
"""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvferry.handoff import Progress
from kvferry.store import StoreStats

_DIRECTIONS = ("sent", "received")
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_STORE_COUNTS = {
    "hits": "Loads from the store that brought any tokens.",
    "hit_tokens": "Tokens whose KV was loaded from the store.",
    "read_bytes": "Bytes read from the store.",
    "written_bytes": "Bytes written to the store.",
    "failed_saves": "Saves that the store refused, or that made no progress.",
    "cancelled_saves": "Saves that were cancelled because a request needed their blocks.",
}


@dataclass
class ConnectorStats(KVConnectorStats):  # type: ignore[misc]
    """The events of one interval. Every value in `data` is a list, so aggregating concatenates.

    - `sent` and `received` have `(tokens, bytes, seconds)` for each hand-off.
    - `failed` has the cause of each failed hand-off.
    - `store` and `store_misses` have `(name, count)`.
    """

    @classmethod
    def of(cls, outcomes: Progress) -> Self:
        stats = cls()
        stats.data["failed"] = [str(failure.cause) for failure in outcomes.failed.values()]
        for name, receipts in zip(_DIRECTIONS, (outcomes.sent, outcomes.received), strict=True):
            stats.data[name] = [(r.num_tokens, r.size_bytes, r.seconds) for r in receipts.values()]
        return stats

    def add_store(self, before: StoreStats, now: StoreStats) -> None:
        """Record the difference between two readings of the store's running totals."""
        counts = ((name, getattr(now, name) - getattr(before, name)) for name in _STORE_COUNTS)
        misses = ((cause, n - before.misses.get(cause, 0)) for cause, n in now.misses.items())
        self.data["store"] = [each for each in counts if each[1]]
        self.data["store_misses"] = [each for each in misses if each[1]]

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not any(self.data.values())

    def aggregate(self, other: KVConnectorStats) -> Self:
        for name, entries in other.data.items():
            self.data[name] = [*self.data.get(name, ()), *entries]
        return self

    def reduce(self) -> dict[str, int | float]:
        causes = Counter(self.data.get("failed", ()))
        summary: dict[str, int | float] = {f"failed ({name})": n for name, n in causes.items()}
        for direction in _DIRECTIONS:
            if receipts := self.data.get(direction):
                _, sizes, seconds = zip(*receipts, strict=True)
                summary[direction] = len(receipts)
                summary[f"{direction} MB"] = round(sum(sizes) / 1e6, 1)
                summary[f"{direction} median ms"] = round(1e3 * statistics.median(seconds), 2)
        for key, title in (("store", "store {}"), ("store_misses", "store misses ({})")):
            for name, count in self.data.get(key, ()):
                label = title.format(name.replace("_", " "))
                summary[label] = summary.get(label, 0) + count
        return summary


class ConnectorMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        by_direction = [*self._labelnames, "direction"]
        self._tokens = self._counter_cls(
            "vllm:kvferry_handoff_tokens", "Tokens whose KV was handed off.", by_direction
        )
        self._bytes = self._counter_cls(
            "vllm:kvferry_handoff_bytes", "Bytes of KV handed off.", by_direction
        )
        self._seconds = self._histogram_cls(
            "vllm:kvferry_handoff_seconds",
            "Time from when decode has blocks to load into until the KV is verified and confirmed.",
            by_direction,
            buckets=_BUCKETS_S,
        )
        self._failures = self._counter_cls(
            "vllm:kvferry_handoff_failures", "Failed hand-offs.", [*self._labelnames, "cause"]
        )
        self._store = {
            name: self._counter_cls(f"vllm:kvferry_store_{name}", meaning, self._labelnames)
            for name, meaning in _STORE_COUNTS.items()
        }
        self._misses = self._counter_cls(
            "vllm:kvferry_store_misses",
            "Lookups in the store that found nothing, and loads that fell short.",
            [*self._labelnames, "cause"],
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for direction in _DIRECTIONS:
            for num_tokens, size_bytes, seconds in transfer_stats_data.get(direction, ()):
                self._tokens.labels(*engine, direction).inc(num_tokens)
                self._bytes.labels(*engine, direction).inc(size_bytes)
                self._seconds.labels(*engine, direction).observe(seconds)
        for cause in transfer_stats_data.get("failed", ()):
            self._failures.labels(*engine, cause).inc()
        for name, count in transfer_stats_data.get("store", ()):
            self._store[name].labels(*engine).inc(count)
        for cause, count in transfer_stats_data.get("store_misses", ()):
            self._misses.labels(*engine, cause).inc(count)
