"""Checks that a span lies in known address ranges, and translates it to local addresses."""

import bisect
from collections.abc import Iterable
from operator import itemgetter

import numpy as np

from kvferry.memory.jit import compiled
from kvferry.memory.spans import Ints, Span


class AddressTable:
    """Disjoint address ranges, each given as `(start, end, shift)`.

    Adding `shift` to an address in the range gives the address at which this process has mapped it.
    A table that is used only for bounds checks has shifts of 0.
    """

    def __init__(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        self._ranges = sorted(ranges)
        self._table = np.array(self._ranges, np.int64).reshape(-1, 3).T.copy()

    def translate(self, span: Span) -> tuple[Span, int] | int:
        """Return a span and a shift to add to its addresses, which together give local addresses.

        If one of the span's extents is not within a single range, return that extent's index
        instead.
        """
        hull = span.hull
        if hull and (index := bisect.bisect_right(self._ranges, hull[0], key=itemgetter(0))):
            _, end, shift = self._ranges[index - 1]
            if hull[1] <= end:
                return span, shift
        extents = span.extents()
        translated = np.empty(len(extents.addresses), np.int64)
        outside = _translate(extents.addresses, extents.lengths, self._table, translated)
        return outside if outside >= 0 else (span.moved(translated), 0)


def touches(span: Span, start: int, end: int) -> bool:
    """Whether any extent of the span overlaps the addresses from `start` to `end`."""
    pieces = span.extents()
    inside = np.minimum(pieces.addresses + pieces.lengths, end) > np.maximum(
        pieces.addresses, start
    )
    return bool(inside.any())


@compiled
def _translate(addresses: Ints, lengths: Ints, table: Ints, translated: Ints) -> int:
    """Fill in `translated`. Returns the index of the first piece that is out of range, or -1."""
    start = end = shift = 0
    for piece in range(len(addresses)):
        address, length = addresses[piece], lengths[piece]
        # Search only if the piece is outside the range that the previous piece was in.
        if length and not start <= address < end:
            index = np.searchsorted(table[1], address, "right")
            if index == table.shape[1] or address < table[0, index]:
                return piece
            start, end, shift = table[0, index], table[1, index], table[2, index]
        if length and not 0 < length <= end - address:
            return piece
        translated[piece] = address + shift
    return -1
