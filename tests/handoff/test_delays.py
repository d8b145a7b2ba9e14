"""One slow hand-off delays no other, and a failure names the side that caused it."""

import signal
import threading
import time
from contextlib import nullcontext

import pytest

from kvferry.handoff import Cause, trial
from kvferry.handoff.network import Network
from kvferry.handoff.ticket import Endpoint
from kvferry.memory.copier import Copier
from tests.handoff.faults import PATIENCE_S
from tests.handoff.ranks import SMALL_PROBE_BYTES, Gate, Rank, is_received, prompt
from tests.remote import Remote, eventually

pytestmark = pytest.mark.usefixtures("small_probe")


@pytest.mark.parametrize("side", ["source", "receiver"])
def test_slow_events_delay_no_other_hand_off(rank, side):
    source, receiver, gate = rank(), rank(timeout_s=600), Gate()
    events = [{"after": gate} if side == each else {} for each in ("source", "receiver")]
    # There are more of them than a transceiver has threads.
    slow = [receiver.fetch(source.offer(16, **events[0])[0], 16, **events[1]) for _ in range(10)]
    assert is_received(receiver, quick := receiver.fetch(source.offer(40, 1)[0], 40, 1))
    assert receiver.poll().released == [quick]
    gate.open()
    assert all(is_received(receiver, each) for each in slow)


def test_the_sums_of_a_long_host_prompt_delay_no_short_one(rank, monkeypatch):
    source, receiver, run_sums = rank(), rank(), Copier.run_sums
    sizes, resumed = [], threading.Event()

    def stall_in_the_second_part(copier, rows):
        sizes.append(rows.size_bytes)
        if len(sizes) == 2:
            resumed.wait(PATIENCE_S)
        return run_sums(copier, rows)

    monkeypatch.setattr("kvferry.handoff.network._HOST_CHECKSUM_BYTES", 1 << 16)
    monkeypatch.setattr(Copier, "run_sums", stall_in_the_second_part)
    try:
        long = receiver.fetch(source.offer(640)[0], 640)
        eventually(lambda: len(sizes) == 2)
        assert is_received(receiver, receiver.fetch(source.offer(16, 1)[0], 16, 1))
        assert not receiver.is_granted(long)
    finally:
        resumed.set()
    assert is_received(receiver, long)
    assert max(sizes) <= 1 << 16


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_the_copy_of_a_long_host_prompt_takes_turns_with_a_short_one(rank, transport, monkeypatch):
    source, receiver = (rank(transport=transport, head_dim=512) for _ in "ab")
    monkeypatch.setattr("kvferry.handoff.receiver._MAX_SLICE_BYTES", 1)  # the least is then used
    long, short = (receiver.expect(source.offer(size)[0], size) for size in (640, 16))
    eventually(lambda: receiver.tx.links() and all(map(receiver.is_granted, (long, short))))
    copy, sizes, both_wait = Network.copy, [], threading.Event()

    def note(network, connection, theirs, plan, ended):
        sizes.append(sum(len(each.tokens) * each.route.token_bytes for each in plan))
        return copy(network, connection, theirs, plan, ended)

    monkeypatch.setattr(Network, "copy", note)
    receiver.tx._network.node.home.loop.soon(both_wait.wait, PATIENCE_S)
    for intake in (long, short):
        receiver.receive(intake)
    both_wait.set()
    assert all(is_received(receiver, each) for each in (long, short))
    assert len(sizes) > 4
    assert sizes[1] == receiver.outcome(short).size_bytes


STALLS = {
    "no offer": (Cause.LEASE_EXPIRED, "the source never offered the ticket"),
    "no publish": (Cause.TIMEOUT, "the source's prefill made no progress"),
    "source's event": (Cause.TIMEOUT, "the source's `after` event never ended"),
    "receiver's event": (Cause.TIMEOUT, "the receiver's own `after` event has not ended"),
    "no claim": (Cause.LEASE_EXPIRED, "no receiver claimed the ticket"),
    "one claim of two": (Cause.LEASE_EXPIRED, "not every receiver claimed the ticket"),
}


