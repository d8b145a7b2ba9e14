"""Server-sent events, as OpenAI's streams use them."""

from collections.abc import Iterator
from typing import Any

import msgspec

DONE = b"data: [DONE]\n\n"

_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def escape_line_breaks(events: bytes) -> bytes:
    """JSON may hold three line breaks unescaped, and clients such as httpx end a line at them."""
    if not events.isascii():
        for raw, escaped in _LINE_BREAKS:
            events = events.replace(raw, escaped)
    return events


def event_data(lines: bytes) -> Iterator[bytes]:
    """The JSON of the events in some whole lines of a stream."""
    for line in lines.splitlines():
        field, _, value = line.partition(b":")
        if field == b"data" and value.strip() != b"[DONE]":
            yield value


def parse_events(lines: bytes) -> Iterator[dict[str, Any]]:
    return (msgspec.json.decode(data, type=dict[str, Any]) for data in event_data(lines))
