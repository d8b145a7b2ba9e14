"""A user's code that the cache calls: it may raise, answer nonsense, or call the cache."""

import itertools
import math

import numpy as np
import pytest

from kvferry.cache import Sequence, SequenceState
from kvferry.cache.storage import Storage
from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from tests.cache.contents import (
    Contents,
    assert_clean,
    make_manager,
    page_bytes,
    prompt,
    serve,
    settle,
)


class Policy:
    def __init__(self, answer=lambda count: [0] * count):
        self.answer = answer

    def grace(self, hashes, now, capacity):
        return self.answer(len(hashes))


@pytest.mark.parametrize(
    "answer", [None, 3, "ab", [None] * 2, [math.nan] * 2, [[1], [1, 2]], itertools.count()]
)
@pytest.mark.parametrize("handoff", [False, True])
def test_a_policy_that_answers_nonsense_is_named_and_nothing_is_held(answer, handoff):
    manager, sequence = make_manager(eviction=Policy(lambda _: answer)), Sequence(prompt(1, 9))
    before = manager.stats()
    with pytest.raises(KVFerryError, match=r"Policy\.grace must return a number for each hash"):
        manager.prepare_context(sequence, handoff=handoff)
    assert (manager.stats(), sequence.state) == (before, SequenceState.WAITING)


@pytest.mark.parametrize("value", [0.5, math.inf, 10**30, np.int32(7), np.float32(2)])
@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_policy_may_answer_any_numbers_and_its_pages_can_still_be_evicted(value, kind):
    manager = make_manager(pages=3, eviction=Policy(lambda count: kind([value] * count)))
    assert [serve(manager, prompt(name, 9)) for name in (1, 1, 2, 1)] == [0, 8, 0, 0]
    assert_clean(manager)


def test_a_policy_that_raises_in_poll_strands_no_other_sequence():
    policy = Policy()
    with make_manager(HOST, pages=6, host_size_bytes=16 * page_bytes(), eviction=policy) as manager:
        for name in (1, 2, 3, 4):
            Contents(manager).serve(prompt(name, 9))
        first, second = Sequence(prompt(1, 9)), Sequence(prompt(2, 9))
        assert all(map(manager.prepare_context, (first, second)))
        policy.answer = lambda count: 1 / 0
        with pytest.raises(ZeroDivisionError):
            manager.poll(timeout_s=math.inf)
        policy.answer = lambda count: [0] * count
        assert manager.busy
        settle(manager)
        assert (first.state, second.state) == (SequenceState.WAITING, SequenceState.ACTIVE)


def test_a_listener_that_raises_or_calls_the_cache_sees_each_event_once():
    seen = []

    def listen(events):
        seen.extend(event.tokens[0] for event in events)
        if len(seen) == 1:
            serve(manager, prompt(2, 4))
            manager.poll()
            raise ZeroDivisionError

    manager = make_manager(on_events=listen)
    serve(manager, prompt(1, 4))
    with pytest.raises(ZeroDivisionError):
        manager.poll()
    manager.poll()
    assert seen == [10_000, 20_000]
    assert_clean(manager)


@pytest.mark.parametrize("failing_target", [0, 1], ids=["loading", "evicting"])
def test_pages_whose_copy_raised_are_never_served(failing_target, monkeypatch, caplog):
    transfer = Storage.transfer

    def fail(storage, group, source, sources, target, targets):
        if target == failing_target:
            raise KVFerryError("the driver refused")
        return transfer(storage, group, source, sources, target, targets)

    monkeypatch.setattr(Storage, "transfer", fail)
    with make_manager(HOST, pages=3, host_size_bytes=16 * page_bytes()) as manager:
        assert [Contents(manager).serve(prompt(name, 9)) for name in (1, 2, 1)] == [0, 0, 0]
        assert manager.stats().corrupt_pages
    assert "the driver refused" in caplog.text
