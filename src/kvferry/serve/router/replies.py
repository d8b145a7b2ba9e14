"""Reading workers' replies: where the first token is, and how several prompts' replies join."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from kvferry.serve.api import DONE, event, parse_events

_END_OF_EVENT = b"\n\n"
_OPENING_TYPES = ("response.created", "response.in_progress", "message_start", "ping")

_Json = dict[str, Any]


def whole_events(data: AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Regroup a stream into whole events."""
    return _regroup(data, has_begun=True)


def from_first_token(data: AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Regroup a stream into whole events, holding back those that come before any output.

    Until then the client has seen nothing, so the request can still move to another worker.
    """
    return _regroup(data, has_begun=False)


async def _regroup(data: AsyncIterable[bytes], *, has_begun: bool) -> AsyncGenerator[bytes, None]:
    pending = b""
    async for piece in data:
        if has_begun and not pending and piece.endswith(_END_OF_EVENT):
            yield piece
            continue
        whole, end, rest = (pending + piece).rpartition(_END_OF_EVENT)
        has_begun = has_begun or any(map(_has_output, parse_events(whole)))
        if has_begun and end:
            pending = rest
            yield whole + end
        else:
            pending += piece
    if pending:
        yield pending


def _has_output(chunk: _Json) -> bool:
    """All but the events that open a response or a message, or announce a chat's role."""
    if chunk.get("type") in _OPENING_TYPES:
        return False
    for choice in chunk.get("choices") or [{}]:
        delta = choice.get("delta") or {}
        said = [value for field, value in delta.items() if field != "role"]
        if "role" not in delta or any(said) or choice.get("token_ids"):
            return True
    return False


class _Joiner:
    """Renumbers the choices of each prompt, and sums their usage."""

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._identity: _Json = {}
        self._usages: dict[int, _Json] = {}
        self._total: _Json | None = None

    def adopt(self, position: int, reply: _Json) -> _Json:
        self._identity = self._identity or {
            field: reply[field] for field in ("id", "created") if field in reply
        }
        for choice in reply.get("choices", ()):
            choice["index"] += position * self._choices_per_prompt
        if reply.get("usage"):
            replaced, self._usages[position] = self._usages.get(position), reply["usage"]
            self._total = _add(_add(self._total, replaced, -1), reply["usage"], 1)
            reply["usage"] = self._total
        return reply | self._identity


def _add(total: Any, usage: Any, sign: int) -> Any:
    """Add or subtract counts that may be nested, or null."""
    if isinstance(usage, dict):
        total = total or {}
        return total | {field: _add(total.get(field), usage[field], sign) for field in usage}
    return total if usage is None else (total or 0) + sign * usage


async def _interleave(
    answers: Sequence[AsyncGenerator[bytes, None]],
) -> AsyncGenerator[tuple[int, bytes], None]:
    """Run all answers at once. The first error, or being closed, ends them all."""
    arrivals: asyncio.Queue[tuple[int, bytes] | Exception | None] = asyncio.Queue(len(answers))

    async def pump(position: int, answer: AsyncGenerator[bytes, None]) -> None:
        try:
            async with aclosing(answer):
                async for part in answer:
                    await arrivals.put((position, part))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    pumps = [asyncio.create_task(pump(*numbered)) for numbered in enumerate(answers)]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in pumps:
            task.cancel()


async def _in_one_part(answer: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(answer):
        yield b"".join([part async for part in answer])


async def join_bodies(
    answers: Sequence[AsyncGenerator[bytes, None]], choices_per_prompt: int
) -> AsyncGenerator[bytes, None]:
    joiner, choices, last = _Joiner(choices_per_prompt), [], {}
    async with aclosing(_interleave(list(map(_in_one_part, answers)))) as bodies:
        async for position, body in bodies:
            last = joiner.adopt(position, msgspec.json.decode(body, type=_Json))
            choices += last["choices"]
    yield msgspec.json.encode(last | {"choices": sorted(choices, key=lambda one: one["index"])})


async def join_streams(
    answers: Sequence[AsyncGenerator[bytes, None]], choices_per_prompt: int
) -> AsyncGenerator[bytes, None]:
    joiner, usage_event = _Joiner(choices_per_prompt), b""
    async with aclosing(_interleave(answers)) as streams:
        async for position, events in streams:
            for chunk in parse_events(events):
                if "error" in chunk:
                    yield event(chunk) + DONE
                    return
                if chunk.get("choices"):
                    yield event(joiner.adopt(position, chunk))
                else:
                    usage_event = event(joiner.adopt(position, chunk))
    yield usage_event + DONE
