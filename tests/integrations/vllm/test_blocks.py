"""vLLM's cache layouts and its ranks."""

from types import SimpleNamespace

import pytest
import torch

from kvferry.handoff import Cause
from kvferry.integrations.vllm.host_cache import MappableCache
from kvferry.memory.pool import find_pool
from tests.integrations.vllm.engines import hand_off, request

LAYOUTS = "LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"
MLA = {"heads": 1, "content": 576}
FP8 = {
    "dtype": torch.uint8,
    "spec": {"dtype": torch.uint8, "kv_quant_mode": SimpleNamespace(name="FP8_PER_TENSOR")},
}
INDEX = {"heads": 1, "content": 132, "dtype": torch.uint8, "spec": {"dtype": torch.uint8}}
WINDOW = {"lifetime": "window", "window": 24}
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


def test_an_index_whose_scales_follow_its_keys_moves_in_whole_blocks_of_one_size(engine):
    prefill, decode = engine(**INDEX), engine(**INDEX, tp_size=2)
    hand_off(prefill, decode, 48, num_cached=16)
    assert decode.holds_only(range(16, 48))
    hand_off(prefill, other := engine(**INDEX, block_size=32), 48)
    assert other.causes == [Cause.MISMATCH]


def test_ranks_that_may_share_a_head_pair_only_with_as_many_ranks(engine):
    """Taken for four heads, the source's two would give the second receiver the wrong one."""
    prefill, equal, fewer = (engine(tp_size=size, knows_heads=False) for size in (4, 4, 2))
    hand_off(prefill, equal, 33)
    assert equal.holds_only(range(32))
    hand_off(prefill, fewer, 33)
    assert fewer.failed == {"d"}
    assert fewer.holds_only([])


@pytest.mark.parametrize(("block_size", "uncached"), [(16, [1, 5, 10]), (32, [5, 10])])
def test_only_a_window_moves_and_blocks_that_it_cuts_are_not_cached(engine, block_size, uncached):
    prefill, decode = engine(**WINDOW), engine(**WINDOW, block_size=block_size)
    hand_off(prefill, decode, 70)
    assert decode.holds_only(range(69 - 23, 69))
    assert decode.uncached == uncached


def test_nothing_is_cached_of_a_load_that_failed(engine):
    prefill, decode = engine(**WINDOW), engine(**WINDOW, model_id="another")
    hand_off(prefill, decode, 70)
    assert (decode.failed, decode.uncached) == ({"d"}, [])


def test_what_a_load_leaves_of_a_block_is_zeroed_where_it_could_read_as_nan(engine, device):
    options = {"device": device, "kernel_block_size": 8, "options": {"needs_zeros": True}}
    prefill, decode = engine(device=device), engine(**options)
    hand_off(prefill, decode, 70, num_cached=16)
    num_zeros = (80 - 69) * 4 * 2 * 8  # tokens, layers, heads and words
    assert decode.ranks[0].count(0) == num_zeros
    assert decode.ranks[0].holds_only((5, 10, 1, 8, 3), range(16, 69), num_zeros)


def test_a_drafter_that_looks_ahead_leaves_more_tokens_to_decode(engine):
    prefill, decode = (engine(options={"draft_lookahead": 4}) for _ in range(2))
    assert hand_off(prefill, decode, 40) == 37
    assert decode.holds_only(range(37))


def test_a_prefill_that_ran_past_its_stop_gives_no_ticket(engine):
    prefill, asked = engine(**WINDOW), request("p", 40, {"do_remote_decode": True})
    prefill.scheduler.on_new_request(asked)
    assert len(asked.prompt_token_ids) == 39
    asked.num_computed_tokens = 40
    assert prefill.scheduler.request_finished(asked, [[1, 2, 3]]) is None


def test_only_the_cache_is_put_in_a_pool():
    with MappableCache(5000):
        cache = torch.zeros(5000, dtype=torch.int8, device="cpu")
        others = torch.zeros(5000), torch.zeros(10, dtype=torch.int8)
    with find_pool(cache.data_ptr()):
        assert torch.equal(cache, torch.zeros(5000, dtype=torch.int8))
        assert not any(find_pool(other.data_ptr()) for other in others)
