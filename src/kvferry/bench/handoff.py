"""`kvferry bench handoff`: whole hand-offs, from the receiver's call to committed pages."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from kvferry.bench.partner import Partner
from kvferry.bench.pieces import Case, Pair, interleave
from kvferry.bench.ranks import MODEL_ID, NUM_LAYERS, TOKEN_BYTES, Rank, Shard
from kvferry.bench.report import Report, Row
from kvferry.bench.transfer import rate_rows
from kvferry.errors import KVFerryError
from kvferry.handoff import issue_ticket
from kvferry.memory import Device
from kvferry.transport import TransferOp, load_key

_TENSOR_PARALLEL = 4
_PREFILL_CHUNKS = 8
_BACK_TO_BACK = 7
_PAGE_BYTES = 16 * TOKEN_BYTES


def bench_handoff(
    device: Device,
    num_tokens: int | None = None,
    prefill_tokens_per_s: float | None = None,
    repeats: int = 15,
) -> Report:
    num_tokens = num_tokens or (8192 if device.is_cuda else 2048)
    if num_tokens % 32:
        raise KVFerryError(f"--tokens must be a multiple of 32, not {num_tokens}")
    pace = prefill_tokens_per_s or (30_000 if device.is_cuda else 5_000)
    with ExitStack() as stack:
        pair = stack.enter_context(Pair(device, num_tokens * TOKEN_BYTES))
        ranks = _Ranks(device, stack)
        rows, notes = _against_peers(ranks, pair, num_tokens, repeats)
        rows += _between_layouts(ranks, num_tokens, repeats)
        rows += _in_both_orders(ranks, num_tokens, pace, min(repeats, 3))
        rows += _at_two_lengths(ranks, num_tokens, repeats)
    return Report(f"Hand-offs in {MODEL_ID}", rows, notes)


class _Ranks:
    """A process for each source rank and each receiving rank."""

    def __init__(self, device: Device, stack: ExitStack) -> None:
        self.sources, self.receivers = (
            [
                stack.enter_context(Partner(Rank, device, rank, seed=2 * rank + side))
                for rank in range(_TENSOR_PARALLEL)
            ]
            for side in range(2)
        )

    def connect(self, theirs: Shard, ours: Shard) -> Callable[[], str]:
        """Returns a function that issues tickets."""
        sources = [each.start(Rank.open, theirs) for each in self.sources[: theirs.num_ranks]]
        for receiver in self.receivers[: ours.num_ranks]:
            receiver.start(Rank.open, ours)
        endpoints = [source.result() for source in sources]
        for receiver in self.receivers[: ours.num_ranks]:
            receiver.call(Rank.meet, ours, endpoints)
        return lambda: issue_ticket(load_key(), MODEL_ID, theirs.prompt, endpoints)

    def timer(self, theirs: Shard, ours: Shard, busy: bool = False) -> Callable[[], float]:
        """Times the slowest receiving rank. The checksum checks every byte."""
        issue = self.connect(theirs, ours)

        def run() -> float:
            ticket = issue()
            for source in self.sources[: theirs.num_ranks]:
                source.call(Rank.publish, theirs, ticket)
            if busy:
                self.sources[0].call(Rank.keep_busy, True)
            at = time.monotonic() + (0.05 if busy else 0.005)
            fetches = [
                r.start(Rank.fetch, ours, ticket, at) for r in self.receivers[: ours.num_ranks]
            ]
            seconds = max(end - start for start, end in (fetch.result() for fetch in fetches))
            if busy:
                self.sources[0].call(Rank.keep_busy, False)
            return seconds

        run()
        return run

    def back_to_back(self, shard: Shard) -> Callable[[], float]:
        """Times hand-offs that follow each other without a pause, as a busy worker's do."""
        issue = self.connect(shard, shard)

        def run() -> float:
            tickets = [issue() for _ in range(_BACK_TO_BACK)]
            for ticket in tickets:
                self.sources[0].call(Rank.publish, shard, ticket)
            return self.receivers[0].call(Rank.fetch_each, shard, tickets)

        return run

    def close_shards(self) -> None:
        for each in (*self.receivers, *self.sources):
            each.call(Rank.close)


def _against_peers(
    ranks: _Ranks, pair: Pair, num_tokens: int, repeats: int
) -> tuple[list[Row], list[str]]:
    shard, notes = Shard(num_tokens), []
    pages = Case(TransferOp.READ, _PAGE_BYTES)
    timers = {
        "limit": pair.timer("limit", pages),
        "kvferry": ranks.timer(shard, shard),
        "kvferry, back to back": ranks.back_to_back(shard),
        "kvferry, prefill busy": ranks.timer(shard, shard, busy=True),
        "the source's sums": lambda: ranks.sources[0].call(Rank.time_sums, shard),
    }
    try:
        pair.open("nixl")
    except KVFerryError as error:
        notes.append(f"nixl is left out: {error}")
    else:
        timers["nixl, whole pages"] = pair.timer("nixl", pages)
        per_layer = Case(TransferOp.READ, _PAGE_BYTES // NUM_LAYERS // 2)
        timers["nixl, K and V per layer"] = pair.timer("nixl", per_layer)
    times = interleave(timers, repeats)
    return rate_rows(f"{num_tokens:,} tokens", times, num_tokens * TOKEN_BYTES), notes


def _between_layouts(ranks: _Ranks, num_tokens: int, repeats: int) -> list[Row]:
    """Each is beside equal layouts that bring the same bytes to the same receivers."""
    whole, split = Shard(num_tokens), Shard(num_tokens, num_ranks=_TENSOR_PARALLEL)
    cases = {
        f"TP1 to TP{_TENSOR_PARALLEL}": (whole, split),
        f"TP{_TENSOR_PARALLEL} to TP1": (split, whole),
        "16 to 32 tokens a page": (whole, Shard(num_tokens, tokens_per_page=32)),
    }
    rows = []
    for name, (theirs, ours) in cases.items():
        timers = {"equal layouts": ranks.timer(ours, ours), "kvferry": ranks.timer(theirs, ours)}
        rows += rate_rows(name, interleave(timers, repeats), num_tokens * TOKEN_BYTES)
    ranks.close_shards()
    return rows


def _in_both_orders(ranks: _Ranks, num_tokens: int, pace: float, repeats: int) -> list[Row]:
    shard = Shard(num_tokens, transport="tcp")
    issue, chunk_s = ranks.connect(shard, shard), num_tokens / _PREFILL_CHUNKS / pace

    def wait_after_prefill(early: bool) -> float:
        ticket = issue()
        prefill = ranks.sources[0].start(
            Rank.prefill, shard, ticket, _PREFILL_CHUNKS, chunk_s, early
        )
        _, committed = ranks.receivers[0].call(Rank.fetch, shard, ticket)
        return committed - prefill.result()

    wait_after_prefill(False)
    timers = {
        "context-first": lambda: wait_after_prefill(False),
        "generation-first": lambda: wait_after_prefill(True),
    }
    case = f"wait after {_PREFILL_CHUNKS} chunks at {pace:,.0f} tokens/s, tcp"
    rows = [Row(case, order, seconds) for order, seconds in interleave(timers, repeats).items()]
    ranks.close_shards()
    return rows


def _at_two_lengths(ranks: _Ranks, num_tokens: int, repeats: int) -> list[Row]:
    shards = Shard(num_tokens), Shard(10 * num_tokens)
    timers = {f"{shard.num_tokens:,} tokens": ranks.timer(shard, shard) for shard in shards}
    return [Row("ten times the tokens", *each) for each in interleave(timers, repeats).items()]
