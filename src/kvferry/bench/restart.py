"""`kvferry bench restart`: vLLM's first token for a prompt that an earlier server stored."""

import asyncio
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from kvferry.bench.report import Report, Row
from kvferry.bench.serve_load import Driver, random_prompt
from kvferry.bench.serve_systems import System, running
from kvferry.bench.turns import median_row
from kvferry.bench.vllm_systems import Vllm, computed_tokens
from kvferry.errors import KVFerryError

_LMCACHE_ADAPTERS = ("fs", "fs_native")
_MOST_COMPUTED = 256
"""LMCache keeps whole chunks of this many tokens, and vLLM computes what follows the last one."""
_SETTLE_S = 0.5
_METHOD = "A time is a client's, and the median of distinct prompts. Files are in the page cache."


class RestartBench:
    """Every system gets the same prompts, in the same order, and has the machine to itself.

    No prompt is sent twice to one server, so its KV can come only from the directory.
    """

    def __init__(self, lengths: Sequence[int], rounds: int, directory: Path) -> None:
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
        notes = [] if lmcache_python else ["LMCache is left out: give --lmcache-python."]
        return Report(f"vLLM with {model} after a restart, eager, on the CPU", _METHOD, rows, notes)

    async def _stored(self, system_on: Callable[[str], System]) -> list[Row]:
        with tempfile.TemporaryDirectory(dir=self._directory) as folder:
            async with running(system_on(folder)) as (server,):
                for prompt in chain.from_iterable(self._rounds):
                    await server.driver.first_token_s(prompt, 1)
                await _await_writes(Path(folder))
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
            row = median_row(f"{length:,} tokens, first token", system.name, times)
            rows.append(row.plus(computed_tokens=max(counts)))
        return rows


async def _first_token(driver: Driver, prompt: list[int]) -> tuple[float, int]:
    """Return the seconds to the first token, and how many prompt tokens vLLM computed."""
    before = await computed_tokens(driver)
    seconds = await driver.first_token_s(prompt, 1)
    await asyncio.sleep(_SETTLE_S)  # A cache's work after the reply must not slow the next prompt.
    return seconds, await computed_tokens(driver) - before


async def _await_writes(folder: Path) -> None:
    """Wait until no file has come or gone for two seconds."""
    seen = None
    while seen != (seen := set(folder.rglob("*"))):
        await asyncio.sleep(2)
