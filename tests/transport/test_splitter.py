import numpy as np
import pytest
import torch

from kvferry.memory import Device, make_pool
from kvferry.transport import (
    MemoryDescs,
    MemoryType,
    VmmDescSplitter,
    VramRegionInfo,
    VramRegionMap,
)

DRAM, VRAM = MemoryType.DRAM, MemoryType.VRAM
MIB = 1 << 20


def regions(*triples):
    return VramRegionMap(VramRegionInfo(*triple) for triple in triples)


LOCAL = regions((0x600000, 0x1200000, 0x600000))
REMOTE = regions((0x4200000, 0x1000000, 0x400000))


@pytest.mark.parametrize(
    ("local_type", "remote_type", "lengths"),
    [
        (VRAM, VRAM, [0x100000, 0x100000, 0x200000]),
        (DRAM, VRAM, [0x200000, 0x200000]),
        (VRAM, DRAM, [0x100000, 0x300000]),
        (DRAM, DRAM, [0x400000]),
    ],
)
def test_each_vram_side_brings_its_edges_whatever_the_other_is(local_type, remote_type, lengths):
    local, remote = VmmDescSplitter(LOCAL, REMOTE).split(
        MemoryDescs(local_type, [(0xB00000, 0x400000, 0)]),
        MemoryDescs(remote_type, [(0x4400000, 0x400000, 1)]),
    )
    offsets = np.cumsum([0, *lengths]).tolist()
    assert list(local) == [(0xB00000 + at, n, 0) for at, n in zip(offsets, lengths, strict=False)]
    assert list(remote) == [(0x4400000 + at, n, 1) for at, n in zip(offsets, lengths, strict=False)]
    assert (local.type, remote.type) == (local_type, remote_type)


def random_regions(rng):
    edges = np.sort(rng.integers(0, 300, 2 * rng.integers(0, 5))).tolist()
    sizes = rng.choice([0, 1, 7, 16, 24, 500], len(edges)).tolist()
    return [
        (a, b - a, size)
        for a, b, size in zip(edges[::2], edges[1::2], sizes, strict=False)
        if a < b
    ]


def edge_set(triples, memory_type):
    every = (
        {base + size, *range(base, base + size, chunk or size)} for base, size, chunk in triples
    )
    return set().union(*every) if memory_type is VRAM else set()


def brute_force(pairs, local_edges, remote_edges, coalesce):
    """Walk byte by byte. A pair is (local, remote, length, local device, remote device)."""
    pieces = []
    for here, there, length, *devices in (
        sorted(pairs, key=lambda p: (p[3], p[0])) if coalesce else pairs
    ):
        for offset in range(length):
            a, b = here + offset, there + offset
            last = pieces[-1] if pieces else None
            follows = last and (last[0] + last[2], last[1] + last[2], last[3:]) == (a, b, devices)
            if follows and (offset or coalesce) and a not in local_edges and b not in remote_edges:
                last[2] += 1
            else:
                pieces.append([a, b, 1, *devices])
    return pieces


@pytest.mark.parametrize("coalesce", [False, True])
def test_the_splitter_agrees_with_a_walk_byte_by_byte(coalesce):
    for seed in range(400):
        rng = np.random.default_rng(seed)
        maps, types = [random_regions(rng) for _ in "ab"], rng.choice([VRAM, VRAM, DRAM], 2)
        pairs, here, there = [], 0, 0
        for _ in range(rng.integers(0, 12)):
            if rng.random() < 0.5:
                here, there = rng.integers(0, 300, 2).tolist()
            pairs.append(
                (
                    here,
                    there,
                    length := int(rng.integers(0, 60)),
                    *(rng.random(2) < 0.1).astype(int).tolist(),
                )
            )
            here, there = here + length, there + length
        rng.shuffle(pairs)
        local, remote = VmmDescSplitter(*(regions(*each) for each in maps)).split(
            MemoryDescs(types[0], [(p[0], p[2], p[3]) for p in pairs]),
            MemoryDescs(types[1], [(p[1], p[2], p[4]) for p in pairs]),
            coalesce=coalesce,
        )
        expected = brute_force(pairs, *map(edge_set, maps, types), coalesce)
        assert list(local) == [(p[0], p[2], p[3]) for p in expected], seed
        assert list(remote) == [(p[1], p[2], p[4]) for p in expected], seed


def test_unpaired_lists_are_refused():
    splitter, one = VmmDescSplitter(LOCAL, REMOTE), MemoryDescs(VRAM, [(0, 8, 0)])
    with pytest.raises(ValueError, match="1 local descriptors cannot pair with 0"):
        splitter.split(one, MemoryDescs(VRAM, []))
    with pytest.raises(ValueError, match="descriptor 0 has length 8 locally and 9"):
        splitter.split(one, MemoryDescs(VRAM, [(0, 9, 0)]))


def test_a_map_looks_up_and_splits_at_the_top_of_the_address_space():
    top = 2**64 - 101
    found = regions((top, 100, 30), (5, 10, 0))
    assert [found.lookup(at) for at in (4, 15, top - 1, top + 100, -1, 2**64)] == [None] * 6
    assert (found.lookup(14).base, found.lookup(top + 99).base) == (5, top)
    cut = found.split(MemoryDescs(VRAM, [(top - 1, 40, 0), (7, 0, 0), (0, 20, 3)]))
    assert list(cut) == [
        (top - 1, 1, 0),
        (top, 30, 0),
        (top + 30, 9, 0),
        (0, 5, 3),
        (5, 10, 3),
        (15, 5, 3),
    ]


@pytest.mark.parametrize(
    "descs",
    [[(1, 2)], [(-1, 2, 0)], [(2**64, 1, 0)], [(2**64 - 1, 2, 0)], [(0.5, 1, 0)], np.zeros((2, 3))],
)
def test_what_is_not_a_list_of_descriptors_is_refused(descs):
    with pytest.raises(ValueError, match="descriptor"):
        LOCAL.split(MemoryDescs(VRAM, descs))


def test_overlapping_regions_are_refused():
    with pytest.raises(ValueError, match="overlaps"):
        regions((0, 10, 0), (9, 10, 0))


@pytest.mark.gpu
def test_the_driver_tells_how_ranges_are_backed():
    gpu, plain = Device("cuda"), torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
    with make_pool(gpu, 64 * MIB, 4 * MIB) as small, make_pool(gpu, 60 * MIB, 6 * MIB) as large:
        small.resize(3)
        large.resize(4)
        ranges = [(pool.base, pool.size_bytes) for pool in (small, large)]
        found = VramRegionMap.detect(MemoryDescs.on(gpu, [*ranges, (plain.data_ptr(), len(plain))]))
        assert found.lookup(small.base) == VramRegionInfo(small.base, 12 * MIB, 4 * MIB)
        assert found.lookup(large.base) == VramRegionInfo(large.base, 24 * MIB, 6 * MIB)
        assert found.lookup(plain.data_ptr()).chunk_size == 0
        with pytest.raises(ValueError, match="no GPU memory is mapped"):
            VramRegionMap.detect(MemoryDescs.on(gpu, [(small.base, 13 * MIB)]))
