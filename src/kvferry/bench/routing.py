"""`kvferry bench routing`: replay a trace through each routing policy, onto real cache managers."""

import time
from typing import get_args

from kvferry.bench.report import Report, Row
from kvferry.cache import Sequence
from kvferry.errors import KVFerryError
from kvferry.replay.fleet import Fleet, FleetConfig, Worker
from kvferry.replay.trace import Trace
from kvferry.serve.router.config import PolicyName

_METHOD = (
    "This is a simulation with real cache managers and policies, in which no model runs. Rates are "
    "shares of all prompt tokens. A time is the mean that a policy takes to choose a worker."
)


class _TimedFleet(Fleet):
    routing_s = 0.0

    def route(self, prompt: Sequence, now_s: float) -> tuple[Worker, int]:
        start_s = time.perf_counter()
        choice = super().route(prompt, now_s)
        self.routing_s += time.perf_counter() - start_s
        return choice


def compare_policies(trace: Trace, num_workers: int, cache_tokens: int) -> Report:
    if not trace.has_prefixes:
        raise KVFerryError("this trace has no hash_ids, so no policy could find a prefix to reuse")
    case, rows = f"{num_workers} workers of {cache_tokens:,} tokens", []
    for policy in get_args(PolicyName):
        config = FleetConfig(
            tokens_per_page=trace.tokens_per_id,
            cache_tokens=cache_tokens,
            num_workers=num_workers,
            policy=policy,
        )
        with _TimedFleet(trace, config) as fleet:
            for request in trace:
                fleet.serve(request)
            outcome = fleet.outcome()
        from_peers = outcome.share(outcome.prompt_tokens["peer"])
        details = {
            "hit_rate": outcome.hit_rate,
            "own_hit_rate": outcome.hit_rate - from_peers,
            "peer_hit_rate": from_peers,
            **outcome.balance(),
        }
        rows.append(Row(case, policy, fleet.routing_s / trace.num_requests, details))
    plotted = ("hit_rate", "own_hit_rate", "most_computed_tokens_over_mean")
    title = f"Simulated routing of a trace's {trace.num_requests:,} prompts"
    return Report(title, _METHOD, rows, plotted=plotted)
