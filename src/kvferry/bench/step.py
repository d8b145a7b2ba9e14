"""The model's speed: a decode step beside the memory's limit, and the engine beside transformers.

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
from kvferry.bench.report import Report, Row, median_seconds
from kvferry.bench.shapes import model_or_shape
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
_SPARE_TOKENS = 32  # for each sequence's last, partly filled page
_DECODE_REPEATS = 30
_PEER_PAGE_TOKENS, _PEER_STEP_TOKENS = 256, 2048
_LIMITS = (
    "limit: the time to read every weight, the KV and any recurrent state once, at the measured "
    "bandwidth; for attention alone, the KV. A step reads only some of a model's experts, so for "
    "such a model the step's limit is too high."
)


class Workload(Struct, frozen=True, kw_only=True):
    batch_sizes: tuple[int, ...]
    context_tokens: int
    """Of each sequence in a decode step."""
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
_CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_step_benchmark(
    name: str | None, device: Device, dtype: str, workload: Workload, repeats: int
) -> Report:
    """Without a name: Llama-3.1-8B's shape on a GPU, SmolLM2's on the CPU."""
    with model_or_shape(name or (None if device.is_cuda else _CPU_MODEL)) as (folder, title):
        facts = inspect_model(folder, device, dtype)
        longest = max(workload.context_tokens + 1, workload.request_tokens)
        if longest > facts.max_length:
            raise KVFerryError(f"{longest} tokens is past the model's limit of {facts.max_length}")
        rows = _decode_rows(facts, device, workload)
        notes = [_LIMITS]
        if workload.num_requests:
            with (
                _colocated_engine(facts, device, workload) as ours,
                _continuous_batching(facts, device, workload) as (peer, attention),
            ):
                systems = {"kvferry": ours, "transformers": peer}
                rows += _request_rows(systems, facts, workload, repeats)
            notes.append(f"transformers: its own continuous batching, with {attention} attention.")
    return Report(f"Running {title} in {facts.dtype} on {device}", rows, notes)


def _random_prompts(facts: ModelFacts, count: int, length: int) -> list[list[int]]:
    prompts: list[list[int]] = np.random.randint(facts.vocab_size, size=(count, length)).tolist()
    return prompts


def _room(facts: ModelFacts, num_sequences: int, length: int) -> int:
    """A cache's `num_tokens` for these sequences, with a state and a snapshot for each."""
    has_state = any(group.state for group in facts.groups)
    return num_sequences * max(length + _SPARE_TOKENS, 2 * TOKENS_PER_STATE * has_state)


def _decode_rows(facts: ModelFacts, device: Device, workload: Workload) -> list[Row]:
    """Each time runs from the scheduler's `Step` to tokens on the host."""
    context, most = workload.context_tokens, max(workload.batch_sizes)
    prompts = _random_prompts(facts, most, context + 1)
    sequences = [Sequence(prompt) for prompt in prompts]
    model = load_model(facts, device, "dummy")
    config = CacheConfig(num_tokens=_room(facts, most, context), index_slots=most)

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
        runs = {str(size): partial(runner.run, each) for size, each in steps.items()}
        seconds = median_seconds(runs, _DECODE_REPEATS)
        timed = [
            ("decode step", size, seconds[str(size)], _bytes_read(model, size, context))
            for size in steps
        ]
        if facts.structure.attention_calls:
            alone = attention_seconds(model, cache.memory, steps[most], _DECODE_REPEATS)
            timed.append(("attention alone", most, alone, most * _kv_bytes(facts, context)))

    rows, bytes_per_s = [], _bandwidth(device)
    for name, size, ours, size_bytes in timed:
        case, limit = f"{name}, batch {size}, {context} tokens", size_bytes / bytes_per_s
        for system, time in (("limit", limit), ("kvferry", ours)):
            details = {"tokens_per_s": size / time, "gb_per_s": size_bytes / time / 1e9}
            rows.append(Row(case, system, time, details | {"relative_time": time / limit}))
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
    source = torch.rand(1 << (29 if device.is_cuda else 27), device=str(device))
    target = torch.empty_like(source)

    def four_times(work: Callable[[], object]) -> None:
        for _ in range(4):
            work()
        record_event(device).synchronize()

    summing, copying = (
        partial(four_times, source.sum),
        partial(four_times, lambda: target.copy_(source)),
    )
    seconds = median_seconds({"sum": summing, "copy": copying}, repeats=5)
    return 4 * source.nbytes / min(seconds["sum"], seconds["copy"] / 2)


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

    seconds = median_seconds({system: partial(run, system) for system in systems}, repeats)
    lengths = f"{workload.input_tokens} in, {workload.output_tokens} out"
    case = f"{workload.num_requests} requests, {lengths}"
    return [
        Row(
            case,
            system,
            time,
            {"tokens_per_s": expected / time, "relative_time": time / seconds["kvferry"]},
        )
        for system, time in seconds.items()
    ]


@contextlib.contextmanager
def _colocated_engine(facts: ModelFacts, device: Device, workload: Workload) -> Iterator[_Generate]:
    """A worker's engine at its default settings, with room for every request at once."""
    config = WorkerConfig(
        model=facts.name,
        role="both",
        device=str(device),
        dtype=cast(Any, facts.dtype),
        load_format="dummy",
        cache_tokens=_room(facts, workload.num_requests, workload.request_tokens),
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
    """The same under transformers' scheduler, and the name of the attention that it chose."""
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
