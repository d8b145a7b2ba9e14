"""Replay a seed that fails here with `python -m tests.simulation SEED`."""

import re
from collections import Counter

import pytest

from tests.simulation import runner, sabotage
from tests.simulation.cluster import Cluster
from tests.simulation.node import Settings
from tests.simulation.scenario import simulate, simulate_cluster, simulate_store
from tests.simulation.sharded import Engines, simulate_ranks

NUM_SEEDS = 300

CAUSES = "cancelled", "lease_expired", "peer_lost", "timeout", "copy_failed", "corrupt"
IN_BOTH = *CAUSES, "quarantined", "restarts", "late_events", "seen_leases", "sum_only_copies"
IN_CLUSTERS = (
    *("served", "disconnected", "lost", "handoff_failed", "step_failed", "cache_too_small"),
    *("recomputed", "preemptions", "reloaded_pages", "hits_on_state", "hits_on_unequal"),
    *("from_store", "state_from_store", "windows_from_store", "cancelled_saves"),
    *("from_peer", "state_from_peer", "windows_from_peer"),
    *("missed_absent", "missed_damaged", "missed_too_slow", "missed_unavailable"),
)
IN_RANKS = (
    *("lost_datagrams", "doubled_datagrams", "kept_sums", "sent_with_no_reader", "timed_failures"),
    *("states_received", "only_state_received", "unequal_received"),
    *("gap_cancel_after_done", "gap_commit_not_heard", "gap_between_sources"),
)


def run(simulate, seeds):
    totals = Counter()
    for seed in seeds:
        try:
            totals += simulate(seed)
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation {seed}")
            raise
    return totals


def test_every_request_ends_with_the_right_tokens_and_every_worker_ends_clean():
    totals = run(simulate_cluster, range(NUM_SEEDS))
    unseen = {*IN_BOTH, *IN_CLUSTERS} - totals.keys()
    assert not unseen, "the seeds no longer reach every kind of event"


def test_every_rank_ends_each_hand_off_once_with_the_right_kv_or_a_failure():
    totals = run(simulate_ranks, range(NUM_SEEDS))
    unseen = {f"ranks.{kind}" for kind in IN_BOTH + IN_RANKS} - totals.keys()
    assert not unseen, "the seeds no longer reach every kind of event"


def test_no_damage_to_the_store_gives_a_wrong_token():
    assert run(simulate_store, range(20))["store.tokens"] > 250


def test_links_between_two_dead_workers_are_not_taken_for_a_leak():
    with Cluster() as cluster:
        one, other = (cluster.start(name, Settings()) for name in "ab")
        one.fabric.dial(other.fabric.endpoint)
        other.fabric.dial(one.fabric.endpoint)
        with pytest.raises(AssertionError, match="spare links"):
            cluster.check_quiet()
        one.kill()
        other.kill()
        cluster.check_quiet()


def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(6)] == [simulate(seed) for seed in range(6)]


def test_a_range_of_seeds_reports_its_progress_in_order(monkeypatch, capsys):
    monkeypatch.setattr(runner, "_SEEDS_PER_TASK", 1)
    monkeypatch.setattr(runner, "_SEEDS_PER_REPORT", 2)
    assert not runner.main(3, 7)
    progress = re.findall(r"seeds 3 to (\d+): 0 failed", capsys.readouterr().out)
    assert progress == ["4", "6"]


def simulate_failing_steps(seed):
    """Prompts take many steps, which often fail, and the state that they leave stays cached."""
    settings = {"cache_tokens": 160, "max_batch_tokens": 5, "reuse": "partial"}
    return simulate_cluster(seed, has_state=True, step_faults=1, host_bytes=128 << 10, **settings)


def simulate_one_to_one(seed):
    return Engines(seed, [(1, 1), (1, 1)], checksum=False).run()


def simulate_two_to_two(seed):
    return Engines(seed, [(2, 1), (2, 1)], checksum=False).run()


@pytest.mark.parametrize(
    ("simulate", "plant", "symptom"),
    [
        (simulate_cluster, sabotage.break_lease_checking, "wrong KV|wrong token"),
        (simulate_one_to_one, sabotage.trust_the_lease_word, "wrong KV"),
        (simulate_cluster, sabotage.break_quarantine, "wrong KV|wrong token"),
        (
            simulate_cluster,
            sabotage.break_slot_detachment,
            "wrong KV|wrong token|has no page|not clean",
        ),
        (simulate_cluster, sabotage.keep_stale_sums, "with no fault|a hand-off failed"),
        (simulate_failing_steps, sabotage.keep_state_of_failed_steps, "wrong KV|wrong token"),
        (simulate_store, sabotage.trust_stored_rows, "wrong KV|wrong token"),
        (simulate_store, sabotage.let_ended_jobs_copy, "wrong KV|wrong token"),
        (simulate_ranks, sabotage.break_quarantine, "written after it was released"),
        (simulate_ranks, sabotage.ignore_other_receivers, "a receiver was never done"),
        (simulate_two_to_two, sabotage.ignore_other_sources, "the ranks disagree"),
        (simulate_two_to_two, sabotage.fail_when_prepared, "the ranks disagree"),
        (simulate_ranks, sabotage.keep_failures_from_siblings, "slow to reach"),
        (simulate_ranks, sabotage.keep_every_link, "links lie between"),
        (simulate_two_to_two, sabotage.swap_source_ranks, "wrong KV"),
        (simulate_ranks, sabotage.send_state_early, "wrong KV"),
        (simulate_ranks, sabotage.skip_state_of_held_prompts, "wrong KV"),
        (simulate_ranks, sabotage.keep_sums_of_state, "with no fault"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_catches_a_broken_safeguard(monkeypatch, simulate, plant, symptom):
    """Earlier seeds may trip over the fault in other ways."""
    plant(monkeypatch)
    others = {}
    for seed in range(5 * NUM_SEEDS):
        try:
            simulate(seed)
        except Exception as error:
            if isinstance(error, AssertionError) and re.search(symptom, str(error)):
                return
            others[seed] = repr(error)[:100]
    pytest.fail(f"no seed showed the symptom; other failures: {others}")
