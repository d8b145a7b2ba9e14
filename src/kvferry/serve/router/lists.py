"""A list of prompts: its jobs run side by side, and their replies are joined into one."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, closing
from typing import Any

import msgspec
from msgspec import Raw

from kvferry.serve.api import DONE, event
from kvferry.serve.api.events import event_data
from kvferry.serve.api.open_files import max_clients
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.spool import Spool

_Parts = AsyncGenerator[bytes, None]
_Answer = Callable[[Job], _Parts]
_Json = dict[str, Any]

_MAX_COPIED_BYTES = 16 * 2**20
"""Each running job has a copy of the fields that the prompts share. This bounds their sum."""
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_CHOICES = msgspec.json.Decoder(list[dict[str, Raw]] | None)


def answer_list(jobs: Sequence[Job], answer: _Answer) -> _Parts:
    return (_join_streams if jobs[0].is_streamed else _join_bodies)(jobs, answer)


class _Joiner:
    """Renumbers the choices of each prompt, and sums their usage. It decodes nothing else."""

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._identity: _Json = {}
        self._usages: dict[int, _Json] = {}
        self._total: _Json | None = None

    def adopt(self, position: int, data: bytes | bytearray) -> _Json:
        reply: _Json = _FIELDS.decode(data)
        if "error" in reply:
            return reply
        self._identity = self._identity or {
            field: reply[field].copy() for field in ("id", "created") if field in reply
        }
        first = position * self._choices_per_prompt
        reply["choices"] = [
            choice | {"index": first + msgspec.json.decode(choice["index"])}
            for choice in _CHOICES.decode(reply.get("choices", b"null")) or ()
        ]
        if usage := msgspec.json.decode(reply.get("usage", b"null")):
            replaced, self._usages[position] = self._usages.get(position), usage
            self._total = reply["usage"] = _add(_add(self._total, replaced, -1), usage, 1)
        return reply | self._identity


def _add(total: Any, usage: Any, sign: int) -> Any:
    """Add or subtract counts that may be nested, or null."""
    if isinstance(usage, dict):
        total = total or {}
        return total | {field: _add(total.get(field), usage[field], sign) for field in usage}
    return total if usage is None else (total or 0) + sign * usage


def _most_at_once(job: Job) -> int:
    """How many of a list's jobs may run, given the memory and the connections that each takes."""
    shared_bytes = job.body.size_bytes - len(job.body.raw["prompt"])
    return max(1, min(_MAX_COPIED_BYTES // shared_bytes, max_clients() // 16))


async def _interleave(
    jobs: Sequence[Job], answer: _Answer
) -> AsyncGenerator[tuple[int, bytes], None]:
    """Yield each part with its job's position. The first error, or being closed, ends all jobs."""
    arrivals: asyncio.Queue[tuple[int, bytes] | Exception | None] = asyncio.Queue(64)
    unstarted = enumerate(jobs)

    async def pump() -> None:
        try:
            for position, job in unstarted:
                async with aclosing(answer(job)) as parts:
                    async for part in parts:
                        await arrivals.put((position, part))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    pumps = []
    try:
        for _ in range(min(len(jobs), _most_at_once(jobs[0]))):
            pumps.append(asyncio.create_task(pump()))
            await asyncio.sleep(0)  # Starting thousands in one turn would hold up other clients.
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in pumps:
            task.cancel()


async def _join_bodies(jobs: Sequence[Job], answer: _Answer) -> _Parts:
    """Nothing goes out until every job has succeeded, so that any error is still a status."""
    joiner, separator, last = _Joiner(jobs[0].num_sequences), b"", {}
    with closing(Spool()) as bodies:
        async with aclosing(_interleave(jobs, answer)) as arrivals:
            async for position, part in arrivals:
                await bodies.append(position, part)
        yield b'{"choices":['
        for position in range(len(jobs)):
            last = joiner.adopt(position, await bodies.take(position))
            for choice in sorted(last.pop("choices", ()), key=lambda one: one["index"]):
                yield separator + msgspec.json.encode(choice)
                separator = b","
                await asyncio.sleep(0)
    yield b"]," + msgspec.json.encode(last)[1:]


async def _join_streams(jobs: Sequence[Job], answer: _Answer) -> _Parts:
    joiner, usage_event = _Joiner(jobs[0].num_sequences), b""
    async with aclosing(_interleave(jobs, answer)) as arrivals:
        async for position, part in arrivals:
            events: list[bytes] = []
            for data in event_data(part):
                chunk = joiner.adopt(position, data)
                if "error" in chunk:
                    yield b"".join([*events, event(chunk), DONE])
                    return
                if chunk["choices"]:
                    events.append(event(chunk))
                else:
                    usage_event = event(chunk)
            if events:
                yield b"".join(events)
            if len(events) > 1:
                await asyncio.sleep(0)
    yield usage_event + DONE
