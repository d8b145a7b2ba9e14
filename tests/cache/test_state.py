"""Recurrent state: its snapshots, and every verb on a sequence that has some."""

import pytest

from kvferry.cache import (
    PageMoved,
    PageRemoved,
    PageStored,
    Priority,
    Sequence,
    SequenceState,
    Tier,
)
from kvferry.memory import HOST
from tests.cache.contents import (
    Contents,
    assert_clean,
    group,
    make_manager,
    page_bytes,
    prompt,
    settle,
    state_group,
    unequal_group,
    values_of,
)
from tests.cache.scratch import corrupt_scratch_files

MODELS = {
    "full": lambda device: [group(device), state_group(device)],
    "windowed": lambda device: [state_group(device), group(device, window=6, sink_tokens=4)],
    "alone": lambda device: [state_group(device)],
    "two states": lambda device: [
        state_group(device),
        unequal_group(device),
        state_group(device, layer=9, num_rows=2),
    ],
}


def hybrid(chunks, **settings):
    """A page of either group is one chunk."""
    return make_manager(HOST, MODELS["full"](HOST), size_bytes=chunks * page_bytes(), **settings)


def probe(manager, tokens):
    return manager.probe(Sequence([*tokens, 7]))


@pytest.fixture(params=MODELS)
def groups(request, device):
    return MODELS[request.param](device)


@pytest.fixture
def model(groups, device):
    unit = page_bytes(device)
    with make_manager(device, groups, size_bytes=80 * unit, host_size_bytes=80 * unit) as manager:
        yield Contents(manager)


def test_a_repeat_resumes_before_its_last_token_and_a_next_turn_after_the_answer(model):
    question, answer = prompt(1, 14), prompt(2, 5)
    assert model.serve(question, answer) == 0
    assert model.serve(question) == 13
    assert model.serve(question + answer + prompt(3, 6)) == 19
    assert model.serve(question + answer[:4] + prompt(4, 6)) == 14
    assert_clean(model.manager)


@pytest.mark.parametrize("question_tokens", [2, 20])
def test_a_prefix_that_two_prompts_shared_is_there_for_all_later_ones(model, question_tokens):
    prompts = [prompt(1, 17) + prompt(name, question_tokens) for name in range(2, 6)]
    assert [model.serve(tokens) for tokens in prompts] == [0, 0, 16, 16]


def test_sequences_that_resume_from_one_snapshot_each_have_their_own_state(model):
    model.serve(prompt(1, 10))
    sequences = [model.admit(prompt(1, 10) + prompt(name, 5)) for name in (2, 3, 4)]
    assert [sequence.num_cached for sequence in sequences] == [10] * 3
    for sequence in sequences:
        model.advance(sequence)
    assert model.serve(prompt(1, 12)) == 10


def test_a_step_that_runs_past_the_wanted_position_leaves_its_snapshot_where_it_ends(model):
    manager, sequence = model.manager, model.admit(prompt(1, 12))
    assert manager.next_snapshot(sequence) == 11
    model.step(sequence, 12)
    manager.commit(sequence, 12)
    assert manager.next_snapshot(sequence) is None
    assert (probe(manager, prompt(1, 11)), model.serve(prompt(1, 13))) == (0, 12)


@pytest.mark.parametrize("is_appended", [True, False])
@pytest.mark.parametrize("gives_room_back", [True, False])
def test_state_that_may_have_run_an_uncommitted_token_is_not_kept(is_appended, gives_room_back):
    with hybrid(20) as manager:
        model = Contents(manager)
        sequence = model.run(prompt(1, 10))
        sequence.extend([5] * is_appended)
        assert manager.resize_context(sequence, 11)
        model.write(sequence, values_of(Sequence([*prompt(1, 10), 5])), 10, 11)
        if gives_room_back:
            manager.rewind(sequence, len(sequence))
        manager.free_resources(sequence)
        assert model.serve(prompt(1, 12)) == 9


def test_a_sequence_with_spare_room_keeps_its_answer_by_asking_for_a_snapshot(model):
    sequence = model.run(prompt(1, 10))
    assert model.manager.resize_context(sequence, 30)
    model.advance(sequence, prompt(2, 3))
    assert model.manager.snapshot(sequence)
    model.manager.free_resources(sequence)
    assert model.serve(prompt(1, 10) + prompt(2, 5)) == 13


