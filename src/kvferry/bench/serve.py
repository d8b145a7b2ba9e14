"""`kvferry bench serve`: load on a running server, or comparisons of servers that it starts."""

import asyncio
import contextlib
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvferry.bench.plot import new_figure
from kvferry.bench.report import Report, Row, Value
from kvferry.bench.serve_load import TOKEN_IDS, Driver, Timing, random_prompt, summarize
from kvferry.bench.serve_systems import Running, System, kvferry_system, running
from kvferry.bench.vllm_systems import Vllm
from kvferry.replay.trace import Trace
from kvferry.serve.client import Client
from kvferry.serve.router.worker import normalize_url

_Summary = dict[str, float]
_Loads = dict[str, Callable[[Driver], Awaitable[list[Timing]]]]
"""By the name of their case."""

_NUM_STREAMS = 4
_NUM_ARRIVALS = 4
_LONG_PROMPT_TOKENS = 2048
_OVERLOAD = 3
_OVERLOAD_S = 20


class Workload(Struct, frozen=True):
    input_tokens: int
    output_tokens: int

    def requests(self, count: int) -> Iterator[tuple[list[int], int]]:
        return ((random_prompt(self.input_tokens), self.output_tokens) for _ in range(count))

    def arrivals(self, count: int, per_s: float) -> Iterator[tuple[float, list[int], int]]:
        """A Poisson process, the same for every system."""
        times = np.random.default_rng(0).exponential(1 / per_s, count).cumsum().tolist()
        return ((at_s, *one) for at_s, one in zip(times, self.requests(count), strict=True))

    def at_rate(self, per_s: float, count: int | None) -> _Loads:
        arrivals = self.arrivals(count or 64, per_s)
        return {f"{self}, {per_s:g} a second": partial(Driver.open_loop, arrivals=arrivals)}

    def from_clients(self, counts: Sequence[int], num_requests: int | None) -> _Loads:
        return {
            f"{self}, {clients} at once": partial(
                Driver.closed_loop,
                requests=self.requests(num_requests or 4 * clients),
                num_clients=clients,
            )
            for clients in counts
        }

    def __str__(self) -> str:
        return f"{self.input_tokens} in, {self.output_tokens} out"


def _row(case: str, system: str, rounds: Sequence[_Summary], **more: Value) -> Row:
    medians = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
    return Row(case, system, medians.pop("seconds"), {**medians, **more})


def trace_load(trace: Trace, count: int | None, speed: float) -> _Loads:
    requests = list(islice(trace, count))
    arrivals = (
        (
            request.arrival_s / speed,
            (request.prompt(len(TOKEN_IDS)) + TOKEN_IDS.start).tolist(),
            max(request.output_tokens, 1),
        )
        for request in requests
    )
    return {f"trace at {speed:g}x": partial(Driver.open_loop, arrivals=arrivals)}


async def drive(url: str, api_key: str | None, model: str | None, loads: _Loads) -> Report:
    """Put each load in turn on a server that is already running."""
    rows, notes = [], []
    async with Client(normalize_url(url), api_key) as client:
        driver = await Driver.connect(client, model)
        for case, load in loads.items():
            timings = await load(driver)
            rows.append(_row(case, driver.model, [summarize(timings)]))
            if errors := [timing.error for timing in timings if timing.error]:
                notes.append(f"{case}: {len(errors)} requests failed, the first with: {errors[0]}")
    return Report(f"Serving at {url}", rows, notes)


def show(report: Report, as_json: bool, path: Path | None) -> None:
    """Print a report, and plot its latency percentiles, or its times if it has none."""
    rows = [row for row in report.rows if "completed" in row.details]
    report.show(as_json, None if rows else path)
    if path is None or not rows:
        return
    with new_figure(path, height=2 + 0.5 * len(rows)) as axes:
        for name, offset in (("first_token", -0.15), ("inter_token", 0.15)):
            color, label = f"C{int(offset > 0)}", f"{name.replace('_', '-')}: p50, p90, p99, max"
            for number, row in enumerate(rows):
                points = [value for key, value in row.details.items() if key.startswith(name)]
                heights = [number + offset] * len(points)
                axes.plot(points, heights, "o-", color=color, label=None if number else label)
        labels = [
            f"{row.case}\n{row.system}: {row.details['tokens_per_s']:.0f} tokens/s" for row in rows
        ]
        axes.set_yticks(range(len(rows)), labels)
        axes.set(title=report.title, xscale="log", xlabel="ms", ylim=(len(rows) - 0.5, -0.5))
        axes.legend()


