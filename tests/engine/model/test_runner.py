"""Whole models over pages, against transformers on the same weights."""

import contextlib
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from msgspec.structs import astuple, replace

from kvferry.engine.model import ModelRunner, inspect_model, load_model
from kvferry.engine.model.batch import PackedBatch, Shape, pageless_step
from kvferry.engine.model.fusion import Trial
from kvferry.engine.model.hooks import hook_mixer
from kvferry.engine.step import Draw, Handed, SamplingParams
from kvferry.memory import HOST, Device, granularity
from tests.engine.model.paging import ScatteredPages, in_the_interpreter
from tests.sweep.reference import load_reference
from tests.tiny_models import (
    MODERN,
    SHAPES,
    WINDOW,
    reference_logits,
    reference_tokens,
    save_tiny_model,
)

GPU = Device.parse("cuda:0")
GREEDY = SamplingParams(temperature=0)
LENGTH = 6 * WINDOW
TEXTS = np.random.default_rng(0).integers(0, 256, (3, LENGTH)).tolist()
# Chunked prompts beside single tokens, then decode steps of 3, 2 and 1: sequence to (start, end).
STEPS = [
    {0: (0, 70), 1: (0, 1)},
    {1: (1, 2), 0: (70, 130), 2: (0, 23)},
    *({0: (130 + i, 131 + i), 1: (2 + i, 3 + i), 2: (23 + i, 24 + i)} for i in range(4)),
    {2: (27, 28), 0: (134, 135)},
    {0: (135, 136)},
]


@contextlib.contextmanager
def running(folder, device, dtype="float32", num_sequences=3):
    facts = inspect_model(folder, device, dtype)
    model = load_model(facts, device)
    with ScatteredPages(facts.groups, device, 7, num_sequences, LENGTH) as pages:
        yield ModelRunner(model, pages.memory, max_batch_size=4, max_model_len=LENGTH), pages


def step_of(pages, spans, draws):
    tokens = [token for s, (start, end) in spans.items() for token in TEXTS[s % 3][start:end]]
    return pages.step(spans, tokens, draws)


def worst_error(folder, runner, pages, steps=STEPS):
    expected = [reference_logits(folder, text) for text in TEXTS]
    errors = []
    for spans in steps:
        draws = [Draw(row, GREEDY) for row in range(len(spans))]
        logits = runner.logits(step_of(pages, spans, draws)).cpu()
        wanted = torch.stack([expected[s % 3][end - 1] for s, (_, end) in spans.items()])
        errors.append((logits - wanted).norm(dim=1) / wanted.norm(dim=1))
    return torch.cat(errors).max()


@pytest.mark.parametrize("kind", SHAPES)
def test_float32_logits_match_transformers_well_past_any_window(kind, tiny, device, caplog):
    with running(tiny(kind), device) as (runner, pages):
        assert worst_error(tiny(kind), runner, pages) < 2e-5
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.08), ("float16", 0.01)])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_half_precision_logits_are_close(kind, dtype, tolerance, tiny, device):
    with running(tiny(kind), device, dtype) as (runner, pages):
        assert worst_error(tiny(kind), runner, pages) < tolerance


@pytest.mark.parametrize("kind", MODERN)
def test_hybrid_latent_and_multimodal_models_match_transformers(kind, tiny, device, caplog):
    with running(tiny(kind), device) as (runner, pages):
        assert worst_error(tiny(kind), runner, pages) < 1e-4
    assert "no GPU kernel" not in caplog.text


@pytest.mark.parametrize("kind", ["qwen3_5", "granitemoehybrid", "lfm2", "deepseek_v2"])
def test_hybrid_and_latent_models_are_close_in_bfloat16(kind, tiny, device, caplog):
    """Rounding sends some tokens to other experts, so transformers' own error is the measure."""
    tokens, exact = torch.tensor(TEXTS), [reference_logits(tiny(kind), text) for text in TEXTS]
    with torch.no_grad():
        rounded = load_reference(tiny(kind)).bfloat16()(tokens, use_cache=False).logits
    theirs = ((rounded - torch.stack(exact)).norm(dim=2) / torch.stack(exact).norm(dim=2)).max()
    with running(tiny(kind), device, "bfloat16") as (runner, pages):
        assert worst_error(tiny(kind), runner, pages) < min(theirs, 0.7)
    assert "no GPU kernel" not in caplog.text
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_only_the_last_mlp_skips_the_tokens_that_nothing_reads(kind, tiny):
    with running(tiny(kind), HOST) as (runner, pages):
        lengths = []
        for name, part in runner._model.module.named_modules():
            if name.endswith(".mlp.down_proj"):
                part.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
        assert worst_error(tiny(kind), runner, pages, [{0: (0, 30), 1: (0, 20)}]) < 1e-4
    assert lengths == [50] * (len(lengths) - 1) + [2]


