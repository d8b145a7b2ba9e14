"""What ranks cost each other in sockets and threads, and how those without a link agree."""

import os
import random
import socket
import struct
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kvferry.errors import KVFerryError
from kvferry.handoff import Cause, Payload, Receipt, issue_ticket
from kvferry.handoff.datagrams import Datagrams
from kvferry.handoff.ticket import Endpoint
from kvferry.transport import Address, load_key
from kvferry.transport.factory import BACKENDS
from kvferry.transport.geometry import TransferError
from tests.handoff.ranks import is_received, prompt, ticket_for
from tests.handoff.test_layouts import hand_off, shard
from tests.remote import eventually

pytestmark = pytest.mark.usefixtures("small_probe")

WITHOUT_NIXL = {name: backend for name, backend in BACKENDS.items() if name != "nixl"}


def accepted_by(*ranks):
    """For each rank, the connections that it has accepted, found among this process's files."""
    names = Counter()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as sock:
                    sock.getpeername()  # raises for a listener
                    names[sock.getsockname()] += 1
    endpoints = (Endpoint.parse(each.endpoint()) for each in ranks)
    return [
        names[each.host, each.port] + names[f"\0kvferry-{each.life.hex()}".encode()]
        for each in endpoints
    ]


@pytest.mark.parametrize(
    ("theirs", "ours", "links"), [(4, 4, [1] * 4), (4, 1, [1] * 4), (2, 4, [2, 2])]
)
def test_only_ranks_that_share_planes_keep_a_link(rank, theirs, ours, links, monkeypatch):
    sources, receivers = ([rank(**each) for each in shard(4, size)] for size in (theirs, ours))
    hand_off(sources, receivers, 20)
    eventually(lambda: accepted_by(*sources, *receivers) == links + [0] * ours)
    assert [len(each.tx.links()) for each in sources] == links

    monkeypatch.delattr("kvferry.transport.handshake.dial")  # later hand-offs need no other
    hand_off(sources, receivers, 20)


def test_two_ranks_that_hand_off_to_each_other_share_one_link(rank):
    one, other = rank(), rank()
    for _ in range(2):
        hand_off([one], [other], 20)
        hand_off([other], [one], 20)
    assert accepted_by(one, other) == [1, 0]
    assert [len(each.tx.links()) for each in (one, other)] == [2, 2]


def test_two_ranks_that_dial_each_other_at_once_end_up_with_one_link(rank):
    ranks = rank(), rank()
    tickets = [each.offer(20)[0] for each in ranks]
    intakes = [each.fetch(ticket, 20) for each, ticket in zip(ranks, tickets[::-1], strict=True)]
    assert all(map(is_received, ranks, intakes))
    eventually(lambda: sum(accepted_by(*ranks)) == 1)
    for each in ranks:
        each.reset()
    for source, receiver in (ranks, ranks[::-1]):
        hand_off([source], [receiver], 20)
    assert sum(accepted_by(*ranks)) == 1


@pytest.mark.parametrize(("transport", "most"), [("local", 3), ("tcp", 7)])
def test_threads_do_not_grow_with_peers(rank, transport, most):
    before = set(threading.enumerate())
    hub = rank(transport=transport, num_pages=16)
    peers = [rank(transport=transport, num_pages=2) for _ in range(8)]
    outgoing = [peer.fetch(hub.offer(16)[0], 16) for peer in peers]
    incoming = [hub.fetch(peer.offer(16)[0], 16) for peer in peers]
    assert all(map(is_received, peers + [hub] * 8, outgoing + incoming))
    for peer in peers:
        peer.tx.close()
    assert 0 < len(set(threading.enumerate()) - before) <= most


@pytest.fixture(params=["unix", "udp", "lossy"])
def datagrams(request, monkeypatch):
    """Between hosts no rank finds another's Unix socket, and the network may lose a datagram."""
    send, rng, seen = Datagrams.send, random.Random(0), set()

    def send_some(self, to, standing):
        if (to, standing) in seen and rng.random() < 0.7:  # the first of each is always lost
            send(self, to, standing)
        seen.add((to, standing))

    if request.param == "udp":
        monkeypatch.setattr(
            "kvferry.handoff.datagrams._unix_name", lambda _: f"\0kvferry-{os.urandom(16).hex()}"
        )
    elif request.param == "lossy":
        monkeypatch.setattr(Datagrams, "send", send_some)
        monkeypatch.setattr("kvferry.handoff.source._REPEAT_S", 0.1)


def test_the_payloads_that_source_ranks_keep_for_each_other_are_bounded(rank, monkeypatch):
    monkeypatch.setattr("kvferry.handoff.source._MAX_ENDED_BYTES", 2500)
    sources, receivers = ([rank(**each) for each in shard(2, 2)] for _ in "ab")
    for _ in range(4):
        ticket, payload = ticket_for(sources, 20), Payload(data=bytes(1000))
        offers = [each.offer(20, ticket=ticket, payload=payload)[1] for each in sources]
        intakes = [each.fetch(ticket, 20) for each in receivers]
        for each, handoff in zip(sources + receivers, offers + intakes, strict=True):
            assert isinstance(each.outcome(handoff), Receipt)
    assert [len(each.tx._source._ended) for each in sources] == [2, 2]


