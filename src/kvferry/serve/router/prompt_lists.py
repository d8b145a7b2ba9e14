"""Serves a request with several prompts: runs its jobs concurrently, and joins their replies."""

import asyncio
import tempfile
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from typing import IO, Any

import msgspec
from msgspec import Raw

from kvferry.serve.api import DONE, event
from kvferry.serve.api.events import event_data
from kvferry.serve.api.open_files import max_clients
from kvferry.serve.router.jobs import Job

_Parts = AsyncGenerator[bytes, None]
_Answer = Callable[[Job], _Parts]
_Json = dict[str, Any]

_MAX_COPIED_BYTES = 16 * 2**20
"""Each running job has a copy of the fields that the prompts share. This bounds their total."""
_MAX_IN_MEMORY_BYTES = 8 * 2**20
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_CHOICES = msgspec.json.Decoder(list[dict[str, Raw]] | None)

# With one thread, a file cannot be closed during a write that a cancelled caller left running.
_DISK = ThreadPoolExecutor(1, "kvferry-spool")


def answer_list(jobs: Sequence[Job], answer: _Answer) -> _Parts:
    """Yield the parts of one reply to all the jobs. `answer` gives the reply to one."""
    return (_join_streams if jobs[0].is_streamed else _join_bodies)(jobs, answer)


class _Joiner:
    """Makes the replies to several prompts look like one. Other fields are not decoded."""

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._identity: _Json = {}
        self._usages: dict[int, _Json] = {}
        self._total: _Json | None = None

    def rewrite(self, position: int, data: bytes | bytearray) -> _Json:
        """Give a reply or stream chunk the list's id, choice indices and total usage so far."""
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
    """How many of a list's jobs may run at once, as each takes memory and connections."""
    shared_bytes = job.body.size_bytes - len(job.body.raw["prompt"])
    return max(1, min(_MAX_COPIED_BYTES // shared_bytes, max_clients() // 16))


async def _interleave(
    jobs: Sequence[Job], answer: _Answer
) -> AsyncGenerator[tuple[int, bytes], None]:
    """Yield each part with its job's position. An error, or closing this, cancels all jobs."""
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
            await asyncio.sleep(0)  # Starting thousands without a pause would delay other clients.
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in pumps:
            task.cancel()


async def _join_bodies(jobs: Sequence[Job], answer: _Answer) -> _Parts:
    """Nothing is sent until every job has succeeded, so an error can still set the HTTP status."""
    joiner, separator, last = _Joiner(jobs[0].num_sequences), b"", {}
    with closing(_Spool()) as bodies:
        async with aclosing(_interleave(jobs, answer)) as arrivals:
            async for position, part in arrivals:
                await bodies.append(position, part)
        yield b'{"choices":['
        for position in range(len(jobs)):
            last = joiner.rewrite(position, await bodies.take(position))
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
                chunk = joiner.rewrite(position, data)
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


class _Spool:
    """The replies that wait for the rest of their list, by position.

    They can be far larger than the request, since each choice may repeat its prompt. So beyond a
    limit they move to a temporary file.
    """

    def __init__(self) -> None:
        self._in_memory: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._in_memory_bytes = 0
        self._extents: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        """The offset and size of each part of a body that is in the file."""
        self._file: IO[bytes] | None = None
        self._has_spilled = False

    async def append(self, position: int, part: bytes) -> None:
        self._in_memory[position] += part
        self._in_memory_bytes += len(part)
        if self._in_memory_bytes > _MAX_IN_MEMORY_BYTES:
            self._has_spilled = True
            await asyncio.wrap_future(_DISK.submit(self._spill))

    async def take(self, position: int) -> bytearray:
        """Remove and return a whole reply. Call this only after the last `append`."""
        body = self._in_memory.pop(position, bytearray())
        if extents := self._extents.pop(position, None):
            return await asyncio.wrap_future(_DISK.submit(self._read, extents, body))
        return body

    def close(self) -> None:
        if self._has_spilled:
            _DISK.submit(lambda: self._file and self._file.close())

    def _spill(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(prefix="kvferry-reply-")  # noqa: SIM115
        while self._in_memory:
            position, data = self._in_memory.popitem()
            self._extents[position].append((self._file.tell(), len(data)))
            self._file.write(data)
        self._in_memory_bytes = 0

    def _read(self, extents: list[tuple[int, int]], end: bytearray) -> bytearray:
        assert self._file is not None
        body = bytearray()
        for offset, size_bytes in extents:
            self._file.seek(offset)
            body += self._file.read(size_bytes)
        body += end
        return body
