"""However a hand-off goes wrong, both sides hear, get their pages back, and commit nothing."""

import gc
import signal
import socket
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.handoff import Cause, Payload, Prompt, Receipt, issue_ticket
from kvferry.handoff.messages import Abort, Commit, Grant
from kvferry.handoff.network import Network
from kvferry.handoff.ticket import Endpoint
from kvferry.transport import Address
from kvferry.transport.geometry import TransferError
from tests.handoff.faults import held_copy, tamper
from tests.handoff.ranks import Gate, prompt, ticket_for
from tests.handoff.test_layouts import hand_off, shard
from tests.remote import eventually
from tests.transport.owner import BACKENDS, needs_nixl


def test_generation_first_copies_each_chunk_as_it_is_published(rank):
    source, receiver = rank(), rank(tokens_per_page=24)
    ticket, offer = source.offer(100, written=0)
    intake = receiver.fetch(ticket, 100, start=10)
    for end in (5, 37, 70):
        source.publish(offer, end)
        eventually(lambda end=end: receiver.holds(intake, 10, end))
        assert not receiver.poll()
    payload = Payload(first_token=7, draft_tokens=(8, 9))
    source.publish(offer, 100, payload=payload)
    receipt = receiver.outcome(intake)
    assert (receipt.num_tokens, receipt.payload, receiver.holds(intake, 10)) == (90, payload, True)


def test_a_source_keeps_no_payload_of_a_hand_off_that_has_ended(rank):
    source, receiver = rank(), rank()
    data = bytes(1 << 20)
    num_references = sys.getrefcount(data)
    ticket, offer = source.offer(20, payload=Payload(data=data))
    assert receiver.outcome(receiver.fetch(ticket, 20)).payload.data == data
    assert isinstance(source.outcome(offer), Receipt)
    gc.collect()
    assert sys.getrefcount(data) == num_references


def test_a_late_claim_gets_a_large_payload_once_however_many_chunks_there_are(rank):
    source, receiver = rank(), rank()
    ticket, offer = source.offer(64, written=0)
    payload = Payload(data=bytes(4 << 20))
    for end in range(1, 65):
        source.publish(offer, end, payload=payload if end == 64 else None)
    assert receiver.outcome(receiver.fetch(ticket, 64)).payload == payload


def test_the_wait_for_prefill_is_not_counted_as_handoff_time(rank):
    source, receiver = rank(), rank()
    receiver.tx.meet(source.endpoint())
    ticket, offer = source.offer(100, written=0)
    intake = receiver.fetch(ticket, 100)
    time.sleep(0.3)
    published_at = time.monotonic()
    source.publish(offer, 100)
    seconds = max(receiver.outcome(intake).seconds, source.outcome(offer).seconds)
    assert 0 < seconds <= time.monotonic() - published_at


def test_a_claim_may_outrun_the_offer(rank):
    source, receiver = rank(), rank()
    receiver.tx.meet(source.endpoint())
    ticket = source.tx.issue(prompt(20))
    intake = receiver.fetch(ticket, 20)
    eventually(lambda: source.tx._source._offers)
    source.offer(20, ticket=ticket)
    assert isinstance(receiver.outcome(intake), Receipt)
    assert receiver.holds(intake)


def test_a_copy_waits_for_the_last_write_on_either_side(rank):
    source, receiver = rank(), rank()
    ticket, offer = source.offer(40, written=0)
    pages, written, cleared = source.sequences[offer][0], Gate(), Gate()
    source.tx.publish(offer, pages, 40, after=written)
    intake = receiver.fetch(ticket, 40, after=cleared)
    eventually(receiver.tx.links)
    assert not receiver.is_granted(intake)
    source.write(pages, 40)
    written.open()
    eventually(lambda: receiver.is_granted(intake))
    time.sleep(0.1)
    assert receiver.written_bytes() == 0
    cleared.open()
    assert isinstance(receiver.outcome(intake), Receipt)
    assert receiver.holds(intake)


@pytest.mark.gpu
def test_a_copy_is_ordered_after_both_sides_cuda_streams(rank):
    source, receiver = rank(device="cuda"), rank(device="cuda")
    receiver.tx.meet(source.endpoint())
    ticket, offer = source.offer(40, written=0)
    intake = receiver.expect(ticket, 40)
    source.write(source.sequences[offer][0], 40)
    tensor = source.pools[0].tensor()
    kv, written, cleared = tensor.clone(), torch.cuda.Event(), torch.cuda.Event()
    tensor.zero_()
    torch.cuda.synchronize()
    for cycles, work, event in [
        (2e8, lambda: tensor.copy_(kv), written),
        (6e8, lambda: receiver.pools[0].tensor().zero_(), cleared),
    ]:
        with torch.cuda.Stream():
            torch.cuda._sleep(int(cycles))
            work()
            event.record()
    source.tx.publish(offer, source.sequences[offer][0], 40, after=written)
    receiver.receive(intake, after=cleared)
    assert isinstance(receiver.outcome(intake), Receipt)
    torch.cuda.synchronize()
    assert receiver.holds(intake)


