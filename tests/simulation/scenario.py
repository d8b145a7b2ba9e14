"""From a seed to a deployment, its traffic and its faults. Every third seed has no faults."""

import dataclasses
from collections import Counter
from contextlib import suppress

from kvferry.cache import Priority
from kvferry.engine import Order, Request, SamplingParams
from kvferry.errors import KVFerryError
from tests.simulation.cluster import Cluster
from tests.simulation.fabric import Hazards
from tests.simulation.node import Settings
from tests.simulation.sharded import simulate_ranks
from tests.simulation.shortcuts import shortcuts

_NUMS_OF_REQUESTS = [4, 6, 6, 16]


def simulate(seed):
    """Run one seed, and count what happened in it. An AssertionError says what went wrong."""
    return simulate_cluster(seed) + simulate_store(seed) + simulate_ranks(seed)


def simulate_cluster(seed, **settings):
    """`settings` replace those that the seed would give each worker."""
    with shortcuts(), Cluster(seed) as cluster:
        is_calm = seed % 3 == 0
        settings = {"is_unequal": seed % 4 == 1, "has_store": seed % 5 < 2} | settings
        has_loans = seed % 7 < 3
        # KV can be shared only once an earlier request has ended.
        is_shared = has_loans or settings["has_store"]
        duration_s = cluster.rng.choice([0.1, 4, 12] if is_shared else [0.1, 2, 6])
        prefills, decodes = _deploy(cluster, is_calm, settings)
        _send_traffic(cluster, prefills, decodes, duration_s, has_loans)
        if not is_calm:
            _add_faults(cluster, duration_s + 2)
        cluster.finish()
        cluster.check_quiet()

        counts = cluster.counts + cluster.network.counts
        for node in cluster.lives:
            stats = node.scheduler.stats()
            counts["steps"] += len(node.steps)
            counts["preemptions"] += stats.preemptions
            counts["recomputed"] += stats.handoffs.recomputed
            counts["hit_tokens"] += stats.cache.hit_tokens
            counts["hits_on_state"] += stats.cache.hit_tokens * node.settings.has_state
            counts["hits_on_unequal"] += stats.cache.hit_tokens * node.settings.is_unequal
            counts["reloaded_pages"] += stats.cache.tiers["device"].moved_in_pages
            for origin in ("store", "peer"):
                counts[f"from_{origin}"] += (count := stats.prompt_tokens[origin])
                counts[f"state_from_{origin}"] += count * node.settings.has_state
                counts[f"windows_from_{origin}"] += count * bool(node.settings.window)
            if stats.store:
                counts.update({f"missed_{cause}": n for cause, n in stats.store.misses.items()})
                counts["cancelled_saves"] += stats.store.cancelled_saves
                counts["failed_saves"] += stats.store.failed_saves
        counts["restarts"] += len(cluster.lives) - len(cluster.nodes)
        counts["events"] = cluster.clock.num_events
        if is_calm:
            tickets = sum(client.ticket is not None for client in cluster.clients)
            num_requests = len(cluster.clients)
            assert counts["served"] == num_requests, f"with no fault, a request failed: {counts}"
            # A loan may be declined, or outlast its lease in a queue.
            is_whole = has_loans or counts["sent"] == counts["received"] == tickets
            assert is_whole, f"a hand-off failed: {counts}"
            faults = "missed_damaged", "missed_unavailable", "failed_saves"
            assert not any(map(counts.get, faults)), f"with no fault, the store failed: {counts}"
            assert not counts["recomputed"], f"with no fault, KV was recomputed: {counts}"
        return +counts


def simulate_store(seed):
    """Workers forget all the time, so that most prompts come from a store that is being damaged."""
    with shortcuts(), Cluster(seed) as cluster:
        rng, settings = cluster.rng, {"has_store": True, "reuse": "partial", "host_bytes": 0}
        prefills, decodes = _deploy(cluster, True, settings)
        for _ in range(2):
            _send_traffic(cluster, prefills, decodes, 8, has_loans=seed % 2)
        cluster.network.hazards = Hazards(fail=rng.choice([0, 0.2]))
        for tenths in range(1, 100, 2):
            node = rng.choice(cluster.lives)
            cluster.clock.after(tenths / 10, node.later, node.cache.clear)
            if rng.random() < 0.2:
                cluster.clock.after(tenths / 10, cluster.medium.damage)
            if rng.random() < 0.1:
                cluster.clock.after(tenths / 10, rng.choice(cluster.clients).disconnect)
        cluster.finish()
        cluster.check_quiet()
        stored = sum(node.scheduler.stats().prompt_tokens["store"] for node in cluster.lives)
        return Counter({"store.tokens": stored})


