"""Priorities that expire."""

import math
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pytest

from kvferry.cache import Priority, Sequence
from kvferry.cache.expiry import ExpiringPriorities
from tests.cache.contents import (
    assert_clean,
    group,
    make_manager,
    page_bytes,
    prompt,
    serve,
    state_group,
)


class Scene:
    """Eight pages, and a clock that moves only when it is told to."""

    def __init__(self, **settings):
        self.now_s = 0
        self.manager = make_manager(clock=lambda: self.now_s, **settings)

    def serve(self, *priorities, num_tokens=16):
        serve(self.manager, prompt(1, num_tokens), priorities=priorities)

    def poll_at(self, now_s):
        self.now_s = now_s
        self.manager.poll()

    def cached(self):
        return self.manager.probe(Sequence(prompt(1, 99)))

    def survivors_at(self, now_s):
        """The tokens of the first prompt that outlast other traffic at that time."""
        self.poll_at(now_s)
        for name in range(2, 8):
            serve(self.manager, prompt(100 * now_s + name, 16))
        return self.cached()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pages": 4, "host_size_bytes": 4 * page_bytes()},
        {"groups": [group(), state_group()], "size_bytes": 13 * page_bytes()},
        {"groups": [group(), group(window=5)]},
    ],
)
def test_a_priority_protects_pages_until_it_expires(settings):
    scene = Scene(**settings)
    scene.serve(Priority(0, None, 5, duration_s=10))
    assert [scene.survivors_at(now_s) for now_s in (0, 9, 10)] == [16, 16, 0]
    assert_clean(scene.manager)


@pytest.mark.parametrize(("end", "kept"), [(8, 8), (8.5, 12), (500, 16), (math.inf, 16)])
def test_a_range_covers_the_same_pages_whether_or_not_it_expires(end, kept):
    for duration_s in (None, 10, math.inf):
        scene = Scene()
        scene.serve(Priority(0, end, 5, duration_s))
        assert scene.survivors_at(1) == kept


def test_each_range_falls_to_the_next_level_at_its_own_time():
    scene = Scene()
    scene.serve(Priority(0, 4, 1), Priority(0, 8, 2, 20), Priority(0, None, 3, 10))
    assert [scene.survivors_at(now_s) for now_s in (9, 10, 20, 999)] == [16, 8, 4, 4]


def test_many_ranges_of_one_level_cost_one_visit_to_each_page():
    scene = Scene()
    with mock.patch.object(ExpiringPriorities, "add", autospec=True) as add:
        scene.serve(*(Priority(token, token + 1, 5, 10) for token in range(16)))
    assert add.call_count == 4


def test_of_the_ranges_with_one_level_a_page_has_the_one_that_lasts_longest():
    scene = Scene()
    scene.serve(Priority(0, None, 5, 10), Priority(0, 4, 5, 30), Priority(4, 8, 5, 20))
    assert [scene.survivors_at(now_s) for now_s in (9, 10, 20, 30)] == [16, 8, 4, 0]


def test_the_time_counts_from_the_last_release_by_a_sequence_with_that_priority():
    scene = Scene()
    scene.serve(Priority(0, None, 5, 10))
    scene.poll_at(8)
    scene.serve(Priority(0, None, 5, 10), num_tokens=8)
    scene.poll_at(9)
    scene.serve()
    assert [scene.survivors_at(now_s) for now_s in (9, 17, 18)] == [16, 8, 0]


@pytest.mark.parametrize("first", [[], [Priority(0, 8, 6, 5)]])
def test_an_expired_prompt_is_still_evicted_from_its_end(first):
    scene = Scene()
    scene.serve(*first, Priority(0, None, 5, 10))
    for now_s in (5, 10):
        scene.poll_at(now_s)
    serve(scene.manager, prompt(2, 20))
    assert scene.cached() == 12


@pytest.mark.parametrize("verb", ["pin", "suspend"])
def test_a_priority_can_expire_while_another_sequence_needs_the_pages(verb):
    scene, sequence = Scene(host_size_bytes=5 * page_bytes()), Sequence(prompt(1, 17))
    scene.serve(Priority(0, None, 5, 10))
    assert scene.manager.prepare_context(sequence)
    getattr(scene.manager, verb)(sequence)
    scene.poll_at(10)
    scene.manager.free_resources(sequence)
    assert scene.survivors_at(10) == 0
    assert_clean(scene.manager)


@pytest.mark.parametrize(("other_s", "kept"), [(None, [3, 3]), (30, [3, 0])])
def test_a_page_that_replaces_its_equal_keeps_the_priorities_of_both(other_s, kept):
    scene = Scene(host_size_bytes=page_bytes())
    sequence = Sequence(prompt(1, 3), priorities=[Priority(0, None, 5, 10)])
    assert scene.manager.prepare_context(sequence)
    assert scene.manager.suspend(sequence)  # This release starts the clock on its page.
    scene.serve(Priority(0, None, 1, other_s), num_tokens=3)
    assert scene.manager.resume(sequence)
    scene.manager.commit(sequence, 3)
    scene.manager.free_resources(sequence)
    assert [scene.survivors_at(now_s) for now_s in (20, 30)] == kept


def test_a_callers_own_priority_type_may_have_a_duration():
    scene = Scene()
    scene.serve(SimpleNamespace(start=0, end=None, level=5, duration_s=10))
    assert [scene.survivors_at(now_s) for now_s in (9, 10)] == [16, 0]


def test_evicted_pages_leave_no_record_of_their_priorities():
    manager, sizes = make_manager(), []
    tracemalloc.start()
    try:
        for name in range(1200):
            serve(manager, prompt(name, 16), priorities=[Priority(0, None, 5, 1e6)])
            sizes.append(tracemalloc.get_traced_memory()[0] - 40 * name)
    finally:
        tracemalloc.stop()
    assert max(sizes[600:]) < 1.2 * max(sizes[:600])


@pytest.mark.parametrize(
    ("level", "duration_s", "error", "message"),
    [
        (0, 1, ValueError, "a level above 0"),
        (1, -1, ValueError, "a duration_s of at least 0"),
        (1, math.nan, TypeError, "duration_s"),
        (1, "5m", TypeError, "duration_s"),
    ],
)
def test_a_wrong_duration_is_named(level, duration_s, error, message):
    with pytest.raises(error, match=message):
        Priority(0, None, level, duration_s)


@pytest.mark.parametrize("clock", [5.0, lambda: "noon"])
def test_a_clock_that_gives_no_seconds_is_refused_at_the_start(clock):
    with pytest.raises(TypeError, match="clock must be a function that gives the time"):
        make_manager(clock=clock)
