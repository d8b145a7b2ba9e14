"""`kvferry bench restart`: vLLM's first token for a prompt that an earlier server stored."""

import asyncio
import logging
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from kvferry.bench.connector import read_metric
from kvferry.bench.report import Report, Row
from kvferry.bench.serve_load import Driver, random_prompt, succeeded
from kvferry.bench.serve_systems import System, running
from kvferry.bench.vllm_systems import Vllm
from kvferry.errors import KVFerryError

logger = logging.getLogger(__name__)

_LMCACHE_ADAPTERS = ("fs", "fs_native")
_MOST_COMPUTED = 256
"""LMCache keeps chunks of this many tokens, and vLLM computes what follows the last."""
_SETTLE_S = 0.5


class RestartBench:
    """Every system gets the same prompts, in the same order, and has the machine to itself.

    No prompt is sent twice to one server, so its KV can come only from the directory.
    """

    def __init__(self, lengths: Sequence[int], rounds: int, directory: Path | None) -> None:
        self._lengths, self._directory = lengths, directory
        self._rounds = [[random_prompt(length) for length in lengths] for _ in range(1 + rounds)]
        """The first round warms the server up, and is not timed."""

    async def run(self, python: str, lmcache_python: str | None, model: str) -> Report:
        flags = ("--max-model-len", str(max(self._lengths) + 16))
        vllm = Vllm(python, model, "bfloat16", flags=flags)
        rows = await self._stored(vllm.with_store)
        for adapter in _LMCACHE_ADAPTERS if lmcache_python else ():
            peer = replace(vllm, python=lmcache_python)
            rows += await self._stored(partial(peer.with_lmcache, adapter))
        rows += await self._time(replace(vllm.alone(), name="computing"), is_stored=False)
        notes = ["The files are in the page cache. Each time is the median of distinct prompts."]
        notes += [] if lmcache_python else ["LMCache is left out: give --lmcache-python."]
        return Report(f"vLLM with {model} after a restart, eager, on the CPU", rows, notes)

    async def _stored(self, system_on: Callable[[str], System]) -> list[Row]:
        try:
            scratch = tempfile.TemporaryDirectory(dir=self._directory)
        except OSError as error:
            raise KVFerryError(f"cannot write in {self._directory}: {error.strerror}") from None
        with scratch as folder:
            async with running(system_on(folder)) as (server,):
                for prompts in self._rounds:
                    succeeded([await server.driver.send(prompt, 1) for prompt in prompts])
                await _writes_ended(Path(folder))
            return await self._time(system_on(folder), is_stored=True)

    async def _time(self, system: System, *, is_stored: bool) -> list[Row]:
        async with running(system) as (server,):
            await _first_token(server.driver, random_prompt(min(self._lengths)))
            results = [
                [await _first_token(server.driver, prompt) for prompt in prompts]
                for prompts in self._rounds
            ]
        rows = []
        for length, (_, *timed) in zip(self._lengths, zip(*results, strict=True), strict=True):
            times, counts = zip(*timed, strict=True)
            if max(counts) > _MOST_COMPUTED if is_stored else min(counts) < length:
                raise KVFerryError(f"of {length} tokens, {system.name} computed {counts}")
            case, seconds = f"{length:,} tokens, first token", statistics.median(times)
            logger.info("%s, %s: %.1f ms", case, system.name, 1000 * seconds)
            rows.append(Row(case, system.name, seconds, {"computed_tokens": max(counts)}))
        return rows


async def _first_token(driver: Driver, prompt: list[int]) -> tuple[float, int]:
    """The seconds until it came, and the number of the prompt's tokens that vLLM computed."""
    before = await _num_computed(driver)
    (timing,) = succeeded([await driver.send(prompt, 1)])
    await asyncio.sleep(_SETTLE_S)  # for what a cache does after the reply
    return timing.token_times[0] - timing.sent_at, await _num_computed(driver) - before


async def _num_computed(driver: Driver) -> int:
    text = (await driver.client.get("/metrics")).decode()
    return int(read_metric(text, "vllm:prompt_tokens_by_source_total", source="local_compute"))


async def _writes_ended(folder: Path) -> None:
    """Wait until no file has come or gone for two seconds."""
    seen = None
    while seen != (seen := set(folder.rglob("*"))):
        await asyncio.sleep(2)
