"""The scheduler's policies, one at a time, on simulated workers that check every token."""

import random
import subprocess
import sys

import pytest
from msgspec.structs import replace

from kvferry.cache import Sequence
from kvferry.engine import Failed, Order, Request, SamplingParams, Token
from tests.simulation.cluster import Cluster
from tests.simulation.node import Settings

BOTH_ORDERS = pytest.mark.parametrize("order", list(Order))
BOTH_PACES = pytest.mark.parametrize("ahead", [False, True])
SEEDED = SamplingParams(seed=0)


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
        cluster.finish()


def request(length, max_tokens=4, seed=0, **fields):
    prompt = random.Random(f"{length} {seed}").choices(range(1000), k=length)
    return Request(prompt=prompt, max_tokens=max_tokens, **fields)


def endings(cluster):
    cluster.finish()
    return [client.ending for client in cluster.clients]


def computed(node):
    return sum(int(step.counts.sum()) for step in node.steps)


def test_the_scheduler_and_the_worker_import_without_torch():
    code = "import sys, kvferry.serve.worker; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_long_prompt_is_cut_into_chunks_that_do_not_stall_decoding(cluster):
    node = cluster.start("w", Settings(cache_tokens=256, max_batch_tokens=16))
    first = cluster.send(request(1, max_tokens=20), "w")
    cluster.run(lambda: first.tokens[0])
    cluster.send(request(50, max_tokens=1), "w")
    assert endings(cluster) == ["served"] * 2
    shared = [step.counts.tolist() for step in node.steps if len(step.counts) > 1]
    assert shared == [[1, 15], [1, 15], [1, 15], [1, 5]]


@pytest.mark.parametrize("host_bytes", [0, 1 << 20])
def test_the_youngest_is_preempted_and_is_recomputed_only_without_a_lower_tier(cluster, host_bytes):
    node = cluster.start("w", Settings(cache_tokens=64, host_bytes=host_bytes))
    old, young = (cluster.send(request(20, 40, seed), "w") for seed in range(2))
    assert endings(cluster) == ["served"] * 2
    assert node.scheduler.stats().preemptions == 1
    assert old.ended_at < young.ended_at
    assert (computed(node) == 2 * 59) == bool(host_bytes)


def test_short_prompts_overtake_a_long_one_only_while_it_is_young(cluster):
    cluster.start("p", Settings(cache_tokens=1024))
    cluster.start("d", Settings(cache_tokens=64))
    route = ("d", "p", Order.CONTEXT_FIRST)
    shorts = [cluster.send(request(4, 12, i), *route, after_s=i / 10) for i in range(100)]
    long = cluster.send(request(60), *route, after_s=1)
    assert set(endings(cluster)) == {"served"}
    assert shorts[15].ended_at < long.ended_at < shorts[25].ended_at


@BOTH_PACES
def test_a_prompt_that_needs_the_whole_cache_neither_holds_up_small_ones_nor_starves(
    cluster, ahead
):
    node = cluster.start("w", Settings(cache_tokens=256, runs_ahead=ahead, step_s=0.1))
    old, large = cluster.send(request(8, 120), "w"), cluster.send(request(250), "w", after_s=0.1)
    small = cluster.send(request(4), "w", after_s=3)
    lasting = cluster.send(request(5, 200), "w", after_s=4)
    assert set(endings(cluster)) == {"served"}
    assert small.ended_at < old.ended_at < large.ended_at < lasting.ended_at
    assert node.scheduler.stats().preemptions == 1


def test_a_pause_in_decoding_delays_no_first_token(cluster):
    cluster.start("p", Settings())
    decode = cluster.start("d", Settings(pauses=1))
    clients = [cluster.send(request(9, seed=i), "d", "p", Order.CONTEXT_FIRST) for i in range(2)]
    cluster.run(lambda: all(client.tokens[0] for client in clients))
    assert not computed(decode)
    decode.settings = Settings()
    assert endings(cluster) == ["served"] * 2


def test_running_ahead_computes_no_token_past_the_length_and_one_past_a_stop(cluster):
    node = cluster.start("w", Settings(runs_ahead=True, has_state=True, cache_tokens=256))
    first = cluster.send(request(6, 5), "w")
    cluster.finish()
    assert computed(node) == 6 + 4
    assert [step.token_ids.tolist() for step in node.steps[-4:]] == [[~0]] * 4
    node.cache.clear()
    node.steps.clear()
    answer = first.tokens[0][:3]
    cluster.send(request(6, 5, stop_tokens=frozenset(answer[-1:])), "w")
    cluster.finish()
    assert computed(node) == 6 + 3
    # The state after that token is kept, so the next turn of a conversation starts from it.
    assert node.cache.probe(Sequence([*request(6).prompt, *answer, 1])) == 6 + 3


