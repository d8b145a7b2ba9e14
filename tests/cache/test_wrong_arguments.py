"""Every constructor and method of kvferry.cache, with arguments that are wrong or only unusual."""

import contextlib
import copy
import math
import pickle
import time

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.cache import (
    CacheConfig,
    EventPublisher,
    KVCacheManager,
    PageStored,
    Priority,
    Sequence,
    SequenceState,
    Tier,
)
from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Content, OutOfMemoryError
from tests.cache.contents import (
    Contents,
    assert_clean,
    group,
    make_manager,
    page_bytes,
    prompt,
    serve,
    settle,
    state_group,
    values_of,
)
from tests.memory.misuse import ODD_VALUES, REFUSALS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = ["waiting", "active", "pinned", "suspended", "foreign", "copy"]
SEQUENCES = st.sampled_from(NAMES) | ODD_VALUES
COUNTS = st.integers(-2, 20) | ODD_VALUES
SIZES = st.integers(-1, 80).map(lambda pages: pages * page_bytes()) | ODD_VALUES
METHODS = {
    "prepare_context": (SEQUENCES, COUNTS, COUNTS, ODD_VALUES),
    "resize": (SIZES, st.sampled_from([*Tier, "host"]) | ODD_VALUES),
    "resize_in_steps": (SIZES, SIZES),
    "can_hold": (COUNTS, COUNTS),
    "max_tokens": (COUNTS,),
    "poll": (ODD_VALUES,),
    "page_tables": (st.lists(SEQUENCES, max_size=2) | SEQUENCES,),
    **dict.fromkeys(["resize_context", "commit", "rewind", "resume"], (SEQUENCES, COUNTS)),
    **dict.fromkeys(["probe", "fork", "pages", "pin", "unpin", "suspend"], (SEQUENCES,)),
    **dict.fromkeys(
        ["release_index_slot", "free_resources", "snapshot", "next_snapshot"], (SEQUENCES,)
    ),
}
CALLS = st.sampled_from(list(METHODS)).flatmap(
    lambda method: st.tuples(st.just(method), st.tuples(*METHODS[method]), st.integers(1, 4))
)


class Scene:
    """A cache with a sequence in each state. All room is written, so any commit is truthful."""

    def __init__(self, manager):
        self.manager, self.contents = manager, Contents(manager)
        self.contents.serve(prompt(1, 10))
        ours = {
            name: self.contents.run(prompt(1, 6) + prompt(at, 3))
            for at, name in enumerate(NAMES[:4])
        }
        manager.free_resources(ours["waiting"])
        manager.pin(ours["pinned"])
        assert manager.suspend(ours["suspended"])
        ours["active"].extend(prompt(9, 6))
        assert manager.resize_context(ours["active"], 13)
        self.ours, self.other, foreign = list(ours.values()), make_manager(), Sequence(prompt(1, 9))
        assert self.other.prepare_context(foreign)
        self.named = ours | {"foreign": foreign, "copy": copy.copy(ours["active"])}
        self.write_and_check()

    def resolve(self, value):
        if isinstance(value, list):
            return list(map(self.resolve, value))
        return self.named.get(value, value) if isinstance(value, str) else value

    def state(self):
        fields = ("state", "index_slot", "num_committed", "capacity")
        sequences = [(len(s), *(getattr(s, f) for f in fields)) for s in self.named.values()]
        return self.manager.stats(), self.other.stats(), sequences

    def call(self, method, arguments):
        manager, before = self.manager, self.state()
        try:
            if method == "resize_in_steps":
                result = manager.resize(arguments[0], step_bytes=arguments[-1])
            else:
                result = getattr(manager, method)(*arguments)
        except REFUSALS:
            assert self.state() == before
            return
        settle(manager)
        if method == "fork" and result:
            self.ours.append(result)
        if method == "prepare_context" and result and len(arguments) == 4 and arguments[3]:
            sequence, end = arguments[0], len(arguments[0]) - 1
            self.contents.write(sequence, values_of(sequence), sequence.num_cached, end, end)
            manager.commit(sequence, end)

    def write_and_check(self):
        for sequence in self.ours:
            assert type(sequence.capacity) is type(sequence.num_committed) is int
            if sequence.state is SequenceState.ACTIVE:
                start, end = sequence.num_committed, min(sequence.capacity, len(sequence))
                self.contents.check(sequence, values_of(sequence), start)
                self.contents.write(sequence, values_of(sequence), start, end)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(CALLS, min_size=8, max_size=16))
def test_a_refused_call_changes_nothing_and_no_call_damages_the_cache(calls):
    groups = [group(), group(layers=(2, 3), window=6)]
    with make_manager(HOST, groups, pages=12, host_size_bytes=16 * page_bytes()) as manager:
        scene = Scene(manager)
        for method, arguments, count in calls:
            scene.call(method, scene.resolve(list(arguments[:count])))
            scene.write_and_check()
        for sequence in scene.ours:
            manager.free_resources(sequence)
        manager.resize(24 * page_bytes())
        for sequence in scene.ours:
            scene.contents.serve([*sequence.chain.tokens, 7])
        assert_clean(manager)


CONFIG = msgspec.structs.asdict(CacheConfig(num_tokens=64, tokens_per_page=4))
DEFAULTS = {
    **CONFIG,
    "groups": [group(), state_group()],
    "device": HOST,
    "on_events": None,
    "tokens": prompt(1, 9),
    "more": [1],
    "salt": None,
    "adapter": None,
    "priorities": None,
    "start": 0,
    "end": 4,
    "level": 1,
    "duration_s": 5,
    "clock": time.monotonic,
    "contents": None,
    "content_start": 2,
    "content_end": 6,
    "digest": b"image",
}


