"""Compiled loops that cut and merge pairs of descriptors.

An *edge* is an address that no descriptor may cross: the start or end of a region, or the boundary
between two of its chunks.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvferry.memory.jit import compiled

Table: TypeAlias = NDArray[np.uint64]
"""Either descriptors with shape (N, 3), or regions with shape (3, N): bases, ends, chunk sizes."""

NO_EDGES: Table = np.empty((3, 0), np.uint64)
NO_EDGES.flags.writeable = False

_MAX_CUTS = 1 << 26
"""More cuts than this mean a wrong length or chunk size, and counting them all could take years."""
_NO_EDGE = np.uint64(2**64 - 1)
_ONE = np.uint64(1)


def cut_pairs(
    local: Table, remote: Table, local_regions: Table, remote_regions: Table, coalesce: bool = False
) -> tuple[Table, Table]:
    """Cut each pair at every edge of either side, and drop the empty ones."""
    if coalesce:
        order = np.lexsort((local[:, 0], local[:, 2]))
        local, remote = local.take(order, 0), remote.take(order, 0)
        count = _merge(local, remote)
        local, remote = local[:count], remote[:count]
    # Most pairs cross no edge, so one pass with a little room to spare is usually enough.
    count = len(local) + len(local) // 4 + 16
    while True:
        cut_local, cut_remote = np.empty((count, 3), np.uint64), np.empty((count, 3), np.uint64)
        count = _cut(local, remote, local_regions, remote_regions, cut_local, cut_remote)
        if count > len(local) + _MAX_CUTS:
            raise ValueError(
                f"the pairs cross over {_MAX_CUTS} edges: check lengths and chunk sizes"
            )
        if count <= len(cut_local):
            return cut_local[:count], cut_remote[:count]


@compiled
def _bytes_to_edge(address: Any, regions: Table) -> Any:
    """The distance from an address to the next edge above it."""
    count = regions.shape[1]
    if count == 0 or address >= regions[1, count - 1]:
        return _NO_EDGE
    index = 0
    # Find the first region that ends above the address, with no branch to mispredict.
    while count > 1:
        half = count // 2
        index += half * (regions[1, index + half - 1] <= address)
        count -= half
    base, end, chunk_size = regions[0, index], regions[1, index], regions[2, index]
    if address < base:
        return base - address
    if chunk_size == 0:
        return end - address
    is_power_of_two = chunk_size & (chunk_size - _ONE) == 0
    offset = (
        (address - base) & (chunk_size - _ONE) if is_power_of_two else (address - base) % chunk_size
    )
    return min(chunk_size - offset, end - address)


@compiled
def _cut(
    local: Table,
    remote: Table,
    local_regions: Table,
    remote_regions: Table,
    cut_local: Table,
    cut_remote: Table,
) -> int:
    """Write as many pieces as the outputs have room for. Returns the number that are needed."""
    count = 0
    for pair in range(len(local)):
        here, there, left = local[pair, 0], remote[pair, 0], local[pair, 1]
        while left and count <= len(local) + _MAX_CUTS:
            length = min(
                left, _bytes_to_edge(here, local_regions), _bytes_to_edge(there, remote_regions)
            )
            if count < len(cut_local):
                cut_local[count, 0], cut_remote[count, 0] = here, there
                cut_local[count, 1], cut_remote[count, 1] = length, length
                cut_local[count, 2], cut_remote[count, 2] = local[pair, 2], remote[pair, 2]
            count += 1
            here, there, left = here + length, there + length, left - length
    return count


@compiled
def _follows(descs: Table, before: int, after: int) -> Any:
    adjacent = descs[before, 0] + descs[before, 1] == descs[after, 0]
    return adjacent and descs[before, 2] == descs[after, 2]


@compiled
def _merge(local: Table, remote: Table) -> int:
    """Merge neighbours that are adjacent on both sides, in place. Returns how many are left."""
    count = 0
    for pair in range(len(local)):
        if local[pair, 1] == 0:
            continue
        if count and _follows(local, count - 1, pair) and _follows(remote, count - 1, pair):
            local[count - 1, 1] += local[pair, 1]
            remote[count - 1, 1] += remote[pair, 1]
        else:
            for column in range(3):
                local[count, column] = local[pair, column]
                remote[count, column] = remote[pair, column]
            count += 1
    return count
