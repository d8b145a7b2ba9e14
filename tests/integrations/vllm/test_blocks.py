"""vLLM's cache layouts and its ranks."""

import pytest
import torch

from kvferry.bench.connector_blocks import view_layers
from kvferry.errors import KVFerryError
from kvferry.handoff import Cause
from kvferry.integrations.vllm.blocks import MappableCache, describe_blocks
from kvferry.memory.pool import find_pool
from tests.integrations.vllm.engines import hand_off

LAYOUTS = "LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"
MLA = {"heads": 1, "content": 576}
FP8 = {"dtype": torch.uint8}
CASES = {
    **{
        f"{theirs} to {ours}": ({"layout": theirs}, {"layout": ours})
        for theirs, ours in zip(LAYOUTS, (*LAYOUTS[1:], LAYOUTS[0]), strict=True)
    },
    "TP1 to TP2": ({}, {"tp_size": 2}),
    "TP2 to TP1, token-major": ({"tp_size": 2, "layout": "LBNHC"}, {"layout": "LBNHC"}),
    "TP4 with repeated heads to TP2": ({"tp_size": 4}, {"tp_size": 2}),
    "PP2 to TP4 with repeated heads": ({"pp_size": 2}, {"tp_size": 4}),
    "MLA, TP2 to PP2": (MLA | {"tp_size": 2}, MLA | {"pp_size": 2}),
    "fp8": (FP8, FP8),
    "blocks split for a kernel": (
        {"block_size": 32, "kernel_block_size": 16},
        {"block_size": 16, "kernel_block_size": 8},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_exactly_the_missing_tokens_land(engine, device, case):
    prefill, decode = (engine(device=device, **options) for options in CASES[case])
    assert hand_off(prefill, decode, 70, num_cached=16) == 53
    assert not decode.causes
    assert decode.holds_only(range(16, 69))


def test_packed_blocks_move_whole(engine):
    prefill, decode = engine(packing="amx"), engine(packing="amx")
    hand_off(prefill, decode, 48, num_cached=16)
    assert decode.holds_only(range(16, 48))


@pytest.mark.parametrize("other", [{"packing": "vec"}, {"block_size": 32}, {"tp_size": 2}])
def test_packed_blocks_never_reach_another_packing(engine, other):
    prefill, decode = engine(packing="amx"), engine(**{"packing": "amx"} | other)
    hand_off(prefill, decode, 48)
    assert decode.failed == {"d"}
    assert Cause.MISMATCH in decode.causes
    assert decode.holds_only([])


def test_layers_are_ordered_by_number_and_not_by_name():
    layers = view_layers(torch.zeros(12 * 8), "LBHNC", (12, 1, 1, 1, 8))
    (layout,) = describe_blocks(dict(sorted(layers.items())), total_heads=1).layouts
    assert layout.bases == tuple(layer.data_ptr() for layer in layers.values())


@pytest.mark.parametrize(
    ("names", "total_heads", "message"),
    [
        (["layers.0.attn", "layers.0.indexer"], 2, "one KV cache in each layer: see layers.0.ind"),
        (["layers.0.attn", "layers.2.attn"], 2, "one KV cache in each layer: see layers.2.attn"),
        (["layers.0.attn.1"], 2, "which layer layers.0.attn.1 is"),
        (["layers.0.attn"], 8, "2 KV heads a rank among the model's 8"),
    ],
)
def test_caches_that_have_no_place_in_the_model_are_refused(names, total_heads, message):
    with pytest.raises(KVFerryError, match=message):
        describe_blocks(dict.fromkeys(names, torch.zeros(1, 2, 4, 8)), total_heads=total_heads)


def test_only_the_cache_is_put_in_a_pool():
    with MappableCache(5000):
        cache = torch.zeros(5000, dtype=torch.int8, device="cpu")
        others = torch.zeros(5000), torch.zeros(10, dtype=torch.int8)
    with find_pool(cache.data_ptr()):
        assert torch.equal(cache, torch.zeros(5000, dtype=torch.int8))
        assert not any(find_pool(other.data_ptr()) for other in others)
