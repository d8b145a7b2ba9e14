"""The router in front of real workers of two releases, whose hand-off protocols differ."""

import contextlib
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.servers import eventually, greedy
from tests.tiny_models import reference_tokens, save_tiny_model

STRICT = ("--on-handoff-failure", "fail")
# With this, a request fails if the router is ever without a ready decode worker.
NO_WAITING = ("--restart-wait-s", 0.001)
FALLBACKS = "kvferry_router_version_fallbacks_total"
ORDERS = ["context-first", "generation-first"]


def next_release():
    """A worker's `prepare`, which raises the version in each module that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("kvferry.") and "PROTOCOL_VERSION" in vars(module):
            module.PROTOCOL_VERSION += 1


def new_worker(servers, role, *flags, **options):
    return servers.worker(role, *STRICT, *flags, prepare=next_release, **options)


def seen_by(router, worker):
    (status,) = [one for one in router.workers() if one.url == worker.url]
    return status


def add(router, role, worker):
    assert router.admin("/workers/add", {"role": role, "url": worker.url}).status_code == 200
    eventually(lambda: seen_by(router, worker).ready, what=router.workers)
    return worker


def stop(worker):
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0


@pytest.fixture
def ask(tiny_model, new_prompt):
    """Sends a router a prompt that no worker has cached, and checks the answer."""
    prompt, salts = new_prompt(50), itertools.count()
    expected = reference_tokens(tiny_model, prompt, 8)

    def ask(router, times=1):
        for _ in range(times):
            assert router.tokens(prompt, cache_salt=str(next(salts))) == expected

    return ask


@contextlib.contextmanager
def traffic(ask, router):
    """Two clients send requests for the length of the block, and any failure is raised."""
    is_over = threading.Event()

    def client():
        while not is_over.wait(0.02):
            ask(router)

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(client) for _ in range(2)]
        try:
            yield
        finally:
            is_over.set()
    for each in clients:
        each.result()


def test_a_decode_worker_of_another_version_prefills_for_itself_and_says_so(servers, ask):
    prefill, decode = servers.worker("prefill"), new_worker(servers, "decode")
    router = servers.router([prefill], [decode]).wait_ready()
    ask(router, times=3)

    old, new = router.workers()
    assert new.handoff_protocol == old.handoff_protocol + 1
    assert new.local_prefill_reason.endswith(f"hand-off protocol, {new.handoff_protocol}")
    assert old.local_prefill_reason is None
    assert router.output.count(new.local_prefill_reason) == 1
    assert router.metric(FALLBACKS) == 3
    assert router.metric('kvferry_router_ready_workers{role="decode"}') == 1
    assert (old.handoffs.open, old.handoffs.failed, new.handoffs.failed) == (0, 0, 0)
    assert "refused a connection" not in prefill.output
    assert decode.admin("/peers/meet", {"endpoint": old.endpoint}).status_code == 409


def test_workers_are_paired_by_version(servers, ask):
    prefills = [servers.worker("prefill"), new_worker(servers, "prefill")]
    decodes = [new_worker(servers, "decode"), servers.worker("decode", *STRICT)]
    router = servers.router(prefills, decodes, "--policy", "round-robin").wait_ready()
    eventually(lambda: not any(one.local_prefill_reason for one in router.workers()))
    ask(router, times=8)
    router.wait_clean()
    assert [one.handoffs.completed for one in router.workers()] == [4, 4, 4, 4]
    assert router.metric(FALLBACKS) == 0


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("roles", [("prefill", "decode"), ("decode", "prefill")], ids="-".join)
def test_a_rolling_upgrade_fails_no_request(servers, ask, roles, order):
    router, *pair = servers.pair(*STRICT, routing=("--handoff-order", order, *NO_WAITING))
    old = dict(zip(("prefill", "decode"), pair, strict=True))
    new = {role: new_worker(servers, role) for role in roles}
    with traffic(ask, router):
        for role in roles:
            add(router, role, new[role])
            ask(router, times=2)
            stop(old[role])
            ask(router, times=2)
            router.admin("/workers/remove", {"url": old[role].url})
            ask(router, times=2)
        eventually(lambda: new["decode"].status().handoffs.completed)
    router.wait_clean()
    assert router.metric(FALLBACKS) >= 4
    assert not any(one.local_prefill_reason or one.handoffs.failed for one in router.workers())


def test_decode_serves_while_the_last_old_worker_is_replaced_at_its_url(servers, ask):
    prefill, decode = servers.worker("prefill"), new_worker(servers, "decode")
    router = servers.router([prefill], [decode], *NO_WAITING).wait_ready()
    with traffic(ask, router):
        stop(prefill)
        ask(router)
        new_worker(servers, "prefill", "--port", prefill.port)
        eventually(lambda: decode.status().handoffs.completed)
    assert router.output.count("prefills for itself") == 1

    # The upgrade is over, so from now on a missing prefill worker is an outage.
    router.admin("/workers/remove", {"url": prefill.url})
    assert router.post(greedy([1, 2, 3])).status_code == 503


def test_an_old_decode_worker_stays_ready_while_the_only_prefill_worker_drains(servers, ask):
    router, prefill, old = servers.pair(*STRICT, "--lease-s", 600, routing=NO_WAITING)
    add(router, "decode", new_worker(servers, "decode"))
    # A ticket that nobody fetches keeps the prefill worker draining.
    prefill.post(greedy([1, 2, 3], kv_transfer_params={"do_remote_decode": True}))
    prefill.signal(signal.SIGTERM)
    eventually(lambda: seen_by(router, prefill).stage == "draining")
    ask(router, times=2)
    assert seen_by(router, old).ready
    assert router.metric(FALLBACKS) == 2

    router.admin("/workers/remove", {"url": prefill.url})
    assert {one.stage for one in router.workers()} == {"waiting for a prefill worker"}
    assert router.post(greedy([1, 2, 3])).status_code == 503


def test_under_fail_a_fleet_of_one_version_does_not_fall_back(servers):
    router, prefill, _ = servers.pair(*STRICT, routing=NO_WAITING)
    stop(prefill)
    assert router.status("decode").stage == "waiting for a prefill worker"
    assert router.post(greedy([1, 2, 3])).status_code == 503


def test_another_version_excuses_neither_a_wrong_key_nor_other_weights(servers, tmp_path):
    (key := tmp_path / "other.key").write_text("another deployment's key, long enough to be one")
    key.chmod(0o600)
    prefills = [servers.worker("prefill"), new_worker(servers, "prefill")]
    stranger = new_worker(servers, "decode", "--key-file", key)
    tuned = new_worker(servers, "decode", model=save_tiny_model(tmp_path / "tuned", seed=1))
    router = servers.router(prefills, [stranger])
    eventually(lambda: all(one.ready for one in router.workers("prefill")))
    router.admin("/workers/add", {"role": "decode", "url": tuned.url})
    eventually(lambda: "cannot fetch" in seen_by(router, tuned).stage)
    assert router.get("/health").status_code == 503

    stop(prefills[1])
    assert not seen_by(router, tuned).ready
    router.admin("/workers/remove", {"url": tuned.url})
    router.admin("/workers/remove", {"url": prefills[1].url})
    assert "its key is not the router's" in seen_by(router, stranger).stage
    assert router.get("/health").status_code == 503
    assert "prefills for itself" not in router.output