def test_views_that_a_graph_keeps_serve_later_steps_with_more_pages(tiny):
    with running(tiny("qwen3_5"), HOST) as (runner, pages), torch.inference_mode():
        captured = PackedBatch.of(pageless_step([1], 2), 7, shape := Shape(2, 2, 2, 0))
        batch = captured.view(buffer := torch.zeros(99, dtype=torch.int64))
        runner.run(step_of(pages, {0: (0, 70), 1: (0, 70)}, []))
        later = PackedBatch.of(step_of(pages, {0: (70, 71), 1: (70, 71)}, []), 7, shape)
        buffer[: len(later.buffer)] = later.buffer
        expected = reference_logits(tiny("qwen3_5"), TEXTS[1])[70]
        assert torch.allclose(runner._model.head(runner._forward(batch))[1], expected, atol=1e-3)


@in_the_interpreter
@pytest.mark.parametrize("kind", ["qwen3_5", "nemotron_h"])
def test_gpu_kernels_for_state_match_transformers_in_the_interpreter(kind, tiny, monkeypatch):
    from kvferry.engine.model.state_fusion import convolve_step, fuse_state_update

    def hook_fused(module, mixer, _):
        assert fuse_state_update(module, Trial(torch.float32, torch.device("cpu")))
        hook_mixer(module, mixer, takes_pages=True)

    monkeypatch.setattr("kvferry.engine.model.loading.hook_mixer", hook_fused)
    monkeypatch.setattr(
        "kvferry.engine.model.state_fusion.convolve_step", convolve := Mock(wraps=convolve_step)
    )
    with running(tiny(kind), HOST) as (runner, pages):
        steps = [{0: (0, 3), 1: (0, 1)}, {1: (1, 3), 0: (3, 4)}, {0: (4, 5), 1: (3, 4)}]
        assert worst_error(tiny(kind), runner, pages, steps) < 1e-4
    assert len(convolve.call_args.args[0]) == 2


def test_experts_and_learned_attention_sinks(tmp_path, device):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    folder = save_tiny_model(tmp_path, "gpt_oss", sliding_window=WINDOW, **experts)
    with running(folder, device) as (runner, pages):
        assert worst_error(folder, runner, pages) < 2e-5


def test_pages_that_straddle_chunks_in_batches_larger_than_any_graph(tiny, device):
    with running(tiny("llama"), device, num_sequences=40) as (runner, pages):
        page_bytes, chunk_size = pages.memory.layouts[0].page_stride, granularity(device)
        assert chunk_size % page_bytes
        assert chunk_size // page_bytes in pages.tables[0]
        spans = [(0, LENGTH - 1), (LENGTH - 1, LENGTH)]
        steps = [dict.fromkeys(range(40), span) for span in spans]
        assert worst_error(tiny("llama"), runner, pages, steps) < 2e-5


def test_a_runner_made_over_empty_pools_works_once_they_grow(tiny, device):
    facts = inspect_model(tiny("gemma3_text"), device)
    with ScatteredPages(facts.groups, device, 7, 3, LENGTH) as pages:
        sizes = [pool.num_chunks for pool in pages.pools]
        for pool in pages.pools:
            pool.resize(0)
        model = load_model(facts, device)
        runner = ModelRunner(model, pages.memory, max_batch_size=3, max_model_len=LENGTH)
        for pool, size in zip(pages.pools, sizes, strict=True):
            pool.resize(size)
        assert worst_error(tiny("gemma3_text"), runner, pages) < 2e-5


def test_greedy_tokens_equal_generate(tiny, device):
    folder, tokens = tiny("gemma3_text"), TEXTS[0][:10]
    with running(folder, device) as (runner, pages):
        assert runner.run(pages.step({0: (0, 9)}, tokens[:9])) == []
        for start in range(9, 9 + 3 * WINDOW):
            step = pages.step({0: (start, start + 1)}, tokens[-1:], [Draw(0, GREEDY)])
            tokens.append(runner.run(step)[0].token)
    assert tokens[10:] == reference_tokens(folder, tokens[:10], 3 * WINDOW)


def finish(launched):
    launched.draw()
    return launched.result()


def test_a_step_may_be_launched_before_the_tokens_that_it_runs_have_been_read(tiny, device):
    folder, both = tiny("llama"), [Draw(0, GREEDY), Draw(1, GREEDY)]
    with running(folder, device) as (runner, pages):
        launched = [runner.launch(step_of(pages, {0: (0, 9), 1: (0, 9)}, both))]
        for start in range(9, 14):
            launched[-1].draw()
            spans = dict.fromkeys((start % 2, 1 - start % 2), (start, start + 1))  # rows swap
            launched.append(runner.launch(pages.step(spans, [~1, ~0], both)))
        launched[-1].draw()
        tokens = [each.result().samples[n % 2].token for n, each in enumerate(launched)]
    assert tokens == reference_tokens(folder, TEXTS[0][:9], 6)