@pytest.mark.parametrize("send", [None, *Order])
def test_a_row_that_is_not_finite_fails_alone_and_leaves_nothing_cached(cluster, send):
    node = cluster.start("w", Settings(cache_tokens=256, max_batch_tokens=64))
    scheduler, broken, sound = node.scheduler, request(20, send=send), request(21, 1)
    for each in (broken, sound):
        scheduler.add(scheduler.accept(each))
    result = node.cache.model.run(scheduler.schedule())
    scheduler.complete(replace(result, broken_sequences=frozenset({0})))
    assert scheduler.schedule() is None
    failed, token = (each for each in scheduler.take_outputs() if isinstance(each, Failed | Token))
    assert (failed.request_id, failed.cause, token.request_id) == (0, "not_finite", 1)
    assert [node.cache.probe(Sequence(each.prompt)) for each in (broken, sound)] == [0, 20]
    assert scheduler.is_idle


def test_a_request_that_does_not_fit_holds_nothing_and_keeps_its_lease(cluster):
    prefill = cluster.start("p", Settings(lease_s=0.5))
    decode = cluster.start("d", Settings(cache_tokens=64, step_s=0.5))
    first = cluster.send(request(32, 30), "d")
    second = cluster.send(request(40), "d", "p", Order.CONTEXT_FIRST, after_s=1)
    cluster.run(lambda: len(first.tokens[0]) == 29)
    stats = decode.scheduler.stats()
    assert (stats.waiting, stats.cache.index_slots.used, stats.cache.pages.held) == (1, 1, 16)
    assert cluster.clock.now > 5
    assert (endings(cluster), second.ticket is None) == (["served"] * 2, False)
    assert prefill.scheduler.stats().handoffs.completed == 1


def test_kv_arrives_while_the_batch_is_full(cluster):
    cluster.start("p", Settings())
    cluster.start("d", Settings(cache_tokens=256, max_batch_size=1, index_slots=2))
    first = cluster.send(request(4, 100), "d")
    cluster.send(request(30), "d", "p", Order.CONTEXT_FIRST)
    cluster.run(lambda: cluster.counts["sent"])
    assert first.ending is None


def test_generation_first_copies_while_prefill_runs(cluster):
    prefill = cluster.start("p", Settings(max_batch_tokens=4, step_s=0.5))
    cluster.start("d", Settings())
    copies, copy_span = [], cluster.network.copier.copy_span

    def note_and_copy(*spans):
        copies.append(len(prefill.steps))
        return copy_span(*spans)

    cluster.network.copier.copy_span = note_and_copy
    cluster.send(request(41), "d", "p", Order.GENERATION_FIRST)
    assert endings(cluster) == ["served"]
    assert min(copies) <= 3 < len(prefill.steps) == 11


@pytest.mark.parametrize("index_slots", [1, 4])
def test_n_choices_share_one_prefill_and_one_ticket(cluster, index_slots):
    prefill = cluster.start("p", Settings())
    decode = cluster.start("d", Settings(index_slots=index_slots))
    client = cluster.send(request(18, n=4, sampling=SEEDED), "d", "p", Order.CONTEXT_FIRST)
    assert endings(cluster) == ["served"]
    assert len({tuple(tokens) for tokens in client.tokens}) == 4
    assert (computed(prefill), cluster.counts["received"]) == (18, 1)
    assert computed(decode) == 4 * 3


@BOTH_ORDERS
def test_a_cancel_at_any_moment_frees_both_workers_without_a_lease_expiring(order):
    for moment in range(60):
        with Cluster() as cluster:
            for name in "pd":
                cluster.start(name, Settings(max_batch_tokens=8, lease_s=100))
            client = cluster.send(request(30, n=2, sampling=SEEDED), "d", "p", order)
            cluster.clock.after(moment / 150, client.disconnect)
            cluster.finish()
            assert cluster.clock.now < 1
    assert client.ending == "served"


def test_two_workers_that_hand_off_to_each_other_do_not_deadlock(cluster):
    for name in "ab":
        cluster.start(name, Settings(cache_tokens=64, lease_s=1000, max_batch_tokens=64))
    cluster.network.max_delay_s = 0.5
    cluster.send(request(50, seed=0), "a", "b", Order.CONTEXT_FIRST)
    cluster.send(request(50, seed=1), "b", "a", Order.CONTEXT_FIRST)
    assert endings(cluster) == ["served"] * 2
    assert cluster.counts["cancelled"]


def test_a_prefill_runs_when_the_only_row_before_it_preempts_itself(cluster):
    cluster.start("p", Settings())
    cluster.start("d", Settings())
    node = cluster.start("w", Settings(max_batch_size=1, max_batch_tokens=1, step_s=0.1))
    old = cluster.send(request(24, 20), "w", "p", Order.GENERATION_FIRST)
    cluster.run(lambda: node.scheduler.stats().open_handoffs)
    cluster.send(request(38), "d", "w", Order.CONTEXT_FIRST)
    cluster.run(lambda: node.scheduler.stats().preemptions)
    assert (old.ending, node.scheduler.stats().requests) == (None, 2)
    assert endings(cluster) == ["served"] * 2


