"""`kvferry bench step`: a decode step beside memory bandwidth, and the engine beside transformers.

Weights are random and end-of-text is ignored, so only the model's shape matters.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from msgspec import Struct
from transformers import ContinuousBatchingConfig, GenerationConfig

from kvferry.bench.attention import attention_seconds
from kvferry.bench.report import Report, Row, gpu_name, with_rates, with_ratios
from kvferry.bench.shapes import model_or_shape
from kvferry.bench.turns import time_calls
from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.cache.sizing import TOKENS_PER_STATE
from kvferry.engine import Output, Request, Token
from kvferry.engine.model import Model, ModelFacts, ModelRunner, inspect_model, load_model
from kvferry.engine.model.facts import auto_class, read_config
from kvferry.engine.step import Draw, SamplingParams, Step
from kvferry.errors import KVFerryError
from kvferry.memory import Device, record_event
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.loading import load

_GREEDY = SamplingParams(temperature=0)
_SPARE_TOKENS = 32  # These cover each sequence's last, partly filled page.
_DECODE_REPEATS = 30
_PROBE_FLOATS = 1 << 27  # Bandwidth is measured on far more data than a CPU's caches hold.
_PEER_PAGE_TOKENS, _PEER_STEP_TOKENS = 256, 2048
_METHOD = (
    "A step's time is a median, from the scheduler's plan to tokens on the host. Its limit is "
    "calculated: the time to read the weights, KV and recurrent state once at the measured "
    "bandwidth, or for attention alone the KV. It counts all experts, even unused ones."
)


class Workload(Struct, frozen=True, kw_only=True):
    batch_sizes: tuple[int, ...]
    context_tokens: int
    """The length of each sequence before the timed decode step."""
    num_requests: int
    input_tokens: int
    output_tokens: int

    @property
    def request_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


GPU_WORKLOAD = Workload(
    batch_sizes=(1, 32), context_tokens=2048, num_requests=64, input_tokens=1024, output_tokens=128
)
CPU_WORKLOAD = Workload(
    batch_sizes=(1, 8), context_tokens=288, num_requests=8, input_tokens=256, output_tokens=64
)


def bench_step(
    name: str | None, device: Device, dtype: str, workload: Workload, repeats: int
) -> Report:
    with model_or_shape(name) as (folder, title):
        facts = inspect_model(folder, device, dtype)
        longest = max(workload.context_tokens + 1, workload.request_tokens)
        if longest > facts.max_length:
            raise KVFerryError(f"{longest} tokens is past the model's limit of {facts.max_length}")
        rows, notes = _decode_rows(facts, device, workload), []
        if workload.num_requests:
            with (
                _colocated_engine(facts, device, workload) as ours,
                _continuous_batching(facts, device, workload) as (peer, attention),
            ):
                systems = {"kvferry": ours, "transformers": peer}
                rows += _request_rows(systems, facts, workload, repeats)
            notes.append(f"transformers: its own continuous batching, with {attention} attention.")
    title = f"Running {title} with random {facts.dtype} weights, on {device}"
    return Report(title, _METHOD, rows, notes, gpu=gpu_name(device))


def _random_prompts(facts: ModelFacts, count: int, length: int) -> list[list[int]]:
    prompts: list[list[int]] = np.random.randint(facts.vocab_size, size=(count, length)).tolist()
    return prompts


def _cache_tokens(facts: ModelFacts, num_sequences: int, length: int) -> int:
    """A cache's `num_tokens` for these sequences, with a state and a snapshot for each."""
    has_state = any(group.state for group in facts.groups)
    return num_sequences * max(length + _SPARE_TOKENS, 2 * TOKENS_PER_STATE * has_state)


def _decode_rows(facts: ModelFacts, device: Device, workload: Workload) -> list[Row]:
    context, most = workload.context_tokens, max(workload.batch_sizes)
    prompts = _random_prompts(facts, most, context + 1)
    sequences = [Sequence(prompt) for prompt in prompts]
    model = load_model(facts, device, "dummy")
    config = CacheConfig(num_tokens=_cache_tokens(facts, most, context), index_slots=most)

    def step(rows: range, start: int, end: int) -> Step:
        return Step(
            token_ids=np.array([prompts[row][start:end] for row in rows], np.int32).ravel(),
            starts=np.full(len(rows), start, np.int32),
            counts=np.full(len(rows), end - start, np.int32),
            page_tables=tuple(cache.page_tables([sequences[row] for row in rows])),
            draws=tuple(Draw(row, _GREEDY) for row in range(len(rows))),
        )

    with KVCacheManager(facts.groups, config, device) as cache:
        runner = ModelRunner(model, cache.memory, max_batch_size=most, max_model_len=context + 1)
        for row, sequence in enumerate(sequences):
            if not cache.prepare_context(sequence):
                raise KVFerryError(f"the cache has no room for {most} x {context} tokens")
            runner.run(step(range(row, row + 1), 0, context))
        steps = {size: step(range(size), context, context + 1) for size in workload.batch_sizes}
        calls = {f"batch {size}": partial(runner.run, each) for size, each in steps.items()}
        timed = [
            ("decode step", size, row.seconds, _bytes_read(model, size, context))
            for size, row in zip(steps, time_calls("step", calls, _DECODE_REPEATS), strict=True)
        ]
        if facts.structure.attention_calls:
            alone = attention_seconds(model, cache.memory, steps[most], _DECODE_REPEATS)
            timed.append(("attention alone", most, alone, most * _kv_bytes(facts, context)))

    rows, bytes_per_s = [], _bandwidth(device)
    for name, size, ours, size_bytes in timed:
        case = f"{name}, batch {size}, {context} tokens"
        both = [Row(case, "limit", size_bytes / bytes_per_s), Row(case, "kvferry", ours)]
        tokens = {"tokens_per_s": size} if name == "decode step" else {}
        both = with_rates(both, **tokens, gb_per_s=size_bytes / 1e9)
        rows += with_ratios(both, "relative_time")
    return rows


