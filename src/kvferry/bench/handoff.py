"""`kvferry bench handoff`: whole hand-offs, from a `Transceiver` call until the KV arrives."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from kvferry.bench.partner import Partner
from kvferry.bench.pieces import BUDGET_S, Case, Pair
from kvferry.bench.ranks import TOKEN_BYTES, Rank, Shard
from kvferry.bench.report import Report, Row, gpu_name
from kvferry.bench.shapes import HYBRID_KV, HYBRID_STATE, MODEL_ID
from kvferry.bench.turns import take_turns
from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt, issue_ticket
from kvferry.memory import Device
from kvferry.transport import TransferOp, load_key

_TENSOR_PARALLEL = 4
_PREFILL_CHUNKS = 8
_BACK_TO_BACK = 7
_PAUSE_S = 0.005
_POLLING = "The receiver polls in a tight loop. 'If asleep' is for one that waits for on_progress."
_METHOD = (
    "A time is a median, from the call that is named, or else from expect, until poll reports the "
    "pages as received. The limit is one contiguous copy. NIXL's time is for the copy alone."
)

_Timer = Callable[[bool], float]
"""Times a hand-off. With True the receiver polls; with False it sleeps until `on_progress`."""


def bench_handoff(
    device: Device,
    num_tokens: int | None = None,
    prefill_tokens_per_s: float | None = None,
    repeats: int = 15,
    quick: bool = False,
) -> Report:
    num_tokens = num_tokens or (8192 if device.is_cuda else 2048)
    if num_tokens % 32:
        raise KVFerryError(f"--tokens must be a multiple of 32, not {num_tokens}")
    pace = prefill_tokens_per_s or (30_000 if device.is_cuda else 5_000)
    whole, notes = Shard(num_tokens), [_POLLING]
    with ExitStack() as stack:
        ranks = _Ranks(device, 1 if quick else _TENSOR_PARALLEL, repeats, stack)
        rows = []
        if not quick:
            pair = stack.enter_context(Pair(device, num_tokens * TOKEN_BYTES))
            notes.append(_footprint(ranks, replace(whole, num_ranks=_TENSOR_PARALLEL)))
            rows += _against_peers(ranks, whole, pair, notes)
        rows += _from_each_call(ranks, whole) + _with_state(ranks, whole)
        if not quick:
            rows += _between_layouts(ranks, whole) + _in_both_orders(ranks, whole, pace)
    return Report(
        f"Hand-offs in {MODEL_ID}, on {device}", _METHOD, rows, notes, gpu=gpu_name(device)
    )


class _Ranks:
    """A process for each source rank and each receiving rank."""

    def __init__(self, device: Device, num_ranks: int, repeats: int, stack: ExitStack) -> None:
        self.sources, self.receivers = (
            [
                stack.enter_context(Partner(Rank, device, rank, seed=2 * rank + side))
                for rank in range(num_ranks)
            ]
            for side in range(2)
        )
        self.repeats = repeats
        # Nothing reports when a source's checksums are done, so wait several times their cost.
        self._checksum_s_per_token = TOKEN_BYTES / (200e9 if device.is_cuda else 4e9)
        self._num_prompts: Counter[Shard] = Counter()

    def timer(
        self,
        theirs: Shard,
        ours: Shard,
        call: Literal["receive", "expect", "publish"] = "expect",
        num_tokens: int = 0,
        *,
        count: int = 1,
        is_busy: bool = False,
        is_repeat: bool = False,
        chunks: tuple[tuple[int, float], ...] = (),
    ) -> _Timer:
        """Return a timer from the first rank's `call` until the last rank has received.

        The steps before `call` are done ahead, untimed. `count` hand-offs follow each other with no
        pause. `is_repeat` sends the previous prompt again. `chunks` lists the (tokens so far,
        seconds) at which prefill publishes, and the time then runs from the last of them.
        """
        sources, receivers = self.sources[: theirs.num_ranks], self.receivers[: ours.num_ranks]
        num_tokens = num_tokens or theirs.num_tokens
        _on_all(receivers, Rank.open, ours)
        endpoints = _on_all(sources, Rank.open, theirs)
        _on_all(receivers, Rank.open, ours, *endpoints)
        due = (chunks or ((num_tokens, 0),)) if call == "publish" else ()

        def run(polls: bool) -> float:
            self._num_prompts[theirs] += not is_repeat
            tokens: Any = np.arange(num_tokens, dtype=np.int32)
            prompt = Prompt(tokens, salt=str(self._num_prompts[theirs]))
            tickets = [issue_ticket(load_key(), MODEL_ID, prompt, endpoints) for _ in range(count)]
            _on_all(receivers, Rank.place, ours, prompt)
            _on_all(sources, Rank.place, theirs, prompt, *tickets)
            if call != "publish":
                _on_all(sources, Rank.publish, num_tokens)
                time.sleep(_PAUSE_S + count * num_tokens * self._checksum_s_per_token)
            if call != "expect":
                _on_all(receivers, Rank.expect, tickets[0])
                time.sleep(_PAUSE_S)  # The claim is answered meanwhile.
            if is_busy:
                sources[0].call(Rank.keep_busy, True)
            # The calls below take up to a millisecond to arrive, which must not shorten the pause.
            at = time.monotonic() + 0.001 + (0.05 if is_busy else _PAUSE_S)
            fetches = [r.start(Rank.fetch, tickets, 0 if due else at, polls) for r in receivers]
            published = _on_all(sources, Rank.send, [(n, at + after_s) for n, after_s in due])
            starts, ends = np.array([fetch.result() for fetch in fetches]).T
            if is_busy:
                sources[0].call(Rank.keep_busy, False)
            # The sources use the GPU last, so the next hand-off starts as one after a prefill does.
            received = np.vstack(_on_all(receivers, Rank.fingerprint))
            if not np.array_equal(received, np.vstack(_on_all(sources, Rank.fingerprint))):
                raise KVFerryError(f"{ours} received other KV than {theirs} sent")
            started = min(each[-1] for each in published) if due else starts.min(1)
            return float(np.median(ends.max(1) - started))

        run(False)
        return run

    def rows(
        self, case: str, timers: Mapping[str, _Timer], **peers: Callable[[], float]
    ) -> list[Row]:
        polled = {name: partial(timer, True) for name, timer in timers.items()}
        woken = {f"woken {name}": partial(timer, False) for name, timer in timers.items()}
        rows = take_turns(case, {**peers, **polled, **woken}, self.repeats, budget_s=BUDGET_S)
        by_name = {row.system: row for row in rows}
        return [by_name[name] for name in peers] + [
            by_name[name].plus(woken_ms=1e3 * by_name[f"woken {name}"].seconds) for name in timers
        ]


def _on_all(ranks: list[Partner[Any]], method: Callable[..., Any], *args: object) -> list[Any]:
    return [each.result() for each in [rank.start(method, *args) for rank in ranks]]


def _footprint(ranks: _Ranks, split: Shard) -> str:
    """Call this first, so that the threads that a process's transceivers share are counted."""
    ranks.timer(split, split)(False)
    threads, python, sockets = np.transpose(
        _on_all(ranks.sources + ranks.receivers, Rank.footprint)
    )
    return (
        f"TP{split.num_ranks} to TP{split.num_ranks}: a transceiver adds up to {max(threads)} "
        f"threads ({max(python)} in Python), and all have {sum(sockets) // 2} connections."
    )


