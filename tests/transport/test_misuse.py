"""A wrong call gets an error that names its cause. It never crashes, hangs or moves wrong bytes."""

import ctypes
import gc
import math
import mmap
import threading
import warnings
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, host_kernels
from kvferry.memory.host import address_of, libc
from kvferry.transport import (
    Address,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferOp,
    TransferRequest,
    TransferState,
    VmmDescSplitter,
    VramRegionInfo,
    VramRegionMap,
    make_transfer_agent,
)
from tests.memory.misuse import ODD_VALUES, REFUSALS, run_script
from tests.remote import eventually
from tests.transport.owner import BACKENDS, MIB, Owner, pattern

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

READ, WRITE = TransferOp.READ, TransferOp.WRITE
SUCCESS, FAILURE = TransferState.SUCCESS, TransferState.FAILURE
SIZE, GUARD = 1 << 18, 1 << 12
each_backend = pytest.mark.parametrize("backend", BACKENDS[:3])
examples = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def descs(*ranges):
    return MemoryDescs.on(HOST, ranges)


class Two:
    """Two agents in this process. Each has registered all but the ends of one buffer."""

    def __init__(self, backend, stack, kind="host-pool"):
        self.owners = [stack.enter_context(closing(Owner(backend, name))) for name in "ab"]
        self.ours, self.theirs = (owner.agent for owner in self.owners)
        self.buffers = []
        for owner in self.owners:
            _, base = owner.allocate(kind, SIZE + 2 * GUARD, chunk_size=SIZE + 2 * GUARD)
            owner.deregister(base)
            owner.agent.register_memory(descs((base + GUARD, SIZE)))
            self.buffers.append(owner.memory[base][0].numpy())
        self.here, self.there = (buffer.ctypes.data + GUARD for buffer in self.buffers)
        self.ours.load_remote_agent("b", self.theirs.get_local_agent_desc())
        self.refill()

    def refill(self):
        for seed, buffer in enumerate(self.buffers):
            buffer[:] = pattern(len(buffer), seed)
        return [buffer.copy() for buffer in self.buffers]

    def submit(self, op=READ, local=None, remote=None):
        local, remote = local or descs((self.here, SIZE)), remote or descs((self.there, SIZE))
        return self.ours.submit_transfer_requests(TransferRequest(op, local, remote, "b"))

    def error(self, *args, **kwargs):
        status = self.submit(*args, **kwargs)
        assert status.wait(60) is (FAILURE if status.error else SUCCESS)
        return status.error

    def still_works(self):
        _, theirs = self.refill()
        inside = slice(GUARD, -GUARD)
        return self.error() is None and np.array_equal(self.buffers[0][inside], theirs[inside])


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module", params=BACKENDS[:3])
def backend_name(request):
    return request.param


@pytest.fixture(scope="module", params=["host-pool", "host-tensor"])
def two(request, backend_name):
    with ExitStack() as stack:
        yield Two(backend_name, stack, request.param)