def test_a_queued_receiver_keeps_the_lease_and_an_absent_one_loses_it(rank):
    source, receiver = rank(lease_s=2), rank()
    receiver.tx.meet(source.endpoint())
    kept, _ = source.offer(20)
    intake = receiver.expect(kept, 20)
    lapsed, offer = source.offer(20, seed=1)
    assert source.outcome(offer).cause is Cause.LEASE_EXPIRED
    time.sleep(0.3)
    receiver.receive(intake)
    assert isinstance(receiver.outcome(intake), Receipt)
    assert receiver.outcome(receiver.fetch(lapsed, 20, seed=1)).cause is Cause.LEASE_EXPIRED


@pytest.mark.parametrize("skew_s", [3600, -3600])
def test_clocks_need_not_agree(rank, skew_s, monkeypatch):
    receiver = rank()
    monkeypatch.setattr(
        Network,
        "now",
        lambda self: time.monotonic() + skew_s * (self is not receiver.tx._network),
    )
    source = rank(lease_s=5)
    ticket, _ = source.offer(20)
    intake = receiver.expect(ticket, 20)
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + skew_s)
    time.sleep(0.2)
    receiver.receive(intake)
    assert receiver.outcome(intake).seconds < 60
    assert receiver.holds(intake)


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_pages_taken_back_in_mid_copy_are_never_committed_even_unchecked(
    rank, transport, monkeypatch
):
    source, receiver = (rank(checksum=False, transport=transport) for _ in "ab")
    ticket, offer = source.offer(40)
    late = []  # the news of the cancel is still on its way when the copy ends
    tamper(monkeypatch, lambda m: late.append(m) if isinstance(m, Abort) and not late else m)
    with held_copy(halfway=True) as hold:
        intake = receiver.fetch(ticket, 40)
        hold.wait()
        source.cancel(offer)
        source.write(source.sequences[offer][0], 40, seed=1)
    assert not receiver.poll()
    next(iter(source.tx._source._receivers)).send(late[0])
    assert receiver.outcome(intake).cause is Cause.CANCELLED


@pytest.mark.parametrize("transport", BACKENDS[:3])
def test_one_changed_bit_fails_the_hand_off_on_both_sides(rank, device, transport):
    options = {"transport": transport, "device": str(device)}
    source, receiver, gate = rank(**options), rank(tokens_per_page=24, **options), Gate()
    ticket, offer = source.offer(40)
    intake = receiver.fetch(ticket, 40, after=gate)
    eventually(lambda: receiver.is_granted(intake))
    word = source.tensors[3][1].view(torch.int32)[source.sequences[offer][0][0][2], 1, 7]
    word[5] ^= 1 << 30
    word.cpu()
    gate.open()
    assert receiver.outcome(intake).cause is Cause.CORRUPT
    assert source.outcome(offer).cause is Cause.CORRUPT


def test_a_receiver_that_checks_refuses_a_source_that_does_not(rank):
    source, receiver = rank(checksum=False), rank()
    assert "checksum" in receiver.outcome(receiver.fetch(source.offer(9)[0], 9)).detail


@pytest.mark.parametrize(
    "change",
    [
        lambda grant: replace(grant, pages=(grant.pages[0][:-8],)),
        lambda grant: replace(grant, pages=(grant.pages[0][:-8] + b"\xff" * 8,)),
        lambda grant: replace(grant, pages=()),
        lambda grant: replace(grant, end=grant.end + 1),
        lambda grant: Commit(grant.claim, None),
    ],
)
def test_a_short_or_wrong_grant_is_not_a_success(rank, change, monkeypatch):
    source, receiver = rank(checksum=False), rank(checksum=False)
    tamper(monkeypatch, lambda message: change(message) if isinstance(message, Grant) else message)
    assert receiver.outcome(receiver.fetch(source.offer(40)[0], 40)).cause is Cause.CORRUPT


def test_pages_outside_the_pool_fail_the_hand_off_and_not_the_process(rank):
    source, receiver = rank(), rank()
    _, offer = source.offer(20, written=0)
    with pytest.raises(ValueError, match="pages are missing for tokens 0 to 20"):
        source.tx.publish(offer, [[3]], 20)
    source.tx.publish(offer, [[3, 10**6]], 20)
    assert "outside registered memory" in source.outcome(offer).detail
    intake = receiver.expect(source.offer(20)[0], 20)
    receiver.tx.receive(intake, [[3, 10**6]])
    assert "outside registered memory" in receiver.outcome(intake).detail
    hand_off([source], [receiver], 20)


