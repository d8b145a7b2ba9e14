"""`kvferry serve --ray` on a real cluster of two nodes.

Ray listens on every interface, so the test runs itself again in a network namespace that has
nothing but loopback.
"""

import importlib.util
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.e2e.servers import eventually, is_running
from tests.tiny_models import reference_tokens

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")

INSIDE = "KVFERRY_TEST_NAMESPACE"
NODES = ("127.0.0.2", "127.0.0.3")
ADDRESS = f"{NODES[0]}:6379"
# Its own process ids too, so that whatever Ray has started ends with the namespace.
UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")


def start_cluster(folder):
    for node in NODES:
        own = (f"--node-ip-address={node}", "--num-cpus=1", f"--object-store-memory={2**27}")
        head = (
            "--head",
            "--include-dashboard=false",
            "--disable-usage-stats",
            "--temp-dir",
            folder,
        )
        join = head if node == NODES[0] else ("--address", ADDRESS)
        subprocess.run(
            [sys.executable, "-m", "ray.scripts.scripts", "start", *own, *join], check=True
        )


def run_in_namespace(request):
    loopback = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, *loopback, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    # Not under tmp_path: Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as folder:
        test = (sys.executable, "-m", "pytest", f"{__file__}::{request.node.name}")
        env = os.environ | {INSIDE: folder, "RAY_USAGE_STATS_ENABLED": "0"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        subprocess.run([*UNSHARE, *loopback, *test, f"--basetemp={folder}/t"], env=env, check=True)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_workers_on_two_nodes_are_replaced_under_load(request):
    if INSIDE not in os.environ:
        run_in_namespace(request)
        return
    servers, model, new_prompt = map(
        request.getfixturevalue, ("servers", "tiny_model", "new_prompt")
    )
    start_cluster(os.environ[INSIDE])
    flags = ("--ray", ADDRESS, "--port", 0, "--cache-tokens", 4096, "--transport", "tcp")
    flags += ("--restart-wait-s", 240)
    server = servers.run("serve", model, *flags, fork=False)
    assert {httpx.URL(worker.url).host for worker in server.workers()} == set(NODES)

    prompt, stop = new_prompt(100), threading.Event()
    expected = reference_tokens(model, prompt, 8)

    def keep_asking(client):
        for turn in itertools.takewhile(lambda _: not stop.wait(0.05), itertools.count()):
            assert server.tokens(prompt, cache_salt=f"{client}.{turn}") == expected

    def kill_and_see_replaced(role, pid):
        old = server.status(role).pid
        os.kill(pid, signal.SIGKILL)
        eventually(
            lambda: any(one.pid != old and one.handoffs.bytes for one in server.workers(role)), 240
        )

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_asking, client) for client in range(3)]
        try:
            eventually(lambda: server.status("decode").handoffs.completed > 5)
            kill_and_see_replaced("prefill", server.status("prefill").pid)
            actor = psutil.Process(server.status("decode").pid).parent()
            kill_and_see_replaced("decode", actor.pid)
        finally:
            stop.set()
        for client in clients:
            client.result()

    server.wait_clean()
    pids = [worker.pid for worker in server.workers()]
    server.kill()
    eventually(lambda: not any(map(is_running, pids)))


def test_an_address_with_no_cluster_is_one_line(servers, tiny_model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        server = servers.run("serve", tiny_model, "--port", 0, "--ray", address)
        assert server.exit_code() == 1
    assert server.output.startswith(f"error: no Ray cluster at {address}")
