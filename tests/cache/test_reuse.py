import random

import numpy as np
import pytest

from kvferry.cache import Sequence
from tests.cache.contents import Contents, make_manager, prompt, serve


@pytest.mark.parametrize(
    ("reuse", "hits"), [("partial", [10, 7]), ("pages", [8, 4]), ("off", [0, 0])]
)
def test_a_prefix_is_matched_but_never_the_last_token(reuse, hits, device):
    with make_manager(device, reuse=reuse) as manager:
        contents = Contents(manager)
        assert contents.serve(prompt(1, 10)) == 0
        assert [contents.serve(prompt(1, 10) + prompt(2, 5)), contents.serve(prompt(1, 8))] == hits


def test_equal_pages_after_different_prefixes_do_not_match():
    manager = make_manager()
    serve(manager, prompt(1, 4) + prompt(3, 4))
    serve(manager, prompt(2, 4))
    assert serve(manager, prompt(2, 4) + prompt(3, 5)) == 4


def test_salts_and_adapters_keep_their_pages_apart():
    manager = make_manager(pages=64)
    names = [None, "", "a", "null", 'a", "a', "\ud800"]
    scopes = [{"salt": salt, "adapter": adapter} for salt in names for adapter in names[:4]]
    assert {serve(manager, prompt(1, 6), **scope) for scope in scopes} == {0}
    assert {serve(manager, prompt(1, 6), **scope) for scope in scopes} == {5}


def test_the_best_of_thousands_of_siblings_is_found():
    rng = random.Random(0)
    manager = make_manager(pages=10_000, tokens_per_page=8)
    known = set()
    for _ in range(3000):
        # These differ in their low and in their high bytes.
        tokens = rng.choices([0, 1, 256, 257, 1 << 24], k=rng.randint(1, 8))
        best = max((n for n in range(len(tokens)) if tuple(tokens[:n]) in known), default=0)
        assert serve(manager, tokens) == best
        known.update(tuple(tokens[:n]) for n in range(len(tokens) + 1))


def test_a_partial_match_gives_way_when_the_prompt_needs_every_page():
    manager = make_manager(pages=3)
    serve(manager, prompt(1, 6))
    assert serve(manager, prompt(1, 12)) == 4


def test_a_longer_last_page_replaces_the_shorter():
    manager = make_manager()
    for length in (5, 6, 7, 6):
        serve(manager, prompt(1, length))
    assert manager.stats().pages.cached == 2
    assert manager.probe(Sequence(prompt(1, 20))) == 7


def test_pages_are_shared_as_soon_as_they_are_committed():
    manager = make_manager(reuse="pages")
    first, second = Sequence(prompt(1, 12)), Sequence(np.array(prompt(1, 12)))
    manager.prepare_context(first)
    assert manager.probe(second) == 0
    manager.commit(first, 9)
    manager.prepare_context(second)
    assert (second.num_cached, manager.stats().pages.held) == (8, 4)


def test_a_probe_does_not_refresh_what_it_finds():
    manager = make_manager(pages=4)
    serve(manager, prompt(1, 8))
    serve(manager, prompt(2, 8))
    assert manager.probe(Sequence(prompt(1, 9))) == 8
    serve(manager, prompt(3, 8))
    assert [manager.probe(Sequence(prompt(name, 9))) for name in (1, 2)] == [0, 8]


def test_one_sequence_can_probe_caches_of_different_page_sizes():
    sequence = Sequence(prompt(1, 20))
    for size, hit in [(4, 12), (5, 10), (4, 12)]:
        manager = make_manager(tokens_per_page=size, reuse="pages")
        serve(manager, prompt(1, 13))
        assert manager.probe(sequence) == hit


def test_nothing_computed_before_a_clear_is_reused_after_it():
    manager = make_manager()
    serve(manager, prompt(1, 8))
    running = Sequence(prompt(2, 14))
    manager.prepare_context(running)
    manager.commit(running, 4)
    manager.clear()
    assert (manager.stats().pages.cached, manager.stats().pages.held) == (0, 4)
    manager.commit(running, 14)
    manager.free_resources(running)
    assert manager.stats().pages.free == 8
    assert serve(manager, prompt(2, 14)) == 0