def test_a_ticket_serves_one_prompt_once(rank):
    source, receiver = rank(), rank()
    ticket, _ = source.offer(20)
    first, twin = receiver.expect(ticket, 20), receiver.expect(ticket, 20)
    assert "another receiver" in receiver.outcome(twin).detail
    receiver.receive(first)
    assert isinstance(receiver.outcome(first), Receipt)
    assert "used already" in receiver.outcome(receiver.fetch(ticket, 20)).detail

    tokens = prompt(20).tokens
    for other in (
        prompt(20, seed=1),
        prompt(19),
        Prompt(tokens, salt="s"),
        Prompt(tokens, adapter=1),
    ):
        ticket, offer = source.offer(20)
        assert "another prompt" in receiver.outcome(receiver.tx.expect(ticket, other)).detail
        assert source.outcome(offer).cause is Cause.CANCELLED


def test_a_ticket_that_we_did_not_sign_is_never_dialled(rank):
    receiver = rank()
    with socket.create_server(("127.0.0.1", 0)) as mock:
        endpoint = str(Endpoint(*mock.getsockname(), bytes(16)))
        forged = issue_ticket(b"a key of the client's", "model", prompt(9), [endpoint])
        for ticket in (forged, forged[:-8], "", "é", None, {"host": "127.0.0.1"}, "A" * 10**6):
            assert receiver.outcome(receiver.tx.expect(ticket, prompt(9))).cause is Cause.BAD_TICKET
            receiver.tx.decline(ticket)
        mock.settimeout(0.2)
        with pytest.raises(TimeoutError):
            mock.accept()


@pytest.mark.parametrize("who", ["source", "receiver", "bystander"])
@pytest.mark.parametrize("state", ["claimed", "waiting for prefill", "copying"])
def test_a_cancel_in_any_state_ends_it_on_every_rank(rank, who, state):
    sources, receivers = ([rank(**each) for each in shard(2, 2)] for _ in "ab")
    ticket = ticket_for(sources, 40)
    written = 40 if state == "copying" else 0
    offers = [source.offer(40, ticket=ticket, written=written)[1] for source in sources]
    intakes = [receiver.expect(ticket, 40) for receiver in receivers]
    with held_copy() as hold:
        if state != "claimed":
            receivers[1].receive(intakes[1])
            if state == "copying":
                hold.wait()
            receivers[0].receive(intakes[0])
        if state == "copying":
            eventually(lambda: receivers[0].holds(intakes[0]))

        for _ in range(2):
            if who == "bystander":
                rank().tx.decline(ticket)
            elif who == "source":
                sources[0].cancel(offers[0])
            else:
                receivers[0].cancel(intakes[0])
        assert receivers[1].outcome(intakes[1], released=False).cause is Cause.CANCELLED
        assert (intakes[1] in receivers[1].poll().released) == (state != "copying")
    for each, handoff in zip(sources + receivers, offers + intakes, strict=True):
        assert each.outcome(handoff).cause is Cause.CANCELLED


def test_one_source_rank_failing_in_its_second_chunk_fails_all(rank):
    class Broken:
        def query(self):
            raise RuntimeError("the device fell off the bus")

    sources, receiver = [rank(**each) for each in shard(2, 2)], rank(timeout_s=600)
    ticket = ticket_for(sources, 40)
    offers = [source.offer(40, ticket=ticket, written=16)[1] for source in sources]
    intake = receiver.fetch(ticket, 40)
    sources[0].publish(offers[0], 40)
    sources[1].publish(offers[1], 40, after=Broken())
    assert "fell off the bus" in receiver.outcome(intake).detail
    assert "fell off the bus" in sources[0].outcome(offers[0]).detail


def test_a_stalled_copy_quarantines_one_hand_off_and_gets_no_more_reads(rank):
    source, receiver = rank(), rank(timeout_s=1.5)
    with held_copy() as hold:
        stalled = receiver.fetch(source.offer(20)[0], 20)
        hold.wait()
        later = receiver.fetch(source.offer(20, seed=1)[0], 20, seed=1)
        assert receiver.outcome(later).cause is Cause.TIMEOUT
        assert "the source at" in receiver.outcome(stalled, released=False).detail
        assert stalled not in receiver.poll().released
        assert receiver.written_bytes() == 0
    receiver.outcome(stalled)
    receiver.reset()
    hand_off([source], [receiver], 20)


