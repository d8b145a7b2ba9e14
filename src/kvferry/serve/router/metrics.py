"""The router's Prometheus metrics. Its workers' are included, so that one scrape is enough."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.http_client import WorkerLost
from kvferry.serve.router.worker import CHECK_TIMEOUT_S, Fallback, Worker, WorkerRefusal

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class RouterMetrics:
    def __init__(self, fleet: Fleet, num_waiting: Callable[[], int]) -> None:
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        self.prompts = Counter(
            "kvferry_router_prompts",
            "Prompts routed, by whether a prefill worker (remote) or decode (local) computes them.",
            ["prefill"],
            registry=registry,
        )
        self.fallbacks = {
            Fallback.NO_PREFILL_WORKER: Counter(
                "kvferry_router_prefill_fallbacks",
                "Prompts that decode computes because no prefill worker is ready.",
                registry=registry,
            ),
            Fallback.OTHER_VERSION: Counter(
                "kvferry_router_version_fallbacks",
                "Prompts that decode computes because no ready prefill worker speaks its version.",
                registry=registry,
            ),
        }
        self.loans = Counter(
            "kvferry_router_loans",
            "Prefixes asked of a peer's cache, by whether they were lent in time or missed.",
            ["outcome"],
            registry=registry,
        )
        self.refused_clients = Counter(
            "kvferry_router_refused_clients",
            "Requests refused because the router may open no more files.",
            registry=registry,
        )
        self.errors = Counter(
            "kvferry_router_errors",
            "Requests that ended in an error, by HTTP status.",
            ["status"],
            registry=registry,
        )
        self.retries = Counter(
            "kvferry_router_retries",
            "Prompts routed again because a worker failed before their first token.",
            registry=registry,
        )
        self.queue_time = Histogram(
            "kvferry_router_queue_seconds",
            "The wait for room on a decode worker.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token = Histogram(
            "kvferry_router_first_token_seconds",
            "From a streamed request's arrival to its first token: queue, prefill and hand-off.",
            buckets=_SECONDS,
            registry=registry,
        )
        waiting = Gauge("kvferry_router_waiting", "Prompts in the queue.", registry=registry)
        waiting.set_function(num_waiting)
        self._ready = Gauge(
            "kvferry_router_ready_workers",
            "Workers that get requests.",
            ["role"],
            registry=registry,
        )

    async def render(self) -> bytes:
        self._ready.labels("prefill").set(len(self._fleet.prefill_workers()))
        self._ready.labels("decode").set(len(self._fleet.decode_workers()))
        texts = await asyncio.gather(*map(_scrape, self._fleet.workers))
        return generate_latest(self._registry) + await asyncio.to_thread(
            generate_latest, _WorkerMetrics(texts)
        )


async def _scrape(worker: Worker) -> tuple[Worker, str]:
    with contextlib.suppress(WorkerLost, WorkerRefusal):
        text = await worker.read("/metrics", timeout_s=CHECK_TIMEOUT_S)
        return worker, text.decode(errors="replace")
    return worker, ""


class _WorkerMetrics(Collector):
    """Merges the workers' `/metrics` replies, and labels each sample with its worker and role."""

    def __init__(self, texts: Iterable[tuple[Worker, str]]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for worker, text in self._texts:
            origin = {"worker": worker.url, "role": worker.role}
            with contextlib.suppress(ValueError):
                for family in text_string_to_metric_families(text):
                    samples = [one._replace(labels=one.labels | origin) for one in family.samples]
                    family.samples = []
                    merged.setdefault(family.name, family).samples += samples
        return merged.values()
