"""How ranges of GPU addresses are backed by physical chunks."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Self

import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.memory.arguments import as_int
from kvferry.memory.backing import Backing, allocations_in, merge_adjacent
from kvferry.transport.cutting import NO_EDGES, Table, cut_pairs
from kvferry.transport.descs import MemoryDescs, MemoryType, require_descs, survey


class VramRegionInfo(Struct, frozen=True, order=True):
    """A range with a chunk edge at every `base + k * chunk_size`, or none if that size is 0."""

    base: int
    total_len: int
    chunk_size: int

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            force_setattr(self, field, as_int(getattr(self, field), field))
        if min(self.base, self.total_len, self.chunk_size) < 0 or self.chunk_size >> 64:
            raise ValueError(f"{self} must hold unsigned 64-bit numbers")
        if self.end >> 64:
            raise ValueError(f"{self} wraps around the address space")

    @property
    def end(self) -> int:
        return self.base + self.total_len


class VramRegionMap:
    """An immutable set of regions that do not overlap. It iterates in order of base."""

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
        """Three rows: bases, ends and chunk sizes."""
        self.table.flags.writeable = False

    @classmethod
    def detect(cls, descs: MemoryDescs) -> Self:
        """Ask the CUDA driver how the ranges are backed. Host memory has no regions."""
        require_descs(descs)
        ranges = descs if descs.type is MemoryType.VRAM else ()
        found = (allocations_in(descs.device(index), at, at + size) for at, size, index in ranges)
        return cls.of(merge_adjacent(each for allocations in found for each in allocations))

    @classmethod
    def of(cls, backings: Iterable[Backing]) -> Self:
        """Internal: one region for each run of chunks of one size."""
        regions = []
        for backing in backings:
            for size, (first, *rest) in groupby(backing.chunks(), lambda chunk: chunk.size_bytes):
                chunk_size = 0 if backing.kind == "allocation" else size
                regions.append(VramRegionInfo(first.address, size * (1 + len(rest)), chunk_size))
        return cls(regions)

    def lookup(self, addr: int) -> VramRegionInfo | None:
        """The region that holds an address."""
        if 0 <= (addr := as_int(addr, "addr")) < 2**64:
            index = int(self.table[1].searchsorted(np.uint64(addr), "right"))
            if index < len(self) and self._regions[index].base <= addr:
                return self._regions[index]
        return None

    def split(self, descs: MemoryDescs) -> MemoryDescs:
        """Cut VRAM descriptors at chunk and region edges, keeping their order."""
        survey(descs, descs)
        pieces, _ = cut_pairs(descs.array, descs.array, self.edges_for(descs), NO_EDGES)
        return MemoryDescs(descs.type, pieces)

    def edges_for(self, descs: MemoryDescs) -> Table:
        """Internal: the table to cut a list by. One that is not VRAM brings no edges."""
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
