"""Steady traffic while clients leave and workers are killed and stopped.

The full run is `KVFERRY_SOAK_REQUESTS=2000 pytest tests/e2e/test_soak.py -s`.
"""

import functools
import importlib.util
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e.servers import chunks_of, eventually, greedy, hang_up, tokens_of
from tests.tiny_models import reference_tokens

NUM_REQUESTS = int(os.environ.get("KVFERRY_SOAK_REQUESTS", "150"))
MAX_TOKENS = 12
ROLES = ("prefill", "decode")
HAS_NIXL = any(map(importlib.util.find_spec, ("nixl_cu12", "nixl_cu13")))


class Soak:
    """Two workers of each role. One of each is never harmed, so that a leak in it can add up."""

    def __init__(self, servers, transport, cases):
        self._servers, self._cases = servers, cases
        self._flags = ("--transport", transport, "--cache-tokens", 2048, "--max-batch-tokens", 128)
        self._flags += ("--lease-s", 4, "--handoff-timeout-s", 2)
        self.survivors = [self._start(role) for role in ROLES]
        self.victims = {role: self._start(role) for role in ROLES}
        prefills, decodes = zip(self.survivors, self.victims.values(), strict=True)
        routing = ("--policy", "least-loaded", "--worker-timeout-s", 4)
        self.router = servers.router(prefills, decodes, *routing).wait_ready()
        self.outcomes = []

    def _start(self, role, *flags):
        return self._servers.worker(role, *self._flags, *flags, env={"UCX_NET_DEVICES": "lo"})

    def request(self, number):
        draw = random.Random(number)
        prompt, expected = draw.choice(self._cases)
        body = greedy(prompt, MAX_TOKENS, cache_salt=str(draw.randrange(8)))
        if draw.random() < 0.2:
            hang_up(self.router, body | {"max_tokens": 500}, draw.expovariate(1 / 0.05))
            self.outcomes.append("left")
            return
        with self.router.stream(body) as response:
            assert response.status_code == 200, response.read()
            chunks = list(chunks_of(response))
        if "error" in chunks[-1]:
            assert chunks.pop()["error"]["code"] == "worker_lost"
            assert tokens_of(chunks) == expected[: len(tokens_of(chunks))]
            self.outcomes.append("cut short")
        else:
            assert tokens_of(chunks) == expected
            self.outcomes.append("completed")

    def kill(self, role):
        self.victims[role].kill()
        self.victims[role] = self._start(role, "--port", self.victims[role].port).wait_ready()

    def pause(self, role, seconds):
        self.victims[role].signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.victims[role].signal(signal.SIGCONT)

    def run(self, numbers, faults):
        """Spread the faults evenly over these requests."""
        with ThreadPoolExecutor(8) as pool:
            requests = []
            for turn, fault in enumerate(faults):
                batch = [pool.submit(self.request, one) for one in numbers[turn :: len(faults)]]
                batch[len(batch) // 3].result()
                fault()
                requests += batch
            for request in requests:
                request.result()

    def footprint(self):
        """Descriptors, and MiB of private memory, of the router and each survivor."""
        processes = [psutil.Process(server.pid) for server in (self.router, *self.survivors)]
        memory = [process.memory_info() for process in processes]
        return [process.num_fds() for process in processes], [
            (one.rss - one.shared) // 2**20 for one in memory
        ]


@pytest.fixture(scope="module")
def cases(tiny_model):
    draw = random.Random(0)
    stem = draw.choices(range(256), k=200)
    lengths = [(0, 2), (0, 17), (0, 300), (32, 1), (50, 90), (200, 5), (200, 250), (128, 0)]
    prompts = [stem[:shared] + draw.choices(range(256), k=own) for shared, own in lengths]
    return [(prompt, reference_tokens(tiny_model, prompt, MAX_TOKENS)) for prompt in prompts]


@pytest.mark.timeout(300 + NUM_REQUESTS)
@pytest.mark.parametrize(
    "transport",
    [
        "local",
        "tcp",
        pytest.param("nixl", marks=pytest.mark.skipif(not HAS_NIXL, reason="no NIXL")),
    ],
)
def test_no_wrong_token_no_hang_and_no_leak(servers, cases, transport):
    soak = Soak(servers, transport, cases)
    warm_up, last = NUM_REQUESTS // 5, NUM_REQUESTS - NUM_REQUESTS // 5
    soak.run(range(warm_up), [lambda: None])
    soak.router.wait_clean()
    descriptors, memory = soak.footprint()

    draw, faults = random.Random(1), []
    for _ in range(max(1, NUM_REQUESTS // 400)):
        for role in ROLES:
            faults.append(functools.partial(soak.kill, role))
            faults.append(functools.partial(soak.pause, role, draw.uniform(0, 6)))
    soak.run(range(warm_up, last), faults)
    soak.router.wait_ready().wait_clean(60)

    never_resumed = [functools.partial(one.signal, signal.SIGSTOP) for one in soak.victims.values()]
    soak.run(range(last, NUM_REQUESTS), never_resumed)
    for survivor in soak.survivors:
        eventually(functools.partial(is_idle, survivor), what=survivor.status)
    for victim in soak.victims.values():
        victim.kill()
    for survivor in soak.survivors:
        survivor.wait_clean(60)

    def is_flat():
        now_descriptors, now_memory = soak.footprint()
        return all(
            new <= old + 4 for new, old in zip(now_descriptors, descriptors, strict=True)
        ) and all(new <= old + 48 for new, old in zip(now_memory, memory, strict=True))

    eventually(is_flat, what=lambda: (descriptors, memory, soak.footprint()))
    outcomes, decode = Counter(soak.outcomes), soak.survivors[1].status()
    print(transport, dict(outcomes), decode.handoffs, (descriptors, memory), soak.footprint())
    assert outcomes["completed"] > NUM_REQUESTS / 2
    assert decode.handoffs.completed > max(NUM_REQUESTS / 5, 2 * decode.handoffs.recomputed)


def is_idle(worker):
    """Pages that a stopped peer may yet write to stay in quarantine; all else must be let go."""
    status = worker.status()
    is_settled = status.handoffs.open == status.handoffs.quarantined
    return is_settled and not status.requests and not status.index_slots.used