class Comparison(Struct, frozen=True):
    """Each method starts its own servers on the CPU, measures them in turns, and stops them."""

    model: str
    dtype: str
    workload: Workload
    clients: Sequence[int]
    chunk_sizes: Sequence[int]
    rounds: int
    vllm_python: str | None

    async def run(self, cases: Sequence[str]) -> Report:
        rows = [row for case in cases for row in await getattr(self, case)()]
        notes = [] if self.vllm_python else ["vLLM was left out: give --vllm-python."]
        return Report(f"Serving {self.model}", rows, notes)

    async def colocated(self) -> list[Row]:
        ours = self._ours("kvferry-colocated", "--colocated")
        compiled = self._theirs(lambda vllm: replace(vllm, compiles_on_cpu=True).alone())
        return await self._throughput("colocated", [ours, *compiled])

    async def disaggregated(self) -> list[Row]:
        systems = [self._ours("kvferry"), *self._theirs(Vllm.pair)]
        return await self._throughput("disaggregated", systems)

    async def interference(self) -> list[Row]:
        """Long prompts arrive as fast as the prefill worker can take them and still keep up."""
        systems = [self._ours("kvferry"), self._ours("kvferry-colocated", "--colocated")] + [
            self._ours(f"kvferry-colocated-{size}", "--colocated", f"--max-batch-tokens={size}")
            for size in self.chunk_sizes
        ]
        rows, interval_s = [], 0.0
        for system in systems:
            async with running(system) as (server,):
                if not interval_s:
                    alone = await server.driver.closed_loop(
                        Workload(_LONG_PROMPT_TOKENS, 1).requests(2), 1
                    )
                    interval_s = 1.25 * min(one.ended_at - one.sent_at for one in alone)
                summary = await _streams_beside_prompts(server.driver, interval_s)
            case = f"{_NUM_STREAMS} streams, {_LONG_PROMPT_TOKENS} in every {interval_s:.1f} s"
            rows.append(_row(case, system.name, [summary]))
        return rows

    async def overload(self) -> list[Row]:
        """Capacity is the most that any number of patient clients gets."""
        async with running(self._ours("kvferry")) as (server,):
            driver, rows = server.driver, []
            await driver.closed_loop(self.workload.requests(2), 2)
            for clients in (16, 64):
                timings = await driver.closed_loop(self.workload.requests(clients + 32), clients)
                rows.append(_row(f"{clients} clients", server.name, [summarize(timings)]))
            per_s = _OVERLOAD * max(
                float(row.details["completed"] or 0) / row.seconds for row in rows
            )
            arrivals = self.workload.arrivals(round(per_s * _OVERLOAD_S), per_s)
            summary = summarize(await driver.open_loop(arrivals))
            workers = (await driver.client.status()).workers
        failed = sum(worker.handoffs.failed for worker in workers)
        case = f"{_OVERLOAD}x capacity ({per_s:.1f} requests/s)"
        return [*rows, _row(case, server.name, [summary], failed_handoffs=failed)]

    async def startup(self) -> list[Row]:
        """The first start, which fills caches on disk, does not count."""
        systems = [self._ours("kvferry"), self._ours("kvferry-colocated", "--colocated")]
        systems += self._theirs(Vllm.alone)
        times: dict[str, list[float]] = {system.name: [] for system in systems}
        for _ in range(1 + self.rounds):
            for system in systems:
                async with running(system) as (server,):
                    times[system.name].append(server.start_s)
        return [Row("start", name, statistics.median(each[1:])) for name, each in times.items()]

    def _ours(self, name: str, *flags: str) -> System:
        return kvferry_system(name, self.model, "--device=cpu", f"--dtype={self.dtype}", *flags)

    def _theirs(self, make: Callable[[Vllm], System]) -> list[System]:
        return [make(Vllm(self.vllm_python, self.model, self.dtype))] if self.vllm_python else []

    async def _throughput(self, case: str, systems: Sequence[System]) -> list[Row]:
        results: dict[tuple[int, str], list[_Summary]] = {
            (clients, system.name): [] for clients in self.clients for system in systems
        }
        async with _paused(systems) as servers:
            for round_number in range(self.rounds):
                for server in servers:
                    await server.resume()
                    if round_number == 0:
                        await server.driver.closed_loop(self.workload.requests(2), 2)
                        server.restore_cores()
                    for clients in self.clients:
                        requests = self.workload.requests(2 * clients)
                        timings = await server.driver.closed_loop(requests, clients)
                        results[clients, server.name].append(summarize(timings))
                    server.pause()
        return [
            _row(f"{case}, {self.workload}, {clients} at once", name, rounds)
            for (clients, name), rounds in results.items()
        ]


@contextlib.asynccontextmanager
async def _paused(systems: Sequence[System]) -> AsyncIterator[list[Running]]:
    async with contextlib.AsyncExitStack() as stack:
        servers = []
        for system in systems:
            servers += await stack.enter_async_context(running(system))
            servers[-1].pause()
        yield servers


async def _streams_beside_prompts(driver: Driver, interval_s: float) -> _Summary:
    """The streams' inter-token latency, and the long prompts' first-token latency."""
    streamer = Driver(driver.client, driver.model)

    async def keep_streaming() -> None:
        while not (await streamer.send(random_prompt(16), 512)).error:
            pass

    streams = [asyncio.create_task(keep_streaming()) for _ in range(_NUM_STREAMS)]
    try:
        await driver.closed_loop(Workload(16, 8).requests(1), 1)  # by now all streams decode
        prompts = await driver.open_loop(
            (number * interval_s, random_prompt(_LONG_PROMPT_TOKENS), 1)
            for number in range(_NUM_ARRIVALS)
        )
    finally:
        for stream in streams:
            stream.cancel()
        await asyncio.wait(streams)
    first_tokens = {
        name: value for name, value in summarize(prompts).items() if name.startswith("first_token")
    }
    return summarize(streamer.take()) | first_tokens
