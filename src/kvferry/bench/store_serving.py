"""`kvferry bench store --serve`: what a store costs a GPU server, and gains after a restart."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec

from kvferry.bench.report import Report, gpu_name
from kvferry.bench.serve_load import Driver, random_prompt
from kvferry.bench.serve_systems import System, kvferry_system, running
from kvferry.bench.shapes import model_or_shape
from kvferry.bench.turns import Reading, take_turns_async
from kvferry.errors import KVFerryError

_PROMPT_TOKENS = 32_768
_LOAD = 64, 1024, 128
"""The number of clients, and the tokens in and out of each request."""
# With Llama-3.1-8B's shape, two such servers fit in 80 GB.
_CACHE_SIZE, _STORE_SIZE = "16GiB", "32GiB"
_METHOD = (
    "Figures are a client's, and medians of rounds. The stored files may be in the page cache. A "
    "load's time is for two requests from each client. Writes are totals since the restart."
)


async def bench_store_serving(folder: Path, device: str, rounds: int) -> Report:
    """A colocated server fills a store and is restarted. Then one with no store joins it."""
    with model_or_shape(None) as (model, title):

        def system(name: str, *more: str) -> System:
            flags = "--colocated", f"--device={device}", "--load-format=dummy"
            sizes = f"--cache-size={_CACHE_SIZE}", f"--max-model-len={_PROMPT_TOKENS + 64}"
            return kvferry_system(name, model, *flags, *sizes, *more)

        store = f"--store={folder}", f"--store-size={_STORE_SIZE}"
        prompts = [random_prompt(_PROMPT_TOKENS) for _ in range(rounds)]
        async with running(system("store", *store)) as (before_restart,):
            for prompt in prompts:
                await _first_token(before_restart.driver, prompt)
        async with running(system("no store"), system("store", *store)) as servers:
            drivers = {server.name: server.driver for server in servers}
            unsent = {driver: iter(prompts) for driver in drivers.values()}
            case = f"first token at {_PROMPT_TOKENS:,}, after a restart"
            rows = await take_turns_async(
                case, lambda driver: _first_token(driver, next(unsent[driver])), drivers, rounds
            )
            loaded = (await _status(drivers["store"]))["prompt_tokens"]["store"]
            if loaded < rounds * (_PROMPT_TOKENS - 1):
                raise KVFerryError(f"only {loaded} tokens came from the store")
            case = "{} clients, {:,} in, {} out".format(*_LOAD)
            plain, storing = await take_turns_async(case, _throughput, drivers, rounds)
            stats = (await _status(drivers["store"]))["store"]
    given_up = stats["cancelled_saves"] + stats["failed_saves"]
    rows += [plain, storing.plus(written_gb=stats["written_bytes"] / 1e9, saves_given_up=given_up)]
    title = f"Serving {title}, colocated, with and without a store"
    return Report(title, _METHOD, rows, plotted=("tokens_per_s",), gpu=gpu_name(device))


async def _first_token(driver: Driver, prompt: list[int]) -> Reading:
    seconds = await driver.first_token_s(prompt, 1)
    await _await_saves(driver)
    return seconds


async def _throughput(driver: Driver) -> Reading:
    figures = await driver.throughput(*_LOAD)
    await _await_saves(driver)
    return figures


async def _status(driver: Driver) -> Any:
    return msgspec.json.decode(await driver.client.get("/status"))["workers"][0]


async def _await_saves(driver: Driver) -> None:
    """A save's pages count as held until the save has ended."""
    while (await _status(driver))["pages"]["held"]:
        await asyncio.sleep(0.05)
