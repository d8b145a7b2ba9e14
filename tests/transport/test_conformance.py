"""What every agent promises, shown between two real processes."""

import signal
import threading
import time
from contextlib import ExitStack, closing
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, checksum
from kvferry.memory.copier import Copier
from kvferry.memory.spans import Rows
from kvferry.transport import (
    AgentDesc,
    MemoryDescs,
    TransferOp,
    TransferRequest,
    TransferState,
    VramRegionInfo,
    VramRegionMap,
)
from kvferry.transport.transfer import Copy
from tests.remote import Remote, eventually
from tests.transport.owner import BACKENDS, MIB, POOLS, Owner, pattern

READ, WRITE = TransferOp.READ, TransferOp.WRITE
SIZE = 12 * MIB
gpu = pytest.mark.gpu
PAIRINGS = [
    ("host-pool", "host-pool"),
    ("host-tensor", "host-tensor"),
    ("host-tensor", "host-pool"),
    *(
        pytest.param(*pair, marks=gpu)
        for pair in [
            ("cuda-pool", "cuda-pool"),
            ("cuda-tensor", "cuda-tensor"),
            ("cuda-pool", "host-pool"),
            ("cuda-tensor", "host-tensor"),
            ("pinned-pool", "cuda-pool"),
            ("host-tensor", "cuda-tensor"),
        ]
    ),
]


class Pair:
    def __init__(self, backend, stack, **options):
        self.backend = backend
        self.theirs = stack.enter_context(Remote(Owner, backend, "theirs"))
        self.ours = stack.enter_context(closing(Owner(backend, "ours", **options)))
        self.ours.load("them", self.theirs.desc())

    def allocate(self, local_kind="host-pool", remote_kind="host-pool", size=SIZE, **remote):
        """The two sides have unequal chunks, and are registered after the peers have connected."""
        self.here, self.base = self.ours.allocate(local_kind, size, 6 * MIB)
        self.there, self.far = self.theirs.allocate(remote_kind, size, 4 * MIB, **remote)
        self.ours.fill(self.base, size, seed=1)
        self.theirs.fill(self.far, size, seed=2)

    def submit(self, op, pieces, **options):
        local = MemoryDescs.on(self.here, [(self.base + at, size) for at, _, size in pieces])
        remote = MemoryDescs.on(self.there, [(self.far + at, size) for _, at, size in pieces])
        request = TransferRequest(op, local, remote, "them", **options)
        return self.ours.agent.submit_transfer_requests(request)

    def succeed(self, op, pieces, **options):
        status = self.submit(op, pieces, **options)
        assert status.wait(120) is TransferState.SUCCESS, status.error

    def fail(self, op, pieces):
        status = self.submit(op, pieces)
        assert status.wait(60) is TransferState.FAILURE
        return status.error


