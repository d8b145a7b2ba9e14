"""`kvferry bench handoff`: whole hand-offs, from a call of one verb to received pages."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from msgspec.structs import replace

from kvferry.bench.partner import Partner
from kvferry.bench.pieces import Case, Pair, interleave
from kvferry.bench.ranks import HYBRID_KV, HYBRID_STATE, MODEL_ID, TOKEN_BYTES, Rank, Shard
from kvferry.bench.report import Report, Row
from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt, issue_ticket
from kvferry.memory import Device
from kvferry.transport import TransferOp, load_key

_TENSOR_PARALLEL = 4
_PREFILL_CHUNKS = 8
_BACK_TO_BACK = 7
_PAUSE_S = 0.005
_WAITS = "A time is for a receiver that polls in a tight loop; woken_ms, for one that sleeps."

_Timer = Callable[[bool], float]
"""Its argument says whether the receiver polls in a tight loop, or waits for `on_progress`."""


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
    whole, notes = Shard(num_tokens), [_WAITS]
    with ExitStack() as stack:
        ranks = _Ranks(device, 1 if quick else _TENSOR_PARALLEL, repeats, stack)
        if device.is_cuda:
            torch.cuda.init()  # The report then names the card.
        if quick:
            rows = _from_each_verb(ranks, whole) + _with_state(ranks, whole)
        else:
            pair = stack.enter_context(Pair(device, num_tokens * TOKEN_BYTES))
            notes.append(_footprint(ranks, replace(whole, num_ranks=_TENSOR_PARALLEL)))
            rows = _against_peers(ranks, whole, pair, notes) + _from_each_verb(ranks, whole)
            rows += _with_state(ranks, whole)
            rows += _between_layouts(ranks, whole) + _in_both_orders(ranks, whole, pace)
    return Report(f"Hand-offs in {MODEL_ID}", rows, notes)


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
        # No verb tells when a source's sums end, so they get several times what they need.
        self._sums_s_per_token = TOKEN_BYTES / (200e9 if device.is_cuda else 4e9)
        self._num_prompts: Counter[Shard] = Counter()

    def timer(
        self,
        theirs: Shard,
        ours: Shard,
        verb: Literal["receive", "expect", "publish"] = "expect",
        num_tokens: int = 0,
        *,
        count: int = 1,
        is_busy: bool = False,
        is_repeat: bool = False,
        chunks: tuple[tuple[int, float], ...] = (),
    ) -> _Timer:
        """Times from the first rank's call of `verb` until the last rank has received.

        `count` hand-offs follow each other at once. A repeat sends the previous prompt again.
        `chunks` says how many tokens to publish when, and the time then runs from the last.
        """
        sources, receivers = self.sources[: theirs.num_ranks], self.receivers[: ours.num_ranks]
        num_tokens = num_tokens or theirs.num_tokens
        _on_all(receivers, Rank.open, ours)
        endpoints = _on_all(sources, Rank.open, theirs)
        _on_all(receivers, Rank.open, ours, *endpoints)
        due = (chunks or ((num_tokens, 0),)) if verb == "publish" else ()

        def run(polls: bool) -> float:
            self._num_prompts[theirs] += not is_repeat
            tokens: Any = np.arange(num_tokens, dtype=np.int32)
            prompt = Prompt(tokens, salt=str(self._num_prompts[theirs]))
            tickets = [issue_ticket(load_key(), MODEL_ID, prompt, endpoints) for _ in range(count)]
            _on_all(receivers, Rank.place, ours, prompt)
            _on_all(sources, Rank.place, theirs, prompt, *tickets)
            if verb != "publish":
                _on_all(sources, Rank.publish, num_tokens)
                time.sleep(_PAUSE_S + count * num_tokens * self._sums_s_per_token)
            if verb != "expect":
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
            # The sources go last, so the next run finds the GPU with them, as after a prefill.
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
        times = interleave({**peers, **polled, **woken}, self.repeats)
        more = {name: {"woken_ms": 1e3 * times.pop(f"woken {name}")} for name in timers}
        return [Row(case, name, seconds, more.get(name, {})) for name, seconds in times.items()]


def _on_all(ranks: list[Partner[Any]], method: Callable[..., Any], *args: object) -> list[Any]:
    return [call.result() for call in [rank.start(method, *args) for rank in ranks]]


def _footprint(ranks: _Ranks, split: Shard) -> str:
    """This runs first, so that threads which all of a process's transceivers share count too."""
    ranks.timer(split, split)(False)
    threads, python, sockets = np.transpose(
        _on_all(ranks.sources + ranks.receivers, Rank.footprint)
    )
    return (
        f"TP{split.num_ranks} to TP{split.num_ranks}: a transceiver adds up to {max(threads)} "
        f"threads ({max(python)} in Python), and all hold {sum(sockets) // 2} connections."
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


def _from_each_verb(ranks: _Ranks, whole: Shard) -> list[Row]:
    """The longest goes first, so that the others meet no page that was never touched."""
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
    for verb in ("receive", "publish"):
        timers = {
            f"Llama, {length:,} tokens": ranks.timer(plain, plain, verb, length),
            "Qwen3.5-9B": ranks.timer(hybrid, hybrid, verb),
        }
        rows += ranks.rows(f"{whole.num_tokens:,} tokens with state, from {verb}", timers)
    return rows


def _between_layouts(ranks: _Ranks, whole: Shard) -> list[Row]:
    """Each is beside equal layouts that bring the same bytes to the same receivers."""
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
    case = f"wait after {_PREFILL_CHUNKS} chunks at {pace:,.0f} tokens/s, tcp, woken"
    return [Row(case, *each) for each in interleave(timers, min(ranks.repeats, 3)).items()]
