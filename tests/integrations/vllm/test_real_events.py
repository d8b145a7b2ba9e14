"""The router follows a real vLLM server's KV events, and counts its real tokens."""

import json
import sys
from contextlib import contextmanager

import httpx

from kvferry.bench.serve_systems import free_port
from tests.integrations.vllm.servers import MODEL, Server, needs_vllm, on_the_cpu
from tests.remote import eventually

pytestmark = [*needs_vllm, on_the_cpu]

LOCAL = 'kvferry_router_prompts_total{prefill="local"}'


@contextmanager
def router_before(log, server, events):
    """The one server is listed in both roles, so the router's count shows what it believes."""
    port, twin = free_port(), server.url.replace("127.0.0.1", "localhost")
    command = [sys.executable, "-m", "kvferry", "router", "--port", str(port), "--prefill", twin]
    command += ["--decode", server.url, "--worker-events", f"{server.url}={events}"]
    with Server(log, port, command) as router:
        yield router.ready()


def knowledge(router):
    return httpx.get(f"{router.url}/status").json()["workers"][-1]["cache_knowledge"]


def skips_prefill(router, messages, **fields):
    def count():
        lines = httpx.get(f"{router.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(LOCAL))

    before, body = count(), {"model": "model", "messages": messages, "max_tokens": 4} | fields
    httpx.post(f"{router.url}/v1/chat/completions", json=body, timeout=120).raise_for_status()
    return count() > before


def test_the_router_knows_what_vllm_holds_also_after_its_own_restart(tmp_path):
    ports = free_port(), free_port()
    config = {"enable_kv_cache_events": True, "publisher": "zmq"}
    config |= {"endpoint": f"tcp://*:{ports[0]}", "replay_endpoint": f"tcp://*:{ports[1]}"}
    flags = ("--enable-prefix-caching", "--kv-events-config", json.dumps(config))
    events = ",".join(f"tcp://127.0.0.1:{port}" for port in ports)
    first = [{"role": "user", "content": "The ferry left the quay at dawn. " * 60}]
    second = [*first, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    with Server.vllm(tmp_path / "vllm", MODEL, *flags) as server:
        with router_before(tmp_path / "first", server.ready(), events) as router:
            assert not skips_prefill(router, first)
            eventually(lambda: knowledge(router) == "events")
            assert skips_prefill(router, second)
            assert not skips_prefill(router, second, cache_salt="pepper")
            assert skips_prefill(router, second, cache_salt="pepper")
        with router_before(tmp_path / "second", server, events) as router:
            eventually(lambda: knowledge(router) == "events")
            assert skips_prefill(router, second)
            httpx.post(f"{server.url}/reset_prefix_cache").raise_for_status()
            server.tokens([1, 2, 3])  # vLLM publishes only at the end of a step.
            assert not skips_prefill(router, second)
