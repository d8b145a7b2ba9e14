"""`kvferry bench connector --vllm-python`: real vLLM pairs on the CPU, ours beside NIXL's."""

import statistics
from contextlib import AsyncExitStack
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from kvferry.bench.report import Report, Row
from kvferry.bench.serve_load import random_prompt
from kvferry.bench.serve_systems import Running, running, vllm_pair_system
from kvferry.errors import KVFerryError
from kvferry.serve.client import Client

_TRANSFER_METRICS = {
    "kvferry": "vllm:kvferry_handoff_seconds",
    "nixl": "vllm:nixl_xfer_time_seconds",
}
_PREFILL_METRIC = "vllm:e2e_request_latency_seconds"
_WARM_UPS = 2


class _Times(NamedTuple):
    transfer: float
    """As the connector itself reports it to vLLM."""
    first_token: float
    first_token_less_prefill: float
    """Prefill does the same work under both connectors, and varies by more than they take."""


class _Pair(NamedTuple):
    connector: str
    servers: Running
    prefill: Client
    decode: Client

    async def measure(self, num_tokens: int) -> _Times:
        before = await self._totals()
        timing = await self.servers.driver.send(random_prompt(num_tokens), max_tokens=1)
        if timing.error is not None:
            raise KVFerryError(f"a request over {self.connector} failed: {timing.error}")
        totals = zip(await self._totals(), before, strict=True)
        count, transfer, prefill = (now - then for now, then in totals)
        if count != 1:
            raise KVFerryError(f"a request over {self.connector} made {count:g} transfers")
        first_token = timing.token_times[0] - timing.sent_at
        return _Times(transfer, first_token, first_token - prefill)

    async def _totals(self) -> tuple[float, float, float]:
        decode, prefill = [(await c.get("/metrics")).decode() for c in (self.decode, self.prefill)]
        transfer = _TRANSFER_METRICS[self.connector]
        return (
            read_metric(decode, f"{transfer}_count"),
            read_metric(decode, f"{transfer}_sum"),
            read_metric(prefill, f"{_PREFILL_METRIC}_sum"),
        )


async def bench_connectors(python: str, model: str, lengths: list[int], rounds: int) -> Report:
    """The pairs take turns, and the one that waits is stopped."""
    times: dict[tuple[int, str], list[_Times]] = {}
    async with AsyncExitStack() as stack:
        pairs = [await _start(stack, python, model, name) for name in _TRANSFER_METRICS]
        for _ in range(rounds):
            for pair in pairs:
                await pair.servers.resume()
                await pair.measure(min(lengths))  # whatever has come due while it was stopped
                for length in lengths:
                    sample = await pair.measure(length)
                    times.setdefault((length, pair.connector), []).append(sample)
                pair.servers.pause()
            pairs.reverse()
    rows = [
        Row(f"{length:,} tokens, {name.replace('_', ' ')}", connector, statistics.median(seconds))
        for (length, connector), samples in sorted(times.items())
        for name, seconds in zip(_Times._fields, zip(*samples, strict=True), strict=True)
    ]
    return Report(f"vLLM's prefill and decode on {model}, bfloat16", rows)


async def _start(stack: AsyncExitStack, python: str, model: str, connector: str) -> _Pair:
    system = vllm_pair_system(python, model, "bfloat16", connector)
    servers = await stack.enter_async_context(running(system))
    prefill, decode = [
        await stack.enter_async_context(Client(f"http://127.0.0.1:{port}"))
        for port in system.worker_ports
    ]
    pair = _Pair(connector, servers, prefill, decode)
    for _ in range(_WARM_UPS):
        await pair.measure(64)
    servers.restore_cores()
    servers.pause()
    return pair


def read_metric(text: str, name: str, **labels: str) -> float:
    """The sum of a metric's samples that have these labels, in Prometheus's text format."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
