"""`kvferry bench connector`: the connector's ranks on tensors laid out as vLLM's, without vLLM."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from kvferry.bench.movers import NixlMover
from kvferry.bench.partner import Partner
from kvferry.bench.pieces import interleave
from kvferry.bench.ranks import HEAD_DIM, MODEL_ID, NUM_HEADS, NUM_LAYERS, TOKEN_BYTES
from kvferry.bench.report import Report, Row
from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt, issue_ticket
from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.commands import Expect, Load, Offer, Publish
from kvferry.integrations.vllm.host_cache import MappableCache
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.sharding import Sharding
from kvferry.integrations.vllm.tables import BlockTable
from kvferry.integrations.vllm.worker import WorkerConnector
from kvferry.memory import Device, record_event
from kvferry.transport import MemoryDescs, TransferOp, load_key

_BLOCK_SIZE = 16
_BLOCK_BYTES = _BLOCK_SIZE * TOKEN_BYTES // NUM_LAYERS
_LAYOUTS = ("LBHNC", "LBNHC")
"""What both connectors ask vLLM for, and the token-major one that it otherwise prefers."""


def view_layers(
    buffer: torch.Tensor, layout: str, shape: Sequence[int], first_layer: int = 0
) -> dict[str, torch.Tensor]:
    """Cut a flat buffer as vLLM does. `layout` orders the axes of `shape`, which are LBHNC."""
    stored = buffer.view([shape["LBHNC".index(axis)] for axis in layout])
    layers = stored.permute([layout.index(axis) for axis in "LBHNC"])
    return {f"model.layers.{n}.self_attn.attn": each for n, each in enumerate(layers, first_layer)}


def plain_spec(**changes: object) -> SimpleNamespace:
    """The fields that the connector reads of vLLM's spec for an unquantized layer."""
    unset = dict.fromkeys(("max_tp_shards", "num_head_slots", "state_content_bytes"))
    fields = {"dtype": torch.bfloat16, "kv_quant_mode": SimpleNamespace(name="NONE")}
    return SimpleNamespace(**unset | fields | {"tokens_per_state": 1} | changes)


