"""The checksum of KV, which the host kernels and the CUDA kernels both compute.

Each 32-bit word is mixed with a key made from its position in the model and the sequence, and the
results are added modulo 2**32:

    key = plane_key + token * TOKEN_STEP + word_in_row * WORD_STEP
    x = (word ^ key) * FIRST_FACTOR
    x = (x ^ x >> 15) * SECOND_FACTOR
    checksum += x ^ x >> 16

The result depends on no address, and addition commutes. So the checksum is the same in any layout,
and however a copy is divided between messages or threads. The mix is a bijection, so a single
changed word is always detected. Misplaced or stale rows go undetected once in 2**32 times.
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
    """Checksums that a kernel is computing. Read `values` only after `event` has ended."""

    event: Event
    values: NDArray[np.uint32]

    @classmethod
    def of(cls, checksum: int) -> Self:
        """Wrap a single checksum that has already been computed."""
        return cls(EndedEvent(), np.array([checksum & MASK], np.uint32))

    def wait(self) -> NDArray[np.uint32]:
        self.event.synchronize()
        return self.values


def role_number(role: str) -> int:
    """The number that represents a buffer's role in plane keys and plane ids."""
    return {"k": 0, "v": 1}.get(role, zlib.crc32(role.encode()))


def plane_keys(layers: Ints, roles: Ints, heads: Ints) -> Ints:
    """The checksum key of each plane: a hash of its layer, role number and head."""
    key = ((layers << 16 | heads << 1) + roles).astype(np.uint32) + np.uint32(1)
    for factor in (SECOND_FACTOR, FIRST_FACTOR):
        key *= np.uint32(factor)
        key ^= key >> 15
    return key.astype(np.int64)
