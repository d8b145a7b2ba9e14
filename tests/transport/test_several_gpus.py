"""Behaviour on several GPUs, between real processes that each use a stand-in CUDA driver."""

import os
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from kvferry.memory import HOST, Device, cuda, make_pool
from kvferry.memory.copier import Copier
from kvferry.memory.host import host_array
from kvferry.transport import (
    Address,
    AgentDesc,
    MemoryDescs,
    TransferOp,
    TransferRequest,
    load_key,
    make_transfer_agent,
    messages,
)
from kvferry.transport.backend import Home
from kvferry.transport.factory import BACKENDS
from kvferry.transport.nixl import library
from kvferry.transport.node import Node
from tests.remote import Remote, eventually
from tests.transport.owner import MIB, foreign_chunks, pattern

pytest.importorskip("cuda.bindings.driver")

SIZE = 6 * MIB
READ, WRITE = TransferOp.READ, TransferOp.WRITE


class Machine:
    """A process with four stand-in GPUs."""

    def __init__(self):
        from tests.transport import driver

        self.driver = driver.install()
        self.agents, self.pools = {}, []

    def launch(self, name, backend="local"):
        self.agents[name] = make_transfer_agent(backend, name)

    def allocate(self, name, kind, gpu, seed=0, claimed_gpu=None):
        device = HOST if gpu is None else Device("cuda", gpu)
        if kind == "pool":
            self.pools.append(pool := make_pool(device, SIZE, 2 * MIB))
            pool.resize(3)
            base = pool.base
        elif kind == "allocation":
            with cuda.context(gpu):
                base = cuda.call("cuMemAlloc", SIZE)
        else:
            base = foreign_chunks(gpu, [2 * MIB, 4 * MIB], is_exportable=kind == "vmm")
        host_array(base, SIZE)[:] = pattern(SIZE, seed)
        device = device if claimed_gpu is None else Device("cuda", claimed_gpu)
        self.agents[name].register_memory(MemoryDescs.on(device, [(base, SIZE)]))
        return device, base

    def pin(self, base, gpu):
        with cuda.context(gpu):
            cuda.pin(base, SIZE)

    def free(self, device, base):
        with cuda.context(device.index):
            cuda.call("cuMemFree", base)

    def desc(self, name):
        return self.agents[name].get_local_agent_desc().serialize()

    def load(self, name, desc):
        self.agents[name].load_remote_agent("them", AgentDesc.deserialize(desc))

    def move(self, name, op, local, remote):
        """Returns the error, if there is one."""
        sides = (MemoryDescs.on(device, [(base, SIZE)]) for device, base in (local, remote))
        status = self.agents[name].submit_transfer_requests(TransferRequest(op, *sides, "them"))
        status.wait()
        return status.error

    def holds(self, place, seed):
        return np.array_equal(host_array(place[1], SIZE), pattern(SIZE, seed))

    def detours(self, name):
        return self.agents[name].detours("them")

    def fail(self, function, status):
        self.driver.failing[function] = status

    def seen(self, what):
        return getattr(self.driver, what)

    def num_mapped(self):
        return sum(each.memory is not None for each in self.driver.ranges.copy().values())

    def start_nixl_in_mid_service(self, gpu):
        """Returns the contexts and the settings with which NIXL was started."""
        seen = {}

        def make_agent(*_):
            seen.update(contexts=list(self.driver.stack), environment=dict(os.environ))
            return SimpleNamespace(createBackend=lambda *_: None, getLocalMD=bytes)

        bindings = SimpleNamespace(
            nixlAgentConfig=SimpleNamespace, NIXL_THREAD_SYNC_RW=0, nixlAgent=make_agent
        )
        library.import_bindings = lambda: bindings
        home = Home(load_key(), 30, Address(), Device("cuda", gpu), is_writable=False)
        decoder = msgspec.msgpack.Decoder(messages.OnLink)
        node = Node(home, BACKENDS, decoder, None, threading.Lock())
        home.loop.wait(node.started_backend, "nixl")
        node.close()
        return seen["contexts"], seen["environment"]

    def launch_beside_a_waiting_thread(self, num_launches):
        """Returns whether another thread gets past a queue while one waits for its stream."""
        device, base = self.allocate("ours", "allocation", 1)
        copier = Copier(device, own_stream=True)

        def launch(count):
            for _ in range(count):
                copier.copy([base], [base + 64], [64])

        self.driver.is_running.clear()
        threading.Thread(target=launch, args=[num_launches], daemon=True).start()
        assert self.driver.synchronizing.wait(60)
        other = threading.Thread(target=launch, args=[1], daemon=True)
        other.start()
        other.join(30)
        return not other.is_alive()


@pytest.fixture
def machines():
    """Two such processes. No kernel may have touched memory that its GPU cannot reach."""
    with ExitStack() as stack:
        made = [stack.enter_context(Remote(Machine)) for _ in range(2)]
        yield made
        assert [machine.seen("faults") for machine in made] == [[], []]


