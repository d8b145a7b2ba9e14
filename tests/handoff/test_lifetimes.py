"""Memory that moves, callbacks that call back, threads that race, forks, and the end of it all."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from kvferry.errors import KVFerryError
from kvferry.handoff import Cause, Failure, Receipt, Transceiver, trial
from kvferry.memory import KVMemory
from kvferry.transport import handshake
from tests.handoff.ranks import SMALL_PROBE_BYTES, Gate, Rank, prompt
from tests.handoff.test_layouts import hand_off
from tests.memory.misuse import run_script
from tests.remote import Remote, eventually

pytestmark = pytest.mark.usefixtures("small_probe")

LOSSES = {
    "resized": lambda rank: rank.tensors[0][0].untyped_storage().resize_(1 << 27),
    "freed": lambda rank: rank.tensors[0][0].untyped_storage().resize_(0),
    "shared": lambda rank: rank.tensors[0][0].share_memory_(),
    "replaced": lambda rank: rank.tensors[0][0].set_(rank.tensors[0][0].clone().zero_()),
    "closed": lambda rank: rank.pools[0].close(),
    "shrunk": lambda rank: rank.pools[0].resize(0),
}


class Loser:
    """It has a process of its own, so that a crash fails only these tests."""

    def __init__(self):
        trial.PROBE_BYTES = SMALL_PROBE_BYTES

    def lose_memory(self, loss, side, moment, transport):
        """Hand off with one side's memory taken away, and return how that ended on both sides."""
        options = {"transport": transport, "checksum": False, "layers": range(1), "head_dim": 512}
        kind = "pool" if loss in ("closed", "shrunk") else "head-major"
        # The system unmaps a tensor of this size as soon as it is freed.
        loser, other = Rank(storage=kind, num_pages=260, **options), Rank(num_pages=3, **options)
        source, receiver = (loser, other) if side == "source" else (other, loser)
        receiver.meet(source.endpoint())
        (ticket, offer), gate = source.offer(40, written=0), Gate()
        intake, pages = receiver.expect(ticket, 40), source.sequences[offer][0]
        source.write(pages, 40)
        if moment == "before":
            LOSSES[loss](loser)
        source.tx.publish(offer, pages, 40)
        receiver.receive(intake, after=gate)
        if moment == "granted":
            eventually(lambda: receiver.is_granted(intake))
            LOSSES[loss](loser)
        gate.open()
        outcomes = receiver.outcome(intake), source.outcome(offer)
        for each in (source, receiver):
            each.close()
        return outcomes


@pytest.fixture(scope="module")
def loser():
    with Remote(Loser) as remote:
        yield remote


MOMENTS = [
    ("source", "before", "local"),
    ("source", "granted", "local"),
    ("source", "granted", "tcp"),
    ("receiver", "granted", "local"),
]


# A source keeps the storage that a tensor has left, so what it has granted from there is right.
@pytest.mark.parametrize(
    ("loss", "side", "moment", "transport"),
    [
        (loss, *when)
        for loss in LOSSES
        for when in MOMENTS
        if (loss, *when[:2]) != ("replaced", "source", "granted")
    ],
)
def test_memory_that_has_gone_fails_the_hand_off_even_unchecked(
    loser, loss, side, moment, transport
):
    for outcome in loser.lose_memory(loss, side, moment, transport):
        assert isinstance(outcome, Failure)
        assert (outcome.cause, side in outcome.detail) == (Cause.COPY_FAILED, True), outcome


def test_memory_that_has_gone_is_refused_by_a_new_transceiver(rank):
    pooled, plain = rank(), rank(storage="head-major")
    LOSSES["closed"](pooled)
    LOSSES["shared"](plain)
    with pytest.raises(KVFerryError, match="pool is closed"):
        Transceiver(pooled.memory, "model")
    with pytest.raises(KVFerryError, match="has moved"):
        Transceiver(plain.memory, "model")


