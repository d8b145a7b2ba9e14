"""An agent refuses by name whatever a broken peer sends, and goes on serving."""

import os
import socket
import stat
import struct
from contextlib import ExitStack, closing, suppress

import msgspec
import numpy as np
import psutil
import pytest

from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from kvferry.memory.spans import Pieces
from kvferry.transport import (
    Address,
    AgentDesc,
    MemoryDescs,
    TransferOp,
    TransferRequest,
    TransferState,
    handshake,
    load_key,
    make_transfer_agent,
    messages,
)
from kvferry.transport.loop import MAX_SOCKET_WORKERS
from kvferry.transport.messages import Borrow, Describe, Ok, Refused, Return, Stream
from kvferry.transport.nixl.staging import NUM_SLOTS
from tests.fuzz import damaged
from tests.remote import Remote, eventually
from tests.transport.owner import BACKENDS, MIB, Owner, needs_nixl, pattern
from tests.transport.wire import LINK, STREAM, Wire, framed

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


class Victim(Owner):
    def __init__(self, backend, **options):
        super().__init__(backend, "victim", **options)
        self.backend = backend
        _, self.base = self.allocate("host-pool", 2 * MIB)

    def dial(self, purpose=LINK):
        return Wire(self.agent).shake_hands(purpose)

    def still_serves(self):
        self.fill(self.base, MIB, seed=5)
        with closing(Owner(self.backend, "honest")) as honest:
            _, base = honest.allocate("host-pool", MIB)
            honest.load("victim", self.desc())
            local, remote = (MemoryDescs.on(HOST, [(at, MIB)]) for at in (base, self.base))
            request = TransferRequest(TransferOp.READ, local, remote, "victim")
            state = honest.agent.submit_transfer_requests(request).wait(60)
            return state is TransferState.SUCCESS and np.array_equal(
                honest.read(base, MIB), pattern(MIB, 5)
            )


@pytest.fixture(scope="module", params=BACKENDS[:3])
def victim(request):
    with closing(Victim(request.param)) as victim:
        yield victim
        assert victim.still_serves()


def span(address, length):
    return messages.encode_span(Pieces(np.array([address]), np.array([length])))


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (struct.pack("<IiH", 2**32 - 1, 0, 0), "oversized frame"),
        (struct.pack("<IiH", 30 * MIB, 0, 0) + b"short", "truncated frame"),
        (framed(b"\xdd\xff\xff\xff\xff"), "malformed frame"),
    ],
)
@pytest.mark.parametrize("purpose", [LINK, STREAM])
def test_a_bad_frame_is_refused_by_name(victim, purpose, data, named):
    with victim.dial(purpose) as wire:
        wire.socket.sendall(data)
        wire.socket.shutdown(socket.SHUT_WR)
        assert named in wire.receive().reason


def test_the_owner_checks_addresses_itself(victim):
    is_nixl = victim.backend == "nixl"
    with victim.dial(LINK if is_nixl else STREAM) as wire:
        for address, length in [(victim.base + 2 * MIB - 1, 2), (0, 1), (2**63 - 1, 8), (-8, 16)]:
            outside = span(address, length)
            for write in (False, True):
                if is_nixl and write:
                    assert isinstance(wire.ask(Borrow(0, HOST, None)), Ok)
                staged = Return(0, outside) if write else Borrow(0, HOST, outside)
                refusal = wire.ask(staged if is_nixl else Stream(write, HOST, outside, MIB))
                assert "outside registered memory" in refusal.reason


@needs_nixl
def test_an_interrupted_writer_keeps_its_staging_slots_only_until_it_hangs_up():
    with closing(Victim("nixl")) as victim:
        lent = []
        for _ in range(3):
            with victim.dial() as wire:
                lent.append({wire.ask(Borrow(n, HOST, None)).address for n in range(NUM_SLOTS)})
        assert len(lent[0]) == NUM_SLOTS
        assert lent[0] == lent[1] == lent[2]


@pytest.mark.parametrize("backend", ["local", "tcp"])
def test_more_stalled_streams_than_workers_hold_up_no_other_peer(backend):
    with closing(Victim(backend, timeout_s=600)) as victim, ExitStack() as stack:
        for _ in range(2 * MAX_SOCKET_WORKERS):
            wire = stack.enter_context(victim.dial(STREAM))
            assert isinstance(wire.ask(Stream(True, HOST, span(victim.base + MIB, MIB), MIB)), Ok)
            wire.socket.sendall(b"the rest never comes")
        with victim.dial(STREAM) as wire:
            victim.fill(victim.base, MIB, seed=5)
            assert isinstance(wire.ask(Stream(False, HOST, span(victim.base, MIB), MIB)), Ok)
            assert wire.read(MIB) == pattern(MIB, 5).tobytes()