class _Server:
    """One process's cache, with a prompt's blocks scattered over it."""

    def __init__(self, device: Device, num_tokens: int, seed: int) -> None:
        torch.set_num_threads(1)
        num_used = num_tokens // _BLOCK_SIZE
        self._shape = NUM_LAYERS, 2 * num_used, NUM_HEADS, _BLOCK_SIZE, 2 * HEAD_DIM
        size_bytes = 2 * num_tokens * TOKEN_BYTES
        with nullcontext() if device.is_cuda else MappableCache(size_bytes):
            self._buffer = torch.zeros(size_bytes, dtype=torch.int8, device=str(device))
        self._device, self._prompt = device, Prompt(list(range(num_tokens)))
        self._blocks = np.random.default_rng(seed).permutation(2 * num_used)[:num_used].tolist()
        self._ranks: dict[str, WorkerConnector] = {}

    def fill(self, is_random: bool) -> None:
        words = self._buffer.view(torch.int64)
        words.random_() if is_random else words.zero_()
        record_event(self._device).synchronize()

    def block_sums(self) -> list[int]:
        blocks = self._buffer.view(torch.int64).view(*self._shape[:2], -1)
        return blocks.sum(dim=2)[:, self._blocks].flatten().tolist()

    def open(self, layout: str) -> None:
        layers = view_layers(self._buffer.view(torch.bfloat16), layout, self._shape)
        table = BlockTable("full", _BLOCK_SIZE, None, dict.fromkeys(layers, plain_spec()))
        self._ranks[layout] = WorkerConnector(
            Blocks([table], layers, Sharding()), MODEL_ID, Settings()
        )

    def offer(self, layout: str) -> str:
        rank = self._ranks[layout]
        rank.take_finished()
        ticket = issue_ticket(load_key(), MODEL_ID, self._prompt, [rank.endpoint])
        publish = Publish("request", [self._blocks], len(self._prompt.tokens))
        rank.run([Offer("request", ticket), publish])
        return ticket

    def load(self, layout: str, ticket: str) -> None:
        rank = self._ranks[layout]
        rank.run([Expect("request", ticket, self._prompt), Load("request", [self._blocks], 0)])
        while not rank.take_finished(wait_s=1.0).loaded:
            pass
        for failure in rank.take_outcomes().failed.values():
            raise KVFerryError(f"the hand-off failed: {failure}")

    def open_nixl(self) -> tuple[bytes, MemoryDescs]:
        """One piece for each block of each layer, as in vLLM's NixlConnector."""
        base, size_bytes = self._buffer.data_ptr(), len(self._buffer)
        self._nixl = NixlMover(tcp_only=False)
        self._nixl.register(MemoryDescs.on(self._device, [(base, size_bytes)]))
        layers = range(base, base + size_bytes, size_bytes // NUM_LAYERS)
        pieces = [(at + n * _BLOCK_BYTES, _BLOCK_BYTES) for at in layers for n in self._blocks]
        self._pieces = MemoryDescs.on(self._device, pieces)
        return self._nixl.describe(), self._pieces

    def connect_nixl(self, description: bytes, pieces: MemoryDescs) -> None:
        self._nixl.connect(description)
        self._their_pieces = pieces

    def attend_nixl(self, is_due: bool) -> None:
        self._nixl.attend(is_due)

    def read_by_nixl(self) -> float:
        started = time.perf_counter()
        self._nixl.move(TransferOp.READ, self._pieces, self._their_pieces)
        return time.perf_counter() - started


def bench_blocks(device: Device, lengths: Sequence[int], repeats: int) -> Report:
    if any(length % _BLOCK_SIZE for length in lengths):
        raise KVFerryError(f"--tokens must be a multiple of {_BLOCK_SIZE}, not {lengths}")
    rows, notes = [], set[str]()
    for num_tokens in lengths:
        times = _measure(device, num_tokens, repeats, notes)
        for name, seconds in times.items():
            details = {"gb_per_s": num_tokens * TOKEN_BYTES / seconds / 1e9}
            details |= {"times_nixl": times["nixl"] / seconds} if "nixl" in times else {}
            rows.append(Row(f"{num_tokens:,} tokens on {device}", name, seconds, details))
    return Report(f"Scattered blocks of vLLM's cache, in {MODEL_ID}", rows, sorted(notes))


def _measure(device: Device, num_tokens: int, repeats: int, notes: set[str]) -> dict[str, float]:
    with ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(Partner(_Server, device, num_tokens, seed)) for seed in range(2)
        )
        prefill.call(_Server.fill, True)
        timers = {}
        for layout in _LAYOUTS:
            for opening in [side.start(_Server.open, layout) for side in (prefill, decode)]:
                opening.result()
            timers[f"kvferry, {layout}"] = partial(_time_handoff, prefill, decode, layout)
        try:
            decode.call(_Server.open_nixl)
            decode.call(_Server.connect_nixl, *prefill.call(_Server.open_nixl))
            timers["nixl"] = partial(_time_nixl, prefill, decode)
        except KVFerryError as error:
            notes.add(f"nixl is left out: {error}")
        for name, timer in timers.items():
            decode.call(_Server.fill, False)
            timer()
            if decode.call(_Server.block_sums) != prefill.call(_Server.block_sums):
                raise KVFerryError(f"{name} brought the wrong bytes")
        return interleave(timers, repeats)


def _time_handoff(prefill: Partner[_Server], decode: Partner[_Server], layout: str) -> float:
    """All of it: the ticket, the source's checksums, the claim, the copy and the confirmation."""
    started = time.perf_counter()
    decode.call(_Server.load, layout, prefill.call(_Server.offer, layout))
    return time.perf_counter() - started


def _time_nixl(prefill: Partner[_Server], decode: Partner[_Server]) -> float:
    prefill.call(_Server.attend_nixl, True)
    seconds = decode.call(_Server.read_by_nixl)
    prefill.call(_Server.attend_nixl, False)
    return seconds