def meet(ours, theirs, local, remote, backend="local"):
    """Start an agent on each side with memory of a (kind, GPU). Returns where that lies."""
    ours.launch("ours", backend)
    theirs.launch("theirs", backend)
    here, there = ours.allocate("ours", *local, seed=1), theirs.allocate("theirs", *remote, seed=2)
    ours.load("ours", theirs.desc("theirs"))
    return here, there


@pytest.mark.parametrize("backend", ["local", "tcp"])
@pytest.mark.parametrize("kind", ["pool", "allocation"])
def test_a_process_opens_a_context_only_on_its_own_gpu(machines, kind, backend):
    ours, theirs = machines
    here, there = meet(ours, theirs, (kind, 1), (kind, 2), backend)
    assert ours.move("ours", READ, here, there) is None
    assert ours.move("ours", WRITE, here, there) is None
    assert ours.holds(here, seed=2)
    assert [machine.seen("contexts") for machine in machines] == [{1}, {2}]


@pytest.mark.parametrize("pinned_on", [None, 2])
def test_host_memory_reads_a_peers_gpu_0_without_opening_a_context_there(machines, pinned_on):
    ours, theirs = machines
    here, there = meet(ours, theirs, ("pool", None), ("pool", 0))
    if pinned_on is not None:
        ours.pin(here[1], pinned_on)
    assert ours.move("ours", READ, here, there) is None
    assert ours.holds(here, seed=2)
    assert ours.seen("contexts") == {pinned_on} - {None}
    assert bool(ours.detours("ours")) == bool(theirs.seen("launches")) == (pinned_on is None)


@pytest.mark.parametrize("kind", ["pool", "allocation", "vmm"])
def test_a_peers_memory_is_mapped_and_copied_with_no_work_by_its_owner(machines, kind):
    ours, theirs = machines
    here, there = meet(ours, theirs, ("pool", 1), (kind, 2))
    assert ours.move("ours", READ, here, there) is None
    assert ours.holds(here, seed=2)
    assert (ours.detours("ours"), ours.seen("launches"), theirs.seen("launches")) == ([], 1, 0)
    assert ours.num_mapped() > 3
    theirs.kill()
    eventually(lambda: ours.num_mapped() == 3)
    machines[1] = ours


@pytest.mark.parametrize(
    ("kind", "gpu", "failing", "named"),
    [
        ("pool", 2, "cuMemImportFromShareableHandle", "cuMemImportFromShareableHandle failed"),
        ("allocation", 2, "cuIpcOpenMemHandle", "cuIpcOpenMemHandle failed"),
        ("pool", 3, None, "cuMemSetAccess failed"),
        ("private-vmm", 2, None, "cannot export a chunk"),
    ],
)
def test_a_mapping_that_fails_is_reported_and_the_bytes_still_arrive(
    machines, kind, gpu, failing, named
):
    ours, theirs = machines
    ours.fail(failing, "NOT_PERMITTED")
    here, there = meet(ours, theirs, ("pool", 1), (kind, gpu))
    (detour,) = ours.detours("ours")
    assert "cannot map its memory on cuda:1" in detour
    assert named in detour
    assert ours.num_mapped() == 3
    assert ours.move("ours", READ, here, there) is None
    assert ours.holds(here, seed=2)


@pytest.mark.parametrize(("gpu", "access"), [(2, {(1, 2)}), (3, set())])
def test_two_gpus_in_one_process_get_peer_access_or_a_detour(machines, gpu, access):
    one = machines[0]
    here, there = meet(one, one, ("allocation", 1), ("allocation", gpu))
    assert one.move("ours", READ, here, there) is None
    assert one.holds(here, seed=2)
    assert one.seen("peer_access") == access
    assert ["no peer access" in each for each in one.detours("ours")] == [True] * (not access)


def test_memory_that_is_registered_on_the_wrong_gpu_is_refused(machines):
    machines[0].launch("ours")
    for kind in ("pool", "allocation", "vmm"):
        with pytest.raises(RuntimeError, match="is on cuda:2, not on cuda:1"):
            machines[0].allocate("ours", kind, 2, claimed_gpu=1)


def test_gpu_memory_that_was_freed_is_refused_before_any_launch(machines):
    ours, theirs = machines
    here, there = meet(ours, theirs, ("allocation", 1), ("pool", 2))
    ours.free(*here)
    assert "has been freed" in ours.move("ours", READ, here, there)


def test_nixl_starts_in_its_gpus_context_and_without_the_caches_of_ucx(machines):
    contexts, environment = machines[0].start_nixl_in_mid_service(2)
    assert (contexts[-1], machines[0].seen("contexts")) == (2, {2})
    assert environment["UCX_RCACHE_ENABLE"] == environment["UCX_CUDA_IPC_CACHE"] == "n"


def test_a_thread_that_waits_for_a_stream_holds_no_lock_of_its_queue(machines):
    machines[0].launch("ours")
    assert machines[0].launch_beside_a_waiting_thread(num_launches=100)
