from concurrent.futures import ThreadPoolExecutor
from itertools import product

from kvferry.bench import handoff, pieces, ranks, transfer
from kvferry.bench.pieces import Case, Side
from kvferry.memory import HOST
from kvferry.transport import TransferOp
from tests.transport.owner import needs_nixl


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
    assert side.has_landed("nixl", case, False)
    target[7] = target[8]
    assert not side.has_landed("nixl", case, False)


def test_the_handoff_benchmark_runs_every_case(monkeypatch):
    monkeypatch.setattr(handoff, "Partner", InThisProcess)
    monkeypatch.setattr(pieces.Pair, "__init__", lambda *_: None)
    monkeypatch.setattr(pieces.Pair, "__exit__", lambda *_: None)
    monkeypatch.setattr(handoff, "_against_peers", lambda *_: ([], []))
    rows = handoff.bench_handoff(HOST, 32, repeats=1).rows
    assert [row.system for row in rows] == [
        *["equal layouts", "kvferry"] * 3,
        *["context-first", "generation-first", "32 tokens", "320 tokens"],
    ]
