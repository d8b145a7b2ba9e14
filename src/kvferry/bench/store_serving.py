"""What a store costs a server on a GPU, and what it gives after a restart."""

import asyncio
import statistics
from pathlib import Path
from typing import Any

import msgspec

from kvferry.bench.report import Row
from kvferry.bench.serve_load import random_prompt, random_requests, succeeded, summarize
from kvferry.bench.serve_systems import Running, System, kvferry_system, running
from kvferry.bench.shapes import model_or_shape
from kvferry.errors import KVFerryError

_PROMPT_TOKENS = 32_768
_NUM_CLIENTS, _INPUT_TOKENS, _OUTPUT_TOKENS = 64, 1024, 128
# With Llama-3.1-8B's shape, two such servers fit in 80 GB.
_CACHE_SIZE, _STORE_SIZE = "16GiB", "32GiB"


async def time_serving(folder: Path, rounds: int) -> list[Row]:
    """A colocated server fills a store and is restarted. Then one with no store joins it."""
    with model_or_shape(None) as (model, _):

        def system(name: str, *more: str) -> System:
            flags = "--colocated", "--device=cuda:0", "--load-format=dummy"
            sizes = f"--cache-size={_CACHE_SIZE}", f"--max-model-len={_PROMPT_TOKENS + 64}"
            return kvferry_system(name, model, *flags, *sizes, *more)

        store = f"--store={folder}", f"--store-size={_STORE_SIZE}"
        prompts = [random_prompt(_PROMPT_TOKENS) for _ in range(rounds)]
        async with running(system("store", *store)) as (first_life,):
            await _first_tokens(first_life, prompts)
        async with running(system("no store"), system("store", *store)) as servers:
            rows = [await _first_tokens(server, prompts) for server in servers]
            loaded = (await _status(servers[1]))["prompt_tokens"]["store"]
            if loaded < rounds * (_PROMPT_TOKENS - 1):
                raise KVFerryError(f"only {loaded} tokens came from the store")
            return rows + await _throughputs(servers, rounds)


async def _throughputs(servers: list[Running], rounds: int) -> list[Row]:
    rates: dict[str, list[float]] = {server.name: [] for server in servers}
    for server in servers * rounds:
        requests = random_requests(2 * _NUM_CLIENTS, _INPUT_TOKENS, _OUTPUT_TOKENS)
        timings = await server.driver.closed_loop(requests, _NUM_CLIENTS)
        rates[server.name].append(summarize(succeeded(timings))["tokens_per_s"])
        await _until_idle(server)
    rows, case = [], f"{_NUM_CLIENTS} clients, {_INPUT_TOKENS:,} in, {_OUTPUT_TOKENS} out"
    for server in servers:
        details = {"tokens_per_s": (rate := statistics.median(rates[server.name]))}
        if stats := (await _status(server))["store"]:
            details["written_gb"] = stats["written_bytes"] / 1e9
            details["saves_given_up"] = stats["cancelled_saves"] + stats["failed_saves"]
        rows.append(Row(case, server.name, 2 * _NUM_CLIENTS * _OUTPUT_TOKENS / rate, details))
    return rows


async def _first_tokens(server: Running, prompts: list[list[int]]) -> Row:
    seconds = []
    for prompt in prompts:
        (timing,) = succeeded(await server.driver.closed_loop([(prompt, 1)], 1))
        seconds.append(timing.token_times[0] - timing.sent_at)
        await _until_idle(server)
    return Row(
        f"first token at {_PROMPT_TOKENS:,}, after a restart",
        server.name,
        statistics.median(seconds),
    )


async def _status(server: Running) -> Any:
    return msgspec.json.decode(await server.driver.client.get("/status"))["workers"][0]


async def _until_idle(server: Running) -> None:
    """A save holds its pages until it has ended."""
    while (await _status(server))["pages"]["held"]:
        await asyncio.sleep(0.05)