def test_damaged_replies_never_harm_the_asker(victim, monkeypatch):
    with closing(Owner(victim.backend, "asker")) as asker:
        asker.allocate("host-pool", MIB)
        service = victim.agent._backend
        honest = service._described
        for body in damaged(msgspec.msgpack.encode(honest), 150):
            try:
                reply = msgspec.msgpack.decode(body, type=messages.OnLink)
            except (ValueError, RecursionError, msgspec.MsgspecError):
                continue
            if isinstance(reply, messages.Described) and reply.geometry is not None:
                monkeypatch.setattr(service, "_described", reply)
                with suppress(KVFerryError):  # any other error fails the test
                    asker.load("victim", victim.desc())
        monkeypatch.undo()
        asker.load("victim", victim.desc())
        assert asker.agent.is_connected("victim")


def test_an_agent_closes_twice_and_leaves_the_environment_alone(victim):
    before = dict(os.environ)
    with make_transfer_agent(victim.backend, "brief") as agent:
        agent.close()
    assert os.environ == before


def test_an_unknown_protocol_version_is_refused_by_name(victim, monkeypatch, caplog):
    blob = msgspec.msgpack.encode({"version": 99, "shape": "unheard of"})
    with pytest.raises(ValueError, match=r"not of version 1.* 99"):
        victim.agent.load_remote_agent("future", AgentDesc(blob))

    class Newer:
        size, unpack = handshake._PREFIX.size, handshake._PREFIX.unpack

        def pack(magic, _):
            return magic + struct.pack("<H", 99)

    monkeypatch.setattr(handshake, "_PREFIX", Newer)
    with pytest.raises(KVFerryError, match="speaks protocol version"):
        victim.load("itself", victim.desc())
    eventually(lambda: "speaks protocol version 99 and this side speaks version 3" in caplog.text)


def test_damaged_requests_never_harm_the_agent(victim):
    rows = messages.WireRows(*(np.array([n]).tobytes() for n in (victim.base, 64, 4)), 256, 256)
    requests = [
        Describe(victim.backend, 0),
        messages.Export(victim.base, (1,)),
        Borrow(0, HOST, rows),
        Return(0, rows),
    ]
    requests += [Stream(False, HOST, wire, MIB) for wire in (span(victim.base, 64), rows)]
    refusals = 0
    for request in requests:
        for body in damaged(msgspec.msgpack.encode(request), 60):
            purpose = STREAM if isinstance(request, Stream) else LINK
            with victim.dial(purpose) as wire, suppress(ConnectionError):
                refusals += isinstance(wire.ask(body), Refused)
    assert refusals > 100


def test_damaged_descriptions_are_refused(victim):
    other = "tcp" if victim.backend != "tcp" else "local"
    with make_transfer_agent(other, "other") as agent:
        for blob in damaged(victim.agent.get_local_agent_desc().backend_agent_desc):
            with pytest.raises(ValueError, match=r"cannot load|not from a kvferry|version"):
                agent.load_remote_agent("victim", AgentDesc(blob))


def test_listeners_default_to_loopback(victim):
    listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert victim.backend == "local" or listening
    assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}


class OtherUser(Owner):
    def __init__(self, key):
        super().__init__("local", "other", key=key)
        os.seteuid(65534)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_the_local_agent_refuses_another_user_who_has_the_key():
    with closing(Owner("local", "ours")) as ours, Remote(OtherUser, load_key()) as other:
        with pytest.raises(RuntimeError, match="another user"):
            other.load("ours", ours.desc())
        with pytest.MonkeyPatch.context() as patch:  # the listener refuses by itself, too
            patch.setattr(handshake, "_is_other_user", lambda sock: bool(sock.getsockname()))
            with pytest.raises(KVFerryError, match="another user"):
                ours.load("ours", ours.desc())


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        with pytest.raises(KVFerryError, match=f"port {port}"):
            make_transfer_agent("tcp", "late", address=Address(data_port=port))


def test_the_users_key_is_private_and_a_key_file_may_be_saved_any_way(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    key, file = load_key(), tmp_path / "kvferry" / "key"
    assert (load_key(), stat.S_IMODE(file.stat().st_mode)) == (key, 0o600)
    (copy := tmp_path / "copy").write_bytes(b"\xef\xbb\xbf " + key + b"\r\n\r\n")
    assert load_key(copy) == key
    copy.write_text("short")
    with pytest.raises(KVFerryError, match="16 to 4096 bytes"):
        load_key(copy)
    with pytest.raises(KVFerryError, match="No such file"):
        load_key(tmp_path / "absent")
    file.chmod(0o644)
    with pytest.raises(KVFerryError, match="chmod 600"):
        load_key()