@pytest.mark.parametrize(("reuse", "hit"), [("pages", 12), ("off", 0)])
def test_snapshots_follow_the_setting_for_reuse(reuse, hit):
    with hybrid(20, reuse=reuse) as manager:
        model = Contents(manager)
        model.serve(prompt(1, 14))
        assert manager.stats().pages.cached == (4 if hit else 0)
        assert model.serve(prompt(1, 16)) == hit


def test_state_is_not_shared_across_salts_or_a_clear(model):
    model.serve(prompt(1, 10), salt="a")
    assert model.serve(prompt(1, 10), salt="b") == 0
    under_way = model.admit(prompt(1, 14), salt="a")
    model.manager.clear()
    model.advance(under_way)
    assert model.manager.snapshot(under_way)
    model.manager.free_resources(under_way)
    assert model.manager.stats().pages.cached == 0


def test_a_fork_has_its_own_copy_of_the_state(model):
    parent = model.run(prompt(1, 10))
    child = model.manager.fork(parent)
    for name, sequence in enumerate([parent, child], 2):
        model.advance(sequence, prompt(name, 3))
        model.manager.free_resources(sequence)
    assert [model.serve(prompt(1, 10) + prompt(name, 4)) for name in (2, 3)] == [13, 13]


# Drafts


@pytest.mark.parametrize("is_appended", [True, False])
def test_a_rewind_puts_back_the_state_of_the_snapshot(model, is_appended):
    manager, sequence = model.manager, model.run(prompt(1, 10))
    assert manager.snapshot(sequence)
    for name in (2, 3):
        sequence.extend(prompt(name, 4) * is_appended)
        assert manager.resize_context(sequence, 14)
        model.write(sequence, values_of(Sequence(prompt(1, 10) + prompt(name, 4))), 10, 14)
        manager.rewind(sequence, 10)
    model.advance(sequence, prompt(3, 2))
    manager.free_resources(sequence)
    assert model.serve(prompt(1, 10) + prompt(3, 4)) == 12


def test_a_rewind_to_anywhere_else_is_refused_and_changes_nothing(model):
    manager, sequence = model.manager, model.run(prompt(1, 9))
    assert manager.snapshot(sequence)
    model.advance(sequence, [5])  # This commit lets go of the snapshot.
    for target in (10, 12):
        sequence.extend(prompt(2, 14 - len(sequence)))
        assert manager.resize_context(sequence, 14)
        before = manager.stats()
        with pytest.raises(ValueError, match=r"only to a snapshot.*the 10 committed tokens"):
            manager.rewind(sequence, target)
        assert (manager.stats(), len(sequence), sequence.capacity) == (before, 14, 14)
        assert manager.snapshot(sequence)
    model.advance(sequence)


def test_tokens_that_never_had_room_are_dropped_with_the_snapshot_that_was_wanted_there(model):
    manager, sequence = model.manager, Sequence(prompt(1, 20))
    assert manager.prepare_context(sequence, step_tokens=5)
    manager.rewind(sequence, 8)
    assert manager.next_snapshot(sequence) is None


def test_a_snapshot_lasts_through_a_suspension(model):
    manager, sequence = model.manager, model.run(prompt(1, 10))
    assert manager.snapshot(sequence)
    assert manager.suspend(sequence)
    assert manager.stats().pages.held == 0
    assert manager.resume(sequence)
    sequence.extend(prompt(2, 3))
    model.step(sequence, 13)
    manager.rewind(sequence, 10)
    model.check(sequence, values_of(sequence), 10)
    manager.free_resources(sequence)
    assert_clean(manager)


def test_a_snapshot_before_every_step_of_an_answer_does_not_flush_the_cache():
    with hybrid(26) as manager:
        model = Contents(manager)
        model.serve(prompt(1, 8))
        sequence = model.run(prompt(2, 8))
        for token in prompt(3, 30):
            assert manager.snapshot(sequence)
            model.advance(sequence, [token])
        manager.free_resources(sequence)
        earlier = [prompt(1, 8), prompt(2, 8), prompt(2, 8) + prompt(3, 29)]
        assert [model.serve([*tokens, 7]) for tokens in earlier] == [8, 8, 37]


