"""Frames, the handshake, and the threads and sockets that links cost."""

import socket
import struct
import threading
from contextlib import ExitStack, closing, suppress

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device
from kvferry.memory.backing import Backing
from kvferry.transport import (
    AgentDesc,
    MemoryDescs,
    TransferOp,
    TransferRequest,
    TransferState,
    frames,
    handshake,
    make_transfer_agent,
    messages,
)
from kvferry.transport.frames import FrameError, FrameParser
from kvferry.transport.geometry import Extent, Geometry, TransferError
from kvferry.transport.handshake import Place
from kvferry.transport.nixl.staging import NUM_SLOTS, slot_bytes
from tests.fuzz import damaged
from tests.remote import Remote, eventually
from tests.transport.owner import BACKENDS, MIB, Owner, pattern
from tests.transport.wire import Wire, card_of

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

DECODER = msgspec.msgpack.Decoder(messages.OnLink)
GPU = Device("cuda", 1)
WORDS = np.array([4096, 64]).tobytes()
SPANS = [messages.WirePieces(WORDS, WORDS), messages.WireRows(WORDS, WORDS, WORDS, 256, 128)]
GEOMETRY = Geometry(2, (Extent(GPU, 64, 128),), (Backing(GPU, "vmm", 64, 64, (5, 6), (32, 32)),))
MESSAGES = [
    messages.Describe("nixl", 3, GPU),
    messages.Described(GEOMETRY, b"blob", 4000),
    messages.Changed("tcp"),
    messages.Notify("name", b"done"),
    messages.Export(64, (5, 6)),
    messages.Borrow(1, GPU, SPANS[0]),
    messages.Return(1, SPANS[1]),
    messages.Refused("why"),
]
STREAM = b"".join(frames.frame(each, call - 3, call) for call, each in enumerate(MESSAGES))