def test_a_request_that_can_never_fit_is_refused_and_one_that_just_fits_is_served(cluster):
    cluster.start("w", Settings(cache_tokens=64))
    cluster.send(request(60, 6), "w")
    cluster.send(request(60, 5), "w")
    assert endings(cluster) == ["refused", "served"]


def test_a_window_lets_a_prompt_through_that_would_not_fit_at_once(cluster):
    cluster.start("w", Settings(cache_tokens=64, window=6, max_batch_tokens=8))
    cluster.send(request(90), "w")
    assert endings(cluster) == ["served"]


def test_a_shrink_fails_only_the_requests_that_can_no_longer_fit(cluster):
    node = cluster.start("w", Settings(cache_tokens=128))
    long = cluster.send(request(50, 50), "w")
    cluster.send(request(8, 8), "w")
    cluster.run(lambda: long.tokens[0])
    node.later(node.cache.resize, 32 * node.cache.groups[0].token_bytes)
    assert endings(cluster) == ["cache_too_small", "served"]


def test_a_prompt_of_which_only_a_chunk_still_fits_fails_at_once(cluster):
    node = cluster.start("w", Settings(cache_tokens=160, window=6, max_batch_tokens=8))
    node.scheduler.add(node.scheduler.accept(request(100)))
    node.cache.resize(32 * sum(group.token_bytes for group in node.cache.groups))
    assert node.scheduler.schedule() is None
    (failed,) = node.scheduler.take_outputs()
    assert "shrunk below what this request needs" in failed.message


def test_a_suspended_prefill_that_now_fits_only_chunk_by_chunk_starts_again(cluster):
    settings = Settings(cache_tokens=160, window=6, max_batch_tokens=8, host_bytes=1 << 20)
    node = cluster.start("w", settings)
    old = cluster.send(request(4, 12), "w")
    cluster.run(lambda: old.tokens[0])
    cluster.send(request(100), "w")
    cluster.run(lambda: node.scheduler.stats().cache.index_slots.used == 2)
    node.later(node.cache.resize, 68 * sum(group.token_bytes for group in node.cache.groups))
    assert endings(cluster) == ["served"] * 2
    assert node.scheduler.stats().preemptions == 1


def origins(node):
    return {name: count for name, count in node.scheduler.stats().prompt_tokens.items() if count}


@pytest.mark.parametrize("model", [{}, {"window": 6}, {"has_state": True}], ids=str)
def test_prefill_fetches_the_last_answer_from_the_decode_worker_that_made_it(cluster, model):
    prefill = cluster.start("p", Settings(cache_tokens=256, **model))
    decode = cluster.start("d", Settings(cache_tokens=256, **model))
    first = cluster.send(request(10, 21), "d", "p", Order.CONTEXT_FIRST)
    cluster.finish()
    turn = Request(prompt=[*first.conversation, 1, 2], max_tokens=2)
    cluster.send(turn, "d", "p", Order.GENERATION_FIRST).lender = "d"
    assert endings(cluster) == ["served"] * 2
    assert computed(prefill) == origins(prefill)["computed"] == 10 + 3
    assert [sum(origins(node).values()) for node in (prefill, decode)] == [10 + 33] * 2


def test_the_store_wins_over_a_peer_that_has_less(cluster):
    writer = cluster.start("w", Settings(cache_tokens=256, has_store=True))
    long = request(40)
    cluster.send(long, "w")
    cluster.start("peer", Settings())
    cluster.send(replace(long, prompt=long.prompt[:10]), "peer")
    cluster.finish()
    writer.cache.clear()
    cluster.send(long, "w").lender = "peer"
    assert endings(cluster) == ["served"] * 3
    assert origins(writer) == {"store": 39, "computed": 40 + 1}
    assert cluster.counts["cancelled"] == 1, "the loan is declined, and not left to its lease"


def test_a_request_that_only_waits_for_its_lookup_cancels_no_loan(cluster):
    holder = cluster.start("h", Settings(cache_tokens=256, has_store=True))
    borrower = cluster.start("b", Settings())
    cluster.send(request(41), "h")
    cluster.finish()
    cluster.send(request(41), "b").lender = "h"
    cluster.send(request(20), "h", after_s=0.01)
    cluster.finish()
    assert origins(borrower) == {"peer": 40, "computed": 1}
    assert not holder.scheduler.stats().handoffs.failures


def test_a_prefix_is_lent_from_a_lower_tier_and_hits_are_counted_by_tier(cluster):
    holder = cluster.start("h", Settings(cache_tokens=64, host_bytes=1 << 20))
    borrower = cluster.start("b", Settings())
    for seed in range(5):
        cluster.send(request(41, 1, seed), "h")
        cluster.finish()
    cluster.send(request(41, 1, 0), "b").lender = "h"
    cluster.send(request(41, 1, 1), "h", after_s=2)
    cluster.finish()
    assert origins(borrower) == {"peer": 40, "computed": 1}
    assert origins(holder) == {"host": 40, "computed": 5 * 41 + 1}
