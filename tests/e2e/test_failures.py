"""Clients that leave, workers that die or hang, and the network edge, with real processes."""

import contextlib
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e.servers import at_once, chunks_of, eventually, greedy, hang_up, slow_steps, tokens_of
from tests.tiny_models import reference_tokens

STRICT = ("--on-handoff-failure", "fail")
REMOTE_DECODE = {"kv_transfer_params": {"do_remote_decode": True}}


@pytest.mark.parametrize("order", ["context-first", "generation-first"])
def test_clients_that_leave_at_any_moment_leave_nothing(servers, tiny_model, new_prompt, order):
    flags = (*STRICT, "--lease-s", 600, "--max-batch-tokens", 64, "--max-batch-size", 2)
    router, _, decode = servers.pair(*flags, "--transport=tcp", routing=("--handoff-order", order))
    prompts = [new_prompt(length) for length in (40, 130, 260, 400)]
    expected = [reference_tokens(tiny_model, prompt, 8) for prompt in prompts]

    def request(number):
        draw, fields = random.Random(number), {"cache_salt": str(number)}
        which = draw.randrange(len(prompts))
        if number % 5 == 0:
            assert router.tokens(prompts[which], **fields) == expected[which]
        else:
            after_s = None if number % 5 == 1 else draw.expovariate(1 / 0.05)
            hang_up(router, greedy(prompts[which], 1500, **fields), after_s)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(request, range(200)))
    router.wait_clean()
    assert 80 <= decode.status().handoffs.completed < 200


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_restarted_on_its_port_is_served_at_once(servers, tiny_model, new_prompt, role):
    router, *pair = servers.pair(*STRICT, "--lease-s", 2)
    workers = dict(zip(("prefill", "decode"), pair, strict=True))
    (survivor,) = [psutil.Process(workers[other].pid) for other in workers if other != role]
    prompt, footprints = new_prompt(70), []
    expected = reference_tokens(tiny_model, prompt, 8)

    for life in range(20):
        assert router.tokens(prompt, cache_salt=str(life)) == expected
        assert workers["decode"].status().handoffs.tokens >= len(prompt)
        footprints.append(footprint(survivor))
        stale = workers["prefill"].post(greedy(prompt) | REMOTE_DECODE).json()["kv_transfer_params"]
        workers[role].kill()
        size = ("--cache-tokens", 1024 + 512 * life)
        workers[role] = servers.worker(role, *STRICT, *size, "--port", workers[role].port)
        workers[role].wait_ready()
        if role == "prefill":
            refused = workers["decode"].post(greedy(prompt, kv_transfer_params=stale))
            assert refused.status_code == 502

    router.wait_clean()
    most = [max(values[:3]) + 4 for values in zip(*footprints, strict=True)]
    eventually(lambda: all(map(int.__le__, footprint(survivor), most)), what=lambda: footprints)


def footprint(process):
    """Descriptors and mapped pools: what a worker keeps for each peer."""
    with open(f"/proc/{process.pid}/maps") as maps:
        pools = {line.split()[4] for line in maps if "memfd:" in line}
    return process.num_fds(), len(pools)


def test_a_stopped_prefill_worker_holds_up_nobody_else(servers, tiny_model, new_prompt):
    stopped, healthy = servers.worker("prefill"), servers.worker("prefill")
    decode = servers.worker("decode", "--handoff-timeout-s", 2)
    flags = ("--policy", "round-robin", "--worker-timeout-s", 5)
    router = servers.router([stopped, healthy], [decode], *flags).wait_ready()
    prompts = [new_prompt(60) for _ in range(7)]
    expected = [reference_tokens(tiny_model, prompt, 8) for prompt in prompts]
    orphan = stopped.post(greedy(prompts[6]) | REMOTE_DECODE).json()["kv_transfer_params"]

    with router.stream(greedy(new_prompt(30), 1500)) as response, ThreadPoolExecutor(7) as pool:
        stopped.signal(signal.SIGSTOP)
        answers = [pool.submit(router.tokens, prompt) for prompt in prompts[:6]]
        answers.append(pool.submit(decode.tokens, prompts[6], kv_transfer_params=orphan))
        assert router.get("/health").status_code == 200
        assert len(tokens_of(chunks_of(response))) == 1500
        assert [answer.result() for answer in answers] == expected
    assert router.metric("kvferry_router_retries_total") >= 1
    # The orphan, and one more if the router took the stopped worker for idle and called both.
    assert decode.status().handoffs.recomputed in (1, 2)

    stopped.kill()
    assert at_once(router.tokens, prompts) == expected
    healthy.wait_clean()
    decode.wait_clean()


def test_a_dead_decode_worker_ends_its_streams_and_hands_on_the_rest(
    servers, tiny_model, new_prompt
):
    router, prefill, doomed = servers.pair("--lease-s", 600)
    prompt, spare = new_prompt(60), servers.worker("decode")
    spare.wait_ready()
    with router.stream(greedy(new_prompt(30), 2000)) as response, ThreadPoolExecutor(1) as pool:
        doomed.signal(signal.SIGSTOP)
        unstarted = pool.submit(router.tokens, prompt)
        eventually(lambda: router.metric("kvferry_router_queue_seconds_count") == 2)
        router.admin("/workers/add", {"url": spare.url, "role": "decode"})
        doomed.kill()
        assert list(chunks_of(response))[-1]["error"]["code"] == "worker_lost"
        assert unstarted.result() == reference_tokens(tiny_model, prompt, 8)
    prefill.wait_clean()
    assert spare.status().handoffs.completed == 1


