"""Finds the ranges of addresses that a span lies in."""

import bisect
from collections.abc import Iterable
from operator import itemgetter

import numpy as np

from kvferry.memory.jit import compiled
from kvferry.memory.spans import Ints, Span


class AddressTable:
    """Disjoint ranges, each with the distance to where this process sees it."""

    def __init__(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        self._ranges = sorted(ranges)
        self._table = np.array(self._ranges, np.int64).reshape(-1, 3).T.copy()

    def translate(self, span: Span) -> tuple[Span, int] | int:
        """A span, and a shift that takes it to our addresses.

        Or else the index of the span's first extent that lies in no one range.
        """
        hull = span.hull
        if hull and (index := bisect.bisect_right(self._ranges, hull[0], key=itemgetter(0))):
            _, end, distance = self._ranges[index - 1]
            if hull[1] <= end:
                return span, distance
        extents = span.extents()
        translated = np.empty(len(extents.addresses), np.int64)
        outside = _translate(extents.addresses, extents.lengths, self._table, translated)
        return outside if outside >= 0 else (span.moved(translated), 0)


def touches(span: Span, start: int, end: int) -> bool:
    pieces = span.extents()
    inside = np.minimum(pieces.addresses + pieces.lengths, end) > np.maximum(
        pieces.addresses, start
    )
    return bool(inside.any())


@compiled
def _translate(addresses: Ints, lengths: Ints, table: Ints, translated: Ints) -> int:
    start = end = distance = 0
    for piece in range(len(addresses)):
        address, length = addresses[piece], lengths[piece]
        if length and not start <= address < end:  # else the last piece's range still serves
            index = np.searchsorted(table[1], address, "right")
            if index == table.shape[1] or address < table[0, index]:
                return piece
            start, end, distance = table[0, index], table[1, index], table[2, index]
        if length and not 0 < length <= end - address:
            return piece
        translated[piece] = address + distance
    return -1