def test_a_hand_off_that_stalls_names_the_side_that_is_late(rank, monkeypatch):
    monkeypatch.setattr("kvferry.handoff.source.PREFILL_TIMEOUT_LEASES", 1)
    source, receiver, half = rank(lease_s=1.5), rank(timeout_s=1.5), rank(rank=0, num_ranks=2)
    for each in (receiver, half):
        each.meet(source.endpoint())
    ends = {}
    for stall in STALLS:
        ticket, ends[stall] = source.tx.issue(prompt(16)), []
        if stall != "no offer":
            event = {"after": Gate()} if stall == "source's event" else {}
            written = 0 if stall == "no publish" else 16
            ends[stall].append((source, source.offer(16, 0, ticket, written, **event)[1]))
        if stall != "no claim":
            claimer = half if stall == "one claim of two" else receiver
            event = {"after": Gate()} if stall == "receiver's event" else {}
            ends[stall].append((claimer, claimer.fetch(ticket, 16, **event)))
    for stall, (cause, words) in STALLS.items():
        for failure in (side.outcome(handoff) for side, handoff in ends[stall]):
            assert (failure.cause, words in failure.detail) == (cause, True), failure


@pytest.mark.parametrize("side", ["source", "receiver"])
@pytest.mark.parametrize("blow", ["closes", "hangs up", "falls silent"])
def test_a_peer_that_goes_away_is_named(rank, side, blow):
    gone, survivor = rank(), rank(lease_s=1, timeout_s=1)
    source, receiver = (gone, survivor) if side == "source" else (survivor, gone)
    receiver.meet(source.endpoint())
    ticket, offer = source.offer(16)
    intake = receiver.expect(ticket, 16)
    eventually(lambda: receiver.is_granted(intake))
    words = f"the {side} at {Endpoint.parse(gone.endpoint()).place}"
    if blow == "closes":
        gone.tx.close()
        words = f"the {side} is shutting down"
    elif blow == "hangs up":
        gone.hang_up()
    with gone.tx._tracker if blow == "falls silent" else nullcontext():
        assert words in survivor.outcome(intake if side == "source" else offer).detail


class Impatient(Rank):
    def __init__(self):
        trial.PROBE_BYTES = SMALL_PROBE_BYTES
        super().__init__(transport="tcp", lease_s=2, timeout_s=2)


@pytest.fixture(scope="module")
def impatient():
    with Remote(Impatient) as remote:
        yield remote


def test_a_process_that_was_itself_stopped_blames_no_peer(rank, impatient):
    """Its own deadlines pass while it is stopped, and those of its patient peer do not."""
    patient = rank(transport="tcp", timeout_s=600)
    sides = (impatient, patient), (patient, impatient)
    for source, receiver in sides:
        receiver.meet(source.endpoint())
    intakes = [receiver.expect(source.offer(16)[0], 16) for source, receiver in sides]
    unclaimed = impatient.offer(16)[0]
    # The peer is silent from before the stop until after it, so no message comes to the rescue.
    with patient.tx._tracker:
        time.sleep(0.6)
        impatient.signal(signal.SIGSTOP)
        time.sleep(2)
        impatient.signal(signal.SIGCONT)
        time.sleep(0.1)
    assert is_received(patient, patient.fetch(unclaimed, 16))
    for (_, receiver), intake in zip(sides, intakes, strict=True):
        receiver.receive(intake)
        assert is_received(receiver, intake)


def test_a_receiver_that_was_stopped_while_it_waited_for_bytes_blames_no_source(rank, impatient):
    source, resumed = rank(transport="tcp"), threading.Event()
    impatient.meet(source.endpoint())
    intake = impatient.expect(source.offer(16)[0], 16)
    eventually(lambda: impatient.is_granted(intake))
    source.tx._network.node.home.loop.soon(resumed.wait, PATIENCE_S)
    impatient.receive(intake)
    time.sleep(0.2)
    impatient.signal(signal.SIGSTOP)
    resumed.set()
    time.sleep(2.1)
    impatient.signal(signal.SIGCONT)
    assert is_received(impatient, intake)
