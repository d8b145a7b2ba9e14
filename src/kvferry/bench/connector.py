"""`kvferry bench connector --vllm-python`: real vLLM pairs, ours beside NIXL's and one server."""

import logging
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from kvferry.bench.report import Report, Row, Value
from kvferry.bench.serve_load import Driver, Timing, random_requests, succeeded, summarize
from kvferry.bench.serve_systems import Running, System, router_system, running
from kvferry.bench.shapes import model_or_shape
from kvferry.bench.vllm_systems import Gpu, Vllm
from kvferry.errors import KVFerryError
from kvferry.serve.client import Client

logger = logging.getLogger(__name__)

_NUM_CLIENTS, _INPUT_TOKENS, _OUTPUT_TOKENS = 64, 1024, 128
_THROUGHPUT = f"{_NUM_CLIENTS} clients, {_INPUT_TOKENS:,} in, {_OUTPUT_TOKENS} out"
_IDLE_STEP = "a decode step, with no hand-off"
_LONG_ROUNDS = 3

# For a model of Llama-3.1-8B's size. They decide how many servers share the card at once.
_TOKEN_BYTES = 128 << 10
_SERVER_BYTES = 18 << 30
_SMALL_CACHE_TOKENS, _PREFILL_CACHE_TOKENS, _DECODE_CACHE_TOKENS = 12_288, 32_768, 81_920


class _Entry(NamedTuple):
    """One way to get an answer: a single server, or a pair behind a router."""

    name: str
    front: Running
    servers: Running
    decode: Driver
    """Goes straight to the server that decodes."""
    is_pair: bool

    async def send(self, num_requests: int, num_in: int, num_out: int) -> list[Timing]:
        """Send the requests from up to 64 clients, and check that decode computed no prompt."""
        before = await self._num_computed()
        requests = random_requests(num_requests, num_in, num_out)
        timings = succeeded(await self.front.driver.closed_loop(requests, _NUM_CLIENTS))
        if self.is_pair and (computed := await self._num_computed() - before) > num_requests:
            raise KVFerryError(f"the decode server of {self.name} computed {computed:g} tokens")
        return timings

    async def _num_computed(self) -> float:
        text = (await self.decode.client.get("/metrics")).decode()
        return read_metric(text, "vllm:prompt_tokens_by_source_total", source="local_compute")


