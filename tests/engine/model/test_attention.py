"""Each device's kernels against attention in float64, written the plain way."""

from typing import NamedTuple

import pytest
import torch

from kvferry.engine.model.batch import PackedBatch, Shape, locate_layers, pageless_step
from kvferry.engine.model.hooks import ScoreParams
from kvferry.engine.model.paged import kernels_for
from kvferry.memory import HOST, Buffer, Device, LayerGroup
from tests.engine.model.paging import ScatteredPages, in_the_interpreter

GPU = Device.parse("cuda:0")
# TF32, Triton's default for float32, would give about 3e-4.
TOLERANCE = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}


class Case(NamedTuple):
    dtype: str = "float32"
    num_heads: int = 2
    share: int = 3
    head_dim: int = 32
    tokens_per_page: int = 16
    window: int | None = None
    sink_tokens: int = 0
    softcap: float = 0.0
    sink_logits: bool = False
    value_dim: int | None = None
    is_latent: bool = False

    def split(self, inputs):
        """The query, key and value in [..., head, dim], as views such as one projection gives."""
        query, key, value = inputs.split([self.num_heads * self.share, *[self.num_heads] * 2], -2)
        return query, key, (key if self.is_latent else value)[..., : self.value_dim]


CASES = {
    "grouped heads": Case(),
    "llama 8b": Case("bfloat16", num_heads=8, share=4, head_dim=128),
    "odd sizes": Case("float16", num_heads=3, share=1, head_dim=40, tokens_per_page=7),
    "one token a page, one head": Case("bfloat16", num_heads=1, share=20, tokens_per_page=1),
    "window": Case(window=24, tokens_per_page=5),
    "window and sinks": Case(window=70, sink_tokens=19, head_dim=256, tokens_per_page=24),
    "softcap and sink logits": Case(softcap=1.5, sink_logits=True, tokens_per_page=256),
    "narrower values": Case(head_dim=48, value_dim=24, window=70, tokens_per_page=7),
    "latent": Case(num_heads=1, share=4, head_dim=40, value_dim=32, is_latent=True),
    "deepseek": Case(
        "bfloat16", num_heads=1, share=20, head_dim=576, value_dim=512, is_latent=True
    ),
    "qwen3.5 9b": Case("bfloat16", num_heads=4, share=4, head_dim=256),
}
# Whole prompts, later chunks and single tokens, side by side: sequence to (start, end).
STEPS = [
    {0: (0, 150), 1: (0, 1), 2: (0, 65)},
    {2: (65, 66), 0: (150, 290), 1: (1, 3)},
    {0: (290, 291), 1: (3, 4), 2: (66, 67)},
]


def reference(case, query, key, value, sink_logits):
    """[token, head, dim] in, and out."""
    query, key, value = (x.double().transpose(0, 1) for x in (query, key, value))
    key, value = (x.repeat_interleave(case.share, 0) for x in (key, value))
    scores = query @ key.transpose(1, 2) * case.head_dim**-0.5
    if case.softcap:
        scores = torch.tanh(scores / case.softcap) * case.softcap
    index = torch.arange(scores.shape[1])
    age = index[:, None] - index
    visible = (age >= 0) & ((age < (case.window or len(index))) | (index < case.sink_tokens))
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.exp().sum(2, keepdim=True)
    if sink_logits is not None:
        total += sink_logits.double().exp()[:, None, None]
    return (scores.exp() / total @ value).transpose(0, 1)


def group_of(case):
    widths = {"k": case.head_dim, "v": case.value_dim or case.head_dim}
    buffers = tuple(
        Buffer(role=role, num_heads=case.num_heads, head_dim=widths[role], dtype=case.dtype)
        for role in ("k" if case.is_latent else "kv")
    )
    lifetime = {"window": case.window, "sink_tokens": case.sink_tokens}
    return LayerGroup(layers=(0, 1, 2), buffers=buffers, **lifetime)