# One quota


def test_the_least_quota_gives_every_group_a_page_and_serves_without_snapshots():
    with hybrid(2) as manager:
        assert [pool.size_bytes for pool in manager.pools] == [page_bytes()] * 2
        assert manager.max_tokens() == 4
        model = Contents(manager)
        sequence = model.run(prompt(1, 3))
        assert not manager.snapshot(sequence)
        assert manager.fork(sequence) is None
        manager.free_resources(sequence)
        assert model.serve(prompt(1, 4)) == 0


def test_a_hit_that_lacks_room_for_its_copy_waits_while_others_can_make_room():
    with hybrid(9) as manager:
        model = Contents(manager)
        other, sequence = model.admit(prompt(2, 1)), Sequence(prompt(1, 24))
        model.serve(prompt(1, 8))
        before = manager.stats()
        assert not manager.prepare_context(sequence)
        assert manager.stats() == before
        manager.free_resources(other)
        assert model.serve(prompt(1, 24)) == 8


def test_memory_passes_between_state_and_tokens():
    with hybrid(20) as manager:
        model = Contents(manager)
        short = [model.run(prompt(name, 3)) for name in range(10)]
        assert not manager.prepare_context(Sequence([1]))
        for sequence in short:
            model.check(sequence, values_of(sequence), 3)
            manager.free_resources(sequence)
        assert manager.max_tokens() == 76
        model.serve(prompt(11, 76))
        assert [pool.size_bytes // page_bytes() for pool in manager.pools] == [19, 1]


@pytest.mark.parametrize(("priorities", "hit"), [([], 0), ([Priority(0, None, 1)], 10)])
def test_snapshots_are_evicted_by_age_and_priority(groups, device, priorities, hit):
    with make_manager(device, groups, size_bytes=24 * page_bytes(device)) as manager:
        model = Contents(manager)
        model.serve(prompt(1, 10), priorities=priorities)
        for name in range(2, 16):
            model.serve(prompt(name, 10))
        assert [model.serve(prompt(name, 11)) for name in (15, 1)] == [10, hit]


def test_a_shrink_moves_live_state_and_the_page_table_follows(model, device):
    manager = model.manager
    *others, sequence = [model.run(prompt(name, 6)) for name in range(7)]
    assert manager.snapshot(sequence)
    sequence.extend([5])
    model.step(sequence, 7)
    before = [table.tolist() for table in manager.page_tables([sequence])]
    for other in others:
        manager.free_resources(other)
    manager.resize(8 * page_bytes(device))
    tables = [table.tolist() for table in manager.page_tables([sequence])]
    assert before != tables == [[row.tolist()] for row in manager.pages(sequence)]
    model.check(sequence, values_of(sequence), 7)
    manager.rewind(sequence, 6)
    model.check(sequence, values_of(sequence), 6)


# Tiers


@pytest.mark.parametrize("tier", [Tier.HOST, Tier.DISK])
def test_snapshots_and_suspended_state_come_back_from_a_lower_tier(groups, device, tier, tmp_path):
    unit = page_bytes(device)
    sizes = {"size_bytes": 12 * unit, f"{tier}_size_bytes": 200 * unit}
    with make_manager(device, groups, disk_dir=str(tmp_path), **sizes) as manager:
        model = Contents(manager)
        model.serve(prompt(1, 10))
        parked = model.run(prompt(2, 10))
        assert manager.suspend(parked)
        crowd = []
        while manager.prepare_context(sequence := Sequence(prompt(3 + len(crowd), 2))):
            settle(manager)
            model.advance(sequence)
            crowd.append(sequence)
        for sequence in crowd:
            manager.free_resources(sequence)
        assert manager.resume(parked)
        assert parked.state is SequenceState.LOADING
        settle(manager)
        model.check(parked, values_of(parked), 10)
        model.advance(parked, [5])
        manager.free_resources(parked)
        loaded = manager.stats().tiers[Tier.DEVICE].moved_in_pages
        assert model.serve(prompt(1, 12)) == 10
        assert manager.stats().tiers[Tier.DEVICE].moved_in_pages > loaded


def test_a_corrupt_snapshot_is_a_counted_miss(tmp_path):
    sizes = {"size_bytes": 2 * page_bytes(), "disk_size_bytes": page_bytes()}
    with make_manager(HOST, [state_group()], disk_dir=str(tmp_path), **sizes) as manager:
        model = Contents(manager)
        model.serve([1], priorities=[Priority(0, None, 1)])
        for sequence in [model.admit([2]), model.admit([3])]:
            manager.free_resources(sequence)
        corrupt_scratch_files(tmp_path, 0.5)
        assert (probe(manager, [1]), model.serve([1, 7])) == (1, 0)
        assert manager.stats().corrupt_pages == 1


def test_events_name_each_snapshot_and_follow_it_through_the_tiers():
    events, unit = [], page_bytes()
    sizes = {"size_bytes": 2 * unit, "host_size_bytes": unit}
    manager = make_manager(None, [state_group()], on_events=events.extend, **sizes)
    sequence = Sequence(prompt(1, 5))
    assert manager.prepare_context(sequence)
    for end in (4, 5):
        manager.commit(sequence, end)
    manager.free_resources(sequence)
    for name in (2, 3):
        assert manager.prepare_context(Sequence([name]))
    manager.poll()
    first, second, *rest = events
    assert first == PageStored(0, first.hash, None, tuple(prompt(1, 4)), None, None)
    assert second == PageStored(0, second.hash, first.hash, (10_004,), None, None)
    assert rest == [
        PageMoved(0, first.hash, Tier.DEVICE, Tier.HOST, 4),
        PageRemoved(0, first.hash, Tier.HOST),
        PageMoved(0, second.hash, Tier.DEVICE, Tier.HOST, 1),
    ]


# Hand-offs


def receive(model, tokens):
    sequence, end = Sequence(tokens), len(tokens) - 1
    assert model.manager.prepare_context(sequence, handoff=True)
    model.write(sequence, values_of(sequence), sequence.num_cached, end, end)
    return sequence


@pytest.mark.parametrize("length", [1, 13])
def test_state_that_was_handed_over_is_run_on_and_reused(model, length):
    sequence = receive(model, prompt(1, length))
    model.manager.commit(sequence, length - 1)
    model.manager.unpin(sequence)
    model.advance(sequence, prompt(2, 7))
    model.manager.free_resources(sequence)
    assert model.serve(prompt(1, length) + prompt(2, 9)) == length + 7


def test_a_hand_off_reuses_pages_without_a_snapshot_and_leaves_one():
    with hybrid(20) as manager:
        model = Contents(manager)
        model.serve(prompt(1, 20))
        sequence = receive(model, prompt(1, 11))
        assert (sequence.num_cached, probe(manager, prompt(1, 10))) == (10, 0)
        manager.commit(sequence, 10)
        assert model.serve(prompt(1, 11)) == 10


def test_state_that_has_not_arrived_is_never_copied_or_kept():
    with hybrid(20) as manager:
        model = Contents(manager)
        model.serve(prompt(1, 20))
        sequence = Sequence(prompt(1, 8) + prompt(2, 5))
        assert manager.prepare_context(sequence, 12, handoff=True)
        for verb in (manager.snapshot, manager.fork):
            with pytest.raises(ValueError, match="commit a hand-off's tokens before"):
                verb(sequence)
        with pytest.raises(ValueError, match="the state after 12 tokens, so 10 cannot"):
            manager.commit(sequence, 10)
        manager.free_resources(sequence)
        assert_clean(manager)
        assert model.serve(prompt(1, 8) + prompt(2, 5)) == 0


def test_without_a_state_group_no_snapshot_is_wanted_or_needed():
    manager, sequence = make_manager(), Sequence(prompt(1, 9))
    with pytest.raises(ValueError, match="must be ACTIVE"):
        manager.snapshot(sequence)
    assert manager.prepare_context(sequence)
    assert (manager.next_snapshot(sequence), manager.snapshot(sequence)) == (None, True)
    assert manager.stats().pages.held == 3
