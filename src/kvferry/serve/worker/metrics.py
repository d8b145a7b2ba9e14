"""Prometheus metrics. No label ever holds what a client sent."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvferry.engine import HandoffEnded
from kvferry.handoff import Failure
from kvferry.serve.api import WorkerStatus

_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2.5, 5)]


class Metrics:
    """Events are counted as they happen. State is read from the worker's status at each scrape."""

    def __init__(self, status: Callable[[], WorkerStatus]) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_StatusCollector(status))
        self.first_token, self.inter_token = _Latencies(), _Latencies()
        self._registry.register(_TokenCollector(self.first_token, self.inter_token))
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in accepted prompts")
        self.refused_clients = self._counter(
            "refused_clients", "Requests refused because too many files were open"
        )
        link = ("direction", "transport")
        self._handoff_time = self._histogram("handoff", "Duration of completed hand-offs", *link)
        self._handoff_bytes = self._counter("handoff_bytes", "KV moved", *link)
        self._handoff_tokens = self._counter("handoff_tokens", "Tokens whose KV moved", *link)
        self._handoff_failures = self._counter(
            "handoff_failures", "Hand-offs that failed or were cancelled", "direction", "cause"
        )

    def observe_handoff(self, ended: HandoffEnded) -> None:
        outcome = ended.outcome
        if isinstance(outcome, Failure):
            self._handoff_failures.labels(ended.direction, outcome.cause.value).inc()
            return
        link = (ended.direction, outcome.transport)
        self._handoff_time.labels(*link).observe(outcome.seconds)
        self._handoff_bytes.labels(*link).inc(outcome.size_bytes)
        self._handoff_tokens.labels(*link).inc(outcome.num_tokens)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, "kvferry", registry=self._registry)

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(
            name, text, labels, "kvferry", unit="seconds", buckets=_SECONDS, registry=self._registry
        )


class _Latencies:
    """A histogram that is updated for every token. Only the event loop does so, without a lock."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_SECONDS) + 1)
        self._sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum_s += seconds

    def family(self, name: str, text: str) -> Metric:
        bounds = [*map(floatToGoString, _SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self.counts), strict=True))
        return HistogramMetricFamily(f"kvferry_{name}", text, buckets, self._sum_s, unit="seconds")


class _TokenCollector(Collector):
    def __init__(self, first: _Latencies, later: _Latencies) -> None:
        self._first, self._later = first, later

    def collect(self) -> Iterator[Metric]:
        yield self._first.family(
            "time_to_first_token", "Time from a request's arrival here to a choice's first token"
        )
        yield self._later.family("inter_token_latency", "Time between a choice's tokens")
        total = sum(self._first.counts) + sum(self._later.counts)
        yield CounterMetricFamily("kvferry_generated_tokens", "Tokens given to clients", total)


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], WorkerStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        if status.pages.total:
            yield from _for_llm_d(status)
            yield from _scheduler(status)
            yield from _cache(status)
            yield from _origins(status)


def _for_llm_d(status: WorkerStatus) -> Iterator[Metric]:
    """The metrics that llm-d routes on, under the names that vLLM gives them."""
    model = {"model_name": status.model}
    running, usage = status.requests - status.waiting, status.pages.held / status.pages.total
    shape = {"block_size": str(status.tokens_per_page), "num_gpu_blocks": str(status.pages.total)}
    for name, text, labels, value in (
        ("num_requests_waiting", "Prompts that wait for admission", model, status.waiting),
        ("num_requests_running", "Admitted prompts", model, running),
        ("kv_cache_usage_perc", "The share of pages that are held, from 0 to 1", model, usage),
        ("cache_config_info", "The cache's shape, in the labels", shape, 1),
    ):
        gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
        gauge.add_metric(list(labels.values()), value)
        yield gauge


def _scheduler(status: WorkerStatus) -> Iterator[Metric]:
    handoffs = status.handoffs
    for name, text, value in (
        ("index_slots_used", "Rows of the page table in use", status.index_slots.used),
        ("handoffs_open", "Hand-offs that are not yet released", handoffs.open),
        ("handoffs_quarantined", "Ended hand-offs whose copy may still run", handoffs.quarantined),
    ):
        yield GaugeMetricFamily(f"kvferry_{name}", text, value)
    for name, text, value in (
        ("preemptions", "Sequences preempted to free their pages", status.preemptions),
        ("handoffs_recomputed", "Failed hand-offs whose KV was computed here", handoffs.recomputed),
        ("cache_queried_tokens", "Tokens looked up in the cache", status.cache["queried_tokens"]),
        ("cache_hit_tokens", "Tokens found in the cache", status.cache["hit_tokens"]),
        ("cache_corrupt_pages", "Pages that failed their checksum", status.cache["corrupt_pages"]),
    ):
        yield CounterMetricFamily(f"kvferry_{name}", text, value)


def _origins(status: WorkerStatus) -> Iterator[Metric]:
    text = "Prompt tokens taken in, by where their KV came from"
    yield _by_label("prompt_tokens_by_origin", text, "origin", status.prompt_tokens)
    if status.store is None:
        return
    text = "Lookups in the store that found nothing, and loads that fell short"
    yield _by_label("store_misses", text, "cause", status.store["misses"])
    for name, text in (
        ("hits", "Loads from the store that brought any tokens"),
        ("hit_tokens", "Tokens loaded from the store"),
        ("read_bytes", "Bytes read from the store"),
        ("written_objects", "Objects written to the store"),
        ("written_bytes", "Bytes written to the store"),
        ("failed_saves", "Saves to the store that met an error"),
        ("cancelled_saves", "Saves that were given up because requests needed their pages"),
    ):
        yield CounterMetricFamily(f"kvferry_store_{name}", text, status.store[name])


def _by_label(name: str, text: str, label: str, counts: dict[str, int]) -> Metric:
    metric = CounterMetricFamily(f"kvferry_{name}", text, labels=[label])
    for value, count in counts.items():
        metric.add_metric([value], count)
    return metric


def _cache(status: WorkerStatus) -> Iterator[Metric]:
    pages = GaugeMetricFamily("kvferry_pages", "Pages on the device", labels=["state"])
    for state in ("free", "cached", "held"):
        pages.add_metric([state], getattr(status.pages, state))
    yield pages
    for family, name, text in (
        (GaugeMetricFamily, "quota_bytes", "The most that the tier may take"),
        (GaugeMetricFamily, "size_bytes", "The memory or disk that the tier takes"),
        (CounterMetricFamily, "moved_in_pages", "Pages that came from another tier"),
        (CounterMetricFamily, "evicted_pages", "Pages evicted from the tier"),
    ):
        metric = family(f"kvferry_tier_{name}", text, labels=["tier"])
        for tier, stats in status.cache["tiers"].items():
            metric.add_metric([tier], stats[name])
        yield metric