def attend(case, kernels, memory, step, inputs, sink_logits=None):
    """Run the middle layer."""
    device = str(memory.device)
    # On a GPU most steps are padded to the shape of a graph.
    extra = 0 if kernels.__name__ == "CpuKernels" or len(inputs) % 2 else 3
    shape = Shape(len(inputs) + extra, extra, 2 * extra, 2 * extra)
    packed = PackedBatch.of(step, case.tokens_per_page, shape)
    inputs = torch.cat([inputs, torch.full((extra, *inputs.shape[1:]), torch.nan).to(inputs)])
    query, key, value = (x[None].transpose(1, 2) for x in case.split(inputs.to(device)))
    sinks = None if sink_logits is None else sink_logits.to(device)
    return kernels(packed.view(packed.buffer.to(device))).attend(
        locate_layers(memory)[1],
        query,
        key,
        value,
        ScoreParams(case.head_dim**-0.5, case.softcap, sinks),
    )[0, : len(step.token_ids)]


def check(case, device, kernels, steps=STEPS, first_page=0):
    generator = torch.Generator().manual_seed(0)
    num_query_heads, length = case.num_heads * case.share, steps[-1][0][1]
    shape = (3, length, num_query_heads + 2 * case.num_heads, case.head_dim)
    inputs = torch.randn(shape, generator=generator).to(getattr(torch, case.dtype))
    sinks = torch.randn(num_query_heads, generator=generator) + 2 if case.sink_logits else None
    expected = [reference(case, *case.split(inputs[s]), sinks) for s in steps[0]]

    groups = [group_of(case)]
    with ScatteredPages(groups, device, case.tokens_per_page, 3, length, first_page) as pages:
        for spans in steps:
            packed = torch.cat([inputs[s, start:end] for s, (start, end) in spans.items()])
            wanted = torch.cat([expected[s][start:end] for s, (start, end) in spans.items()])
            output = attend(case, kernels, pages.memory, pages.step(spans), packed, sinks)
            errors = (output.cpu() - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))
            assert errors.max() < TOLERANCE[case.dtype]
        assert pages.is_untouched(0, layers=(0, 2))


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_float64(name, device):
    check(CASES[name], device, kernels_for(device))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_number_that_is_not_finite_reaches_the_output(dtype, device):
    """The engine finds damaged weights and overflows only in a sequence's last hidden state."""
    case, query, key, value = Case(dtype, num_heads=1, share=1), 0, 1, 2
    faults = [(query, 19, torch.inf), (key, 3, torch.inf), (value, 3, -torch.inf)]
    faults += [(part, 19, nan) for part in (query, key, value) for nan in (torch.nan, -torch.nan)]
    with ScatteredPages([group_of(case)], device, case.tokens_per_page, 1, 20) as pages:
        for part, token, number in faults:
            inputs = torch.ones(20, 3, case.head_dim, dtype=getattr(torch, dtype))
            inputs[token, part, 5] = number
            step = pages.step({0: (0, 20)})
            output = attend(case, kernels_for(device), pages.memory, step, inputs)
            assert not output[-1].isfinite().all(), (part, number)


@in_the_interpreter
@pytest.mark.parametrize(
    "case",
    [
        Case(num_heads=1, share=2, window=70, sink_tokens=19, softcap=1.5, sink_logits=True),
        Case("float16", share=1, head_dim=24, tokens_per_page=7),
        Case(num_heads=1, share=2, head_dim=48, value_dim=24),
        Case(num_heads=1, share=2, head_dim=40, value_dim=32, is_latent=True),
    ],
)
def test_gpu_kernels_match_float64_in_the_interpreter(case):
    check(
        case, HOST, kernels_for(GPU), steps=[{0: (0, 200), 1: (0, 1)}, {0: (200, 201), 1: (1, 3)}]
    )


@pytest.mark.gpu
def test_pages_past_32_bit_offsets_and_across_chunks():
    case = CASES["llama 8b"]
    page_bytes = case.tokens_per_page * group_of(case).token_bytes
    check(case, GPU, kernels_for(GPU), first_page=(4 << 30) // page_bytes - 20)


def test_a_context_of_many_blocks_for_each_split(device):
    case = Case("float16", num_heads=1, share=1, head_dim=16)
    check(case, device, kernels_for(device), steps=[{0: (0, 2500)}, {0: (2500, 2501)}])


def test_sequences_without_pages_touch_no_memory(device):
    case = Case()
    with ScatteredPages([group_of(case)], device, case.tokens_per_page, 1, 16) as pages:
        step, inputs = pageless_step([3, 1], 1), torch.ones(4, 10, case.head_dim)
        assert attend(case, kernels_for(device), pages.memory, step, inputs).isfinite().all()
        assert pages.is_untouched(0)