@pytest.mark.usefixtures("datagrams")
def test_ranks_that_have_no_link_succeed_and_fail_together(rank):
    sources, receivers = ([rank(**each) for each in shard(2, 2)] for _ in "ab")
    hand_off(sources, receivers, 20)
    for ending in ("success", "source", "receiver"):
        ticket = ticket_for(sources, 20)
        offers = [
            sources[0].offer(20, ticket=ticket)[1],
            sources[1].offer(20, ticket=ticket, payload=Payload(7))[1],
        ]
        intakes = [receivers[0].fetch(ticket, 20), receivers[1].expect(ticket, 20)]
        eventually(lambda intakes=intakes: receivers[0].holds(intakes[0]))
        assert intakes[0] not in receivers[0].poll().received, "it waits for the other rank"
        if ending == "success":
            receivers[1].receive(intakes[1])
            assert receivers[0].outcome(intakes[0]).payload == Payload(7)
        elif ending == "source":
            sources[1].cancel(offers[1])
        else:
            receivers[1].cancel(intakes[1])
        for each, handoff in zip(sources + receivers, offers + intakes, strict=True):
            outcome = each.outcome(handoff)
            if ending == "success":
                assert isinstance(outcome, Receipt)
            else:
                assert outcome.detail == f"the {ending} cancelled"
            each.reset()


@pytest.mark.usefixtures("datagrams")
def test_a_replica_that_nobody_reads_is_released_with_the_others(rank):
    sources = [rank(**each) for each in shard(1, 2)]
    hand_off(sources, [rank(heads=range(1))], 20)
    assert [[r.size_bytes > 0 for r in s.poll().sent.values()] for s in sources] == [[1], [0]]


def test_ranks_whose_datagrams_never_arrive_commit_nothing_and_say_so(rank, monkeypatch):
    sources, receivers = ([rank(**each) for each in shard(2, 2, lease_s=1.5)] for _ in "ab")
    hand_off(sources, receivers, 20)
    monkeypatch.setattr(Datagrams, "send", lambda *_: None)
    ticket = ticket_for(sources, 20)
    offers = [each.offer(20, ticket=ticket)[1] for each in sources]
    intakes = [each.fetch(ticket, 20) for each in receivers]
    for each, handoff in zip(sources + receivers, offers + intakes, strict=True):
        failure = each.outcome(handoff)
        assert (failure.cause, "datagram" in failure.detail) == (Cause.LEASE_EXPIRED, True), failure


def test_auto_passes_over_local_when_that_would_go_through_a_socket(rank, monkeypatch):
    def forbidden(*args, **kwargs):
        raise TransferError("not permitted")

    monkeypatch.setattr("kvferry.transport.local.importer.copy_across", forbidden)
    monkeypatch.setattr("kvferry.handoff.network.BACKENDS", WITHOUT_NIXL)
    source, receiver = rank(storage="head-major"), rank()
    link = receiver.meet(source.endpoint())
    assert link.transport == "tcp"
    assert "local goes through a socket, as not permitted" in link.reason
    assert hand_off([source], [receiver], 20)[0].transport == "tcp"
    assert receiver.meet(rank().endpoint()).transport == "local"


@pytest.mark.parametrize("transport", ["local", "nixl", "tcp"])
def test_a_transport_that_is_asked_for_by_name_starts_or_start_up_fails(
    rank, transport, monkeypatch
):
    def broken(home):
        raise KVFerryError(f"{transport} is out of order")

    threads = set(threading.enumerate())
    monkeypatch.setattr("kvferry.handoff.network.BACKENDS", WITHOUT_NIXL | {transport: broken})
    with pytest.raises(KVFerryError, match=f"{transport} is out of order"):
        rank(transport=transport, storage="head-major")
    assert threads >= set(threading.enumerate())
    link = rank().meet(rank().endpoint())
    assert link.transport == ("tcp" if transport == "local" else "local")
    assert ("local is out of order" in link.reason) == (transport == "local")


@pytest.mark.parametrize("field", ["port", "data_port"])
def test_a_port_that_is_taken_fails_start_up_by_its_number(rank, field):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(KVFerryError, match=f"cannot listen on 127.0.0.1 port {port}"):
            rank(address=Address(**{field: port}), storage="head-major")


def test_a_listener_of_version_1_is_refused_with_both_versions_named(pair):
    def refuse(listener):
        with listener.accept()[0] as sock:
            prefix = sock.recv(6, socket.MSG_WAITALL)
            sock.sendall(struct.pack("<BH16s", 1, 1, bytes(16)))
            return prefix  # like version 1, it hangs up with the rest of the greeting unread

    receiver, words = pair[1], "peer speaks protocol version 1 and this side speaks version 3"
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(30)
        endpoint = str(Endpoint(*listener.getsockname(), os.urandom(16)))
        prefixes = [thread.submit(refuse, listener) for _ in "ab"]
        with pytest.raises(KVFerryError, match=words):
            receiver.meet(endpoint)
        ticket = issue_ticket(load_key(), "model", prompt(9), [endpoint])
        assert words in receiver.outcome(receiver.fetch(ticket, 9)).detail
        assert [each.result() for each in prefixes] == [b"KVFY\3\0"] * 2


def test_a_dialler_of_version_1_is_told_our_version_and_we_log_both(pair, caplog):
    source, receiver = pair
    endpoint = Endpoint.parse(source.endpoint())
    with socket.create_connection((endpoint.host, endpoint.port), 30) as sock:
        sock.sendall(b"KVFY\1\0" + endpoint.life + bytes(16))
        assert sock.recv(19, socket.MSG_WAITALL)[:3] == b"\1\3\0"  # the verdict, and our version
    eventually(lambda: "protocol version 1 and this side speaks version 3" in caplog.text)
    hand_off([source], [receiver], 20)
