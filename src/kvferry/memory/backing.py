"""Describes the physical chunks behind a range of addresses, so that a peer can map them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from kvferry.memory import cuda
from kvferry.memory.device import Device
from kvferry.memory.pool import Pool, chunk_id_source
from kvferry.memory.spans import MAX_ADDRESS

Offset = Annotated[int, Meta(ge=0, le=MAX_ADDRESS)]


class Chunk(NamedTuple):
    id: int
    address: int
    size_bytes: int


class Backing(Struct, frozen=True, array_like=True):
    """The physical chunks that are mapped, one after another, from the address `base`.

    The `kind` says who allocated them. A `pool` is a kvferry pool. `vmm` is CUDA virtual memory
    that other code has mapped. An `allocation` is from `cudaMalloc`, and counts as one chunk.
    """

    device: Device
    kind: Literal["pool", "vmm", "allocation"]
    base: Offset
    reserved_bytes: Offset
    chunk_ids: tuple[int, ...]
    """A chunk's id is never reused, so new memory at an old address has a new id."""
    chunk_sizes: tuple[Annotated[int, Meta(gt=0, le=MAX_ADDRESS)], ...]

    def __post_init__(self) -> None:
        """Check that the numbers agree, because a peer's backing decides how much we map."""
        count = len(self.chunk_ids)
        if count != len(self.chunk_sizes):
            raise ValueError(f"{count} chunks have {len(self.chunk_sizes)} sizes")
        if self.size_bytes > self.reserved_bytes:
            raise ValueError(f"{self.size_bytes} bytes do not fit in {self.reserved_bytes}")
        if self.kind != "pool" and not self.device.is_cuda:
            raise ValueError("host memory outside a pool has no chunks")
        if self.kind == "allocation" and count != 1:
            raise ValueError(f"an allocation is one chunk, not {count}")

    @property
    def size_bytes(self) -> int:
        return sum(self.chunk_sizes)

    def chunks(self) -> list[Chunk]:
        addresses = itertools.accumulate(self.chunk_sizes, initial=self.base)
        return list(map(Chunk, self.chunk_ids, addresses, self.chunk_sizes))


def backing_of(pool: Pool) -> Backing:
    ids = pool.chunk_ids
    sizes = (pool.chunk_size,) * len(ids)
    return Backing(pool.device, "pool", pool.base, pool.reserved_bytes, ids, sizes)


def allocations_in(device: Device, start: int, end: int) -> list[Backing]:
    """Ask the driver for the allocations behind a GPU range: one single-chunk backing for each."""
    found = []
    with cuda.context(device.index):
        while start < end:
            try:
                base, size = cuda.allocation_at(start)
            except cuda.CudaError as error:
                raise ValueError(f"no GPU memory is mapped at {start:#x}") from error
            kind: Literal["vmm", "allocation"] = "vmm" if cuda.is_vmm(start) else "allocation"
            found.append(Backing(device, kind, base, size, (next(chunk_id_source),), (size,)))
            start = base + size
    return found


def merge_adjacent(allocations: Iterable[Backing]) -> Iterator[Backing]:
    """Merge adjacent VMM chunks into one backing, so that a peer can map them contiguously.

    If several allocations have the same address, only the last is kept, because the earlier ones
    may have been freed.
    """
    groups: list[list[Backing]] = []
    for base, each in sorted({each.base: each for each in allocations}.items()):
        last = groups[-1][-1] if groups else each
        is_alike = last.kind == each.kind == "vmm" and last.device == each.device
        if is_alike and last.base + last.size_bytes == base:
            groups[-1].append(each)
        else:
            groups.append([each])
    for group in groups:
        ids, sizes = (each.chunk_ids[0] for each in group), tuple(each.size_bytes for each in group)
        yield Backing(group[0].device, group[0].kind, group[0].base, sum(sizes), tuple(ids), sizes)