def test_a_decode_worker_that_stays_stopped_loses_its_streams(servers, new_prompt):
    decode = servers.worker("decode", prepare=slow_steps)
    router = servers.router([], [decode], "--worker-timeout-s", 1).wait_ready()
    with router.stream(greedy(new_prompt(30), 2000), timeout=20) as response:
        decode.signal(signal.SIGSTOP)
        assert list(chunks_of(response))[-1]["error"]["code"] == "worker_lost"


def listeners(server):
    connections = psutil.Process(server.pid).net_connections("inet")
    return [one.laddr for one in connections if one.status == psutil.CONN_LISTEN]


def test_listeners_are_on_loopback_and_survive_rubbish(servers, tiny_model, new_prompt):
    router, *workers = servers.pair(*STRICT, "--transport", "tcp")
    rubbish = [
        b"\x00\x00",
        b"\xff" * 64,
        b"\x10\x00\x00\x00short",
        random.Random(0).randbytes(2**16),
    ]
    for server in (router, *workers):
        memory_before = psutil.Process(server.pid).memory_info().rss
        assert {address.ip for address in listeners(server)} == {"127.0.0.1"}
        for address in listeners(server):
            for frame in rubbish:
                with socket.create_connection(address) as peer, contextlib.suppress(OSError):
                    peer.sendall(frame)
        server.get("/status")
        assert psutil.Process(server.pid).memory_info().rss < memory_before + 64 * 2**20
    prompt = new_prompt(50)
    assert router.tokens(prompt) == reference_tokens(tiny_model, prompt, 8)
    router.wait_clean()


def test_neither_a_client_nor_another_key_can_point_a_worker_elsewhere(
    servers, tiny_model, new_prompt, tmp_path
):
    (key := tmp_path / "other.key").write_text("another deployment's key, long enough to be one")
    key.chmod(0o600)
    stranger = servers.worker("prefill", "--key-file", key)
    router, _, decode = servers.pair(*STRICT)
    prompt = new_prompt(50)
    foreign = stranger.post(greedy(prompt) | REMOTE_DECODE).json()["kv_transfer_params"]
    assert decode.admin("/peers/meet", {"endpoint": stranger.status().endpoint}).status_code == 409
    (address, *_) = [one for one in listeners(stranger) if one.port != stranger.port]
    stranger.kill()

    with socket.create_server(address) as mock:
        params = foreign | {"remote_host": address.ip, "remote_port": address.port}
        assert decode.post(greedy(prompt, kv_transfer_params=params)).status_code == 502
        tokens = router.tokens(prompt, kv_transfer_params=params)
        assert tokens == reference_tokens(tiny_model, prompt, 8)
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
    router.wait_clean()


@pytest.mark.parametrize("decode_host", ["::1", "127.0.0.1"])
def test_ipv6_workers_hand_off(servers, tiny_model, new_prompt, decode_host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    prefill = servers.worker("prefill", "--transport=tcp", "--host=::1")
    decode = servers.worker("decode", "--transport=tcp", "--host", decode_host, *STRICT)
    router = servers.router([prefill], [decode], "--host=::1").wait_ready()
    prompt = new_prompt(50)
    assert router.tokens(prompt) == reference_tokens(tiny_model, prompt, 8)
    assert router.status("prefill").url == prefill.status().url == f"http://[::1]:{prefill.port}"
    assert decode.status().handoffs.tokens == 50


def test_eight_workers_start_together_on_automatic_ports(servers, tiny_model, new_prompt):
    workers = [servers.worker(role, *STRICT) for role in ["prefill"] * 4 + ["decode"] * 4]
    router = servers.router(workers[:4], workers[4:], "--policy", "round-robin").wait_ready()
    prompt, turns = new_prompt(50), iter(range(10_000))
    expected = reference_tokens(tiny_model, prompt, 8)

    def all_have_worked():
        assert router.tokens(prompt, cache_salt=str(next(turns))) == expected
        return all(worker.handoffs.bytes for worker in router.workers())

    eventually(all_have_worked, what=router.workers)
    router.wait_clean()


def without_nixl():
    sys.modules.update(dict.fromkeys(["nixl", "nixl_cu12", "nixl_cu13"]))


def test_a_slower_transport_is_reported_and_a_named_one_is_never_replaced(
    servers, tiny_model, new_prompt
):
    prefill = servers.worker("prefill", "--transport", "tcp")
    automatic, insistent = servers.worker("decode"), servers.worker("decode", "--transport=local")
    router = servers.router([prefill], [automatic, insistent])
    eventually(lambda: "cannot fetch" in router.workers()[2].stage and router.workers()[1].ready)

    prompt = new_prompt(50)
    assert router.tokens(prompt) == reference_tokens(tiny_model, prompt, 8)
    status = automatic.status()
    assert (status.transport, status.handoffs.tokens) == ("tcp", 50)
    assert "local" in status.transport_reason
    assert status.transport_reason in automatic.output
    assert "local" in router.workers()[2].stage

    impossible = servers.worker("decode", "--transport=nixl", prepare=without_nixl)
    assert impossible.exit_code() == 1
    assert "nixl" in impossible.output.splitlines()[-1]
