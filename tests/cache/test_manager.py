"""Admission, index slots, forks and drafts."""

import subprocess
import sys

import numpy as np
import pytest

from kvferry.cache import CacheConfig, KVCacheManager, Priority, Sequence, SequenceState
from kvferry.errors import KVFerryError
from kvferry.memory import NO_PAGE
from tests.cache.contents import (
    Contents,
    assert_clean,
    group,
    kv_values,
    make_manager,
    prompt,
    serve,
)


def test_a_refused_admission_holds_nothing_and_keeps_the_order_of_eviction():
    manager = make_manager(pages=6)
    serve(manager, prompt(1, 8))
    serve(manager, prompt(2, 8))
    assert manager.prepare_context(Sequence(prompt(3, 8)))
    before = manager.stats()
    too_long = Sequence(prompt(1, 20))
    assert not manager.prepare_context(too_long)
    assert manager.stats() == before
    assert (too_long.state, too_long.index_slot) == (SequenceState.WAITING, None)
    serve(manager, prompt(4, 8))
    assert [manager.probe(Sequence(prompt(name, 9))) for name in (1, 2)] == [0, 8]


def test_chunked_admission_takes_one_step_past_the_match():
    manager = make_manager()
    serve(manager, prompt(1, 8))
    sequence = Sequence(prompt(1, 30))
    assert manager.prepare_context(sequence, step_tokens=5)
    assert (sequence.num_cached, sequence.capacity, manager.stats().pages.held) == (8, 13, 4)
    assert not manager.resize_context(sequence, 33)
    assert (sequence.capacity, manager.stats().pages.held) == (13, 4)
    assert manager.resize_context(sequence, 32)


def test_a_released_index_slot_is_detached_from_its_old_sequence(device):
    with make_manager(device, index_slots=1) as manager:
        contents = Contents(manager)
        sent = contents.run(prompt(1, 14))
        manager.page_tables([sent])
        later = Sequence(prompt(2, 12))
        assert not manager.prepare_context(later)
        manager.pin(sent)
        manager.release_index_slot(sent)
        assert manager.prepare_context(later, step_tokens=6)
        row = manager.page_tables([later])[0].tolist()
        assert row == [manager.pages(later)[0].tolist()]
        contents.check(sent, kv_values(prompt(1, 14)), 14)
        for _ in range(2):
            manager.release_index_slot(sent)
            manager.free_resources(sent)
        assert manager.page_tables([later])[0].tolist() == row
        assert manager.stats().index_slots.used == 1
        assert not manager.prepare_context(Sequence(prompt(3, 4)))


def test_pages_in_transfer_are_never_evicted(device):
    with make_manager(device, pages=8) as manager:
        contents = Contents(manager)
        sent = contents.run(prompt(1, 16))
        manager.pin(sent)
        manager.release_index_slot(sent)
        for name in range(2, 7):
            contents.serve(prompt(name, 16))
        assert not manager.prepare_context(Sequence(prompt(7, 17)))
        contents.check(sent, kv_values(prompt(1, 16)), 16)


def test_forks_share_whole_pages_and_never_write_each_others(device):
    with make_manager(device, pages=8) as manager:
        contents = Contents(manager)
        first = contents.run(prompt(1, 17))
        choices = [first, *(manager.fork(first) for _ in range(3))]
        assert manager.stats().pages.held == 4 + 4
        assert manager.fork(first) is None
        for index, choice in enumerate(choices):
            choice.extend([index, index])
            assert manager.resize_context(choice, 19)
            contents.write(choice, kv_values([*prompt(1, 17), index, index]), 17, 19)
            manager.commit(choice, 19)
        for index, choice in enumerate(choices):
            contents.check(choice, kv_values([*prompt(1, 17), index, index]), 19)
            manager.free_resources(choice)
        assert_clean(manager)


