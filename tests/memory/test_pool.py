import os

import pytest
import torch

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, OutOfMemoryError, cgroups, granularity, make_pool
from kvferry.memory.pool import find_pool


def resident_bytes(pool):
    """The bytes that a host pool really occupies, as the kernel reports them."""
    return os.fstat(pool._fd).st_blocks * 512


def test_a_tensor_and_its_contents_survive_growing_and_shrinking(device):
    chunk = 3 * granularity(device)
    with make_pool(device, 8 * chunk, chunk) as pool:
        tensor = pool.tensor()
        assert (tensor.data_ptr(), len(tensor)) == (pool.base, 8 * chunk)
        pool.resize(2)
        data = torch.randint(256, (2 * chunk,), dtype=torch.uint8, device=str(device))
        tensor[: 2 * chunk] = data
        pool.resize(8)
        tensor[2 * chunk :] = 7
        pool.resize(2)
        assert torch.equal(tensor[: 2 * chunk], data)
        assert pool.size_bytes == 2 * chunk


def test_shrinking_a_host_pool_returns_the_memory():
    with make_pool(HOST, 64 << 20, 2 << 20) as pool:
        assert resident_bytes(pool) == 0
        pool.resize(8)
        assert resident_bytes(pool) == 16 << 20
        pool.resize(3)
        assert resident_bytes(pool) == 6 << 20


@pytest.mark.parametrize("failing", [1, 2, 3, 4])
def test_failed_growth_is_rolled_back(device, failing, monkeypatch):
    chunk = granularity(device)
    with make_pool(device, 8 * chunk, chunk) as pool:
        pool.resize(1)
        pool.tensor()[:chunk] = 9
        map_chunk = pool._map

        def map_or_fail(index):
            if index == failing:
                raise OutOfMemoryError("no room")
            map_chunk(index)

        with monkeypatch.context() as patch:
            patch.setattr(pool, "_map", map_or_fail)
            with pytest.raises(OutOfMemoryError):
                pool.resize(5)
        assert pool.num_chunks == 1
        if not device.is_cuda:
            assert resident_bytes(pool) == chunk
        pool.resize(5)  # CUDA would refuse to map over a chunk that was left behind
        assert bool((pool.tensor()[:chunk] == 9).all())


def test_growth_that_a_watcher_refuses_is_undone_for_all_of_them(device):
    chunk, seen = granularity(device), []
    with make_pool(device, 4 * chunk, chunk) as pool:

        def refuse_more_than_two():
            if pool.num_chunks > 2:
                raise KVFerryError("cannot register")

        pool.watch(lambda: seen.append(pool.num_chunks))
        pool.watch(refuse_more_than_two)
        pool.resize(1)
        with pytest.raises(OutOfMemoryError, match="cannot register"):
            pool.resize(3)
        pool.resize(2)
        assert seen == [1, 3, 1, 2]


def test_a_host_pool_stays_within_its_container(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_room", lambda: 3 << 20)
    with make_pool(HOST, 8 << 20, 2 << 20) as pool, pytest.raises(OutOfMemoryError):
        pool.resize(2)


def test_growing_past_the_memory_there_is_raises(device):
    with make_pool(device, 4 << 40, 1 << 40) as pool:
        with pytest.raises(OutOfMemoryError):
            pool.resize(4)
        assert pool.num_chunks == 0


def test_an_exported_chunk_is_retired_until_every_importer_unmaps_it(device):
    chunk = granularity(device)
    with make_pool(device, 4 * chunk, chunk) as pool:
        pool.resize(4)
        pool.record_exports("a", pool.chunk_ids)
        pool.record_exports("b", pool.chunk_ids[:3])
        pool.resize(2)
        pool.resize(4)  # same addresses, new chunks
        assert pool.retired_bytes == 2 * chunk
        pool.record_exports("a", pool.chunk_ids)
        assert pool.retired_bytes == chunk
        pool.record_exports("b", ())
        assert pool.retired_bytes == 0


def test_a_closed_pool_is_gone_and_closes_again(device):
    chunk = granularity(device)
    pool = make_pool(device, chunk, chunk)
    assert find_pool(pool.base + chunk - 1) is pool
    pool.close()
    pool.close()
    assert find_pool(pool.base) is None
    with pytest.raises(ValueError, match="closed"):
        pool.resize(1)


def test_bad_sizes_are_refused_by_name():
    with pytest.raises(ValueError, match="chunk_size must be a multiple"):
        make_pool(HOST, 1 << 20, 1000)
    with make_pool(HOST, 1 << 20, 1 << 18) as pool, pytest.raises(ValueError, match="0 to 4"):
        pool.resize(5)
    with pytest.raises(ValueError, match="unknown device"):
        Device.parse("cuda:x")
