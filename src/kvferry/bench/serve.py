"""`kvferry bench serve`: load on a running server, or comparisons of servers that it starts."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvferry.bench.report import Report, Row
from kvferry.bench.serve_load import TOKEN_IDS, Driver, Timing, random_prompt, summarize
from kvferry.bench.serve_systems import Running, System, kvferry_system, running
from kvferry.bench.turns import Reading, median_row, take_turns_async
from kvferry.bench.vllm_systems import Vllm
from kvferry.replay.trace import Trace
from kvferry.serve.client import Client
from kvferry.serve.router.worker import normalize_url

_Loads = dict[str, Callable[[Driver], Awaitable[list[Timing]]]]
"""Functions that each put a load on a server, by the name of their case."""

_NUM_STREAMS = 4
_NUM_ARRIVALS = 4
_LONG_PROMPT_TOKENS = 2048
_OVERLOAD = 3
_OVERLOAD_S = 20
_PLOTTED = "tokens_per_s", "first_token_p50_ms", "inter_token_p99_ms", "inter_token_max_ms"
_METHOD = (
    "Figures are a client's. A load's time runs from its first request to its last answer, and its "
    "throughput counts only completed requests."
)
_INTERFERENCE = "Beside streams, first tokens are the long prompts', and all else is the streams'."


class Workload(Struct, frozen=True):
    input_tokens: int
    output_tokens: int

    def requests(self, count: int) -> Iterator[tuple[list[int], int]]:
        return ((random_prompt(self.input_tokens), self.output_tokens) for _ in range(count))

    def arrivals(self, count: int, per_s: float) -> Iterator[tuple[float, list[int], int]]:
        """Requests arrive in a Poisson process, whose times are the same in every run."""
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
            rows.append(median_row(case, driver.model, [summarize(timings)]))
            if errors := [timing.error for timing in timings if timing.error]:
                notes.append(f"{case}: {len(errors)} requests failed, the first with: {errors[0]}")
    notes.append("The machine that is named here is the client's.")
    return Report(f"Serving at {url}", _METHOD, rows, notes, _PLOTTED)


class Comparison(Struct, frozen=True):
    """Has a method for each `--case`, which starts servers on the CPU and measures them."""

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
        notes += ["'kvferry' is a prefill and a decode worker behind a router."]
        notes += [_INTERFERENCE] if "interference" in cases else []
        title = f"Serving {self.model} in {self.dtype}, on the CPU"
        return Report(title, _METHOD, rows, notes, _PLOTTED)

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
            rows.append(median_row(case, system.name, [summary]))
        return rows

    async def overload(self) -> list[Row]:
        """Capacity is the best rate of requests with 16 or 64 clients that wait for answers."""
        async with running(self._ours("kvferry")) as (server,):
            driver, rows = server.driver, []
            await driver.closed_loop(self.workload.requests(2), 2)
            for clients in (16, 64):
                timings = await driver.closed_loop(self.workload.requests(clients + 32), clients)
                rows.append(median_row(f"{clients} clients", server.name, [summarize(timings)]))
            per_s = _OVERLOAD * max(row.details["completed"] / row.seconds for row in rows)
            arrivals = self.workload.arrivals(round(per_s * _OVERLOAD_S), per_s)
            summary = summarize(await driver.open_loop(arrivals))
            workers = (await driver.client.status()).workers
        failed = sum(worker.handoffs.failed for worker in workers)
        case = f"{_OVERLOAD}x capacity ({per_s:.1f} requests/s)"
        return [*rows, median_row(case, server.name, [summary]).plus(failed_handoffs=failed)]

    async def startup(self) -> list[Row]:
        """The first start, which fills caches on disk, does not count."""
        systems = [self._ours("kvferry"), self._ours("kvferry-colocated", "--colocated")]
        named = {system.name: system for system in systems + self._theirs(Vllm.alone)}
        return await take_turns_async("start", _time_start, named, self.rounds, warm_up=True)

    def _ours(self, name: str, *flags: str) -> System:
        return kvferry_system(name, self.model, "--device=cpu", f"--dtype={self.dtype}", *flags)

    def _theirs(self, make: Callable[[Vllm], System]) -> list[System]:
        return [make(Vllm(self.vllm_python, self.model, self.dtype))] if self.vllm_python else []

    async def _throughput(self, case: str, systems: Sequence[System]) -> list[Row]:
        async def measure(clients: int, server: Running) -> Reading:
            await server.resume()
            timings = await server.driver.closed_loop(self.workload.requests(2 * clients), clients)
            server.pause()
            return summarize(timings)

        rows, servers = [], {}
        async with contextlib.AsyncExitStack() as stack:
            for system in systems:
                (server,) = await stack.enter_async_context(running(system))
                await server.driver.closed_loop(self.workload.requests(2), 2)
                server.restore_cores()
                server.pause()
                servers[system.name] = server
            for clients in self.clients:
                name = f"{case}, {self.workload}, {clients} at once"
                rows += await take_turns_async(
                    name, partial(measure, clients), servers, self.rounds
                )
        return rows


async def _time_start(system: System) -> float:
    async with running(system) as (server,):
        return server.start_s


async def _streams_beside_prompts(driver: Driver, interval_s: float) -> Reading:
    """Return the streams' figures, but with the long prompts' first-token latency."""
    streamed: list[Timing] = []

    async def keep_streaming() -> None:
        while not (await driver.send(random_prompt(16), 512, streamed)).error:
            pass

    streams = [asyncio.create_task(keep_streaming()) for _ in range(_NUM_STREAMS)]
    try:
        await driver.send(random_prompt(16), 8)  # When this ends, all the streams are decoding.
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
    return summarize(streamed) | first_tokens
