"""Single scenarios with several ranks a side, or with hand-offs in both directions."""

import pytest

from kvferry.handoff import Cause
from kvferry.handoff.messages import Done
from tests.simulation.job import PROMPT_S
from tests.simulation.sharded import Engines

CALM_SEEDS = range(0, 50, 5)
BRISK_SEEDS = range(1, 50, 5)


@pytest.mark.parametrize("shapes", [[(1, 1), (1, 1)], [(2, 1), (1, 2)]])
def test_two_ranks_that_dial_each_other_at_once_keep_one_link(shapes):
    num_spares = 0
    for seed in CALM_SEEDS:
        engines = Engines(seed, shapes)
        for _ in range(2):
            engines.hand_off()
            engines.hand_off(is_backward=True)
            engines.settle(must_succeed=True)
            engines.check_quiet()
        num_spares += sum(end.has_transport and not end.is_open for end in engines.network.dialled)
    assert num_spares


def test_the_death_of_a_source_rank_with_no_reader_fails_the_others_after_a_lease():
    engines = Engines(0, [(8, 1), (1, 1)], lease_s=2)
    first = engines.hand_off()
    engines.settle(must_succeed=True)
    read = first.receivers[0].claimed
    next(rank for rank in engines.sides[0] if rank.fabric not in read).kill()
    job, started_at = engines.hand_off(), engines.clock.now
    engines.settle(must_succeed=False)
    living = [part for part in job.parts if part.rank.process.is_alive]
    assert {part.outcome.cause for part in living} == {Cause.LEASE_EXPIRED}
    assert all(2 < part.ended_at - started_at < 2 + 2 * PROMPT_S for part in living)


def test_a_claim_that_is_lost_in_a_link_just_cut_costs_the_source_a_lease():
    outcomes = []
    for seed in BRISK_SEEDS:
        engines = Engines(seed, [(1, 1), (1, 1)])
        engines.hand_off()
        engines.settle(must_succeed=True)
        engines.network.cut()
        job = engines.hand_off()
        engines.settle(must_succeed=False)
        outcomes.append(tuple(part.outcome.cause for part in job.parts if part.has_failed))
    assert (Cause.LEASE_EXPIRED, Cause.PEER_LOST) in outcomes


def test_a_receiver_that_saw_the_lease_succeeds_though_its_source_never_hears_of_it():
    engines = Engines(0, [(1, 1), (1, 1)])
    for [rank] in engines.sides:
        rank.fabric.host = 0
    tap = engines.network.tap

    def cut_before_done(kind, sender, receiver, message):
        tap(kind, sender, receiver, message)
        if isinstance(message, Done):
            engines.network.cut()

    engines.network.tap = cut_before_done
    job = engines.hand_off()
    engines.settle(must_succeed=False)
    assert job.receivers[0].has_succeeded
    assert job.sources[0].outcome.cause is Cause.PEER_LOST
