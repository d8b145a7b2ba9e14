"""Spans, which list the addresses on one side of a copy.

A span is either `Pieces`, a flat list of byte ranges, or `Rows`, a compact description of KV in
pages. Two spans of the same kind and shape correspond byte for byte, and `parts` cuts them at the
same points. So the two sides of a copy can each cut their own span.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from kvferry.memory.jit import compiled

Ints: TypeAlias = NDArray[np.int64]
Shifts: TypeAlias = tuple[int, int]
"""The offsets that a copy adds to every destination address and to every source address."""
NO_SHIFTS: Shifts = (0, 0)

MAX_ADDRESS = 2**60
"""Above every real address, and low enough that adding a few of them cannot overflow."""
MAX_ROW_BYTES = 1 << 19


def _starts(lengths: Ints) -> Ints:
    return np.cumsum(lengths) - lengths


def _cut(lengths: Ints, every: int) -> Iterator[tuple[slice, int, Ints]]:
    """Lay items of the given lengths end to end, and cut them into parts of length `every`.

    For each part, yields the slice of items that it covers, its offset into the first of them, and
    how much of each item it contains.
    """
    first = skipped = 0
    while first < len(lengths):
        inside, size, cut_at = _take(lengths, first, skipped, every)
        end = first + len(inside)
        if size:
            yield slice(first, end), skipped, inside
        first, skipped = (end - 1, cut_at) if cut_at else (end, 0)


@compiled
def _take(lengths: Ints, first: int, skipped: int, most: int) -> tuple[Ints, int, int]:
    """Take a part of length at most `most`, starting `skipped` into item `first`.

    Returns how much of each item it contains, its total length, and the offset at which it cuts its
    last item, or 0 if it ends with that item.
    """
    end, room = first, most + skipped
    while end < len(lengths) and room > 0:
        room -= lengths[end]
        end += 1
    inside = lengths[first:end].copy()
    inside[0] -= skipped
    if room >= 0:
        return inside, most - room, 0
    inside[-1] += room
    return inside, most, lengths[end - 1] + room


@compiled
def _measure(planes: Ints, runs: Ints, num_tokens: Ints, stride: int) -> tuple[int, ...]:
    """The number of tokens, the lowest and highest row offset, and the lowest and highest plane."""
    if len(planes) == 0 or len(runs) == 0:
        return 0, 0, 0, 0, 0
    last_rows = runs + (num_tokens - 1) * stride
    return num_tokens.sum(), runs.min(), last_rows.max(), planes.min(), planes.max()


def _advanced(numbers: Ints, first_by: int) -> Ints:
    """A copy of the array with `first_by` added to its first element."""
    numbers = numbers.copy()
    numbers[0] += first_by
    return numbers


class Pieces(Struct, frozen=True, eq=False, dict=True):
    """A span that is a flat list of byte ranges."""

    addresses: Ints
    lengths: Ints
    hull: tuple[int, int] | None = None
    """One `(start, end)` range that contains all the pieces, if it is known. Bounds checks trust it
    instead of looking at each piece, so it must never come from a peer."""

    @cached_property
    def size_bytes(self) -> int:
        return int(self.lengths.sum())

    def extents(self) -> "Pieces":
        return self

    def moved(self, extent_addresses: Ints) -> Self:
        return type(self)(extent_addresses, self.lengths)

    def packed(self, address: int) -> Self:
        """A span of the same shape, with its pieces laid end to end from `address`."""
        return self.moved(address + _starts(self.lengths))

    def parts(self, max_bytes: int) -> Iterator["Pieces"]:
        for items, skipped, lengths in _cut(self.lengths, max_bytes):
            yield Pieces(_advanced(self.addresses[items], skipped), lengths, self.hull)


class Rows(Struct, frozen=True, eq=False, kw_only=True, dict=True):
    """A span of KV rows: the same token runs in each of several planes.

    A plane is one head of one buffer in one layer. Token `t` of token run `r` in plane `p` is at
    `planes[p] + runs[r] + t * token_stride`. So 1 GiB of KV takes a thousand numbers to describe,
    where its pieces could take millions.
    """

    planes: Ints
    """The base address of each plane."""
    runs: Ints
    """The offset in bytes of each token run from the base of a plane."""
    token_stride: int
    row_bytes: int
    num_tokens: Ints
    """The length of each token run."""
    first_tokens: Ints
    """The position in the sequence of each token run. Only the checksum depends on it."""
    plane_keys: Ints
    """The checksum key of each plane."""

    @cached_property
    def _measures(self) -> tuple[int, ...]:
        return _measure(self.planes, self.runs, self.num_tokens, self.token_stride)

    @property
    def total_tokens(self) -> int:
        return self._measures[0]

    @property
    def size_bytes(self) -> int:
        return len(self.planes) * self.total_tokens * self.row_bytes

    @property
    def hull(self) -> tuple[int, int]:
        """One `(start, end)` range that contains all the rows."""
        _, first_row, last_row, first_plane, last_plane = self._measures
        return first_plane + first_row, last_plane + last_row + self.row_bytes

    def extents(self) -> Pieces:
        """For each plane, one range that contains all its rows."""
        _, first_row, last_row, _, _ = self._measures
        length = last_row + self.row_bytes - first_row
        return Pieces(self.planes + first_row, np.full(len(self.planes), length))

    def moved(self, extent_addresses: Ints) -> Self:
        """The same rows, with each plane's extent moved to a new address."""
        _, first_row, _, _, _ = self._measures
        return replace(self, planes=extent_addresses - first_row)

    def packed(self, address: int) -> Self:
        """A span of the same shape, laid end to end from `address`, plane after plane."""
        plane_bytes = self.total_tokens * self.row_bytes
        return replace(
            self,
            planes=address + np.arange(len(self.planes)) * plane_bytes,
            runs=_starts(self.num_tokens) * self.row_bytes,
            token_stride=self.row_bytes,
        )

    def parts(self, max_bytes: int) -> Iterator["Rows"]:
        """Cut into parts of at most `max_bytes`.

        Cuts fall between tokens. Planes are separated only if one token of all planes is too large.
        """
        if self.size_bytes <= max_bytes:
            yield self
            return
        num_planes = min(len(self.planes), max(1, max_bytes // self.row_bytes))
        every = max(1, max_bytes // (num_planes * self.row_bytes))
        for items, skipped, num_tokens in _cut(self.num_tokens, every):
            for plane in range(0, len(self.planes), num_planes):
                yield replace(
                    self,
                    planes=self.planes[plane : plane + num_planes],
                    plane_keys=self.plane_keys[plane : plane + num_planes],
                    runs=_advanced(self.runs[items], skipped * self.token_stride),
                    num_tokens=num_tokens,
                    first_tokens=_advanced(self.first_tokens[items], skipped),
                )


Span: TypeAlias = Pieces | Rows


def as_pieces(first: Span, second: Span, min_bytes: int = 0) -> tuple[Pieces, Pieces] | None:
    """Convert both sides of a copy to flat pieces, for a transport that cannot run our kernels.

    Rows that are contiguous on both sides become one piece. Returns None if the pieces would
    average less than `min_bytes`.
    """
    if isinstance(first, Pieces) and isinstance(second, Pieces):
        return (first, second) if first.size_bytes >= min_bytes * len(first.lengths) else None
    assert isinstance(first, Rows)
    assert isinstance(second, Rows)
    if not first.token_stride == second.token_stride == first.row_bytes:
        if first.row_bytes < min_bytes:
            return None
        first, second = _token_by_token(first), _token_by_token(second)

    # Neighbouring planes form one piece where a token run fills the gap between them on both sides.
    run_bytes = first.num_tokens * first.row_bytes
    merged = []
    for length in np.unique(run_bytes):
        adjacent = (np.diff(first.planes) == length) & (np.diff(second.planes) == length)
        heads = np.flatnonzero(np.append(True, ~adjacent))
        sizes = np.diff(heads, append=len(first.planes)) * length
        merged.append((np.flatnonzero(run_bytes == length), heads, sizes))
    if first.size_bytes < min_bytes * sum(len(runs) * len(heads) for runs, heads, _ in merged):
        return None

    def addresses(rows: Rows) -> Ints:
        grids = [rows.runs[runs, None] + rows.planes[heads] for runs, heads, _ in merged]
        return np.concatenate([grid.ravel() for grid in grids])

    lengths = np.concatenate([np.tile(sizes, len(runs)) for runs, _, sizes in merged])
    return Pieces(addresses(first), lengths), Pieces(addresses(second), lengths)


def _token_by_token(rows: Rows) -> Rows:
    """The same rows, with each token as a token run of its own."""
    items = np.repeat(np.arange(len(rows.runs)), rows.num_tokens)
    offsets = np.arange(len(items)) - _starts(rows.num_tokens)[items]
    return replace(
        rows,
        runs=rows.runs[items] + offsets * rows.token_stride,
        num_tokens=np.ones_like(items),
        first_tokens=rows.first_tokens[items] + offsets,
    )