def _bytes_read(model: Model, batch_size: int, context_tokens: int) -> int:
    module: Any = model.module
    facts, embedding = model.facts, module.get_input_embeddings().weight
    # Only a few rows of the embedding are read, unless it is also the output layer.
    unread = 0 if module.config.tie_word_embeddings else embedding.nbytes
    state_bytes = sum(group.page_bytes(1) for group in facts.groups if group.state)
    return (
        facts.weight_bytes - unread + batch_size * (_kv_bytes(facts, context_tokens) + state_bytes)
    )


def _kv_bytes(facts: ModelFacts, num_tokens: int) -> int:
    return sum(g.token_bytes * sum(map(len, g.visible(num_tokens))) for g in facts.groups)


def _bandwidth(device: Device) -> float:
    """Bytes a second, by the faster of a sum and a copy, whose reads and writes both count."""
    source = torch.rand(_PROBE_FLOATS * (4 if device.is_cuda else 1), device=str(device))
    target = torch.empty_like(source)

    def four_times(work: Callable[[], object]) -> None:
        for _ in range(4):
            work()
        record_event(device).synchronize()

    calls = {
        "sum": partial(four_times, source.sum),
        "copy": partial(four_times, lambda: target.copy_(source)),
    }
    summing, copying = time_calls("bandwidth", calls, rounds=5)
    return 4 * source.nbytes / min(summing.seconds, copying.seconds / 2)


_Generate = Callable[[list[list[int]], int], int]
"""Takes prompts and the tokens to generate for each. Returns how many it generated in all."""


def _request_rows(
    systems: dict[str, _Generate], facts: ModelFacts, workload: Workload, repeats: int
) -> list[Row]:
    expected = workload.num_requests * workload.output_tokens

    def run(system: str) -> None:
        prompts = _random_prompts(facts, workload.num_requests, workload.input_tokens)
        if (generated := systems[system](prompts, workload.output_tokens)) != expected:
            raise KVFerryError(f"{system} generated {generated} tokens, not {expected}")

    lengths = f"{workload.input_tokens} in, {workload.output_tokens} out"
    calls = {system: partial(run, system) for system in systems}
    rows = time_calls(f"{workload.num_requests} requests, {lengths}", calls, repeats)
    return with_ratios(with_rates(rows, tokens_per_s=expected), "relative_time")


@contextlib.contextmanager
def _colocated_engine(facts: ModelFacts, device: Device, workload: Workload) -> Iterator[_Generate]:
    """A worker's engine at its default settings, with room for every request at once."""
    config = WorkerConfig(
        model=facts.name,
        role="both",
        device=str(device),
        dtype=cast(Any, facts.dtype),
        load_format="dummy",
        cache_tokens=_cache_tokens(facts, workload.num_requests, workload.request_tokens),
    )
    with load(config, "127.0.0.1", secrets.token_bytes(32), report=lambda stage: None) as parts:
        engine = parts.engine

        def generate(prompts: list[list[int]], max_tokens: int) -> int:
            outputs: list[Output] = []
            for prompt in prompts:
                engine.submit(Request(prompt=prompt, max_tokens=max_tokens, sampling=_GREEDY))
            engine.run(outputs.extend, until=lambda: engine.is_idle)
            return sum(isinstance(output, Token) for output in outputs)

        yield generate


@contextlib.contextmanager
def _continuous_batching(
    facts: ModelFacts, device: Device, workload: Workload
) -> Iterator[tuple[_Generate, str]]:
    """The model under transformers' own scheduler, and the name of the attention it chose."""
    with torch.device(str(device)):
        config = read_config(facts.name)
        peer = auto_class(config).from_config(config, dtype=facts.dtype)
    pages_each = len(facts.groups) * (workload.request_tokens // _PEER_PAGE_TOKENS + 3)
    batching = ContinuousBatchingConfig(
        num_blocks=workload.num_requests * pages_each, max_batch_tokens=_PEER_STEP_TOKENS
    )
    with peer.continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1), continuous_batching_config=batching
    ) as manager:

        def generate(prompts: list[list[int]], max_tokens: int) -> int:
            manager.add_requests(prompts, max_new_tokens=max_tokens)
            lengths: list[int] = []
            while len(lengths) < len(prompts) and manager.is_running():
                if result := manager.get_result(timeout=1):
                    lengths.append(len(result.generated_tokens))
            return sum(lengths)

        yield generate, peer.config._attn_implementation
