"""`kvferry bench serve --device cuda`: a colocated worker, a pair and vLLM on one card."""

import asyncio
import logging
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from kvferry.bench.report import Report, Row
from kvferry.bench.serve_load import Driver, random_prompt, random_requests, succeeded, summarize
from kvferry.bench.serve_systems import Running, kvferry_system, running
from kvferry.bench.shapes import model_or_shape
from kvferry.bench.vllm_systems import Vllm

logger = logging.getLogger(__name__)

_LENGTHS = (32, 256, 2048, 8192)
_LOADS = ((1, 1024, 128), (64, 1024, 128), (128, 128, 256))
"""Clients, and the tokens in and out of each one's two requests."""
_LOAD_COLUMNS = ("tokens_per_s", "first_token_p50_ms", "inter_token_max_ms")
_MAX_TOKENS = 8448
# With Llama-3.1-8B's shape: room for the largest load, and all three systems fit in 80 GB.
_CACHE_BYTES = 19 << 29
_NUM_STREAMS = 8

_Figures = tuple[float, dict[str, float]]
"""The seconds of a row, and its further columns."""


async def compare_on_gpu(
    model: str | None, dtype: str, vllm_python: str | None, rounds: int
) -> Report:
    """The systems stay loaded, and take turns at each case."""
    cases: dict[str, Callable[[Driver], Awaitable[_Figures]]] = {
        **{f"first token at {length:,}": partial(_first_token, length) for length in _LENGTHS},
        **{"{} at once, {} in, {} out".format(*load): partial(_load, *load) for load in _LOADS},
        f"longest stall of {_NUM_STREAMS} streams beside long prompts": _longest_stall,
        "second turn, 1,024 known and 32 new": _second_turn,
    }
    with model_or_shape(model) as (folder, title):
        shared: tuple[str, ...] = ("--max-model-len", str(_MAX_TOKENS))
        shared += () if model else ("--load-format", "dummy")
        flags = (*shared, "--device=cuda:0", f"--dtype={dtype}", f"--cache-size={_CACHE_BYTES}")
        systems = [
            kvferry_system("kvferry-colocated", folder, *flags, "--colocated"),
            kvferry_system("kvferry", folder, *flags),
        ]
        if vllm_python:
            shared += () if model else ("--skip-tokenizer-init",)
            systems.append(Vllm(vllm_python, folder, dtype, True, shared).alone(_CACHE_BYTES))
        async with running(*systems) as servers:
            rows = [r for c, work in cases.items() for r in await _turns(c, work, servers, rounds)]
    notes = [] if vllm_python else ["vLLM was left out: give --vllm-python."]
    return Report(f"Serving {title} on one GPU", rows, notes)


async def _turns(
    case: str, work: Callable[[Driver], Awaitable[_Figures]], servers: list[Running], rounds: int
) -> list[Row]:
    """Each system's row is that of its median round."""
    results: dict[str, list[_Figures]] = defaultdict(list)
    for server in servers * rounds:
        results[server.name].append(await work(server.driver))
    rows = []
    for name, figures in results.items():
        seconds, details = sorted(figures, key=lambda each: each[0])[rounds // 2]
        logger.info("%s, %s: %.2f ms", case, name, 1000 * seconds)
        rows.append(Row(case, name, seconds, details))
    return rows


async def _first_token(length: int, driver: Driver) -> _Figures:
    _, *timings = succeeded(await driver.closed_loop(random_requests(6, length, 2), 1))
    return statistics.median(each.token_times[0] - each.sent_at for each in timings), {}


async def _second_turn(driver: Driver) -> _Figures:
    """Half of what is known was generated, and so only the worker that decoded it has its KV."""
    seconds = []
    for first in await asyncio.gather(*(_converse(driver) for _ in range(5))):
        timing = await driver.send(first + random_prompt(32), 2)
        seconds.append(succeeded(driver.take())[-1].token_times[0] - timing.sent_at)
    return statistics.median(seconds), {}


async def _converse(driver: Driver) -> list[int]:
    prompt = random_prompt(512)
    return prompt + (await driver.send(prompt, 512)).token_ids


async def _load(num_clients: int, num_in: int, num_out: int, driver: Driver) -> _Figures:
    requests = random_requests(2 * num_clients, num_in, num_out)
    summary = summarize(succeeded(await driver.closed_loop(requests, num_clients)))
    return summary["seconds"], {name: summary[name] for name in _LOAD_COLUMNS}


async def _longest_stall(driver: Driver) -> _Figures:
    prompter = Driver(driver.client, driver.model)
    arrivals = [(0.6 + 0.5 * number, random_prompt(max(_LENGTHS)), 1) for number in range(3)]
    streams, prompts = await asyncio.gather(
        driver.closed_loop(random_requests(_NUM_STREAMS, 256, 400), _NUM_STREAMS),
        prompter.open_loop(arrivals),
    )
    for stream in succeeded(streams):
        del stream.token_times[0]  # the streams' own prompts are still being run then
    first_token = {"their_first_token_ms": summarize(succeeded(prompts))["first_token_p50_ms"]}
    return summarize(streams)["inter_token_max_ms"] / 1000, first_token
