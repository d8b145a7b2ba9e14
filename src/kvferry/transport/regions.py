"""Describes how ranges of GPU addresses are divided into physical chunks."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Self

import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.memory.arguments import as_int
from kvferry.memory.backing import Backing, allocations_in, merge_adjacent
from kvferry.transport.cutting import NO_EDGES, Table, cut_pairs
from kvferry.transport.descs import MemoryDescs, MemoryType, check_pairs, require_descs


class VramRegionInfo(Struct, frozen=True, order=True):
    """A range of GPU addresses that is backed by physical chunks of one size.

    Raises `ValueError` if a number is negative, or if the range does not fit in 64 bits.
    """

    base: int
    """The first address. It need not be a multiple of `chunk_size`."""
    total_len: int
    """The length of the range in bytes."""
    chunk_size: int
    """The size of each chunk in bytes, so that a chunk starts at every `base + k * chunk_size`. It
    is 0 for a single allocation, such as one from `cudaMalloc`."""

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            force_setattr(self, field, as_int(getattr(self, field), field))
        if min(self.base, self.total_len, self.chunk_size) < 0 or self.chunk_size >> 64:
            raise ValueError(f"{self} must hold unsigned 64-bit numbers")
        if self.end >> 64:
            raise ValueError(f"{self} wraps around the address space")

    @property
    def end(self) -> int:
        """The address just past the range."""
        return self.base + self.total_len


class VramRegionMap:
    """An immutable set of `VramRegionInfo`s: the chunks of one process's GPU memory.

    It supports `len`, and iterates in order of `base`. Raises `ValueError` if two regions overlap.
    """

    __slots__ = ("_regions", "table")

    def __init__(self, regions: Iterable[VramRegionInfo] = ()) -> None:
        self._regions = tuple(sorted(regions))
        if not all(isinstance(region, VramRegionInfo) for region in self._regions):
            raise TypeError("a VramRegionMap is made of VramRegionInfos")
        for before, after in pairwise(self._regions):
            if after.base < before.end:
                raise ValueError(f"{before} overlaps {after}")
        columns = [(region.base, region.end, region.chunk_size) for region in self._regions]
        self.table = np.array(columns, np.uint64).reshape(-1, 3).T.copy()
        """Internal: the regions as an array of shape (3, N): bases, ends and chunk sizes."""
        self.table.flags.writeable = False

    @classmethod
    def detect(cls, descs: MemoryDescs) -> Self:
        """Ask the CUDA driver which chunks back some of this process's memory.

        The regions cover whole chunks, so they may reach beyond `descs`. Host memory gives an empty
        map. Raises `ValueError` if a range is not mapped.
        """
        require_descs(descs)
        ranges = descs if descs.type is MemoryType.VRAM else ()
        found = (allocations_in(descs.device(index), at, at + size) for at, size, index in ranges)
        return cls.of(merge_adjacent(each for allocations in found for each in allocations))

    @classmethod
    def of(cls, backings: Iterable[Backing]) -> Self:
        """Internal: make one region for each series of adjacent chunks of one size."""
        regions = []
        for backing in backings:
            for size, (first, *rest) in groupby(backing.chunks(), lambda chunk: chunk.size_bytes):
                chunk_size = 0 if backing.kind == "allocation" else size
                regions.append(VramRegionInfo(first.address, size * (1 + len(rest)), chunk_size))
        return cls(regions)

    def lookup(self, addr: int) -> VramRegionInfo | None:
        """The region that contains an address, or None."""
        if 0 <= (addr := as_int(addr, "addr")) < 2**64:
            index = int(self.table[1].searchsorted(np.uint64(addr), "right"))
            if index < len(self) and self._regions[index].base <= addr:
                return self._regions[index]
        return None

    def split(self, descs: MemoryDescs) -> MemoryDescs:
        """Cut descriptors so that none crosses the edge of a chunk or a region.

        The order is kept, and empty descriptors are dropped. `DRAM` descriptors are not cut. To cut
        both sides of a transfer alike, use `VmmDescSplitter`.
        """
        check_pairs(descs, descs)
        pieces, _ = cut_pairs(descs.array, descs.array, self.edges_for(descs), NO_EDGES)
        return MemoryDescs(descs.type, pieces)

    def edges_for(self, descs: MemoryDescs) -> Table:
        """Internal: the regions at whose edges `descs` must be cut. For DRAM there are none."""
        return self.table if descs.type is MemoryType.VRAM else NO_EDGES

    def __iter__(self) -> Iterator[VramRegionInfo]:
        return iter(self._regions)

    def __len__(self) -> int:
        return len(self._regions)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, VramRegionMap):
            return NotImplemented
        return self._regions == other._regions

    def __hash__(self) -> int:
        return hash(self._regions)

    def __repr__(self) -> str:
        return f"VramRegionMap({list(self._regions)})"
