"""The checksum of KV, which both sets of kernels compute.

Each 32-bit word is mixed with a key made from its place in the model and the sequence, and the
results are added modulo 2**32:

    key = plane_key + token * TOKEN_STEP + word_in_row * WORD_STEP
    x = (word ^ key) * FIRST_FACTOR
    x = (x ^ x >> 15) * SECOND_FACTOR
    sum += x ^ x >> 16

No address enters it and addition commutes, so it holds across layouts, parts and threads. The mix
is a bijection, so one changed word always shows; misplaced or stale rows escape once in 2**32.
"""

import zlib
from typing import Self, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvferry.memory.device import EndedEvent, Event
from kvferry.memory.spans import Ints

Words: TypeAlias = NDArray[np.uint32]

WORD_BYTES = 4
MASK = 0xFFFFFFFF

# Odd, and below 2**31 so that a kernel may read them as signed or unsigned.
TOKEN_STEP = 0x6C8E9CF5
WORD_STEP = 0x3C6EF373
FIRST_FACTOR = 0x5BD1E995
SECOND_FACTOR = 0x27D4EB2F


class Sums(Struct, frozen=True, eq=False):
    """Checksums that a kernel is taking. `values` may be read once `event` has ended."""

    event: Event
    values: NDArray[np.uint32]

    @classmethod
    def of(cls, checksum: int) -> Self:
        """One checksum that is already known."""
        return cls(EndedEvent(), np.array([checksum & MASK], np.uint32))

    def wait(self) -> NDArray[np.uint32]:
        self.event.synchronize()
        return self.values


def role_number(role: str) -> int:
    """Stands for a buffer's role in the keys of its planes."""
    return {"k": 0, "v": 1}.get(role, zlib.crc32(role.encode()))


def plane_keys(layers: Ints, roles: Ints, heads: Ints) -> Ints:
    """A well-scattered key for each plane, from its coordinates in the model."""
    key = ((layers << 16 | heads << 1) + roles).astype(np.uint32) + np.uint32(1)
    for factor in (SECOND_FACTOR, FIRST_FACTOR):
        key *= np.uint32(factor)
        key ^= key >> 15
    return key.astype(np.int64)
