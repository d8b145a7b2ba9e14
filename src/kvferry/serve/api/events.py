"""Server-sent events, as OpenAI's streams use them."""

from collections.abc import Iterator
from typing import Any

import msgspec

DONE = b"data: [DONE]\n\n"


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def event_data(lines: bytes) -> Iterator[bytes]:
    """The JSON of the events in some whole lines of a stream."""
    for line in lines.splitlines():
        field, _, value = line.partition(b":")
        if field == b"data" and value.strip() != b"[DONE]":
            yield value


def parse_events(lines: bytes) -> Iterator[dict[str, Any]]:
    return (msgspec.json.decode(data, type=dict[str, Any]) for data in event_data(lines))
