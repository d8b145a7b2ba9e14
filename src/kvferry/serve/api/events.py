"""Server-sent events, as OpenAI's streams use them."""

from collections.abc import Iterator
from typing import Any

import msgspec

DONE = b"data: [DONE]\n\n"


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def parse_events(lines: bytes) -> Iterator[dict[str, Any]]:
    """The bodies of the events in some whole lines of a stream."""
    for line in lines.splitlines():
        field, _, value = line.partition(b":")
        if field == b"data" and value.strip() != b"[DONE]":
            yield msgspec.json.decode(value, type=dict[str, Any])