@settings(max_examples=1800, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([None, HOST]),
    st.dictionaries(st.sampled_from(list(DEFAULTS)), ODD_VALUES, min_size=1, max_size=1),
)
def test_what_a_constructor_accepts_does_not_fail_later(device, odd):
    chosen = DEFAULTS | {"device": device} | odd
    with contextlib.ExitStack() as stack:
        try:
            config = CacheConfig(**{name: chosen[name] for name in CONFIG})
            callbacks = {name: chosen[name] for name in ("on_events", "clock")}
            manager = KVCacheManager(chosen["groups"], config, chosen["device"], **callbacks)
            stack.enter_context(manager)
            priority = Priority(*map(chosen.get, ["start", "end", "level", "duration_s"]))
            content = Content(*map(chosen.get, ["content_start", "content_end", "digest"]))
            scope = {name: chosen[name] for name in ("salt", "adapter")}
            sequence = Sequence(
                chosen["tokens"],
                priorities=odd.get("priorities", [priority]),
                contents=odd.get("contents", [content]),
                **scope,
            )
            sequence.extend(chosen["more"])
        except REFUSALS:
            return
        for _ in range(2):
            if manager.prepare_context(sequence):
                manager.commit(sequence, len(sequence))
            manager.free_resources(sequence)
            manager.poll()
        assert_clean(manager)


def test_numbers_of_any_type_count_as_their_value():
    manager, sequence = make_manager(size_bytes=8.5 * page_bytes()), Sequence(prompt(1, 12))
    assert manager.prepare_context(sequence, np.uint8(5), math.inf)
    assert manager.resize_context(sequence, np.uint32(9))
    manager.commit(sequence, 8.0)
    assert (sequence.capacity, sequence.num_committed, manager.stats().pages.held) == (9, 8, 3)
    with pytest.raises(TypeError, match=r"num_tokens must be a whole number, not float 8\.5"):
        manager.commit(sequence, 8.5)
    with pytest.warns(RuntimeWarning, match="num_tokens is True"):
        assert manager.prepare_context(Sequence([1, 2]), True)


def test_a_negative_step_is_refused_where_it_would_turn_growth_into_a_shrink():
    manager = make_manager(pages=4)
    with pytest.raises(ValueError, match="step_bytes must be positive"):
        manager.resize(8 * page_bytes(), step_bytes=-page_bytes())
    assert manager.stats().pages.total == 4
    assert manager.resize(2 * page_bytes(), step_bytes=-page_bytes())


@pytest.mark.parametrize("fields", [{"size_bytes": 1 << 60}, {"index_slots": 1 << 50}])
def test_bookkeeping_that_the_host_has_no_room_for_is_refused(fields):
    with pytest.raises(OutOfMemoryError, match="the host has"):
        make_manager(**fields)


def test_a_probe_of_a_cache_with_other_pages_does_not_misplace_the_last_page():
    manager, sequence = make_manager(), Sequence(prompt(1, 7))
    assert manager.prepare_context(sequence)
    manager.commit(sequence, 7)
    make_manager(tokens_per_page=2).probe(sequence)
    manager.free_resources(sequence)
    assert manager.probe(Sequence(prompt(1, 8))) == 7


def test_a_rewind_drops_drafts_that_a_cache_with_other_pages_has_hashed():
    manager, other = make_manager(), make_manager(tokens_per_page=8)
    serve(other, prompt(1, 8))
    sequence = Sequence(prompt(1, 9))
    assert manager.prepare_context(sequence)
    assert other.probe(sequence) == 8
    manager.rewind(sequence, 5)
    sequence.extend(prompt(2, 4))
    assert other.probe(sequence) == 5


@pytest.mark.parametrize("field", ["salt", "adapter"])
def test_a_scope_that_is_set_late_takes_effect_or_is_refused(field):
    manager, sequence = make_manager(), Sequence(prompt(1, 9))
    serve(manager, prompt(1, 9))
    assert manager.probe(sequence) == 8
    setattr(sequence, field, "tenant")
    assert manager.prepare_context(sequence)
    assert sequence.num_cached == 0
    with pytest.raises(ValueError, match="old salt and adapter"):
        setattr(sequence, field, "another")


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_of_a_sequence_has_its_own_tokens(duplicate):
    manager, sequence = make_manager(), Sequence(prompt(1, 5), salt="tenant")
    serve(manager, prompt(1, 9), salt="tenant")
    assert manager.probe(sequence) == 4
    other = duplicate(sequence)
    other.extend(prompt(1, 9)[5:])
    assert (len(sequence), manager.probe(other)) == (5, 8)


def test_page_tables_are_current_even_if_their_generator_moves_pages():
    manager = make_manager()
    filler, moved = Sequence(prompt(1, 16)), Sequence(prompt(2, 16))
    for sequence in (filler, moved):
        assert manager.prepare_context(sequence)
    manager.free_resources(filler)

    def batch():
        yield moved
        manager.resize(4 * page_bytes())

    assert manager.page_tables(batch())[0].tolist() == [manager.pages(moved)[0].tolist()]


def test_a_publisher_refuses_what_is_no_event_and_use_after_close():
    pytest.importorskip("zmq")
    with pytest.raises(TypeError, match="endpoint must be a string"):
        EventPublisher(5557)
    with EventPublisher("tcp://127.0.0.1:*") as publisher:
        publisher([PageStored(0, bytes(32), None, (1,), None, 7)])  # an adapter's number
        with pytest.raises(TypeError, match="must be a CacheEvent"):
            publisher(["stored"])
    with pytest.raises(KVFerryError, match="publisher is closed"):
        publisher([])