def _deploy(cluster, is_calm, fixed):
    """Pools hold from one to three requests, and leases are much shorter than the queues."""
    rng = cluster.rng
    window = rng.choice([None, None, 6, 13])
    shared = Settings(
        window=window,
        sink_tokens=rng.choice([0, 0, 3]) if window else 0,
        has_state=rng.random() < 0.4,
        timeout_s=rng.choice([0.6, 2, 5]),
        checksum=rng.random() < 0.5,  # or it would hide faults of the protocol
    )
    prefills = [f"p{i}" for i in range(rng.randint(1, 2))]
    decodes = [f"d{i}" for i in range(rng.randint(1, 2))]
    for name in prefills + decodes:
        max_batch_size = rng.choice([1, 2, 8])
        settings = dataclasses.replace(
            shared,
            cache_tokens=rng.choice([56, 64, 96, 160]),
            host_bytes=rng.choice([0, 0, 16 << 10, 128 << 10]),
            tokens_per_page=rng.choice([2, 3, 4, 8]),
            reuse=rng.choice(["partial", "partial", "pages", "off"]),
            max_batch_size=max_batch_size,
            index_slots=max_batch_size * rng.choice([1, 2]),
            max_batch_tokens=rng.choice([5, 16, 64]),
            on_handoff_failure=rng.choice(["recompute", "fail"]),
            lease_s=rng.choice([0.6, 1.5]),
            step_s=rng.choice([0.01, 0.1]),
            runs_ahead=rng.random() < 0.6,
            pauses=rng.choice([0, 0, 0.7]),
        )
        cluster.start(name, dataclasses.replace(settings, **fixed))
    cluster.network.max_delay_s = rng.choice([0.001, 0.05])
    cluster.network.copy_s = rng.choice([0.001, 0.2])
    cluster.network.event_s = rng.choice([0.01, 0.2])
    if not is_calm and rng.random() < 0.2:
        return prefills + decodes, prefills + decodes  # every worker in both roles
    return prefills, decodes


def _send_traffic(cluster, prefills, decodes, duration_s, has_loans):
    rng = cluster.rng
    stems = [rng.choices(range(1000), k=40) for _ in range(3)]
    for after_s in sorted(rng.uniform(0, duration_s) for _ in range(rng.choice(_NUMS_OF_REQUESTS))):
        length = rng.randint(1, 40)
        common = rng.choice([0, rng.randint(0, length), length])
        prompt = rng.choice(stems)[:common] + rng.choices(range(1000), k=length - common)
        if cluster.clients and rng.random() < 0.4:  # a later turn, or the same prompt again
            earlier = rng.choice(cluster.clients)
            prompt = rng.choice([earlier.conversation + prompt[:5], earlier.request.prompt])[:40]
        request = Request(
            prompt=prompt,
            max_tokens=rng.randint(1, 14),
            n=rng.choice([1, 1, 1, 1, 3]),
            sampling=SamplingParams(seed=rng.randrange(3)),
            salt=rng.choice([None, None, None, "salt"]),
            priorities=rng.choice([(), (), (Priority(0, 8, 50),), (Priority(0, None, 9, 0.5),)]),
        )
        route = (rng.choice(decodes), rng.choice(prefills), rng.choice(list(Order)))
        if rng.random() < 0.15:
            route = (rng.choice(prefills + decodes),)
        client = cluster.send(request, *route, after_s=after_s)
        if has_loans and rng.random() < 0.7:
            client.lender = rng.choice([name for name in cluster.nodes if name != route[:2][-1]])
        if rng.random() < 0.2:
            client.stop_after[rng.randrange(request.n)] = rng.randint(1, request.max_tokens)


def _add_faults(cluster, duration_s):
    rng, names = cluster.rng, list(cluster.nodes)
    chances = {field.name: rng.choice([0, 0.05, 0.2]) for field in dataclasses.fields(Hazards)}
    chances["corrupt"] *= cluster.nodes[names[0]].settings.checksum
    cluster.network.hazards = Hazards(**chances)

    def disconnect_a_client():
        rng.choice(cluster.clients).disconnect()

    def crash():
        cluster.crash(rng.choice(names), down_s=rng.uniform(0, 1))

    def stop():
        cluster.nodes[rng.choice(names)].process.stop_for(rng.uniform(0, 4))

    def resize():
        node, size_bytes = cluster.nodes[rng.choice(names)], rng.randint(2, 16) << 12
        node.later(_resize, node.cache, size_bytes)

    def clear():
        node = cluster.nodes[rng.choice(names)]
        node.later(node.cache.clear)

    faults = [disconnect_a_client] * 5 + [cluster.network.cut, crash, stop, resize, clear]
    for _ in range(rng.choice([0, 20]) * cluster.nodes[names[0]].settings.has_store):
        cluster.clock.after(rng.uniform(0, duration_s), cluster.medium.damage)
    for fault in rng.choices(faults, k=rng.randint(0, 12)):
        cluster.clock.after(rng.uniform(0, duration_s), fault)


def _resize(cache, size_bytes):
    with suppress(KVFerryError):  # too small for a page
        cache.resize(size_bytes)
