"""Send streamed completions to an OpenAI-style server, and time each token as a client sees it."""

import asyncio
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from kvferry.errors import KVFerryError
from kvferry.serve.client import Client, ServerError

# These are ordinary tokens in every vocabulary, even a byte-level one.
TOKEN_IDS = range(32, 256)


def random_prompt(num_tokens: int) -> list[int]:
    """The tokens are unseeded, so that a server cannot have them cached from an earlier run."""
    return random.choices(TOKEN_IDS, k=num_tokens)


def random_requests(count: int, num_in: int, num_out: int) -> list[tuple[list[int], int]]:
    return [(random_prompt(num_in), num_out) for _ in range(count)]


@dataclass
class Timing:
    """One request, on the `time.perf_counter` clock."""

    sent_at: float
    token_times: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    ended_at: float = 0.0
    output_tokens: int = 0
    error: str | None = None

    @property
    def first_token_s(self) -> float:
        return self.token_times[0] - self.sent_at


class Driver:
    """Sends timed requests to one server, with `fields` added to each."""

    def __init__(self, client: Client, model: str, fields: Mapping[str, object] = {}) -> None:
        self._fields = fields
        self.client = client
        self.model = model

    @classmethod
    async def connect(cls, client: Client, model: str | None = None) -> "Driver":
        """Without a `model`, use the first one that the server lists."""
        if model:
            return cls(client, model)
        try:
            return cls(client, msgspec.json.decode(await client.get("/v1/models"))["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise KVFerryError("the server's /v1/models lists no model: give --model") from None

    async def send(
        self, prompt: list[int], max_tokens: int, log: list[Timing] | None = None
    ) -> Timing:
        """The timing joins `log` at once, so it survives if the request is cancelled."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,  # Otherwise a token that ends no character has no chunk.
            **self._fields,
        }
        timing = Timing(time.perf_counter())
        if log is not None:
            log.append(timing)
        try:
            async for chunk in self.client.stream("/v1/completions", body):
                if any(one.get("token_ids") or one.get("text") for one in chunk["choices"]):
                    timing.token_times.append(time.perf_counter())
                    timing.output_tokens += 1
                    timing.token_ids += chunk["choices"][0].get("token_ids") or ()
                if chunk.get("usage"):
                    timing.output_tokens = chunk["usage"]["completion_tokens"]
        except ServerError as error:
            timing.error = str(error)
        finally:
            timing.ended_at = time.perf_counter()
        return timing

    async def first_token_s(self, prompt: list[int], max_tokens: int) -> float:
        return succeeded([await self.send(prompt, max_tokens)])[0].first_token_s

    async def throughput(self, num_clients: int, num_in: int, num_out: int) -> dict[str, float]:
        """Send two requests for each client, and return the main figures. All must succeed."""
        requests = random_requests(2 * num_clients, num_in, num_out)
        summary = summarize(succeeded(await self.closed_loop(requests, num_clients)))
        keys = "seconds", "tokens_per_s", "first_token_p50_ms", "inter_token_max_ms"
        return {key: summary[key] for key in keys}

    async def closed_loop(
        self, requests: Iterable[tuple[list[int], int]], num_clients: int
    ) -> list[Timing]:
        """Each client sends the next (prompt, max_tokens) as soon as it has its answer."""
        remaining = iter(requests)
        timings: list[Timing] = []

        async def client() -> None:
            for request in remaining:
                await self.send(*request, timings)

        await asyncio.gather(*(client() for _ in range(num_clients)))
        return timings

    async def open_loop(self, arrivals: Iterable[tuple[float, list[int], int]]) -> list[Timing]:
        """Send each (seconds from now, prompt, max_tokens) on time, however far behind it falls."""
        start = time.perf_counter()
        timings: list[Timing] = []
        async with asyncio.TaskGroup() as group:
            for at_s, prompt, max_tokens in arrivals:
                await asyncio.sleep(start + at_s - time.perf_counter())
                group.create_task(self.send(prompt, max_tokens, timings))
        return timings


def succeeded(timings: list[Timing]) -> list[Timing]:
    """Return the timings, or raise if a request failed, which would spoil a measurement."""
    if error := next((timing.error for timing in timings if timing.error), None):
        raise KVFerryError(f"a request failed: {error}")
    return timings


def summarize(timings: Sequence[Timing]) -> dict[str, float]:
    """Throughput counts completed requests only, over the time from first send to last end."""
    completed = [timing for timing in timings if timing.error is None]
    if not completed:
        raise KVFerryError(f"every request failed: {timings[0].error if timings else 'none sent'}")
    seconds = max(one.ended_at for one in timings) - min(one.sent_at for one in timings)
    first = [one.first_token_s for one in completed if one.token_times]
    gaps = np.concatenate([np.diff(one.token_times) for one in completed])
    return {
        "seconds": seconds,
        "completed": len(completed),
        "failed": len(timings) - len(completed),
        "tokens_per_s": sum(one.output_tokens for one in completed) / seconds,
        **_percentiles("first_token", first),
        **_percentiles("inter_token", gaps.tolist()),
    }


def _percentiles(name: str, seconds: Sequence[float]) -> dict[str, float]:
    """The maximum is included, because no percentile shows a stall that is long but rare."""
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100} if seconds else {}
    return {
        f"{name}_{label}_ms": 1000 * float(np.percentile(seconds, rank))
        for label, rank in ranks.items()
    }
