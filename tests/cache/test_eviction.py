import random
import tracemalloc

import pytest

from kvferry.cache import Priority, Sequence
from tests.cache.contents import make_manager, prompt, serve


def cached(manager, *names):
    return [manager.probe(Sequence(prompt(name, 99))) for name in names]


def test_lru_evicts_the_oldest_prompt_from_its_end():
    manager = make_manager(pages=10)
    for name in (1, 2, 1):
        serve(manager, prompt(name, 16))
    serve(manager, prompt(3, 16))
    assert cached(manager, 1, 2, 3) == [16, 8, 16]


@pytest.mark.parametrize(
    ("priorities", "kept"),
    [
        ([], 0),
        ([Priority(0, 8, 1)], 8),
        ([Priority(9, 10, 1)], 12),  # A page needs those before it.
        ([Priority(0, None, 1)], 16),
        ([Priority(0, 4, 1), Priority(4, None, -1)], 4),
        ([Priority(500, None, 1)], 0),
    ],
)
def test_a_higher_priority_outlasts_any_traffic(priorities, kept):
    manager = make_manager(pages=8, eviction="adaptive")
    serve(manager, prompt(1, 16), priorities=priorities)
    for name in [2, 3] * 10:
        serve(manager, prompt(name, 16))
    assert cached(manager, 1) == [kept]


@pytest.mark.parametrize(
    ("priority", "left"), [(Priority(8, None, -1), [16, 8]), (Priority(0, 8, -1), [8, 16])]
)
def test_a_lower_priority_goes_first_unless_later_tokens_need_it(priority, left):
    manager = make_manager(pages=8)
    serve(manager, prompt(1, 16))
    serve(manager, prompt(2, 16), priorities=[priority])
    serve(manager, prompt(3, 8))
    assert cached(manager, 1, 2) == left


def test_a_policy_can_be_plugged_in():
    class ShortestFirst:
        def grace(self, hashes, now, capacity):
            return [1000 * len(hashes)] * len(hashes)

    manager = make_manager(pages=6, eviction=ShortestFirst())
    for name, length in [(1, 16), (2, 8), (3, 8)]:
        serve(manager, prompt(name, length))
    assert cached(manager, 1, 2) == [16, 0]


def hit_tokens(eviction, names, tokens_per_page):
    manager = make_manager(
        pages=320, tokens_per_page=tokens_per_page, eviction=eviction, reuse="pages"
    )
    return sum(serve(manager, prompt(name, 33)) for name in names)


@pytest.mark.parametrize("tokens_per_page", [2, 16])
def test_the_default_policy_keeps_popular_prompts_through_a_scan(tokens_per_page):
    rng = random.Random(0)
    names = [rng.randrange(20) if rng.random() < 0.3 else 100 + at for at in range(1500)]
    lru = hit_tokens("lru", names, tokens_per_page)
    assert hit_tokens("adaptive", names, tokens_per_page) > 1.5 * lru > 0


def test_the_default_policy_follows_a_working_set_that_moves_on():
    rng = random.Random(0)
    names = [at // 300 * 100 + rng.randrange(20) for at in range(1500)]
    assert hit_tokens("adaptive", names, 4) > 0.97 * hit_tokens("lru", names, 4)


def test_the_bookkeeping_stops_growing_under_endless_traffic():
    manager = make_manager(pages=16, eviction="adaptive")
    sizes = []
    tracemalloc.start()
    try:
        for at in range(3000):
            serve(manager, prompt(0, 32) + prompt(at + 1, 8))
            sizes.append(tracemalloc.get_traced_memory()[0] - 40 * at)
    finally:
        tracemalloc.stop()
    assert max(sizes[1500:]) < 1.2 * max(sizes[:1500])
