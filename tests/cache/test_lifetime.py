"""Caches that are closed, dropped or copied, inherited by a fork, or in use as Python exits."""

import copy
import gc
import pickle
import warnings

import pytest

from kvferry.cache import Sequence, SequenceState
from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from kvferry.memory.pool import find_pool
from tests.cache.contents import (
    Contents,
    assert_clean,
    kv_values,
    make_manager,
    page_bytes,
    prompt,
    serve,
)
from tests.memory.misuse import run_script


def test_a_closed_cache_refuses_work_and_still_lets_go(device):
    with make_manager(device, pages=6, host_size_bytes=16 * page_bytes(device)) as manager:
        contents = Contents(manager)
        for name in (1, 2):
            contents.serve(prompt(name, 13))
        suspended, active = contents.run(prompt(3, 6)), contents.run(prompt(4, 6))
        assert manager.suspend(suspended)
        loading = Sequence(prompt(1, 13))
        assert manager.prepare_context(loading)
        assert loading.state is SequenceState.LOADING
    calls = [
        (manager.prepare_context, Sequence(prompt(2, 13))),
        (manager.resume, suspended),
        (manager.resize, 8 * page_bytes(device)),
        (manager.page_tables, [active]),
        (manager.memory.check,),
        (manager.pools[0].tensor,),
        *((verb, active) for verb in (manager.fork, manager.pages, manager.pin, manager.suspend)),
        *((verb, active, 6) for verb in (manager.resize_context, manager.commit, manager.rewind)),
    ]
    for verb, *arguments in calls:
        with pytest.raises(KVFerryError, match="is closed"):
            verb(*arguments)
    assert (loading.state, manager.busy) == (SequenceState.WAITING, False)
    for sequence in (suspended, active, loading):
        for verb in (manager.unpin, manager.release_index_slot, manager.free_resources):
            verb(sequence)
    manager.poll(timeout_s=1)
    manager.close()
    assert_clean(manager)


def test_a_closed_manager_without_a_device_still_works_and_warns():
    with make_manager() as manager:
        serve(manager, prompt(1, 9))
    with pytest.warns(RuntimeWarning, match="after its close"):
        assert serve(manager, prompt(1, 9)) == 8


def test_a_dropped_cache_warns_once_and_frees_nothing():
    manager = make_manager(HOST)
    Contents(manager).serve(prompt(1, 9))
    base = manager.pools[0].base
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_manager()  # without a device, it has no memory to leak
        del manager
        gc.collect()
    assert [each.category for each in caught] == [ResourceWarning]
    assert "cache manager was dropped without close" in str(caught[0].message)
    with find_pool(base) as pool:
        assert pool.tensor()[: pool.size_bytes].any()


def test_a_caches_pool_cannot_be_taken_from_under_it(device):
    with make_manager(device) as manager:
        sequence, (pool,) = Contents(manager).run(prompt(1, 30)), manager.pools
        with pytest.raises(KVFerryError, match="resize the manager"):
            pool.resize(1)
        with pytest.warns(RuntimeWarning, match="resize the manager"):
            pool.resize(12)
        manager.resize(10 * page_bytes(device))
        Contents(manager).check(sequence, kv_values(prompt(1, 30)), 30)
        with pytest.warns(RuntimeWarning, match="closes the whole manager"):
            pool.close()
        with pytest.raises(KVFerryError, match="cache manager is closed"):
            manager.fork(sequence)


def test_a_cache_has_no_copies():
    manager = make_manager()
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="KVCacheManager cannot be pickled"):
            duplicate(manager)
    with pytest.warns(RuntimeWarning, match="same object"):
        assert copy.copy(manager) is manager


TIERED = """
        import atexit, gc, os, sys, threading, time
        import pytest, torch
        from kvferry.cache import Sequence
        from kvferry.cache.storage import Storage
        from kvferry.errors import KVFerryError
        from kvferry.memory import HOST, make_pool
        from tests.cache.contents import Contents, make_manager, page_bytes, prompt, serve

        torch.set_num_threads(1)
        unit = page_bytes()
        manager = make_manager(HOST, pages=4, host_size_bytes=4 * unit, disk_size_bytes=32 * unit)

        def hits():
            return [Contents(manager).serve(prompt(name, 13)) for name in range(5)]

        hits()
"""


def test_a_forked_child_cannot_damage_its_parents_cache():
    script = """
        pool, no_device = make_pool(HOST, 2 * unit, unit), make_manager()
        pool.resize(2)
        pool.tensor().fill_(5)
        running = Contents(manager).run(prompt(4, 13))

        def use():
            for verb, *arguments in [
                (manager.prepare_context, Sequence(prompt(0, 13))),
                (manager.commit, running, 13),
                (manager.free_resources, running),
                (manager.resize, unit),
                (manager.poll,),
                (manager.clear,),
                (manager.memory.check,),
                (manager.pools[0].resize, 0),
                (pool.resize, 0),
                (pool.tensor,),
            ]:
                with pytest.raises(KVFerryError, match="forked from"):
                    verb(*arguments)
            assert [serve(no_device, prompt(1, 9)) for _ in range(2)] == [0, 8]
            with make_manager(HOST) as own:
                assert [Contents(own).serve(prompt(1, 9)) for _ in range(2)] == [0, 8]

        def close():
            for each in (manager.pools[0], manager, pool):
                each.close()

        def drop():
            del globals()["manager"], globals()["pool"]
            gc.collect()

        for action in (use, close, drop):
            if not (pid := os.fork()):
                sys.exit(action())
            assert os.waitpid(pid, 0)[1] == 0
        manager.free_resources(running)
        print(hits(), manager.stats().corrupt_pages, pool.tensor().unique().tolist())
    """
    assert run_script(TIERED + script) == "[12, 12, 12, 12, 12] 0 [5]\n"


def test_a_cache_works_while_python_exits_and_may_leave_copies_under_way():
    script = """
        def last_requests():
            print(hits())
            assert manager.prepare_context(Sequence(prompt(0, 13)))

        def after_the_main_thread():
            threading.main_thread().join()
            manager.free_resources(loading)
            print(hits())

        transfer = Storage.transfer
        Storage.transfer = lambda *arguments: time.sleep(0.01) or transfer(*arguments)
        loading = Sequence(prompt(0, 13))
        assert manager.prepare_context(loading) and manager.busy
        threading.Thread(target=after_the_main_thread).start()
        atexit.register(last_requests)
    """
    assert run_script(TIERED + script) == "[12, 12, 12, 12, 12]\n" * 2