def test_a_transceiver_keeps_the_tensors_that_its_engine_dropped(rank):
    receiver, tensors = rank(layers=range(1)), [torch.full((2, 4, 2, 16, 8), 3.0)]
    with Transceiver(KVMemory.from_tensors(tensors), "model") as source:
        tensors.clear()
        gc.collect()
        tensors += [torch.zeros(2, 4, 2, 16, 8) for _ in range(8)]
        source.publish(source.offer(ticket := source.issue(prompt(16))), [[3]], 16)
        assert isinstance(receiver.outcome(intake := receiver.fetch(ticket, 16)), Receipt)
    assert (receiver.tensors[0][1][receiver.sequences[intake][0][0]] == 3).all()


def test_an_engine_may_live_inside_on_progress(rank):
    source, receiver, count, done = rank(), rank(), 5, threading.Event()
    received, lock = [], threading.RLock()

    def fetch_the_next():
        with lock:
            progress = receiver.tx.poll()
            received.extend(receiver.holds(each) for each in progress.received)
            if len(received) == count:
                done.set()
            elif progress.received or not receiver.sequences:
                receiver.tx.links()
                receiver.tx.decline(receiver.tx.issue(prompt(1)))
                receiver.cancel(receiver.offer(1)[1])
                receiver.fetch(source.offer(20, len(received))[0], 20, len(received))

    receiver.on_progress = fetch_the_next
    fetch_the_next()
    assert done.wait(60)
    assert received == [True] * count


def test_meet_from_on_progress_raises_where_it_would_wait_for_itself(rank):
    source, other, errors = rank(lease_s=0.05), rank(), []

    def meet():
        with pytest.raises(KVFerryError, match="cannot be called from on_progress") as caught:
            source.meet(other.endpoint())
        errors.append(caught.value)

    source.on_progress = meet
    source.offer(16)
    eventually(lambda: errors)
    source.reset()
    hand_off([other], [source], 16)


@pytest.mark.parametrize("thread", ["the transceiver's", "the engine's"])
def test_close_from_on_progress_ends_everything(rank, thread):
    threads = set(threading.enumerate())
    source, receiver = rank(), rank()
    (ticket, offer), waiting = source.offer(16), source.offer(16, seed=1)[0]
    intakes = receiver.expect(ticket, 16), receiver.fetch(waiting, 16, 1, after=Gate())
    eventually(lambda: all(map(receiver.is_granted, intakes)))
    receiver.on_progress = receiver.tx.close
    if thread == "the engine's":
        receiver.cancel(intakes[0])
    else:
        source.cancel(offer)
    assert receiver.news.wait(60)
    assert "shutting down" in receiver.outcome(intakes[1]).detail
    source.tx.close()
    eventually(lambda: threads >= set(threading.enumerate()))


def test_leases_still_expire_after_on_progress_has_asked_to_exit(rank, caplog):
    source = rank(lease_s=0.05)
    source.on_progress = sys.exit
    for _ in range(2):
        source.news.clear()
        offer = source.offer(16)[1]
        assert source.news.wait(10)
        assert source.outcome(offer).cause is Cause.LEASE_EXPIRED
    assert "on_progress raised" in caplog.text


@pytest.mark.parametrize("method", ["decline", "expect"])
def test_a_source_hears_from_a_receiver_that_closes_before_they_have_met(rank, method, monkeypatch):
    async def dial_slowly(*arguments, dial=handshake.dial, **options):
        await asyncio.sleep(0.05)
        return await dial(*arguments, **options)

    monkeypatch.setattr(handshake, "dial", dial_slowly)
    source, receiver = rank(lease_s=5), rank()
    ticket, offer = source.offer(16)
    receiver.tx.decline(ticket) if method == "decline" else receiver.expect(ticket, 16)
    receiver.tx.close()
    assert source.outcome(offer).cause is Cause.CANCELLED


def test_a_transceiver_that_is_dropped_unclosed_warns():
    tx = Transceiver(KVMemory.from_tensors([torch.zeros(2, 4, 2, 16, 8)]), "model")
    network = tx._network
    with pytest.warns(ResourceWarning, match="dropped without close"):
        del tx
    network.close()


