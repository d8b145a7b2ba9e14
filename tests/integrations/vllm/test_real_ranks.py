"""A tiny model on real vLLM servers of several ranks, and vLLM's own word on its layouts."""

import random
import shutil

import pytest
import torch

from kvferry.bench.connector_blocks import view_layers
from tests.integrations.vllm.models import DTYPES, save_model
from tests.integrations.vllm.servers import Server, needs_vllm, on_the_cpu
from tests.remote import eventually
from tests.tiny_models import save_tiny_model

pytestmark = [*needs_vllm, on_the_cpu]

SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Two tensor-parallel ranks, and two pipeline stages of two such ranks, on a copy of it."""
    folder = tmp_path_factory.mktemp("ranks")
    model = save_tiny_model(folder / "model", **SHAPE)
    copy = shutil.copytree(model, str(folder / "copy"))
    both = {"role": "kv_both", "store": str(folder / "store"), "store_timeout_s": 30}
    with (
        Server.vllm(folder / "tp2", model, "-tp", "2", num_ranks=2, **both) as small,
        Server.vllm(folder / "tp2-pp2", copy, "-tp", "2", "-pp", "2", num_ranks=4, **both) as large,
    ):
        yield {"TP2": small.ready(), "TP2xPP2": large.ready()}


@pytest.mark.parametrize(("source", "receiver"), [("TP2", "TP2xPP2"), ("TP2xPP2", "TP2")])
def test_every_rank_gets_its_heads_and_layers(servers, source, receiver):
    prefill, decode = servers[source], servers[receiver]
    prompt = random.Random(source).choices(range(256), k=200)
    wanted = decode.tokens(prompt, cache_salt="alone")
    assert decode.tokens(prompt, prefill.prefill(prompt)) == wanted
    layers_buffers_heads = 2 * 2 * 2
    moved = decode.metric("kvferry_handoff_bytes_total", direction="received")
    assert moved == 256 * layers_buffers_heads * SHAPE["head_dim"] * 4
    eventually(lambda: not prefill.holds_blocks() and not decode.holds_blocks())


@pytest.mark.parametrize(("writer", "reader"), [("TP2", "TP2xPP2"), ("TP2xPP2", "TP2")])
def test_prefill_loads_what_other_ranks_stored_and_hands_it_off(servers, writer, reader):
    decode, prefill = servers[writer], servers[reader]
    prompt = random.Random(f"stored {writer}").choices(range(256), k=300)
    wanted = decode.tokens(prompt)
    eventually(lambda: not decode.holds_blocks())
    before = prefill.metric("prompt_tokens_by_source_total", source="local_compute")
    params = prefill.prefill(prompt)
    assert prefill.metric("prompt_tokens_by_source_total", source="local_compute") == before + 1
    received = decode.num_received()
    assert decode.tokens(prompt, params) == wanted
    assert decode.num_received() > received
    assert prefill.tokens(prompt) == wanted
    eventually(lambda: not prefill.holds_blocks() and not decode.holds_blocks())


def test_a_used_ticket_is_an_error_under_the_fail_policy(servers):
    prefill, decode = servers.values()
    prompt = list(range(50))
    params = prefill.prefill(prompt)
    replies = [decode.post(prompt, params).status_code for _ in range(2)]
    assert replies == [200, 500]
    eventually(lambda: not prefill.holds_blocks() and not decode.holds_blocks())


def test_recurrent_state_moves_between_unequal_ranks(tmp_path):
    """With one KV head and one block size, both servers' packed attention blocks are alike."""
    model = save_model(tmp_path, "gated delta", num_key_value_heads=1)
    flags = "--block-size", "768"  # vLLM would enlarge a block that cannot hold a rank's state
    options = {"role": "kv_both", "dtype": DTYPES["gated delta"]}
    with (
        Server.vllm(tmp_path / "tp1", model, *flags, **options) as whole,
        Server.vllm(tmp_path / "tp2", model, *flags, "-tp", "2", num_ranks=2, **options) as split,
    ):
        for prefill, decode in ((whole.ready(), split.ready()), (split, whole)):
            for seed in range(4):
                prompt = random.Random(f"{prefill is whole} {seed}").choices(range(256), k=50)
                wanted = logprobs(decode, prompt, cache_salt="alone")
                error = (logprobs(decode, prompt, prefill.prefill(prompt)) - wanted).abs().mean()
                without_context = (logprobs(decode, prompt[-4:]) - wanted).abs().mean()
                assert error < 0.1 * without_context
            assert decode.num_received() == 4 * 49 * (2 if decode is split else 1)


def logprobs(server, prompt, params=None, **fields):
    """Of tokens 0 to 19. Unequal ranks round bfloat16 differently, which can change the best."""
    fields |= {"max_tokens": 1, "logprobs": 20, "logprob_token_ids": list(range(20))}
    reply = server.post(prompt, params, return_tokens_as_token_ids=True, **fields)
    (found,) = reply.raise_for_status().json()["choices"][0]["logprobs"]["top_logprobs"]
    return torch.tensor([found[f"token_id:{token}"] for token in range(20)])


def test_any_engine_of_a_data_parallel_server_can_prefill_or_decode(tmp_path):
    model = save_tiny_model(tmp_path / "model", **SHAPE)
    with Server.vllm(tmp_path / "log", model, "-dp", "2", num_ranks=2, role="kv_both") as server:
        for source, receiver in ("01", "10"):
            prompt = random.Random(source).choices(range(256), k=50)
            wanted = server.ready().tokens(prompt, cache_salt="alone")
            params = server.prefill(prompt, headers={"x-data-parallel-rank": source})
            assert (
                server.tokens(prompt, params, headers={"x-data-parallel-rank": receiver}) == wanted
            )
        assert server.num_received() == 2 * 49


def test_the_tensors_that_stand_in_for_a_gpus_cache_are_laid_out_as_vllms():
    from vllm.v1.kv_cache_interface import AttentionSpec, compute_layout_strides
    from vllm.v1.kv_cache_layout import KVCacheLayout

    spec = AttentionSpec(block_size=16, num_kv_heads=8, head_size=128, dtype=torch.bfloat16)
    shape = 3, 5, 8, 16, 2 * 128
    buffer = torch.zeros(shape, dtype=torch.bfloat16).flatten()
    assert len(KVCacheLayout) == 6
    for layout in KVCacheLayout:
        first, second, _ = view_layers(buffer, layout.name, shape).values()
        strides = second.data_ptr() - first.data_ptr(), *first.view(torch.int8).stride()
        assert strides == compute_layout_strides(spec, 5, 3, layout)
