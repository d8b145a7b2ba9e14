"""Replay a trace through each routing policy, onto prefill workers that have real cache managers.

No model runs. Each worker computes its queue at a fixed rate, which gives the policies a load.
"""

import statistics
import time
from collections import deque
from typing import get_args

from kvferry.bench.report import Report, Row
from kvferry.bench.trace import TOKENS_PER_ID, Trace
from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.errors import KVFerryError
from kvferry.memory import LayerGroup
from kvferry.serve.router.config import PolicyName
from kvferry.serve.router.policy import Load, Policy
from kvferry.serve.router.prefixes import PrefixIndex, Sketch

_GROUP = LayerGroup(layers=(0,), num_heads=1, head_dim=1, dtype="uint8")
_UTILIZATION = 0.8
"""How busy the workers would be if nothing were ever cached."""


class _Worker:
    def __init__(self, config: CacheConfig, cache_tokens: int, tokens_per_s: float) -> None:
        self.load = Load(PrefixIndex(cache_tokens))
        self.num_requests = self.input_tokens = self.computed_tokens = 0
        self._cache = KVCacheManager([_GROUP], config)
        self._tokens_per_s = tokens_per_s
        self._queue: deque[tuple[float, int]] = deque()
        """When each prompt will be done, and what it adds to the load until then."""

    def advance(self, now_s: float) -> None:
        while self._queue and self._queue[0][0] <= now_s:
            self.load.num_tokens -= self._queue.popleft()[1]

    def prefill(self, sequence: Sequence, expected_tokens: int, now_s: float) -> None:
        computed_tokens = len(sequence)
        if self._cache.prepare_context(sequence):
            computed_tokens -= sequence.num_cached
            self._cache.commit(sequence, len(sequence))
            self._cache.free_resources(sequence)
        self.num_requests += 1
        self.input_tokens += len(sequence)
        self.computed_tokens += computed_tokens
        start_s = self._queue[-1][0] if self._queue else now_s
        self._queue.append((start_s + computed_tokens / self._tokens_per_s, expected_tokens))
        self.load.num_tokens += expected_tokens


def compare_policies(trace: Trace, num_workers: int, cache_tokens: int) -> Report:
    """A row's time is the policy's for one prompt. Its loads are the busiest worker's."""
    if not trace.has_prefixes:
        raise KVFerryError("this trace has no hash_ids, so no policy could find a prefix to reuse")
    requests = [request for request in trace.requests if request.input_tokens]
    requests.sort(key=lambda request: request.arrival_s)
    input_tokens = sum(request.input_tokens for request in requests)
    tokens_per_s = input_tokens / max(requests[-1].arrival_s, 1) / num_workers / _UTILIZATION
    config = CacheConfig(num_tokens=cache_tokens, tokens_per_page=TOKENS_PER_ID, reuse="pages")

    names = get_args(PolicyName)
    policies = {name: Policy(name) for name in names}
    fleets = {
        name: [_Worker(config, cache_tokens, tokens_per_s) for _ in range(num_workers)]
        for name in names
    }
    times: dict[str, list[float]] = {name: [] for name in names}
    for request in requests:
        prompt = request.prompt()
        sketch = Sketch.of_tokens(prompt.tolist())
        for name, workers in fleets.items():
            for worker in workers:
                worker.advance(request.arrival_s)
            start = time.perf_counter()
            chosen, expected_tokens = policies[name].assign(workers, sketch)
            times[name].append(time.perf_counter() - start)
            chosen.prefill(Sequence(prompt), expected_tokens, request.arrival_s)

    case = f"{num_workers} workers of {cache_tokens:,} tokens"
    rows = [
        Row(case, name, statistics.median(times[name]), _details(workers, input_tokens))
        for name, workers in fleets.items()
    ]
    return Report(f"Routing {len(requests):,} prompts", rows)


def _details(workers: list[_Worker], input_tokens: int) -> dict[str, float]:
    loads = {
        "requests": [worker.num_requests for worker in workers],
        "input_tokens": [worker.input_tokens for worker in workers],
        "computed_tokens": [worker.computed_tokens for worker in workers],
    }
    peaks = {
        f"most_{name}_over_mean": max(each) / statistics.mean(each) for name, each in loads.items()
    }
    return {"hit_rate": 1 - sum(loads["computed_tokens"]) / input_tokens, **peaks}