class ConnectorBench:
    """Pairs that fit on the card together take turns, beside a single server."""

    def __init__(self, lengths: Sequence[int], rounds: int, gpu: Gpu | None) -> None:
        self._lengths, self._rounds, self._gpu = lengths, rounds, gpu
        self._max_tokens = max(*lengths, _INPUT_TOKENS) + _OUTPUT_TOKENS
        self._rows: list[Row] = []

    async def run(self, python: str, model: str | None) -> Report:
        """With no `model`, serve random weights in Llama-3.1-8B's shape."""
        flags: tuple[str, ...] = ("--max-model-len", str(self._max_tokens))
        flags += () if model else ("--load-format", "dummy", "--skip-tokenizer-init")
        with model_or_shape(model) as (folder, title):
            await self._compare(Vllm(python, folder, "bfloat16", self._gpu is not None, flags))
        place = f"compiled, on one {self._gpu.name}" if self._gpu else "eager, on the CPU"
        return Report(f"vLLM with {title}, {place}", self._rows)

    async def _compare(self, vllm: Vllm) -> None:
        small, *sizes = (
            max(num_tokens, 2 * self._max_tokens) * _TOKEN_BYTES
            for num_tokens in (_SMALL_CACHE_TOKENS, _PREFILL_CACHE_TOKENS, _DECODE_CACHE_TOKENS)
        )
        connectors, num_at_once = ["kvferry", "nixl"], 2
        if self._gpu:
            connectors.append("nixl-push")
            room = self._gpu.size_bytes - _SERVER_BYTES - small
            num_at_once = max(1, room // (2 * _SERVER_BYTES + sum(sizes)))
        pairs = [vllm.pair(connector, sizes) for connector in connectors]
        for first in range(0, len(pairs), num_at_once):
            systems = pairs[first : first + num_at_once]
            async with AsyncExitStack() as stack:
                alone = vllm.alone(small, num_shares=2)
                single, *started = await stack.enter_async_context(running(alone, *systems))
                name = f"one server, beside {systems[0].name}" if first else "one server"
                entries = [_Entry(name, single, single, single.driver, is_pair=False)]
                for system, servers in zip(systems, started, strict=True):
                    entries += await stack.enter_async_context(_entries(system, servers))
                await self._measure(entries)

    async def _measure(self, entries: list[_Entry]) -> None:
        for entry in entries:
            for length in (*self._lengths, *self._lengths):
                await entry.send(1, length, 2)
            entry.servers.restore_cores()
        for entry in () if self._gpu else entries:
            entry.servers.pause()
        await self._first_tokens(entries)
        if self._gpu:
            own = [entry for entry in entries if entry.front is entry.servers]
            await self._idle_steps(own)
            await self._throughputs(own[1:])

    async def _first_tokens(self, entries: list[_Entry]) -> None:
        times: dict[tuple[int, str], list[float]] = defaultdict(list)
        for entry in entries * self._rounds:
            if not self._gpu:  # two cores are too few for servers that poll while they wait
                await entry.servers.resume()
                await entry.front.resume()
            await entry.send(1, min(self._lengths), 2)  # it has been idle while the others ran
            for length in self._lengths:
                (timing,) = await entry.send(1, length, 2)
                times[length, entry.name].append(timing.token_times[0] - timing.sent_at)
            if not self._gpu:
                entry.servers.pause()
        for length in self._lengths:
            medians = [statistics.median(times[length, entry.name]) for entry in entries]
            for entry, seconds in zip(entries, medians, strict=True):
                added = {"added_ms": 1000 * (seconds - medians[0])} if entry.is_pair else {}
                self._add(f"{length:,} tokens, first token", entry, seconds, **added)

    async def _idle_steps(self, entries: list[_Entry]) -> None:
        times: dict[str, list[float]] = defaultdict(list)
        for entry in entries * _LONG_ROUNDS:
            requests = random_requests(1, 32, _OUTPUT_TOKENS)
            summary = summarize(await entry.decode.closed_loop(requests, 1))
            times[entry.name].append(summary["inter_token_p50_ms"] / 1000)
        for entry in entries:
            self._add(_IDLE_STEP, entry, statistics.median(times[entry.name]))

    async def _throughputs(self, entries: list[_Entry]) -> None:
        times: dict[str, list[float]] = defaultdict(list)
        for entry in entries * _LONG_ROUNDS:
            timings = await entry.send(2 * _NUM_CLIENTS, _INPUT_TOKENS, _OUTPUT_TOKENS)
            times[entry.name].append(summarize(timings)["seconds"])
        for entry in entries:
            seconds = statistics.median(times[entry.name])
            rate = 2 * _NUM_CLIENTS * _OUTPUT_TOKENS / seconds
            self._add(_THROUGHPUT, entry, seconds, tokens_per_s=rate)

    def _add(self, case: str, entry: _Entry, seconds: float, **details: Value) -> None:
        logger.info("%s, %s: %.2f ms", case, entry.name, 1000 * seconds)
        self._rows.append(Row(case, entry.name, seconds, details))


@asynccontextmanager
async def _entries(system: System, servers: Running) -> AsyncIterator[list[_Entry]]:
    """Our pair is also measured behind a router that calls it as other proxies do."""
    async with AsyncExitStack() as stack:
        client = Client(f"http://127.0.0.1:{system.worker_ports[1]}")
        decode = await Driver.connect(await stack.enter_async_context(client))
        fronts = [servers]
        if system.name == "vllm-kvferry":
            name, flag = f"{system.name}, context-first", "--handoff-order=context-first"
            router = router_system(name, system.worker_ports, flag)
            fronts += await stack.enter_async_context(running(router))
        yield [_Entry(front.name, front, servers, decode, is_pair=True) for front in fronts]


def read_metric(text: str, name: str, **labels: str) -> float:
    """The sum of a metric's samples that have these labels, in Prometheus's text format."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
