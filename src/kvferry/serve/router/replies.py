"""Reading a worker's stream: where its events end, and which holds the first token."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

from kvferry.serve.api import parse_events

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