def test_rewinding_returns_the_pages_of_rejected_drafts_and_never_caches_them():
    manager = make_manager()
    sequence = Sequence(prompt(1, 6))
    manager.prepare_context(sequence)
    manager.commit(sequence, 6)
    sequence.extend([7] * 8)
    manager.resize_context(sequence, 14)
    assert manager.probe(sequence) == 4
    manager.rewind(sequence, 7)
    assert (len(sequence), manager.stats().pages.held) == (7, 2)
    with pytest.raises(ValueError, match="cannot rewind"):
        manager.rewind(sequence, 5)
    sequence.extend([8] * 5)
    manager.resize_context(sequence, 12)
    manager.commit(sequence, 12)
    manager.free_resources(sequence)
    assert manager.probe(Sequence([*prompt(1, 6), 7, *[8] * 6])) == 12
    assert manager.probe(Sequence(prompt(1, 6) + [7] * 8)) == 7


def test_page_tables_are_padded_and_follow_growth():
    manager = make_manager(pages=40)
    short, long = Sequence(prompt(1, 3)), Sequence(prompt(2, 9))
    for sequence in (short, long):
        manager.prepare_context(sequence)
    manager.page_tables([short, long])
    manager.resize_context(long, 100)
    (table,) = manager.page_tables([short, long])
    assert (table.shape, table.dtype) == ((2, 25), np.int32)
    assert table[0].tolist() == [*manager.pages(short)[0], *[NO_PAGE] * 24]
    assert table[1].tolist() == manager.pages(long)[0].tolist()


def test_a_preempted_sequence_is_counted_once():
    manager = make_manager()
    sequence = Sequence(prompt(1, 9))
    for _ in range(2):
        manager.prepare_context(sequence)
        manager.commit(sequence, 9)
        manager.free_resources(sequence)
    stats = manager.stats()
    assert (sequence.num_cached, stats.queried_tokens, stats.hit_tokens) == (8, 9, 0)


def test_verbs_out_of_turn_are_refused():
    manager, other = make_manager(), make_manager()
    sequence = Sequence(prompt(1, 6))
    for verb in (manager.pages, manager.fork, manager.suspend, manager.resume, manager.pin):
        with pytest.raises(ValueError, match="must be"):
            verb(sequence)
    manager.prepare_context(sequence, step_tokens=4)
    with pytest.raises(ValueError, match="must be WAITING"):
        manager.prepare_context(sequence)
    with pytest.raises(ValueError, match="room for 4"):
        manager.commit(sequence, 5)
    for verb in (other.free_resources, other.release_index_slot):
        with pytest.raises(ValueError, match="another manager"):
            verb(sequence)
    manager.release_index_slot(sequence)
    with pytest.raises(ValueError, match="released its index slot"):
        manager.page_tables([sequence])
    assert_clean(other)


@pytest.mark.parametrize("tokens", [[], [-1], [2**32], [1.5], "ab", np.array([-1]), [[1]]])
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(ValueError, match="token"):
        Sequence(tokens)


def test_bad_settings_name_the_cause():
    with pytest.raises(KVFerryError, match=r"too small for one page.*4,096 bytes"):
        make_manager(size_bytes=4095)
    with pytest.raises(KVFerryError, match="'mru': use adaptive or lru"):
        make_manager(eviction="mru")
    with pytest.raises(ValueError, match="either size_bytes or num_tokens"):
        CacheConfig()
    with pytest.raises(ValueError, match="at least one layer group"):
        KVCacheManager([], CacheConfig(num_tokens=16))
    with pytest.raises(ValueError, match="start < end"):
        Priority(4, 4, 1)
    with pytest.raises(ValueError, match="has no KV memory"):
        _ = KVCacheManager([group()], CacheConfig(num_tokens=16)).memory


def test_the_bookkeeping_needs_neither_torch_nor_numba():
    script = (
        "import sys; from kvferry.cache import *; from kvferry.memory import LayerGroup;"
        "groups = [LayerGroup(layers=(0,), num_heads=1, head_dim=1, dtype='int8')];"
        "manager = KVCacheManager(groups, CacheConfig(num_tokens=64, host_size_bytes=999));"
        "assert manager.prepare_context(Sequence([1, 2]));"
        "assert not {'torch', 'numba', 'zmq'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
