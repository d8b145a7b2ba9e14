import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

from kvferry.bench import handoff, pieces, ranks, transfer
from kvferry.bench.pieces import Case, Side
from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt, Transceiver
from kvferry.memory import HOST
from kvferry.transport import TransferOp
from tests.transport.owner import needs_nixl

CALL_ROWS = [
    *(f"{call} to received" for call in ("receive", "expect", "publish")),
    *("publish, new cache pages", "publish, sent before"),
]


class InThisProcess:
    """Stands in for a partner process, which would spend seconds importing torch."""

    def __init__(self, make, *args, **kwargs):
        self._target, self._thread = make(*args, **kwargs), ThreadPoolExecutor(1)

    def start(self, method, *args):
        return self._thread.submit(method, self._target, *args)

    def call(self, method, *args):
        return self.start(method, *args).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if isinstance(self._target, ranks.Rank):
            self._target.close()
        self._thread.shutdown()


@needs_nixl
def test_the_transfer_benchmark_times_every_system_on_every_case(monkeypatch):
    monkeypatch.setattr(transfer, "_split_rows", lambda *_: [])
    report = transfer.bench_transfer(HOST, 2 << 20, repeats=1)
    systems = {"limit", "kvferry-local", "kvferry-tcp", "kvferry-nixl", "nixl", "nixl-tcp"}
    cases = {f"host {op} {size}" for op in ("READ", "WRITE") for size in transfer.PIECES}
    assert {(row.case, row.system) for row in report.rows} >= set(product(cases, systems))


def test_the_check_after_a_copy_notices_one_misplaced_piece():
    side, case = Side(HOST, 1 << 20), Case(TransferOp.READ, 4096)
    source, target = side.buffer("nixl").view(2, -1, 4096)
    sources, targets = case.order(1 << 20)
    target[targets] = source[sources]
    assert side.has_landed("nixl", case)
    target[7] = target[8]
    assert not side.has_landed("nixl", case)


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(handoff, "Partner", InThisProcess)
    monkeypatch.setattr(pieces, "Partner", InThisProcess)


@pytest.fixture
def rank():
    rank = ranks.Rank(HOST, rank=0, seed=0)
    yield rank
    rank.close()


def test_the_handoff_benchmark_runs_every_case(in_this_process, monkeypatch):
    def refuse(*_):
        raise KVFerryError("it is not installed")

    monkeypatch.setattr(pieces.Pair, "open", refuse)
    report = handoff.bench_handoff(HOST, 32, repeats=1)
    assert [row.system for row in report.rows] == [
        *["limit", "kvferry", "kvferry, back to back", "kvferry, prefill busy"],
        *CALL_ROWS * 2,
        *["Llama, 400 tokens", "Qwen3.5-9B"] * 2,
        *["equal layouts", "kvferry"] * 3,
        *["32 tokens", "320 tokens", "context-first", "generation-first"],
    ]
    assert all(row.seconds > 0 for row in report.rows)
    assert re.search(r"\d+ threads .* \d+ connections", report.notes[1])
    assert report.notes[2] == "nixl is left out: it is not installed"


def test_a_quick_handoff_benchmark_times_each_call_at_three_lengths(in_this_process):
    rows = handoff.bench_handoff(HOST, 128, repeats=1, quick=True).rows
    cases = ["128 tokens", "32 tokens", "16 tokens"]
    assert [(row.case, row.system) for row in rows[:-4]] == list(product(cases, CALL_ROWS))
    assert [row.system for row in rows[-4:]] == ["Llama, 432 tokens", "Qwen3.5-9B"] * 2
    assert all(row.details["woken_ms"] > 0 for row in rows)


def test_the_handoff_benchmark_notices_pages_in_the_wrong_order(in_this_process, monkeypatch):
    receive = Transceiver.receive
    monkeypatch.setattr(
        Transceiver, "receive", lambda self, id, pages: receive(self, id, [pages[0][::-1].copy()])
    )
    with pytest.raises(KVFerryError, match="received other KV"):
        handoff.bench_handoff(HOST, 32, repeats=1, quick=True)


def test_a_rank_with_a_cache_scatters_new_prompts_and_reuses_the_pages_of_a_repeat(rank):
    shard = ranks.Shard(512, has_cache=True)
    rank.open(shard)
    side, pages, num_cached = rank._shards[shard], [], []
    for salt in "aabbcc":
        rank.place(shard, Prompt(range(512), salt=salt))
        rank.publish(512)
        pages.append(side.pages.tolist())
        num_cached.append(side.sequence.num_cached)
    assert num_cached == [0, 512] * 3
    assert pages[::2] == pages[1::2]
    assert (abs(np.diff(pages)) == 1).mean() < 0.25


def test_a_footprint_counts_threads_and_connections_but_no_listener_or_socket_pair(rank):
    rank.open(ranks.Shard(32))
    before, done = rank.footprint(), threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    left, right = socket.socketpair()
    with left, right, socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()), listener.accept()[0]:
            gained = rank.footprint() - before
        done.set()
    assert gained.tolist() == [1, 1, 2]