@pytest.fixture(scope="module", params=BACKENDS)
def shared_pair(request):
    with ExitStack() as stack:
        yield Pair(request.param, stack, timeout_s=60)


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    for base in list(shared_pair.ours.memory):
        shared_pair.ours.free(base)
    shared_pair.theirs.free(shared_pair.far)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def scattered(num_pieces, seed):
    """(local, remote, length): shuffled, unaligned, across chunk edges, and one of them empty."""
    rng, slot = np.random.default_rng(seed), SIZE // num_pieces
    here, there = (
        rng.permutation(num_pieces) * slot + rng.integers(0, 16, num_pieces) for _ in "ab"
    )
    lengths = np.append(rng.integers(slot // 2, slot - 16, num_pieces - 1), 0)
    return list(zip(here.tolist(), there.tolist(), lengths.tolist(), strict=True))


@pytest.mark.parametrize(("local_kind", "remote_kind"), PAIRINGS)
@pytest.mark.parametrize("op", [READ, WRITE])
def test_bytes_land_exactly_and_touch_nothing_else(pair, op, local_kind, remote_kind):
    pair.allocate(local_kind, remote_kind)
    ours, theirs = pattern(SIZE, 1), pattern(SIZE, 2)
    for num_pieces in (5, 1500):
        pieces = scattered(num_pieces, seed=num_pieces)
        pair.succeed(op, pieces)
        for here, there, size in pieces:
            if op is READ:
                ours[here : here + size] = theirs[there : there + size]
            else:
                theirs[there : there + size] = ours[here : here + size]
        assert np.array_equal(pair.ours.read(pair.base, SIZE), ours)
        assert np.array_equal(pair.theirs.read(pair.far, SIZE), theirs)
    if local_kind == remote_kind or "host-tensor" not in (local_kind, remote_kind):
        assert not [reason for reason in pair.ours.agent.detours("them") if "cannot map" in reason]


@pytest.mark.parametrize(("local_kind", "remote_kind"), PAIRINGS[:2] + PAIRINGS[3:5])
@pytest.mark.parametrize("op", [READ, WRITE])
def test_a_plan_of_rows_changes_layout_and_returns_its_checksum(pair, op, local_kind, remote_kind):
    pair.allocate(local_kind, remote_kind)
    pages, planes, tokens, row = 24, 128, 16, 256
    order = np.random.default_rng(0).permutation(pages)

    def rows(base, runs, plane_step, token_stride):
        return Rows(
            planes=base + np.arange(planes) * plane_step,
            runs=runs * planes * tokens * row,
            token_stride=token_stride,
            row_bytes=row,
            num_tokens=np.full(pages, tokens),
            first_tokens=np.arange(pages) * tokens,
            plane_keys=checksum.plane_keys(np.arange(planes), 0, 0),
        )

    local = rows(pair.base, np.arange(pages), tokens * row, row)
    remote = rows(pair.far, order, row, planes * row)
    plan, peer = [Copy(pair.here, local, pair.there, remote)], pair.ours.agent._remotes["them"].peer

    async def transfer():
        return await peer.start(peer.transfer, op, plan)

    total = pair.ours.agent._home.loop.wait(transfer)

    ours = pair.ours.read(pair.base, SIZE).reshape(pages, planes, tokens, row)
    theirs = pair.theirs.read(pair.far, SIZE).reshape(pages, tokens, planes, row)
    assert np.array_equal(ours, theirs[order].swapaxes(1, 2))
    assert np.array_equal((theirs if op is READ else ours).ravel(), pattern(SIZE, 1 + (op is READ)))
    assert total & checksum.MASK == Copier(pair.here).checksum(local)


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("op", [READ, WRITE])
def test_a_copy_large_enough_to_be_divided_is_whole(pair, op, kind):
    size = 60 * MIB  # enough for several stripes, and for each staging slot to be used twice
    pair.allocate(kind, kind, size)
    pair.succeed(op, [(0, 5, size - 5), (size - 5, 0, 5)])
    ours, theirs = pair.ours.read(pair.base, size), pair.theirs.read(pair.far, size)
    assert np.array_equal(ours, np.roll(theirs, -5))
    assert np.array_equal(theirs if op is READ else ours, pattern(size, 1 + (op is READ)))


def test_a_notification_arrives_after_its_bytes(pair):
    pair.allocate()
    pair.submit(WRITE, [(0, 0, SIZE)], notification=b"first")
    assert eventually(pair.theirs.notifications) == {"ours": [b"first"]}
    assert np.array_equal(pair.theirs.read(pair.far, SIZE), pattern(SIZE, 1))
    pair.succeed(READ, [], notification=b"second")
    assert pair.theirs.notifications() == {"ours": [b"second"]}


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("op", [READ, WRITE])
def test_an_address_outside_registered_memory_is_refused_and_service_goes_on(pair, op, kind):
    pair.allocate(kind, kind, reserved=2 * SIZE)
    assert "remote address" in pair.fail(op, [(0, 0, 8), (0, SIZE - 4, 8)])
    assert "outside registered memory" in pair.fail(op, [(0, 2**63, 8)])
    assert "local address" in pair.fail(op, [(SIZE - 4, 0, 8)])
    assert np.array_equal(pair.ours.read(pair.base, SIZE), pattern(SIZE, 1))
    assert np.array_equal(pair.theirs.read(pair.far, SIZE), pattern(SIZE, 2))
    pair.succeed(op, [(0, 0, 8)])


@pytest.mark.parametrize("kind", [*POOLS, "host-tensor", pytest.param("cuda-tensor", marks=gpu)])
def test_deregistered_memory_is_out_of_reach(pair, kind):
    pair.allocate(kind, kind)
    pair.succeed(READ, [(0, 0, 64)])
    pair.theirs.deregister(pair.far)
    assert "outside registered memory" in pair.fail(READ, [(0, 0, 64)])
    pair.allocate(kind, kind)
    pair.succeed(READ, [(0, 0, 64)])


@pytest.mark.parametrize("kind", POOLS)
def test_a_pool_that_shrinks_and_regrows_is_never_read_through_its_old_chunks(pair, kind):
    pair.allocate(kind, kind)
    for seed in range(3, 6):
        pair.succeed(READ, [(0, 0, SIZE)])
        pair.theirs.resize(pair.far, 1)
        if seed == 3:
            assert "outside registered memory" in pair.fail(READ, [(0, 0, SIZE)])
        pair.theirs.resize(pair.far, 3)
        pair.theirs.fill(pair.far, SIZE, seed)
        pair.succeed(READ, [(0, 0, SIZE)])
        assert np.array_equal(pair.ours.read(pair.base, SIZE), pattern(SIZE, seed))
    pair.theirs.resize(pair.far, 1)
    eventually(lambda: pair.theirs.retired_bytes(pair.far) == 0)  # with no transfer to prompt it


def test_a_pool_that_regrew_just_before_a_transfer_did_not_change_during_it(pair, monkeypatch):
    """News of the change may reach the reader only after the transfer has been submitted."""
    pair.allocate()
    pair.succeed(READ, [(0, 0, SIZE)])
    peer = pair.ours.agent._remote("them").peer
    start = peer.start
    monkeypatch.setattr(
        peer, "start", lambda work, *args: Mock() if work == peer.refresh else start(work, *args)
    )
    pair.theirs.resize(pair.far, 1)
    pair.theirs.resize(pair.far, 3)
    pair.succeed(READ, [(0, 0, SIZE)])


def test_reloading_a_peer_replaces_its_region_map_whole(pair):
    pair.allocate()
    agent, blob = pair.ours.agent, AgentDesc.deserialize(pair.theirs.desc()).backend_agent_desc
    first, second = VramRegionInfo(0x1000, 0x4000, 0x1000), VramRegionInfo(0x9000, 0x2000, 0)
    for regions in ([first], [second], []):
        agent.load_remote_agent("them", AgentDesc(blob, VramRegionMap(regions)))
        assert list(agent.remote_regions("them")) == regions
        pair.succeed(READ, [(0, 0, 64)])

    agent.invalidate_remote_agent("them")
    with pytest.raises(ValueError, match="no remote agent named 'them'"):
        pair.submit(READ, [(0, 0, 64)])
    pair.ours.load("them", pair.theirs.desc())
    pair.succeed(READ, [(0, 0, 64)])


@pytest.mark.parametrize("kind", POOLS)
def test_pools_with_different_chunk_sizes_register_together(pair, kind):
    pair.allocate(kind, kind)
    device, second = pair.theirs.allocate(kind, SIZE, 6 * MIB)
    pair.theirs.fill(second, SIZE, seed=3)
    half = SIZE // 2
    pair.succeed(READ, [(0, MIB, half), (half, second - pair.far + MIB, half)])
    expected = np.concatenate([pattern(SIZE, seed)[MIB : MIB + half] for seed in (2, 3)])
    assert np.array_equal(pair.ours.read(pair.base, SIZE), expected)
    if device.is_cuda:
        regions = AgentDesc.deserialize(pair.theirs.desc()).vram_regions
        assert [regions.lookup(base).chunk_size for base in (pair.far, second)] == [
            4 * MIB,
            6 * MIB,
        ]
    pair.theirs.free(second)


def test_a_wrong_key_is_refused_and_service_goes_on(pair):
    pair.allocate()
    stranger = Owner(pair.backend, "stranger", key=b"another key entirely")
    with closing(stranger), pytest.raises(KVFerryError, match="wrong key"):
        stranger.load("them", pair.theirs.desc())
    pair.succeed(READ, [(0, 0, 64)])


def test_an_idle_agent_does_not_spin(pair):
    pair.allocate()
    pair.succeed(READ, [(0, 0, SIZE)])
    process = psutil.Process(pair.theirs.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.4)
    assert sum(process.cpu_times()[:2]) - before < 0.08


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_a_wait_tells_a_timeout_from_a_failure(backend, stack):
    pair = Pair(backend, stack, timeout_s=60)
    pair.allocate()
    pair.theirs.signal(signal.SIGSTOP)
    status = pair.submit(READ, [(0, 0, 64)], notification=b"needs the peer")
    queued = pair.submit(READ, [(0, 0, 64)])
    assert [status.wait(0), status.wait(0.05)] == [TransferState.IN_PROGRESS] * 2
    queued.cancel()
    assert (queued.wait(0), queued.error) == (TransferState.FAILURE, "the transfer was cancelled")
    pair.theirs.signal(signal.SIGCONT)
    assert status.wait(60) is TransferState.SUCCESS

    pair.theirs.signal(signal.SIGSTOP)
    status = pair.submit(READ, [(0, 0, 64)], notification=b"needs the peer")
    pair.theirs.kill()
    assert status.wait(60) is TransferState.FAILURE


@pytest.mark.parametrize("backend", BACKENDS[1:3])
def test_a_stopped_peer_fails_a_transfer_by_its_deadline_and_serves_again(backend, stack):
    pair = Pair(backend, stack, timeout_s=1.5)
    pair.allocate()
    pair.theirs.signal(signal.SIGSTOP)
    assert "no progress" in pair.fail(READ, [(0, 0, SIZE)])
    pair.theirs.signal(signal.SIGCONT)
    eventually(lambda: pair.submit(READ, [(0, 0, SIZE)]).wait() is TransferState.SUCCESS)
    assert np.array_equal(pair.ours.read(pair.base, SIZE), pattern(SIZE, 2))


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_a_dead_peer_leaves_no_mapping_or_descriptor(backend, kind, stack):
    def holdings():
        maps = psutil.Process().memory_maps(grouped=False)
        return psutil.Process().num_fds(), sum("memfd:kvferry" in each.path for each in maps)

    ours = stack.enter_context(closing(Owner(backend, "ours")))
    device, base = ours.allocate(kind, SIZE)
    baseline = None
    for _ in range(2):  # the first round also loads what stays loaded
        with Remote(Owner, backend, "theirs") as theirs:
            _, far = theirs.allocate(kind, SIZE)
            ours.load("them", theirs.desc())
            local, remote = (MemoryDescs.on(device, [(at, SIZE)]) for at in (base, far))
            request = TransferRequest(READ, local, remote, "them")
            assert ours.agent.submit_transfer_requests(request).wait() is TransferState.SUCCESS
            peer, while_alive = ours.agent._remotes["them"].peer, holdings()
        eventually(lambda: peer._closing and peer._closing.done() and not ours.agent._node._links)  # noqa: B023
        baseline = baseline or holdings()
        eventually(lambda: all(a <= b for a, b in zip(holdings(), baseline, strict=True)), 5)  # noqa: B023
        assert holdings()[0] < while_alive[0]
        assert holdings()[1] == while_alive[1] - (backend == "local") * (1 + (device == HOST))
        status = ours.agent.submit_transfer_requests(request)
        assert (status.wait(0), "them: the peer is gone" in status.error) == (
            TransferState.FAILURE,
            True,
        )


@pytest.mark.parametrize("kind", POOLS)
def test_a_shrunk_chunk_is_retired_until_the_peer_that_maps_it_lets_go(kind, stack):
    ours = stack.enter_context(closing(Owner("local", "ours")))
    theirs = stack.enter_context(Remote(Owner, "local", "theirs"))
    _, base = ours.allocate(kind, SIZE)
    theirs.allocate(kind, SIZE)
    theirs.load("us", ours.desc())
    theirs.signal(signal.SIGSTOP)
    ours.resize(base, 4)
    assert ours.retired_bytes(base) == 4 * MIB
    theirs.signal(signal.SIGCONT)
    eventually(lambda: ours.retired_bytes(base) == 0)

    theirs.signal(signal.SIGSTOP)
    ours.resize(base, 1)
    assert ours.retired_bytes(base) == 6 * MIB
    theirs.kill()
    eventually(lambda: ours.retired_bytes(base) == 0, 5)


@pytest.mark.parametrize("kind", POOLS)
def test_a_pool_does_not_shrink_under_a_copy_that_is_being_issued(kind, stack):
    ours = stack.enter_context(closing(Owner("tcp", "ours")))
    device, base = ours.allocate(kind, SIZE)
    ours.fill(base, SIZE, seed=1)
    shrinking = threading.Thread(target=ours.resize, args=(base, 1))
    with ours.agent._home.registry.using(
        device, MemoryDescs.on(device, [(base, SIZE)]).pieces(), ""
    ):
        shrinking.start()
        shrinking.join(0.2)
        assert shrinking.is_alive()
        assert np.array_equal(ours.read(base, SIZE), pattern(SIZE, 1))
    shrinking.join(10)
    assert not shrinking.is_alive()