@pytest.mark.parametrize("closed", ["source", "receiver", "both"])
@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_verbs_that_race_with_close_end_every_hand_off_once(rank, closed, transport):
    source, receiver = rank(transport=transport), rank(transport=transport)
    seen, stop = {source: [], receiver: []}, threading.Event()

    def serve(seed):
        """Hand off the same pages again and again, and return the ids."""
        pages, ids = [[2 * seed, 2 * seed + 1]], []
        source.write(pages, 20, seed)
        while not stop.is_set():
            ticket = source.tx.issue(prompt(20, seed))
            source.tx.publish(offer := source.tx.offer(ticket), pages, 20)
            receiver.write(pages, 20, seed + 1)
            receiver.tx.receive(intake := receiver.tx.expect(ticket, prompt(20, seed)), pages)
            receiver.sequences[intake] = pages, 20, seed
            ids.append((offer, intake))
            with suppress(KVFerryError):
                receiver.meet(source.endpoint())
            news = eventually(lambda intake=intake: release_of(receiver, intake))
            assert intake not in news.received or receiver.holds(intake)
            source.cancel(offer)  # a closed receiver tells it nothing
            eventually(lambda offer=offer: release_of(source, offer))
        return ids

    def release_of(side, handoff):
        if progress := side.tx.poll():
            seen[side].append(progress)
        return next((each for each in seen[side][::-1] if handoff in each.released), None)

    with ThreadPoolExecutor(7) as threads:
        try:
            engines = [threads.submit(serve, seed) for seed in range(3)]
            eventually(lambda: sum(len(each.received) for each in seen[receiver]) > 5)
            sides = {"source": [source], "receiver": [receiver], "both": [source, receiver]}[closed]
            list(threads.map(lambda side: side.tx.close(), sides * 2))
            eventually(lambda: sum(len(each.failed) for each in seen[receiver]) > 5)
        finally:
            stop.set()
        ids = [each for engine in engines for each in engine.result()]
    for side, minted in zip(seen, zip(*ids, strict=True), strict=True):
        ended = [h for each in seen[side] for h in (*each.received, *each.sent, *each.failed)]
        assert sorted(ended) == sorted(minted) == sorted(h for p in seen[side] for h in p.released)


def test_a_fork_touches_nothing_and_an_exit_with_open_hand_offs_is_clean():
    output = run_script("""
        import atexit, os, sys, torch
        from kvferry.errors import KVFerryError
        from tests.handoff.ranks import SMALL_PROBE_BYTES, Gate, Rank, is_received, prompt

        torch.set_num_threads(1)
        source, receiver = (Rank(head_dim=512, storage="head-major") for _ in "ab")
        receiver.meet(source.endpoint())
        ticket, offer = source.offer(40)
        intake = receiver.expect(ticket, 40)
        if (child := os.fork()) == 0:
            for call in (
                lambda: source.tx.offer(ticket),
                lambda: source.tx.publish(offer, [[1, 2, 3]], 40),
                lambda: source.tx.cancel(offer),
                lambda: receiver.tx.expect(ticket, prompt(40)),
                lambda: receiver.tx.receive(intake, [[1, 2, 3]]),
                lambda: receiver.tx.decline(ticket),
                lambda: receiver.tx.meet(source.endpoint()),
                receiver.tx.poll,
                receiver.tx.links,
            ):
                try:
                    call()
                except KVFerryError as error:
                    print("forked" in str(error))
            source.close()
            sys.exit()
        print(os.waitpid(child, 0)[1])
        receiver.receive(intake)
        print(is_received(receiver, intake))

        atexit.register(source.close)
        source.offer(16, after=Gate())
        receiver.fetch(source.offer(16)[0], 16, after=Gate())
        receiver.fetch(source.offer(600)[0], 600)
    """)
    assert output.split() == ["True"] * 9 + ["0", "True"]
