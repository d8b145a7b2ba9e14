"""Steady traffic while clients leave, stall and crowd in, and processes are killed and stopped.

The workers fetch from each other, and share a small store whose objects keep being damaged.
The full run, with a thousand waiting clients, is `make test-soak`.
"""

import contextlib
import functools
import importlib.util
import json
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e.servers import (
    allow_files,
    chunks_of,
    eventually,
    greedy,
    hang_up,
    reply_on,
    send_unread,
    tokens_of,
)
from tests.store.ranks import objects
from tests.tiny_models import reference_tokens

NUM_REQUESTS = int(os.environ.get("KVFERRY_SOAK_REQUESTS", "150"))
MAX_TOKENS = 12
NUM_WAITING = min(NUM_REQUESTS, 1000)
WORKER_TIMEOUT_S = 4
STORE_BYTES = 12 << 20
ROLES = ("prefill", "decode")
HAS_NIXL = any(map(importlib.util.find_spec, ("nixl_cu12", "nixl_cu13")))


@contextlib.contextmanager
def stopped(server):
    server.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.signal(signal.SIGCONT)


class Soak:
    """Two workers of each role. One of each is never killed, so that a leak in it can add up."""

    def __init__(self, servers, transport, cases, store):
        self._servers, self._cases, self._store = servers, cases, store
        self._flags = ("--transport", transport, "--cache-tokens", 2048, "--max-batch-tokens", 128)
        self._flags += ("--lease-s", 4, "--handoff-timeout-s", 2)
        self._flags += ("--store", store, "--store-size", STORE_BYTES)
        # Every event repeats the name, so a few hundred of them fill a slow reader's buffers.
        self._flags += ("--served-model-name", "m" * 8000)
        self.survivors = [self._start(role) for role in ROLES]
        self.victims = {role: self._start(role) for role in ROLES}
        prefills, decodes = zip(self.survivors, self.victims.values(), strict=True)
        routing = ("--policy", "least-loaded", "--worker-timeout-s", WORKER_TIMEOUT_S)
        routing += ("--local-prefill-tokens", 0)
        self.router = servers.router(prefills, decodes, *routing).wait_ready()
        self.outcomes = []

    def _start(self, role, *flags):
        return self._servers.worker(role, *self._flags, *flags, env={"UCX_NET_DEVICES": "lo"})

    def request(self, number):
        draw = random.Random(number)
        prompt, expected = draw.choice(self._cases)
        body = greedy(prompt, MAX_TOKENS, cache_salt=str(draw.randrange(8)))
        if draw.random() < 0.2:
            self.damage_store(draw)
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

    def damage_store(self, draw):
        with contextlib.suppress(OSError, IndexError):  # it is evicted meanwhile, or empty
            for path in draw.choices(objects(self._store), k=8):
                with path.open("r+b") as file:
                    file.seek(draw.randrange(path.stat().st_size + 1))
                    draw.choice([file.truncate, functools.partial(file.write, b"damage")])()

    def forget(self):
        """Empty the survivors' caches, so that they need the store and their peers."""
        for survivor in self.survivors:
            survivor.admin("/cache/clear", {}).raise_for_status()

    def kill(self, role):
        self.victims[role].kill()
        self.victims[role] = self._start(role, "--port", self.victims[role].port).wait_ready()

    def pause(self, role, seconds):
        with stopped(self.victims[role]):
            time.sleep(seconds)

    def pause_router(self):
        """For longer than it lets a worker be silent. It must not take that for their silence."""
        self.router.wait_ready()
        logged = len(self.router.output)
        with stopped(self.router):
            time.sleep(WORKER_TIMEOUT_S + 0.5)
        self.router.wait_ready()
        assert "is out" not in self.router.output[logged:]

    @contextlib.contextmanager
    def stalled_readers(self):
        """Streams that nobody reads during the block. Then one is read slowly, and one never."""
        prompt, expected = self._cases[0]
        body = greedy(prompt, 100, n=10, stream=True)
        with send_unread(self.router, body) as slow, send_unread(self.router, body):
            yield
            with reply_on(slow) as reply:
                data = bytearray()
                while part := reply.read(2**16):
                    data += part
                    time.sleep(0.005)
        *events, done, _ = data.split(b"\n\n")
        chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
        assert (len(chunks), done) == (1000, b"data: [DONE]"), chunks[-1]
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == 9]
        assert tokens_of(own)[:MAX_TOKENS] == expected

    def crowd(self):
        """Decode stands still until the clients are waiting, and then each must be served."""
        prompt, expected = self._cases[1]
        num_slots = sum(one.index_slots.total for one in self.router.workers("decode"))
        with contextlib.ExitStack() as stack:
            with stopped(self.survivors[1]), stopped(self.victims["decode"]):
                clients = [
                    stack.enter_context(send_unread(self.router, greedy(prompt, 2)))
                    for _ in range(NUM_WAITING + num_slots)
                ]
                eventually(lambda: self.router.metric("kvferry_router_waiting") >= NUM_WAITING)
            for client in clients:
                with reply_on(client) as reply:
                    assert reply.status == 200, reply.read()
                    assert tokens_of([json.load(reply)]) == expected[:2]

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
        pytest.param("tcp", marks=pytest.mark.slow),
        pytest.param(
            "nixl", marks=[pytest.mark.slow, pytest.mark.skipif(not HAS_NIXL, reason="no NIXL")]
        ),
    ],
)
def test_no_wrong_token_no_hang_and_no_leak(servers, cases, transport, tmp_path):
    allow_files(2048)
    soak = Soak(servers, transport, cases, store := tmp_path / "store")
    warm_up, middle, last = (NUM_REQUESTS * fifths // 5 for fifths in (1, 2, 4))
    soak.run(range(warm_up), [lambda: None])
    soak.router.wait_clean()
    descriptors, memory = soak.footprint()

    with soak.stalled_readers():
        soak.run(range(warm_up, middle), [soak.pause_router])
    soak.crowd()
    before = soak.survivors[1].status().handoffs.completed

    draw, faults = random.Random(1), [soak.forget]
    for _ in range(max(1, NUM_REQUESTS // 400)):
        for role in ROLES:
            faults.append(functools.partial(soak.kill, role))
            faults.append(functools.partial(soak.pause, role, draw.uniform(0, 6)))
    soak.run(range(middle, last), faults)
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
    assert decode.handoffs.completed - before > NUM_REQUESTS / 8
    assert decode.handoffs.completed > 2 * decode.handoffs.recomputed
    prefill = soak.survivors[0].status()
    print(prefill.prompt_tokens, prefill.store)
    assert prefill.prompt_tokens["peer"]
    assert sum(file.stat().st_size for file in objects(store)) <= STORE_BYTES
    if NUM_REQUESTS >= 1000:  # fewer may never read from the store what they have damaged
        assert prefill.prompt_tokens["store"]
        assert prefill.store["misses"]["damaged"]


def is_idle(worker):
    """Pages that a stopped peer may yet write to stay in quarantine; all else must be let go."""
    status = worker.status()
    is_settled = status.handoffs.open == status.handoffs.quarantined
    return is_settled and not status.requests and not status.index_slots.used