@pytest.mark.parametrize(("kind", "is_split"), [("llama", True), ("granite", False)])
def test_features_give_the_same_draws_when_they_are_handed_over(kind, is_split, tmp_path, device):
    """Granite scales its logits after the head, so they are what travels."""
    folder = save_tiny_model(tmp_path, kind, **{} if is_split else {"logits_scaling": 4.0})
    params = SamplingParams(temperature=2, seed=3, logprobs=2)
    with running(folder, device) as (runner, pages):
        step = replace(step_of(pages, {0: (0, 30)}, [Draw(0, params)]), exports=(0,))
        (wanted,), (features,) = astuple(finish(runner.launch(step)))[:2]
        for spans in ({1: (0, 5)}, {}):
            step = step_of(pages, spans or {1: (0, 5)}, [Draw(len(spans), params)])
            step = step if spans else replace(step, starts=step.starts[:0], counts=step.counts[:0])
            (found,) = runner.run(replace(step, handed=(Handed(features, 30),)))
            assert found.token == wanted.token
            assert found.logprobs.chosen == pytest.approx(wanted.logprobs.chosen)
        expected = reference_logits(folder, TEXTS[0])[29].log_softmax(0)[found.token].item()
        assert found.logprobs.chosen == pytest.approx(expected, abs=1e-4)
        assert (len(features) // 4 == runner._model.facts.vocab_size) != is_split
        with pytest.raises(ValueError, match="bytes of features"):
            runner.launch(replace(step, handed=(Handed(features[1:], 30),)))


def test_a_row_that_is_not_finite_is_reported_alone_whether_it_draws_or_not(tiny, device):
    with running(tiny("llama"), device) as (runner, pages), torch.inference_mode():
        runner._model.module.get_input_embeddings().weight[7] = torch.nan
        spans, tokens = dict.fromkeys(range(3), (0, 3)), [1, 7, 3, 1, 2, 3, 7, 2, 3]
        step = pages.step(spans, tokens, [Draw(0, SamplingParams(top_p=0.5)), Draw(1, GREEDY)])
        assert finish(runner.launch(step)).broken_sequences == {0, 2}


def test_a_step_size_that_is_not_finite_is_reported_from_mamba_2s_scan(tiny, device):
    with running(tiny("nemotron_h"), device) as (runner, pages), torch.inference_mode():
        weights = runner._model.module.named_parameters()
        next(weight for name, weight in weights if name.endswith("dt_bias"))[0] = torch.nan
        step = pages.step({0: (0, 3)}, [1, 2, 3], [Draw(0, GREEDY)])
        assert finish(runner.launch(step)).broken_sequences == {0}


def test_a_seeded_draw_ignores_the_batch_and_the_chunking(tiny, device):
    params = [SamplingParams(temperature=2, top_p=0.9, seed=seed) for seed in range(8)]
    with running(tiny("llama"), device) as (runner, pages):
        alone = runner.run(step_of(pages, {0: (0, 30)}, [Draw(0, each) for each in params]))
        runner.run(step_of(pages, {1: (0, 5)}, []))
        draws = [Draw(1, each) for each in params]
        batched = runner.run(step_of(pages, {1: (5, 6), 0: (29, 30)}, [Draw(0, GREEDY), *draws]))
    assert batched[1:] == alone
    assert len(set(alone)) > 1


@pytest.mark.gpu
def test_another_thread_may_use_the_gpu_during_capture(tiny, caplog):
    stop, sums = threading.Event(), []

    def disturb():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                sums.append(torch.ones(len(sums) % 50 * 100_000 + 1, device="cuda")[0].item())

    thread = threading.Thread(target=disturb)
    thread.start()
    try:
        with running(tiny("llama"), GPU) as (runner, pages):
            assert worst_error(tiny("llama"), runner, pages) < 2e-5
            assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert set(sums) == {1}
    assert "without CUDA graphs" not in caplog.text


def test_malformed_steps_are_refused_before_they_reach_a_kernel(tiny):
    with running(tiny("llama"), HOST) as (runner, pages):
        good = step_of(pages, {0: (0, 10)}, [])
        for change, message in [
            ({"token_ids": good.token_ids + 264}, "token ids must be from 0 to 263"),
            ({"token_ids": good.token_ids - 264}, "token ids must be from 0 to 263"),
            ({"counts": good.counts + 1}, "counts add up to 11"),
            ({"counts": good.counts * 0}, "a new token"),
            ({"starts": good.starts + LENGTH}, f"past the limit of {LENGTH}"),
            ({"page_tables": (good.page_tables[0][:, :1],)}, "span 10 tokens"),
        ]:
            with pytest.raises(ValueError, match=message):
                runner.run(replace(good, **change))
        assert pages.is_untouched(0)


def test_memory_for_another_model_is_refused(tiny):
    model = load_model(inspect_model(tiny("llama"), HOST), HOST)
    groups = inspect_model(tiny("llama"), HOST, "float16").groups
    with (
        ScatteredPages(groups, HOST, 16, 1, 16) as pages,
        pytest.raises(ValueError, match="float16"),
    ):
        ModelRunner(model, pages.memory, max_batch_size=1, max_model_len=16)
