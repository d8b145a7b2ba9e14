"""Replay a seed that fails here with `python -m tests.simulation SEED`."""

from collections import Counter

import pytest

from kvferry.cache import KVCacheManager
from kvferry.handoff import Cause
from kvferry.handoff.messages import Commit, Done
from kvferry.handoff.receiver import Receiver
from kvferry.handoff.source import Source
from tests.simulation.scenario import simulate

NUM_SEEDS = 240


def run(seeds):
    totals = Counter()
    for seed in seeds:
        try:
            totals += simulate(seed)
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation {seed}")
            raise
    return totals


def test_every_request_ends_with_the_right_tokens_and_every_worker_ends_clean():
    totals = run(range(NUM_SEEDS))
    unseen = {
        *("served", "disconnected", "lost", "handoff_failed", "step_failed", "cache_too_small"),
        *("cancelled", "lease_expired", "peer_lost", "timeout", "copy_failed", "corrupt"),
        *("quarantined", "recomputed", "preemptions", "reloaded_pages", "restarts"),
        *("late_events", "seen_leases", "sum_only_copies"),
    } - totals.keys()
    assert not unseen, "the seeds no longer reach every kind of event"


def test_a_prefill_runs_when_the_only_row_before_it_preempts_itself():
    assert run([3484])["preemptions"]


def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(6)] == [simulate(seed) for seed in range(6)]


def break_lease_checking(patch):
    """A source takes back granted pages in silence, and confirms whoever says that it is done."""
    end, heard = Source._end, Source.heard

    def end_in_silence(self, offer, failure):
        if failure and failure.cause is Cause.LEASE_EXPIRED:
            for pin in [pin for pin in offer.pins if _has_every_grant(pin)]:
                self._fabric.leases.discard(pin.lease)
                offer.pins.remove(pin)
                del pin.reader.pins[pin.claim]
        end(self, offer, failure)

    def confirm_anyone(self, connection, message):
        heard(self, connection, message)
        if isinstance(message, Done):
            connection.send(Commit(message.claim, None))

    patch.setattr(Source, "_end", end_in_silence)
    patch.setattr(Source, "heard", confirm_anyone)


def _has_every_grant(pin):
    offer = pin.offer
    return offer.published == offer.num_tokens and pin.num_granted == len(offer.chunks)


def break_quarantine(patch):
    """A receiver releases a failed hand-off's pages while a copy may still write to them."""

    def release_at_once(self, intake):
        if not vars(intake).get("is_released"):
            intake.is_released = True
            self._ledger.release(intake.handoff)

    patch.setattr(Receiver, "_release", release_at_once)


def break_slot_detachment(patch):
    """A sequence goes on naming the index slot that it has released."""
    release = KVCacheManager.release_index_slot

    def release_and_remember(self, sequence):
        slot = sequence.index_slot
        release(self, sequence)
        sequence.index_slot = slot

    patch.setattr(KVCacheManager, "release_index_slot", release_and_remember)


@pytest.mark.parametrize(
    ("sabotage", "symptom"),
    [
        (break_lease_checking, "wrong KV|wrong token"),
        (break_quarantine, "wrong KV|wrong token"),
        (break_slot_detachment, "wrong KV|wrong token|has no page|not clean"),
    ],
)
def test_it_catches_a_broken_safeguard(monkeypatch, sabotage, symptom):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        run(range(NUM_SEEDS))