def _against_peers(ranks: _Ranks, whole: Shard, pair: Pair, notes: list[str]) -> list[Row]:
    pages = Case(TransferOp.READ, 16 * TOKEN_BYTES)
    peers = {"limit": pair.timer("limit", pages)}
    try:
        pair.open("nixl")
    except KVFerryError as error:
        notes.append(f"nixl is left out: {error}")
    else:
        peers["nixl, whole pages"] = pair.timer("nixl", pages)
    timers = {
        "kvferry": ranks.timer(whole, whole),
        "kvferry, back to back": ranks.timer(whole, whole, count=_BACK_TO_BACK),
        "kvferry, prefill busy": ranks.timer(whole, whole, is_busy=True),
    }
    return ranks.rows(f"{whole.num_tokens:,} tokens, beside peers", timers, **peers)


def _from_each_call(ranks: _Ranks, whole: Shard) -> list[Row]:
    """The longest prompt goes first, so that the short ones take no first-touch page faults."""
    cached, rows = replace(whole, has_cache=True), []
    for length in dict.fromkeys(max(whole.num_tokens // part // 16, 1) * 16 for part in (1, 4, 32)):
        timers = {
            "receive to received": ranks.timer(whole, whole, "receive", length),
            "expect to received": ranks.timer(whole, whole, "expect", length),
            "publish to received": ranks.timer(whole, whole, "publish", length),
            "publish, new cache pages": ranks.timer(cached, whole, "publish", length),
            "publish, sent before": ranks.timer(cached, whole, "publish", length, is_repeat=True),
        }
        rows += ranks.rows(f"{length:,} tokens", timers)
    return rows


def _with_state(ranks: _Ranks, whole: Shard) -> list[Row]:
    """A hybrid's KV and state, beside as many bytes of plain KV."""
    hybrid = replace(whole, is_hybrid=True)
    size_bytes = whole.num_tokens * HYBRID_KV.token_bytes + HYBRID_STATE.page_bytes(1)
    length = round(size_bytes / TOKEN_BYTES / 16) * 16
    plain, rows = whole if length <= whole.num_tokens else Shard(length), []
    for call in ("receive", "publish"):
        timers = {
            f"Llama, {length:,} tokens": ranks.timer(plain, plain, call, length),
            "Qwen3.5-9B": ranks.timer(hybrid, hybrid, call),
        }
        rows += ranks.rows(f"{whole.num_tokens:,} tokens with state, from {call}", timers)
    return rows


def _between_layouts(ranks: _Ranks, whole: Shard) -> list[Row]:
    """Each conversion is beside equal layouts that bring the same bytes to the same receivers."""
    split, long = replace(whole, num_ranks=_TENSOR_PARALLEL), Shard(10 * whole.num_tokens)
    cases = {
        f"TP1 to TP{_TENSOR_PARALLEL}": (whole, split),
        f"TP{_TENSOR_PARALLEL} to TP1": (split, whole),
        "16 to 32 tokens a page": (whole, replace(whole, tokens_per_page=32)),
    }
    rows = []
    for name, (theirs, ours) in cases.items():
        timers = {"equal layouts": ranks.timer(ours, ours), "kvferry": ranks.timer(theirs, ours)}
        rows += ranks.rows(name, timers)
    _on_all(ranks.receivers + ranks.sources, Rank.close)
    timers = {f"{shard.num_tokens:,} tokens": ranks.timer(shard, shard) for shard in (whole, long)}
    return rows + ranks.rows("ten times the tokens", timers)


def _in_both_orders(ranks: _Ranks, whole: Shard, pace: float) -> list[Row]:
    """The receiver sleeps, because polling would take the GIL from the thread that reads."""
    shard, step = replace(whole, transport="tcp"), whole.num_tokens // _PREFILL_CHUNKS
    chunks = tuple((end, end / pace) for end in range(step, whole.num_tokens + 1, step))
    timers = {
        order: partial(ranks.timer(shard, shard, "publish", chunks=published), False)
        for order, published in (("context-first", chunks[-1:]), ("generation-first", chunks))
    }
    case = f"wait after {_PREFILL_CHUNKS} chunks at {pace:,.0f} tokens/s, tcp, asleep"
    return take_turns(case, timers, min(ranks.repeats, 3), budget_s=BUDGET_S)
