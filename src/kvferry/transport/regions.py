"""How ranges of GPU addresses are backed by physical chunks."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Self

import numpy as np
from msgspec import Struct

from kvferry.memory import cuda
from kvferry.transport.cutting import NO_EDGES, Table, cut_pairs
from kvferry.transport.descs import MemoryDescs, MemoryType, survey


class VramRegionInfo(Struct, frozen=True, order=True):
    """A range with a chunk edge at every `base + k * chunk_size`, or none if that size is 0."""

    base: int
    total_len: int
    chunk_size: int

    def __post_init__(self) -> None:
        if min(self.base, self.total_len, self.chunk_size) < 0 or self.chunk_size >> 64:
            raise ValueError(f"{self} must hold unsigned 64-bit numbers")
        if self.end >> 64:
            raise ValueError(f"{self} wraps around the address space")

    @property
    def end(self) -> int:
        return int(self.base) + int(self.total_len)


class VramRegionMap:
    """An immutable set of regions that do not overlap. It iterates in order of base."""

    __slots__ = ("_regions", "table")

    def __init__(self, regions: Iterable[VramRegionInfo] = ()) -> None:
        self._regions = tuple(sorted(regions))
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
        if descs.type is not MemoryType.VRAM:
            return cls()
        allocations = {
            found
            for address, length, index in descs
            for found in allocations_in(index, address, length)
        }
        regions: list[VramRegionInfo] = []
        for base, size, is_chunk in sorted(allocations):
            if is_chunk and regions and (regions[-1].end, regions[-1].chunk_size) == (base, size):
                last = regions.pop()
                regions.append(VramRegionInfo(last.base, last.total_len + size, size))
            else:
                regions.append(VramRegionInfo(base, size, size if is_chunk else 0))
        return cls(regions)

    def lookup(self, addr: int) -> VramRegionInfo | None:
        """The region that holds an address."""
        if 0 <= addr < 2**64:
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


def allocations_in(index: int, address: int, length: int) -> list[tuple[int, int, bool]]:
    """The base and size of each allocation under a range on a GPU, and whether it is a chunk."""
    found, end = [], address + length
    with cuda.context(index):
        while address < end:
            try:
                base, size = cuda.allocation_at(address)
            except cuda.CudaError as error:
                raise ValueError(f"no GPU memory is mapped at {address:#x}") from error
            found.append((base, size, cuda.is_vmm(address)))
            address = base + size
    return found
