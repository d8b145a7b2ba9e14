"""`kvferry bench serve --device cuda`: a colocated worker, a pair and vLLM on one GPU."""

import asyncio
import statistics
from functools import partial

from kvferry.bench.report import Report, gpu_name
from kvferry.bench.serve_load import Driver, random_prompt, random_requests, succeeded, summarize
from kvferry.bench.serve_systems import kvferry_system, running
from kvferry.bench.shapes import model_or_shape
from kvferry.bench.turns import Reading, take_turns_async
from kvferry.bench.vllm_systems import Vllm

_LENGTHS = (32, 256, 2048, 8192)
_LOADS = ((1, 1024, 128), (64, 1024, 128), (128, 128, 256))
"""The number of clients, and the tokens in and out of each request."""
_MAX_TOKENS = 8448
# With Llama-3.1-8B's shape this has room for the largest load, and all three systems fit in 80 GB.
_CACHE_BYTES = 19 << 29
_NUM_STREAMS = 8
_METHOD = (
    "Figures are a client's, and medians of rounds. All servers stay loaded on one GPU, and "
    "'kvferry' is a prefill and a decode worker. A load's time is for two requests a client."
)


async def compare_on_gpu(
    model: str | None, dtype: str, vllm_python: str | None, rounds: int
) -> Report:
    cases = {
        **{f"first token at {length:,}": partial(_first_token, length) for length in _LENGTHS},
        **{"{} at once, {} in, {} out".format(*load): partial(_load, load) for load in _LOADS},
        f"longest stall of {_NUM_STREAMS} streams beside long prompts": partial(_longest_stall),
        "second turn's first token, 1,024 known and 32 new": partial(_second_turn),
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
        rows = []
        async with running(*systems) as servers:
            drivers = {server.name: server.driver for server in servers}
            for case, measure in cases.items():
                rows += await take_turns_async(case, measure, drivers, rounds)
    notes = [] if vllm_python else ["vLLM was left out: give --vllm-python."]
    title = f"Serving {title} in {dtype}"
    return Report(title, _METHOD, rows, notes, plotted=("tokens_per_s",), gpu=gpu_name("cuda:0"))


async def _first_token(length: int, driver: Driver) -> Reading:
    _warm_up, *seconds = [await driver.first_token_s(random_prompt(length), 2) for _ in range(6)]
    return statistics.median(seconds)


async def _load(load: tuple[int, int, int], driver: Driver) -> Reading:
    return await driver.throughput(*load)


async def _longest_stall(driver: Driver) -> Reading:
    arrivals = [(0.6 + 0.5 * number, random_prompt(max(_LENGTHS)), 1) for number in range(3)]
    streams, prompts = await asyncio.gather(
        driver.closed_loop(random_requests(_NUM_STREAMS, 256, 400), _NUM_STREAMS),
        driver.open_loop(arrivals),
    )
    for stream in succeeded(streams):
        del stream.token_times[0]  # The first gap waits for the other streams' own prompts.
    return {
        "seconds": summarize(streams)["inter_token_max_ms"] / 1000,
        "their_first_token_ms": summarize(succeeded(prompts))["first_token_p50_ms"],
    }


async def _second_turn(driver: Driver) -> Reading:
    """Half of the known tokens were generated, so only the worker that decoded has their KV."""
    prompts = [random_prompt(512) for _ in range(5)]
    answers = succeeded(await asyncio.gather(*(driver.send(prompt, 512) for prompt in prompts)))
    seconds = [
        await driver.first_token_s(prompt + answer.token_ids + random_prompt(32), 2)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return statistics.median(seconds)
