"""The reply to `/cache/watch`: a stream of changes to what a worker's cache holds, in any tier.

Each change is a four-byte length followed by msgpack. Every stream begins with `CLEARED` and a list
of all that is cached, so a reader that has lost its stream recovers by opening another.
"""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from enum import IntEnum

import msgspec
import numpy as np
from msgspec import Struct

_LENGTH_BYTES = 4
_NAME_BYTES = 8


class ChangeKind(IntEnum):
    CLEARED = 0
    STORED = 1
    REMOVED = 2


class Change(Struct, frozen=True, array_like=True):
    kind: ChangeKind
    group: int = 0
    names: bytes = b""
    """The names of full pages or of snapshots, as `shorten` writes them."""
    parents: bytes = b""
    """For each snapshot, the name of the last whole page before it."""


_CHANGE = msgspec.msgpack.Decoder(Change)


def shorten(hashes: Sequence[bytes]) -> bytes:
    """Cut hashes down to names. A collision can do no more than send a prompt to a worse worker."""
    return b"".join([each[:_NAME_BYTES] for each in hashes])


def as_numbers(names: bytes) -> list[int]:
    numbers: list[int] = np.frombuffer(names, "<u8").tolist()
    return numbers


def encode_change(change: Change) -> bytes:
    data = msgspec.msgpack.encode(change)
    return len(data).to_bytes(_LENGTH_BYTES) + data


async def read_changes(parts: AsyncIterable[bytes]) -> AsyncIterator[Change]:
    """Decode a stream of changes. Raises ValueError if it is malformed."""
    pending = bytearray()
    async for part in parts:
        pending += part
        while len(pending) >= (end := _LENGTH_BYTES + int.from_bytes(pending[:_LENGTH_BYTES])):
            change = _CHANGE.decode(pending[_LENGTH_BYTES:end])
            del pending[:end]
            yield change
