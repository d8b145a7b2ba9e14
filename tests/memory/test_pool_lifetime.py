"""Pools that are closed, dropped or copied. Forks are tested with the cache, which has pools."""

import copy
import gc
import os
import pickle
import threading
import warnings

import psutil
import pytest

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, make_pool
from kvferry.memory.host import host_array
from kvferry.memory.pool import find_pool

MIB = 1 << 20


def test_a_closed_pools_addresses_are_empty_and_nobody_elses_while_its_tensor_lives():
    descriptors = psutil.Process().num_fds()
    with make_pool(HOST, 2 * MIB, MIB) as pool:
        pool.resize(1)
        tensor = pool.tensor().fill_(1)[8:]
    with pytest.raises(KVFerryError, match="pool is closed"):
        pool.tensor()
    assert psutil.Process().num_fds() <= descriptors
    del pool
    gc.collect()
    with make_pool(HOST, 2 * MIB, MIB) as other:
        other.resize(2)
        assert not tensor.any()
        tensor.fill_(2)
        assert not other.tensor().any()


def test_a_copy_that_outlives_close_does_not_crash():
    with make_pool(HOST, MIB, MIB) as pool:
        pool.resize(1)
    assert not host_array(pool.base, MIB).any()


def test_closed_pools_return_their_addresses():
    before = psutil.Process().memory_info().vms
    for _ in range(4):
        with make_pool(HOST, 1 << 40, MIB) as pool:
            pool.tensor()
    del pool
    gc.collect()
    assert psutil.Process().memory_info().vms - before < 1 << 40


def test_a_dropped_pool_warns_once_its_tensor_is_gone_too_and_keeps_its_contents(device):
    pool = make_pool(device, 2 * MIB, 2 * MIB)
    pool.resize(1)
    base, tensor = pool.base, pool.tensor().fill_(3)
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del pool
        gc.collect()
    assert not caught
    with pytest.warns(ResourceWarning, match="pool was dropped without close"):
        del tensor
    with find_pool(base) as pool:
        assert bool((pool.tensor() == 3).all())
    assert find_pool(base) is None


def test_a_pool_has_no_copies():
    with make_pool(HOST, MIB, MIB) as pool:
        for duplicate in (copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match="cannot be pickled"):
                duplicate(pool)
        with pytest.warns(RuntimeWarning, match="same object"):
            assert copy.copy(pool) is pool


def test_a_pool_closes_even_if_a_watcher_raises():
    pool = make_pool(HOST, MIB, MIB)
    pool.resize(1)
    pool.watch(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pool.close()
    assert find_pool(pool.base) is None


def test_a_host_pool_does_not_need_pythons_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with make_pool(HOST, MIB, MIB) as pool:
        pool.resize(1)
        assert pool.tensor().fill_(1).sum() == MIB


@pytest.mark.gpu
def test_a_pinned_pool_keeps_to_its_gpu_on_a_thread_that_never_chose_one(monkeypatch):
    import torch

    from kvferry.memory import cuda

    last, used, context = torch.cuda.device_count() - 1, set(), cuda.context
    with torch.cuda.device(last), make_pool(HOST, 2 * MIB, MIB, pinned=True) as pool:
        monkeypatch.setattr(cuda, "context", lambda index: used.add(index) or context(index))
        thread = threading.Thread(target=lambda: [pool.resize(count) for count in (2, 1)])
        thread.start()
        thread.join()
        assert (pool.num_chunks, used) == (1, {last})