def parse(*parts):
    parser = FrameParser(DECODER)
    parsed = [each for part in parts for each in parser.feed(part)]
    parser.finish()
    return parsed


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, len(STREAM))).map(sorted))
def test_frames_are_read_however_the_bytes_arrive(cuts):
    parts = [STREAM[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(*parts) == [(each, call - 3, call) for call, each in enumerate(MESSAGES)]


def test_a_damaged_stream_gives_messages_or_a_frame_error():
    num_read = 0
    for data in damaged(STREAM, 5000):
        with suppress(FrameError):
            assert all(isinstance(message, messages.OnLink) for message, _, _ in parse(data))
            num_read += 1
    assert 0 < num_read < 5000


def test_a_damaged_span_is_refused_or_has_a_size_that_did_not_overflow():
    decoder, num_read = msgspec.msgpack.Decoder(messages.WireSpan), 0
    for wire in SPANS:
        for body in damaged(msgspec.msgpack.encode(wire), 3000):
            with suppress(FrameError, TransferError):
                span = messages.decode_span(frames.decode(decoder, body))
                if isinstance(span, messages.Rows):
                    size = len(span.planes) * sum(span.num_tokens.tolist()) * span.row_bytes
                    assert 0 <= span.hull[0] < span.hull[1] < 2**63
                else:
                    size = sum(span.lengths.tolist())
                assert 0 <= size == span.size_bytes <= messages.MAX_SPAN_BYTES
                num_read += 1
    assert 0 < num_read < 6000


@pytest.mark.parametrize("backend", ["local", "tcp"])
def test_no_damaged_handshake_is_let_in(backend):
    with make_transfer_agent(backend, "listener") as agent:
        with Wire(agent) as wire:
            opening = wire.greeting() + bytes(32)
        num_challenged = 0
        for data in damaged(opening, 300):
            answer = b""
            with Wire(agent) as wire, suppress(OSError):
                wire.socket.sendall(data)
                wire.socket.shutdown(socket.SHUT_WR)
                while part := wire.socket.recv(4096):
                    answer += part
            assert answer[19:20] != b"\0"
            num_challenged += answer[:1] == b"\0"
        assert num_challenged > 10
        with Wire(agent).shake_hands() as wire:
            assert isinstance(wire.ask(messages.Describe(backend, -1)), messages.Described)


def load_from_a_listener_that_says(agent, answer, name=None):
    """Have an agent load a peer that is no agent, and that sends these bytes."""
    family = socket.AF_INET if name is None else socket.AF_UNIX
    with socket.create_server(name or ("127.0.0.1", 0), family=family) as listener:
        listener.settimeout(30)
        host, port = (name, None) if name else listener.getsockname()

        def serve():
            with listener.accept()[0] as sock, suppress(OSError):
                sock.sendall(answer)
                sock.shutdown(socket.SHUT_WR)
                while sock.recv(4096):
                    pass

        card = msgspec.structs.replace(card_of(agent), life=bytes(16), host=host, port=port)
        (server := threading.Thread(target=serve)).start()
        try:
            agent.load_remote_agent("peer", AgentDesc(msgspec.msgpack.encode(card)))
        finally:
            server.join()


def test_a_listener_that_cannot_prove_the_key_is_never_believed():
    with make_transfer_agent("tcp", "dialler") as agent:
        for answer in damaged(b"\0\2\0" + bytes(16) + bytes(33), 200):
            with pytest.raises(KVFerryError, match=r"peer|wrong key|connection broke"):
                load_from_a_listener_that_says(agent, answer)


@pytest.mark.parametrize("backend", ["local", "tcp"])
def test_peers_of_different_versions_refuse_each_other_by_name(backend, caplog):
    named = "the peer speaks protocol version 1 and this side speaks version 3"
    with make_transfer_agent(backend, "new") as agent:
        # Version 1 named its Unix socket otherwise, and only its AgentDesc says how.
        name = f"\0kvferry-old-{card_of(agent).life.hex()}" if backend == "local" else None
        with pytest.raises(KVFerryError, match=named):
            load_from_a_listener_that_says(agent, struct.pack("<BH16x", 1, 1), name)
        with Wire(agent) as wire:
            wire.socket.sendall(wire.greeting(version=1)[:-1])
            assert wire.read(19)[:3] == struct.pack("<BH", 1, 3)
        eventually(lambda: named in caplog.text)


def test_a_dial_that_ends_after_its_link_was_closed_leaves_no_socket(monkeypatch):
    honest, sockets = handshake._connect, []

    async def connect(*args):
        sockets.append(await honest(*args))
        links[0].close("no longer wanted")
        return sockets[0]

    monkeypatch.setattr(handshake, "_connect", connect)
    with make_transfer_agent("tcp", "a") as ours, make_transfer_agent("tcp", "b") as theirs:
        card, links = card_of(theirs), []
        place = Place(card.life, card.host, card.port)
        ours._home.loop.soon(lambda: links.append(ours._node.dial(place)))
        eventually(lambda: sockets and sockets[0].fileno() == -1)
        eventually(lambda: not theirs._node._links)


class Crowd:
    """Many agents in one process, each with a buffer of its own."""

    def __init__(self, backend, count, size):
        self.size = size
        self.owners = [Owner(backend, f"peer{n}", timeout_s=120) for n in range(count)]
        self.bases = [owner.allocate("host-pool", size)[1] for owner in self.owners]

    def describe(self):
        return [(each.desc(), base) for each, base in zip(self.owners, self.bases, strict=True)]

    def all_read(self, desc, far):
        statuses = []
        for owner in self.owners:
            owner.load("hub", desc)
        for owner, base in zip(self.owners, self.bases, strict=True):
            statuses.append(submit(owner, "hub", TransferOp.READ, base, far, self.size))
        assert [status.wait(120) for status in statuses] == [TransferState.SUCCESS] * len(statuses)
        return all(
            np.array_equal(owner.read(base, self.size), pattern(self.size, 7))
            for owner, base in zip(self.owners, self.bases, strict=True)
        )


def submit(owner, name, op, here, there, size):
    """Start a transfer of `size` bytes, in shuffled pieces of 4 KiB."""
    offsets = np.random.default_rng(0).permutation(size // 4096)[:, None] * 4096
    sides = (MemoryDescs("DRAM", offsets * [1, 0, 0] + [at, 4096, 0]) for at in (here, there))
    return owner.agent.submit_transfer_requests(TransferRequest(op, *sides, name))


@pytest.mark.parametrize("backend", [*BACKENDS[:2], BACKENDS[3]])
def test_threads_and_staging_do_not_grow_with_peers(backend):
    size, count = 4 * MIB, 2 * NUM_SLOTS
    before = set(threading.enumerate())
    with ExitStack() as stack:
        hub = stack.enter_context(closing(Owner(backend, "hub", timeout_s=120)))
        crowd = stack.enter_context(Remote(Crowd, backend, count, size))
        _, base = hub.allocate("host-pool", size)
        hub.fill(base, size, seed=7)
        assert crowd.all_read(hub.desc(), base)
        peers = dict(enumerate(crowd.describe()))
        for name, (desc, _) in peers.items():
            hub.load(name, desc)
        statuses = [
            submit(hub, name, TransferOp.WRITE, base, far, size) for name, (_, far) in peers.items()
        ]
        assert {status.wait(120) for status in statuses} == {TransferState.SUCCESS}

        started = set(threading.enumerate()) - before
        assert len(started) <= (3 if backend == "local" else 7)
        registered = sum(
            each.end - each.start for each in hub.agent._home.registry.geometry.extents
        )
        assert registered - size == ("nixl" in backend) * 2 * NUM_SLOTS * slot_bytes(HOST)
    assert not any(thread.is_alive() for thread in started)


def test_staging_takes_no_more_of_a_gpu_than_the_manual_says():
    assert 2 * NUM_SLOTS * slot_bytes(GPU) <= 1 << 30


@pytest.mark.parametrize("backend", ["local", "tcp"])
def test_closed_agents_leave_no_descriptor(backend):
    def meet():
        with closing(Owner(backend, "a")) as ours, closing(Owner(backend, "b")) as theirs:
            (_, here), (_, there) = (each.allocate("host-pool", MIB) for each in (ours, theirs))
            ours.load("b", theirs.desc())
            assert submit(ours, "b", TransferOp.READ, here, there, MIB).wait(60).name == "SUCCESS"
        return ours, theirs

    meet()
    before = psutil.Process().num_fds()
    _kept = meet()
    assert psutil.Process().num_fds() <= before
