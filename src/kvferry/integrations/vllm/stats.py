"""Hand-offs in vLLM's log and in its /metrics. Every rank reports its own part of each."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvferry.handoff import Progress

_DIRECTIONS = ("sent", "received")
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


@dataclass
class HandoffStats(KVConnectorStats):  # type: ignore[misc]
    """`data` has `(tokens, bytes, seconds)` under `sent` and `received`, causes under `failed`."""

    @classmethod
    def of(cls, outcomes: Progress) -> Self:
        stats = cls()
        stats.data["failed"] = [str(failure.cause) for failure in outcomes.failed.values()]
        for name, receipts in zip(_DIRECTIONS, (outcomes.sent, outcomes.received), strict=True):
            stats.data[name] = [(r.num_tokens, r.size_bytes, r.seconds) for r in receipts.values()]
        return stats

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
        return summary


class HandoffMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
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
            "From having blocks to load into until the KV is verified and confirmed.",
            by_direction,
            buckets=_BUCKETS_S,
        )
        self._failures = self._counter_cls(
            "vllm:kvferry_handoff_failures", "Failed hand-offs.", [*self._labelnames, "cause"]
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