OFFSETS = st.one_of(
    st.integers(0, SIZE // 2),
    st.sampled_from([-GUARD, -1, 0, SIZE - 1, SIZE, 2**40, 2**62, 2**63]),
)
LENGTHS = st.one_of(st.integers(0, SIZE // 2), st.sampled_from([0, 1, SIZE, SIZE + 1, 2**62]))


@examples
@given(st.sampled_from(TransferOp), st.lists(st.tuples(OFFSETS, OFFSETS, LENGTHS), max_size=3))
def test_any_ranges_are_copied_exactly_or_refused_with_nothing_touched(two, op, pieces):
    expected = two.refill()
    local = descs(*((two.here + at, size) for at, _, size in pieces))
    remote = descs(*((two.there + at, size) for _, at, size in pieces))
    status = two.ours.submit_transfer_requests(TransferRequest(op, local, remote, "b"))
    state = status.wait(60)
    if all(not size or 0 <= at <= SIZE - size for *ats, size in pieces for at in ats):
        assert state is SUCCESS, status.error
        to, source = (0, 1) if op is READ else (1, 0)
        writers = np.zeros(len(expected[to]), int)
        for *ats, size in (piece for piece in pieces if piece[2]):
            into, out_of = (slice(GUARD + ats[k], GUARD + ats[k] + size) for k in (to, source))
            expected[to][into] = expected[source][out_of]
            writers[into] += 1
        expected[to][writers > 1] = two.buffers[to][writers > 1]  # either piece may win
    else:
        assert state is FAILURE
        assert "outside registered memory" in status.error
    assert all(map(np.array_equal, two.buffers, expected))


def public_calls(two):
    """Each public call, with arguments that work."""
    ours, desc = two.ours, two.theirs.get_local_agent_desc()
    local, remote = descs((two.here, 64)), descs((two.there, 64))
    region = VramRegionInfo(0, 4096, 1024)
    regions, vram = VramRegionMap([region]), MemoryDescs(MemoryType.VRAM, [(0, 4096, 0)])

    (ended := two.submit()).wait(60)

    def submit(*fields):
        return ours.submit_transfer_requests(TransferRequest(*fields)).wait(60)

    def make(backend, name, key, address, timeout_s):
        make_transfer_agent(backend, name, key=key, address=address, timeout_s=timeout_s).close()

    return [
        (make, "tcp", "name", b"k" * 16, Address(), 1.0),
        (ours.register_memory, local),
        (ours.deregister_memory, descs()),
        (ours.load_remote_agent, "c", desc),
        (
            lambda *parts: ours.load_remote_agent("c", AgentDesc(*parts)),
            desc.backend_agent_desc,
            (),
        ),
        (ours.invalidate_remote_agent, "c"),
        (ours.is_connected, "b"),
        (ours.remote_regions, "b"),
        (ours.detours, "b"),
        (ours.submit_transfer_requests, TransferRequest(READ, local, remote, "b")),
        (submit, READ, local, remote, "b", None),
        (lambda *triple: submit(READ, MemoryDescs("DRAM", [triple]), remote, "b"), two.here, 64, 0),
        (
            lambda *triple: submit(WRITE, local, MemoryDescs("VRAM", [triple]), "b"),
            two.there,
            64,
            0,
        ),
        (ended.wait, 60),
        (MemoryDescs, MemoryType.DRAM, [(1, 2, 0)]),
        (MemoryDescs.on, HOST, [(1, 2)]),
        (lambda *parts: AgentDesc(*parts).serialize(), b"", regions),
        (AgentDesc.deserialize, desc.serialize()),
        (lambda *numbers: VramRegionMap([VramRegionInfo(*numbers)]).split(vram), 0, 4096, 1024),
        (VramRegionMap, [region]),
        (VramRegionMap.detect, local),
        (regions.lookup, 5),
        (regions.split, vram),
        (
            lambda a, b, *rest: VmmDescSplitter(a, b).split(*rest, coalesce=True),
            regions,
            regions,
            vram,
            vram,
        ),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@settings(examples, max_examples=60)
@given(ODD_VALUES)
def test_any_argument_of_any_call_works_or_is_refused(two, odd):
    for call, *arguments in public_calls(two):
        for at in range(len(arguments)):
            with suppress(*REFUSALS):
                call(*arguments[:at], odd, *arguments[at + 1 :])
    assert two.still_works()


def test_the_calls_work_as_they_are_listed(two):
    for call, *arguments in public_calls(two):
        call(*arguments)


@each_backend
@settings(examples, max_examples=25)
@given(st.lists(st.sampled_from("rdlitwcs"), max_size=12), st.integers(0, 1))
def test_calls_in_any_order_end_and_success_means_the_right_bytes(backend, steps, closed):
    with ExitStack() as stack:
        two, statuses = Two(backend, stack), []
        whole, pool = descs((two.there, SIZE)), next(iter(two.owners[1].memory.values()))[1]
        actions = {
            "r": lambda: two.theirs.register_memory(whole),
            "d": lambda: two.theirs.deregister_memory(whole),
            "l": lambda: two.ours.load_remote_agent("b", two.theirs.get_local_agent_desc()),
            "i": lambda: two.ours.invalidate_remote_agent("b"),
            "t": lambda: statuses.append(two.submit()),
            "w": lambda: [status.cancel() for status in statuses],
            "c": two.owners[closed].agent.close,
            "s": lambda: pool.resize(0),
        }
        for step in steps:
            with suppress(ValueError, KVFerryError):
                actions[step]()
        states = [status.wait(60) for status in statuses]
        assert TransferState.IN_PROGRESS not in states
        assert [state is FAILURE for state in states] == [bool(each.error) for each in statuses]
        if states and all(state is SUCCESS for state in states):
            expected = pattern(SIZE + 2 * GUARD, 1)
            assert np.array_equal(two.buffers[0][GUARD:-GUARD], expected[GUARD:-GUARD])


@each_backend
def test_descriptor_arrays_may_be_refilled_as_soon_as_they_are_submitted(backend, stack):
    two = Two(backend, stack)
    ours, theirs = two.refill()
    local, remote = descs((two.here, SIZE)), descs((two.there, SIZE))
    may_start = threading.Event()
    two.ours._home.loop.soon(may_start.wait, 60)
    status = two.submit(READ, local, remote)
    local.array[:], remote.array[:] = 8, 8
    may_start.set()
    assert status.wait(60) is SUCCESS
    ours[GUARD:-GUARD] = theirs[GUARD:-GUARD]
    assert np.array_equal(two.buffers[0], ours)


@each_backend
@pytest.mark.parametrize("side", ["local", "remote"])
def test_memory_that_was_freed_or_is_read_only_is_refused(backend, side, stack):
    two = Two(backend, stack, "host-tensor")
    agent, written = (two.ours, READ) if side == "local" else (two.theirs, WRITE)
    buffer, fixed = mmap.mmap(-1, 3 * SIZE), mmap.mmap(-1, SIZE, prot=mmap.PROT_READ)
    freed, read_only = (
        descs((np.frombuffer(each, np.uint8).ctypes.data, SIZE)) for each in (buffer, fixed)
    )
    agent.register_memory(read_only)
    assert two.error(written, **{side: read_only}).endswith(("read-only", "Bad address"))
    assert two.error(READ if written is WRITE else WRITE, **{side: read_only}) is None
    agent.register_memory(freed)
    buffer.close()
    for op in TransferOp:
        assert two.error(op, **{side: freed}).endswith(("while it was registered", "Bad address"))
    assert two.still_works()
    agent.close()  # before `fixed` goes


def test_read_only_memory_between_two_pieces_is_no_obstacle(stack):
    two, buffer = Two("tcp", stack), mmap.mmap(-1, 3 * GUARD)
    first, middle, last = (address_of(buffer) + k * GUARD for k in range(3))
    assert not libc().mprotect(ctypes.c_void_p(middle), GUARD, mmap.PROT_READ)
    two.ours.register_memory(descs((first, GUARD), (middle, GUARD), (last, GUARD)))
    remote = descs((two.there, GUARD), (two.there, GUARD))
    assert two.error(READ, descs((first, GUARD), (last, GUARD)), remote) is None
    assert buffer[-GUARD:] == two.buffers[1][GUARD : 2 * GUARD].tobytes()


@pytest.mark.parametrize(
    ("ranges", "named"),
    [([(8, 64)], "no host memory is mapped at 0x8"), ([(2**63, 64)], "not an address")],
)
def test_addresses_that_are_not_memory_cannot_be_registered(two, ranges, named):
    with pytest.raises(ValueError, match=named):
        two.ours.register_memory(descs(*ranges))


@pytest.mark.parametrize("regrows", [False, True])
def test_a_pool_that_shrinks_under_a_mapped_read_fails_it(stack, monkeypatch, regrows):
    two, honest = Two("local", stack), host_kernels.copy_pieces
    pool = next(iter(two.owners[1].memory.values()))[1]

    def late(*args):
        pool.resize(0)
        pool.resize(int(regrows))
        return honest(*args)

    monkeypatch.setattr(host_kernels, "copy_pieces", late)
    assert ("left its pool" if regrows else "outside registered memory") in two.error()


@each_backend
def test_a_closed_agent_says_so(backend, stack):
    two = Two(backend, stack)
    desc, pending = two.theirs.get_local_agent_desc(), [two.submit() for _ in range(20)]
    two.ours.close()
    assert TransferState.IN_PROGRESS not in [status.wait(0) for status in pending]
    for call in (
        two.submit,
        lambda: two.ours.register_memory(descs((two.here, 8))),
        lambda: two.ours.deregister_memory(descs((two.here, SIZE))),
        lambda: two.ours.load_remote_agent("b", desc),
        lambda: two.ours.detours("b"),
    ):
        with pytest.raises(KVFerryError, match="the agent is closed"):
            call()
    assert not two.ours.is_connected("b")
    with pytest.raises(KVFerryError, match="cannot reach the peer"):
        two.theirs.load_remote_agent("a", two.ours.get_local_agent_desc())


def test_a_closing_agent_keeps_its_link_until_its_write_has_ended(stack, monkeypatch):
    two, honest = Two("local", stack), host_kernels.copy_pieces
    has_begun, may_end = threading.Event(), threading.Event()
    stack.callback(may_end.set)
    link = two.ours._remotes["b"].peer.link

    def slow(*args):
        has_begun.set()
        may_end.wait(60)
        return honest(*args)

    monkeypatch.setattr(host_kernels, "copy_pieces", slow)
    status = two.submit(WRITE)
    assert has_begun.wait(60)
    (closer := threading.Thread(target=two.ours.close)).start()
    closer.join(0.3)
    assert (closer.is_alive(), link.lost, status.wait(0)) == (True, None, TransferState.IN_PROGRESS)
    may_end.set()
    closer.join(60)
    assert link.lost == "the agent was closed"


def test_a_dropped_agent_warns_and_its_transfers_end(stack):
    two = Two("tcp", stack)
    agent = make_transfer_agent("tcp", "dropped")
    stack.callback(agent._node.close)
    agent.register_memory(local := descs((two.here, SIZE)))
    agent.load_remote_agent("b", two.theirs.get_local_agent_desc())
    request = TransferRequest(READ, local, descs((two.there, SIZE)), "b")
    status = agent.submit_transfer_requests(request)
    with warnings.catch_warnings(record=True, action="always") as caught:
        del agent
        assert status.wait(60) is SUCCESS
        eventually(lambda: (gc.collect(), caught)[1])
    assert any("dropped without close()" in str(each.message) for each in caught)


def test_a_short_key_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="easy to guess") as caught:
        make_transfer_agent("tcp", "name", key=b"short").close()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("timeout_s", [0, -1, math.nan, "1"])
def test_a_timeout_that_is_no_time_is_refused(timeout_s):
    with pytest.raises((TypeError, ValueError), match="timeout_s must be"):
        make_transfer_agent("tcp", "name", timeout_s=timeout_s)


@pytest.mark.parametrize("timeout_s", [None, math.inf, np.float32(30)])
def test_a_timeout_may_be_endless(two, timeout_s):
    with make_transfer_agent(two.ours.backend, "patient", timeout_s=timeout_s) as agent:
        agent.load_remote_agent("b", two.theirs.get_local_agent_desc())
        assert agent.is_connected("b")


def test_a_split_into_more_pieces_than_memory_holds_is_refused():
    regions = VramRegionMap([VramRegionInfo(0, 2**60, 1)])
    with pytest.raises(ValueError, match="check lengths and chunk sizes"):
        regions.split(MemoryDescs(MemoryType.VRAM, [(0, 2**60, 0)]))


PRELUDE = """
    import os, signal, sys, threading, numpy as np
    from kvferry.errors import KVFerryError
    from kvferry.memory import HOST, make_pool
    from kvferry.transport import *

    size = {size}
    agents = a, b = [make_transfer_agent({backend!r}, name) for name in "ab"]
    pools = [make_pool(HOST, size, size) for _ in agents]
    sides = [MemoryDescs.on(HOST, [(pool.base, size)]) for pool in pools]
    for agent, pool, side in zip(agents, pools, sides):
        pool.resize(1)
        agent.register_memory(side)
    a.load_remote_agent("b", b.get_local_agent_desc())

    def submit():
        return a.submit_transfer_requests(TransferRequest(TransferOp.READ, *sides, "b"))
"""


def run_with_agents(backend, script):
    return run_script(PRELUDE.format(backend=backend, size=32 * MIB) + script).splitlines()


@each_backend
def test_a_forked_child_is_refused_and_leaves_its_parents_agent_alone(backend):
    script = """
    may_start = threading.Event()
    a._home.loop.soon(may_start.wait)
    status = submit()
    if not (child := os.fork()):
        signal.alarm(60)
        for call in (submit, status.wait, a.get_notifications, lambda: a.register_memory(sides[0])):
            try:
                call()
            except KVFerryError as error:
                print("fork" in str(error), flush=True)
        a.close()
        sys.exit()
    print(os.waitpid(child, 0)[1])
    may_start.set()
    print(status.wait(60).name, submit().wait(60).name)
    """
    assert run_with_agents(backend, script) == [*["True"] * 4, "0", "SUCCESS SUCCESS"]


@each_backend
def test_a_program_may_end_with_transfers_under_way(backend, monkeypatch):
    # If the owner's agent closes first, NIXL may log the transfer that it could not start.
    monkeypatch.setenv("NIXL_LOG_LEVEL", "FATAL")
    script = """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    print(submit().wait(60).name)
    statuses = [submit() for _ in range(20)]
    """
    assert run_with_agents(backend, script) == ["SUCCESS"]


@each_backend
def test_agents_work_on_after_the_main_thread_has_ended(backend):
    script = """
    def engine():
        threading.main_thread().join()
        print(submit().wait(60).name)

    threading.Thread(target=engine).start()
    """
    assert run_with_agents(backend, script) == ["SUCCESS"]
