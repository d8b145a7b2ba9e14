"""Windows, sinks, and several layer groups in one quota."""

import pytest

from kvferry.cache import Sequence
from kvferry.memory import NO_PAGE
from tests.cache.contents import Contents, group, kv_values, make_manager, page_bytes, prompt, serve


def present(manager, sequence):
    return [
        [at for at, page in enumerate(row) if page != NO_PAGE] for row in manager.pages(sequence)
    ]


def run_in_steps(manager, sequence, step_tokens):
    assert manager.prepare_context(sequence, step_tokens=step_tokens)
    while sequence.num_committed < len(sequence):
        end = min(sequence.num_committed + step_tokens, len(sequence))
        if not manager.resize_context(sequence, end):
            return False
        manager.commit(sequence, end)
    return True


def test_pages_behind_a_window_are_let_go_but_sinks_stay():
    manager = make_manager(groups=[group(), group(window=6, sink_tokens=2)])
    sequence = Sequence(prompt(1, 22))
    assert run_in_steps(manager, sequence, 5)
    assert present(manager, sequence) == [[0, 1, 2, 3, 4, 5], [0, 4, 5]]


def test_a_handed_over_prompt_gets_pages_only_for_its_window():
    manager = make_manager(groups=[group(), group(window=6)], pages=14)
    sequence = Sequence(prompt(1, 100))
    assert manager.prepare_context(sequence, handoff=True)
    assert present(manager, sequence) == [list(range(25)), [23, 24]]


def test_a_page_that_a_hand_off_only_partly_filled_is_not_reused(device):
    with make_manager(device, [group(device), group(device, window=7)], pages=16) as manager:
        contents, tokens = Contents(manager), prompt(1, 17)
        sequence = Sequence(tokens)
        manager.prepare_context(sequence, handoff=True)
        contents.write(sequence, kv_values(tokens), 0, 16, visible_from=16)  # Tokens 10 to 15.
        manager.commit(sequence, 16)
        manager.free_resources(sequence)
        assert contents.serve(tokens[:15]) == 0


def test_a_hand_off_reuses_a_prefix_whose_windowed_pages_never_came():
    manager = make_manager(groups=[group(), group(window=5)], pages=32)
    hits = []
    for name in (2, 3):
        sequence = Sequence(prompt(1, 16) + prompt(name, 13))
        manager.prepare_context(sequence, handoff=True)
        manager.commit(sequence, 28)
        manager.free_resources(sequence)
        hits.append(sequence.num_cached)
    assert hits == [0, 16]


def test_a_prefix_is_found_although_the_pages_behind_its_window_are_gone():
    manager = make_manager(groups=[group(window=6)], pages=4)
    sequence = Sequence(prompt(1, 200))
    assert run_in_steps(manager, sequence, 4)
    manager.free_resources(sequence)
    assert manager.probe(Sequence(prompt(1, 300))) == 200
    assert manager.probe(Sequence(prompt(1, 100))) == 0


@pytest.mark.parametrize("step_tokens", [1, 3, 4, 9])
@pytest.mark.parametrize("window", [1, 5, 8])
def test_the_longest_sequence_that_is_promised_does_fit(window, step_tokens):
    groups = [group(), group(row_bytes=700, window=window, sink_tokens=1)]
    manager = make_manager(groups=groups, size_bytes=60 * page_bytes())
    longest = manager.max_tokens(step_tokens)
    assert longest > manager.max_tokens()
    assert manager.can_hold(longest, step_tokens)
    assert not manager.can_hold(longest + 1, step_tokens)
    assert run_in_steps(manager, Sequence(prompt(1, longest)), step_tokens)


def test_chunks_pass_to_the_group_that_needs_them_and_back(device):
    groups = [group(device), group(device, window=4)]
    with make_manager(device, groups, pages=10) as manager:
        contents, unit = Contents(manager), page_bytes(device)
        bystander = contents.run(prompt(9, 3))
        long = Sequence(prompt(1, 60))
        assert manager.prepare_context(long, handoff=True)
        assert [pool.size_bytes // unit for pool in manager.pools] in ([16, 3], [16, 4])
        manager.free_resources(long)
        contents.serve(prompt(2, 36))
        assert [pool.size_bytes // unit for pool in manager.pools] == [10, 10]
        contents.check(bystander, kv_values(prompt(9, 3)), 3)


def test_a_group_does_not_keep_stale_pages_while_another_evicts_fresh_ones():
    manager = make_manager(groups=[group(), group(window=4)], pages=100, reuse="pages")
    serve(manager, prompt(0, 400))
    for name in range(1, 30):
        sequence = Sequence(prompt(name, 81))
        manager.prepare_context(sequence, handoff=True)
        manager.commit(sequence, 81)
        manager.free_resources(sequence)
    # An even split keeps 5 of these prompts; all 200 pages keep 9.
    oldest = Sequence(prompt(22, 81))
    manager.prepare_context(oldest, handoff=True)
    assert oldest.num_cached >= 76
