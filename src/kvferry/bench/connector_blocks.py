"""`kvferry bench connector`: the connector's ranks on tensors laid out as vLLM's, without vLLM."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from kvferry.bench.partner import Partner
from kvferry.bench.report import Report, Row, gpu_name, with_rates
from kvferry.bench.shapes import LLAMA_KV, MODEL_ID
from kvferry.bench.turns import time_calls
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
from kvferry.transport import load_key

_BLOCK_SIZE = 16
_LAYOUTS = ("LBHNC", "LBNHC")
"""The axis order that our connector asks vLLM for, and the token-major one that vLLM prefers."""
_METHOD = (
    "A time is a median of whole hand-offs: the ticket, the source's checksums, the claim, the "
    "copy, the confirmation, and the benchmark's own calls between processes."
)


def view_layers(
    buffer: torch.Tensor, layout: str, shape: Sequence[int], first_layer: int = 0
) -> dict[str, torch.Tensor]:
    """Cut a flat buffer into layers as vLLM does, with the axes stored in the order of `layout`.

    `shape` is always in the order LBHNC: layer, block, head, token, and K and V's channels.
    """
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
        block = LLAMA_KV.num_heads, _BLOCK_SIZE, 2 * LLAMA_KV.head_dim
        self._shape = len(LLAMA_KV.layers), 2 * num_used, *block
        size_bytes = 2 * num_tokens * LLAMA_KV.token_bytes
        with nullcontext() if device.is_cuda else MappableCache(size_bytes):
            self._buffer = torch.zeros(size_bytes, dtype=torch.int8, device=str(device))
        self._device, self._prompt = device, Prompt(list(range(num_tokens)))
        self._blocks = np.random.default_rng(seed).permutation(2 * num_used)[:num_used].tolist()
        self._ranks: dict[str, WorkerConnector] = {}

    def fill(self, is_random: bool) -> None:
        words = self._buffer.view(torch.int64)
        words.random_() if is_random else words.zero_()
        record_event(self._device).synchronize()

    def checksums(self) -> list[int]:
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


def bench_blocks(device: Device, lengths: Sequence[int], repeats: int) -> Report:
    if any(length % _BLOCK_SIZE for length in lengths):
        raise KVFerryError(f"--tokens must be a multiple of {_BLOCK_SIZE}, not {lengths}")
    rows = [row for length in lengths for row in _measure(device, length, repeats)]
    title = f"Handing off scattered blocks of vLLM's cache, in {MODEL_ID}"
    notes = ["For a comparison with NixlConnector, give --vllm-python."]
    return Report(title, _METHOD, rows, notes, gpu=gpu_name(device))


def _measure(device: Device, num_tokens: int, repeats: int) -> list[Row]:
    with (
        Partner(_Server, device, num_tokens, seed=0) as prefill,
        Partner(_Server, device, num_tokens, seed=1) as decode,
    ):

        def hand_off(layout: str) -> None:
            decode.call(_Server.load, layout, prefill.call(_Server.offer, layout))

        prefill.call(_Server.fill, True)
        for layout in _LAYOUTS:
            for opening in [side.start(_Server.open, layout) for side in (prefill, decode)]:
                opening.result()
            decode.call(_Server.fill, False)
            hand_off(layout)
            if decode.call(_Server.checksums) != prefill.call(_Server.checksums):
                raise KVFerryError(f"the hand-off in layout {layout} brought the wrong bytes")
        calls = {f"kvferry, {layout}": partial(hand_off, layout) for layout in _LAYOUTS}
        rows = time_calls(f"{num_tokens:,} tokens on {device}", calls, repeats)
    return with_rates(rows, gb_per_s=num_tokens * LLAMA_KV.token_bytes / 1e9)
