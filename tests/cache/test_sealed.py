"""The records in which a transceiver keeps the checksums of full pages."""

import weakref

from kvferry.cache import Sequence, SequenceState
from kvferry.memory import HOST
from tests.cache.contents import Contents, group, make_manager, page_bytes, prompt, settle


def publish(manager, sequence, layer_group=0):
    """As an engine does. Returns the page numbers, and the records that a transceiver gets."""
    manager.pin(sequence)
    numbers = manager.pages(sequence)[layer_group].tolist()
    return numbers, manager.memory.sealed_pages(layer_group, 0, numbers)


def sum_pages(manager, sequence):
    numbers, records = publish(manager, sequence)
    for index, record in enumerate(records):
        if record is not None:
            record.sums = bytes([index])
    return numbers


def sums(manager, sequence):
    return [record and record.sums for record in publish(manager, sequence)[1]]


def test_only_full_committed_pages_at_their_own_index_are_sealed():
    with make_manager(HOST) as manager:
        sequence = Sequence(prompt(1, 14))
        assert manager.prepare_context(sequence)
        manager.commit(sequence, 11)
        numbers, records = publish(manager, sequence)
        assert [record is not None for record in records] == [True, True, False, False]
        find = manager.memory.sealed_pages
        assert find(0, 1, numbers[1:2]) == records[1:2]
        assert find(0, 0, [numbers[1], numbers[0], -1, 999]) == [None] * 4
    assert find(0, 0, numbers) == [None] * 4


def test_sums_are_found_by_the_next_sequence_that_shares_the_page():
    with make_manager(HOST) as manager:
        first = Contents(manager).run(prompt(1, 10))
        sum_pages(manager, first)
        manager.free_resources(first)
        second = Contents(manager).run(prompt(1, 6) + prompt(2, 6))
        assert sums(manager, second) == [b"\0", None, None]


def test_a_number_that_is_reused_after_eviction_has_no_sums():
    with make_manager(HOST, pages=2) as manager:
        first = Contents(manager).run(prompt(1, 8))
        numbers = sum_pages(manager, first)
        manager.free_resources(first)
        second = Sequence(prompt(2, 8))
        assert manager.prepare_context(second)
        assert manager.memory.sealed_pages(0, 0, numbers) == [None, None]
        manager.commit(second, 8)
        assert sums(manager, second) == [None, None]


def test_sums_follow_a_page_through_a_lower_tier_but_not_while_it_loads():
    with make_manager(HOST, pages=3, host_size_bytes=8 * page_bytes()) as manager:
        first = Contents(manager).run(prompt(1, 9))
        numbers = sum_pages(manager, first)
        manager.free_resources(first)
        Contents(manager).serve(prompt(2, 12))
        assert manager.memory.sealed_pages(0, 0, numbers) == [None] * 3
        again = Sequence(prompt(1, 9))
        assert manager.prepare_context(again)
        assert again.state is SequenceState.LOADING
        for number in range(3):
            assert manager.memory.sealed_pages(0, 0, [number, number]) == [None, None]
        settle(manager)
        assert sums(manager, again) == [b"\0", b"\1", None]


def test_sums_follow_a_page_that_a_shrink_moves():
    with make_manager(HOST) as manager:
        filler, moved = (Contents(manager).run(prompt(name, 16)) for name in (1, 2))
        numbers = sum_pages(manager, moved)
        manager.unpin(moved)
        manager.free_resources(filler)
        manager.resize(4 * page_bytes())
        assert manager.pages(moved)[0].tolist() != numbers
        assert manager.memory.sealed_pages(0, 0, numbers) == [None] * 4
        assert sums(manager, moved) == [b"\0", b"\1", b"\2", b"\3"]


def test_a_fork_shares_the_sums_of_full_pages_and_a_rewind_keeps_only_those():
    with make_manager(HOST) as manager:
        parent = Contents(manager).run(prompt(1, 6))
        parent.extend(prompt(2, 6))
        assert manager.resize_context(parent, 12)
        sum_pages(manager, parent)
        assert sums(manager, manager.fork(parent)) == [b"\0", None, None]
        manager.unpin(parent)
        manager.rewind(parent, 6)
        parent.extend(prompt(3, 2))
        assert manager.resize_context(parent, 8)
        manager.commit(parent, 8)
        assert sums(manager, parent) == [b"\0", None]


def test_pages_that_a_hand_off_skipped_or_left_partly_written_are_not_sealed():
    with make_manager(HOST, [group(window=7)]) as manager:
        sequence = Sequence(prompt(1, 17))
        assert manager.prepare_context(sequence, handoff=True)
        manager.commit(sequence, 16)
        records = publish(manager, sequence)[1]
        assert [record is not None for record in records] == [False, False, False, True, False]


def test_the_memory_does_not_keep_its_manager_alive():
    with make_manager(HOST) as manager:
        memory, reference = manager.memory, weakref.ref(manager)
    del manager
    assert reference() is None
    assert memory.sealed_pages(0, 0, [0]) == [None]