@pytest.mark.parametrize("transport", BACKENDS[:3])
def test_a_stopped_source_times_out_and_delays_no_other(rank, transport):
    stopped, healthy = rank(remote=True, transport=transport), rank(transport=transport)
    receiver = rank(transport=transport, timeout_s=2)
    for source in (stopped, healthy):
        hand_off([source], [receiver], 20)
    ticket, _ = stopped.offer(20)
    stopped.signal(signal.SIGSTOP)
    intake = receiver.fetch(ticket, 20)
    hand_off([healthy], [receiver], 20)
    assert receiver.outcome(intake).cause is Cause.TIMEOUT
    stopped.signal(signal.SIGCONT)
    hand_off([stopped], [receiver], 20)


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, "peer_lost"), (signal.SIGSTOP, "lease_expired")]
)
def test_a_source_outlives_its_receiver(rank, blow, cause):
    source, receiver = rank(lease_s=1.5), rank(remote=True)
    ticket, offer = source.offer(20)
    receiver.expect(ticket, 20)
    eventually(lambda: source.tx.links())
    receiver.signal(blow)
    assert source.outcome(offer).cause == cause


def test_a_source_that_restarts_on_its_port_is_served_at_once_and_old_tickets_are_not(rank):
    receiver, port, old, holdings = rank(), 0, None, []
    for life in range(4):
        source = rank(remote=True, address=Address(port=port), num_pages=10 + life)
        if life:
            assert "restarted" in receiver.outcome(receiver.fetch(old, 20)).detail
            receiver.reset()
        hand_off([source], [receiver], 20)
        port, (old, _) = Endpoint.parse(source.endpoint()).port, source.offer(20)
        intake = receiver.expect(old, 20)
        source.kill()
        assert receiver.outcome(intake).cause is Cause.PEER_LOST
        eventually(lambda: not receiver.tx.links())
        holdings.append(psutil.Process().num_fds())
    eventually(lambda: psutil.Process().num_fds() <= holdings[0])


def test_auto_says_why_it_passed_over_a_faster_transport(rank):
    source = rank(transport="tcp")
    link = rank().tx.meet(source.endpoint())
    assert link.transport == "tcp"
    assert link.reason.startswith("local cannot be used")
    assert "it was started with --transport tcp" in link.reason
    assert eventually(source.tx.links) == [link]
    with pytest.raises(KVFerryError, match="local cannot be used"):
        rank(transport="local").tx.meet(source.endpoint())
    assert rank().tx.meet(rank().endpoint()).transport == "local"


@needs_nixl
def test_between_hosts_auto_times_nixl_and_tcp(rank, monkeypatch):
    def fail(*_):
        raise OSError("no shared memory")

    monkeypatch.setattr("kvferry.transport.local.exporter.Board", fail)
    source, receiver = rank(), rank()
    link = receiver.tx.meet(source.endpoint())
    assert all(words in link.reason for words in ("no shared memory", "nixl copied", "tcp copied"))
    assert hand_off([source], [receiver], 20)[0].transport == link.transport


@pytest.mark.parametrize("host", ["::1", "127.0.0.1"])
def test_ipv6(rank, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    source = rank(address=Address("::1"), transport="tcp")
    assert Endpoint.parse(source.endpoint()).host == "::1"
    hand_off([source], [rank(address=Address(host), transport="tcp")], 20)


def test_numpy_integers_serve_as_well_as_plain_ones(rank):
    source, receiver = rank(rank=np.int64(0), lease_s=np.float32(30)), rank()
    ticket, _ = source.offer(40, written=np.int64(40))
    intake = receiver.fetch(ticket, 40, start=np.int32(16))
    assert (receiver.outcome(intake).num_tokens, receiver.holds(intake, 16)) == (24, True)


def test_a_closed_transceiver_fails_new_hand_offs_at_once(rank):
    source, receiver = rank(), rank()
    ticket, late_ticket = source.offer(20)[0], source.tx.issue(prompt(20))
    receiver.tx.close()
    assert "closed" in receiver.outcome(receiver.fetch(ticket, 20)).detail
    with pytest.raises(KVFerryError, match="closed"):
        receiver.tx.meet(source.endpoint())
    source.tx.close()
    assert "closed" in source.outcome(source.offer(20, ticket=late_ticket)[1]).detail


def test_leases_still_expire_after_on_progress_has_raised(rank, caplog):
    source = rank(lease_s=0.1)
    source.tx._tracker._on_progress = lambda: 1 / 0
    for _ in range(2):
        offer = source.offer(20)[1]
        eventually(lambda offer=offer: offer in source.poll().released)
    assert "on_progress raised" in caplog.text


def test_a_link_says_when_a_peers_own_tensors_must_go_through_a_socket(rank, monkeypatch):
    def forbidden(*args, **kwargs):
        raise TransferError("not permitted")

    monkeypatch.setattr("kvferry.transport.local.importer.copy_across", forbidden)
    pooled, plain, receiver = rank(), rank(storage="head-major"), rank()
    assert "socket" not in receiver.tx.meet(pooled.endpoint()).reason
    assert "socket, as not permitted" in receiver.tx.meet(plain.endpoint()).reason
    hand_off([plain], [receiver], 20)
