"""SmolLM2 on a real prefill vLLM and a real decode vLLM, against a third that works alone."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.integrations.vllm.servers import MODEL, Server, needs_vllm, on_the_cpu
from tests.remote import eventually

pytestmark = [*needs_vllm, on_the_cpu]

BLOCK = 128
BLOCK_BYTES = BLOCK * 30 * 2 * 3 * 64 * 4
LEASE_S = 8
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Une traversée en ferry dure",
    "渡轮每天早上七点出发，",  # noqa: RUF001
    "1, 1, 2, 3, 5, 8, 13,",
    "Dear harbour master, 🚢 ",
    "SELECT name FROM ships WHERE",
    "The ferry left the quay at dawn, and the gulls followed it. " * 12,
    "Q: What is a tide?\nA: The rise and fall of the sea.\n" * 9 + "Q: What is a wave?\nA:",
]


def random_prompt(num_tokens, seed):
    return random.Random(f"{seed}/{num_tokens}").choices(range(100, 40000), k=num_tokens)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with ExitStack() as stack:

        def start(name, **options):
            tools = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
            return stack.enter_context(Server.vllm(logs / name, MODEL, *tools, **options))

        servers = {
            "alone": start("alone", core=0),
            "prefill": start("prefill", core=0, role="kv_producer", lease_s=LEASE_S),
            "decode": start("decode", core=1, role="kv_consumer", policy="recompute"),
        }
        fleet = SimpleNamespace(**{name: server.ready() for name, server in servers.items()})
        router = Server.router(logs / "router", fleet.prefill, fleet.decode)
        fleet.router = stack.enter_context(router).ready()
        yield fleet


@pytest.fixture(autouse=True)
def _no_block_stays_held(fleet, request):
    yield
    eventually(lambda: not fleet.decode.holds_blocks())
    if "killed" not in request.node.name:
        eventually(lambda: not fleet.prefill.holds_blocks())


def test_twenty_prompts_give_a_single_servers_tokens_from_kv_that_moved(fleet):
    lengths = 2, 3, 31, BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK, 2 * BLOCK + 1, 400, 700
    prompts = [*TEXTS, *(random_prompt(length, "varied") for length in lengths)]
    assert len(prompts) == 20

    def counters():
        return (
            fleet.decode.num_received(),
            fleet.decode.metric("kvferry_handoff_bytes_total"),
            fleet.decode.metric("prompt_tokens_by_source_total", source="local_compute"),
        )

    before = counters()
    with ThreadPoolExecutor(4) as clients:
        wanted = [reply.json() for reply in clients.map(fleet.alone.post, prompts)]
        got = list(clients.map(fleet.router.tokens, prompts))
    assert got == [reply["choices"][0]["token_ids"] for reply in wanted]
    moved = [reply["usage"]["prompt_tokens"] - 1 for reply in wanted]
    num_tokens, size_bytes, num_computed = (a - b for a, b in zip(counters(), before, strict=True))
    assert num_tokens == sum(moved)
    assert size_bytes == sum(-(-count // BLOCK) for count in moved) * BLOCK_BYTES
    assert num_computed == len(prompts)
    assert "comes by local" in fleet.decode.log
    assert "through a socket" not in fleet.decode.log


def test_only_missing_blocks_move_and_a_full_hit_frees_prefill(fleet):
    prompt = random_prompt(2 * BLOCK + 1, "hit")
    branch = prompt[:BLOCK] + random_prompt(41, "branch")
    expiries = fleet.prefill.num_failures("lease_expired")
    for each, num_moved in ((prompt, 2 * BLOCK), (prompt, 0), (branch, 40)):
        before = fleet.decode.num_received()
        assert fleet.router.tokens(each) == fleet.alone.tokens(each)
        assert fleet.decode.num_received() - before == num_moved
        eventually(lambda: not fleet.prefill.holds_blocks())
    assert fleet.prefill.num_failures("lease_expired") == expiries


def test_a_one_token_prompt_needs_no_ticket(fleet):
    assert fleet.prefill.prefill([504]) is None
    assert fleet.router.tokens([504]) == fleet.alone.tokens([504])


def test_several_choices_share_one_load(fleet):
    prompt, fields = random_prompt(BLOCK + 9, "choices"), {"n": 3, "temperature": 1, "seed": 7}
    before = fleet.decode.num_received(), fleet.decode.num_failures("bad_ticket")
    got, wanted = (
        [choice["token_ids"] for choice in server.post(prompt, **fields).json()["choices"]]
        for server in (fleet.router, fleet.alone)
    )
    assert got == wanted
    assert fleet.decode.num_received() == before[0] + BLOCK + 8
    assert fleet.decode.num_failures("bad_ticket") == before[1]


def test_the_router_passes_on_tools_and_response_format(fleet):
    schema = {
        "type": "object",
        "properties": {"port": {"enum": ["Dover", "Calais"]}},
        "required": ["port"],
        "additionalProperties": False,
    }

    def chat(text, **fields):
        body = {"model": "model", "messages": [{"role": "user", "content": text}], "temperature": 0}
        url = f"{fleet.router.url}/v1/chat/completions"
        reply = httpx.post(url, json=body | fields | {"max_tokens": 80}, timeout=240)
        assert reply.is_success, reply.text
        return reply.json()["choices"][0]["message"]

    before = fleet.decode.metric("kvferry_handoff_seconds_count")
    shape = {"type": "json_schema", "json_schema": {"name": "port", "schema": schema}}
    message = chat("Name a port, in JSON.", response_format=shape)
    assert json.loads(message["content"])["port"] in ("Dover", "Calais")
    choice = {"type": "function", "function": {"name": "reserve_cabin"}}
    tool = choice | {"function": choice["function"] | {"parameters": schema, "strict": True}}
    message = chat("Book a ferry.", tools=[tool], tool_choice=choice)
    assert "reserve_cabin" in json.dumps(message)
    assert fleet.decode.metric("kvferry_handoff_seconds_count") == before + 2


def test_a_ticket_for_another_prompt_is_refused_and_the_prompt_recomputed(fleet):
    params, prompt = fleet.prefill.prefill(random_prompt(50, "one")), random_prompt(50, "other")
    before = fleet.decode.num_failures("bad_ticket")
    assert fleet.decode.tokens(prompt, params) == fleet.alone.tokens(prompt)
    assert fleet.decode.num_failures("bad_ticket") == before + 1


def test_a_request_that_decode_rejects_frees_prefill_before_the_lease_ends(fleet):
    prompt, before = random_prompt(50, "rejected"), fleet.prefill.num_failures("cancelled")
    reply = fleet.decode.post(prompt, fleet.prefill.prefill(prompt), max_tokens=10**6)
    assert reply.status_code == 400
    eventually(lambda: fleet.prefill.num_failures("cancelled") == before + 1)


def test_blocks_that_nobody_fetches_are_held_until_the_lease_ends(fleet):
    before = fleet.prefill.num_failures("lease_expired")
    fleet.prefill.prefill(random_prompt(50, "unclaimed"))
    assert fleet.prefill.holds_blocks()
    eventually(lambda: fleet.prefill.num_failures("lease_expired") == before + 1)


def test_a_request_aborted_while_it_loads_leaves_both_serving(fleet):
    prompt, before = random_prompt(200, "aborted"), fleet.decode.num_failures("cancelled")
    params = fleet.prefill.prefill(prompt)
    fleet.prefill.signal(signal.SIGSTOP)
    try:
        with pytest.raises(httpx.ReadTimeout):
            fleet.decode.post(prompt, params, timeout=3)
        eventually(lambda: fleet.decode.num_failures("cancelled") == before + 1)
        eventually(lambda: not fleet.decode.holds_blocks())
    finally:
        fleet.prefill.signal(signal.SIGCONT)
    assert fleet.decode.tokens(prompt, fleet.prefill.prefill(prompt)) == fleet.alone.tokens(prompt)


def test_a_prefill_killed_during_a_load_leaves_decode_serving(fleet):
    """Last, as it leaves no prefill."""
    loading, late = random_prompt(200, "loading"), random_prompt(50, "late")
    params = [fleet.prefill.prefill(prompt) for prompt in (loading, late)]
    fleet.prefill.signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as client:
        answer = client.submit(fleet.decode.tokens, loading, params[0])
        eventually(fleet.decode.holds_blocks)
        fleet.prefill.kill()
        assert answer.result() == fleet.alone.tokens(loading)
    assert fleet.decode.tokens(late, params[1]) == fleet.alone.tokens(late)
    assert fleet.decode.num_failures("peer_lost") == 2
    assert fleet.decode.tokens(TEXTS[0]) == fleet.alone.tokens(TEXTS[0])
