"""`kvferry bench connector --vllm-python`: vLLM pairs over our connector, and over NIXL's."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from kvferry.bench.report import Report, Row, with_rates
from kvferry.bench.serve_load import Driver, Timing, random_requests, succeeded, summarize
from kvferry.bench.serve_systems import Running, System, router_system, running
from kvferry.bench.shapes import LLAMA_KV, model_or_shape
from kvferry.bench.turns import take_turns_async
from kvferry.bench.vllm_systems import Gpu, Vllm, computed_tokens
from kvferry.errors import KVFerryError
from kvferry.serve.client import Client

_NUM_CLIENTS, _INPUT_TOKENS, _OUTPUT_TOKENS = 64, 1024, 128
_THROUGHPUT = f"{_NUM_CLIENTS} clients, {_INPUT_TOKENS:,} in, {_OUTPUT_TOKENS} out"
_IDLE_STEP = "a decode step, with no hand-off"
_LONG_ROUNDS = 3
_METHOD = (
    "Times are a client's, and medians. Each pair is behind kvferry's router, and its added time "
    "is over the single server that ran beside it. A load's time is for two requests a client."
)

# These sizes suit Llama-3.1-8B, and decide how many servers share the GPU at once.
_SERVER_BYTES = 18 << 30
_SMALL_CACHE_TOKENS, _PREFILL_CACHE_TOKENS, _DECODE_CACHE_TOKENS = 12_288, 32_768, 81_920


class _Deployment(NamedTuple):
    """A single server, or a pair behind a router."""

    front: Running
    """Takes the requests. It is `servers` too, unless a second router fronts the same pair."""
    servers: Running
    decode: Driver
    """Goes straight to the server that decodes."""
    is_pair: bool

    async def send(self, num_requests: int, num_in: int, num_out: int) -> list[Timing]:
        """Send the requests from up to 64 clients, and check that decode computed no prompt."""
        before = await computed_tokens(self.decode)
        requests = random_requests(num_requests, num_in, num_out)
        timings = succeeded(await self.front.driver.closed_loop(requests, _NUM_CLIENTS))
        if self.is_pair and (count := await computed_tokens(self.decode) - before) > num_requests:
            raise KVFerryError(f"the decode server of {self.front.name} computed {count} tokens")
        return timings

    async def time_idle_step(self) -> float:
        timings = await self.decode.closed_loop(random_requests(1, 32, _OUTPUT_TOKENS), 1)
        return summarize(timings)["inter_token_p50_ms"] / 1000

    async def time_load(self) -> float:
        timings = await self.send(2 * _NUM_CLIENTS, _INPUT_TOKENS, _OUTPUT_TOKENS)
        return summarize(timings)["seconds"]


class ConnectorBench:
    """Pairs that fit on the GPU together take turns, beside a single server."""

    def __init__(self, lengths: Sequence[int], rounds: int, gpu: Gpu | None) -> None:
        self._lengths, self._rounds, self._gpu = lengths, rounds, gpu
        self._max_tokens = max(*lengths, _INPUT_TOKENS) + _OUTPUT_TOKENS

    async def run(self, python: str, model: str | None) -> Report:
        """With no `model`, serve random weights in Llama-3.1-8B's shape."""
        flags: tuple[str, ...] = ("--max-model-len", str(self._max_tokens))
        flags += () if model else ("--load-format", "dummy", "--skip-tokenizer-init")
        with model_or_shape(model) as (folder, title):
            rows = await self._compare(
                Vllm(python, folder, "bfloat16", self._gpu is not None, flags)
            )
        title = f"vLLM with {title}, {'compiled, on one GPU' if self._gpu else 'eager, on the CPU'}"
        gpu = self._gpu.name if self._gpu else None
        return Report(title, _METHOD, rows, plotted=("tokens_per_s",), gpu=gpu)

    async def _compare(self, vllm: Vllm) -> list[Row]:
        small, *sizes = (
            max(num_tokens, 2 * self._max_tokens) * LLAMA_KV.token_bytes
            for num_tokens in (_SMALL_CACHE_TOKENS, _PREFILL_CACHE_TOKENS, _DECODE_CACHE_TOKENS)
        )
        connectors, num_at_once = ["kvferry", "nixl"], 2
        if self._gpu:
            connectors.append("nixl-push")
            room = self._gpu.size_bytes - _SERVER_BYTES - small
            num_at_once = max(1, room // (2 * _SERVER_BYTES + sum(sizes)))
        pairs, rows = [vllm.pair(connector, sizes) for connector in connectors], []
        for first in range(0, len(pairs), num_at_once):
            systems = pairs[first : first + num_at_once]
            async with AsyncExitStack() as stack:
                alone = vllm.alone(small, num_shares=2)
                single, *started = await stack.enter_async_context(running(alone, *systems))
                name = f"one server, beside {systems[0].name}" if first else "one server"
                group = {name: _Deployment(single, single, single.driver, is_pair=False)}
                for system, servers in zip(systems, started, strict=True):
                    group |= await stack.enter_async_context(_deployments(system, servers))
                rows += await self._measure(group)
        return rows

    async def _measure(self, group: dict[str, _Deployment]) -> list[Row]:
        """The single server comes first in `group`."""
        for each in group.values():
            for length in (*self._lengths, *self._lengths):
                await each.send(1, length, 2)
            each.servers.restore_cores()
        for each in () if self._gpu else group.values():
            each.servers.pause()
        rows = []
        for length in self._lengths:
            case, measure = f"{length:,} tokens, first token", partial(self._first_token, length)
            single, *pairs = await take_turns_async(case, measure, group, self._rounds)
            rows += [single, *(r.plus(added_ms=1e3 * (r.seconds - single.seconds)) for r in pairs)]
        if self._gpu:
            own = {name: each for name, each in group.items() if each.front is each.servers}
            rows += await take_turns_async(
                _IDLE_STEP, _Deployment.time_idle_step, own, _LONG_ROUNDS
            )
            own = {name: each for name, each in own.items() if each.is_pair}
            loads = await take_turns_async(_THROUGHPUT, _Deployment.time_load, own, _LONG_ROUNDS)
            rows += with_rates(loads, tokens_per_s=2 * _NUM_CLIENTS * _OUTPUT_TOKENS)
        return rows

    async def _first_token(self, length: int, deployment: _Deployment) -> float:
        if not self._gpu:  # Idle servers poll, so on the CPU only the measured ones may run.
            await deployment.servers.resume()
            await deployment.front.resume()
        await deployment.send(1, min(self._lengths), 2)  # It was idle while the others ran.
        (timing,) = await deployment.send(1, length, 2)
        if not self._gpu:
            deployment.servers.pause()
        return timing.first_token_s


@asynccontextmanager
async def _deployments(system: System, servers: Running) -> AsyncIterator[dict[str, _Deployment]]:
    """Our pair gets a second router, which calls decode after prefill as other proxies do."""
    async with AsyncExitStack() as stack:
        client = Client(f"http://127.0.0.1:{system.worker_ports[1]}")
        decode = await Driver.connect(await stack.enter_async_context(client))
        fronts = [servers]
        if system.name == "vllm-kvferry":
            name, flag = f"{system.name}, context-first", "--handoff-order=context-first"
            router = router_system(name, system.worker_ports, flag)
            fronts += await stack.enter_async_context(running(router))
        yield {front.name: _Deployment(front, servers, decode, is_pair=True) for front in fronts}
