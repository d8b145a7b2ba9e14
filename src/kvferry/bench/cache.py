"""`kvferry bench cache`: what the books cost beside vLLM's, and how that grows with size."""

import gc
import os
import random
import statistics
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from kvferry.bench.cache_tiers import reload_rows
from kvferry.bench.report import Report, Row
from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.errors import KVFerryError
from kvferry.memory import LayerGroup
from kvferry.memory.allocate import pick_device
from kvferry.replay.trace import Trace

_TOKENS_PER_PAGE = 16
_GROUP = LayerGroup(layers=(0,), num_heads=1, head_dim=1, dtype="bfloat16")
_VOCABULARY = 128_000
_TRACE_REQUESTS = 400


class Workload(Struct, frozen=True):
    """The warm-up fills the cache, so that every timed request evicts.

    Prompts are packed. Each system unpacks one into a list just before it starts the clock, as a
    server would have from a request's JSON.
    """

    num_pages: int
    warm_up: list[bytes]
    timed: list[bytes]
    tokens_per_page: int = _TOKENS_PER_PAGE


System = Callable[[Workload], tuple[float, int]]
"""Serves a workload on a fresh cache. Returns the seconds and hit tokens of its timed part."""


def run_cache_benchmark(
    device_name: str,
    vllm_python: Path | None = None,
    trace: Path | None = None,
    num_pages: int = 32_768,
    repeats: int = 5,
) -> Report:
    device = pick_device(device_name)
    cases = {
        f"{length:,}-token prompts": chat_workload(length, num_pages, num_pages * 16 // length)
        for length in (256, 1024, 8192)
        if length <= num_pages * _TOKENS_PER_PAGE // 4
    }
    if trace is not None:
        cases[f"the start of {trace.name}"] = _trace_workload(trace, num_pages)
    notes = ["Bookkeeping times are per request: hash, match, allocate, commit and free."]
    with ExitStack() as stack:
        systems: dict[str, System] = {"kvferry": measure}
        if vllm_python is None:
            notes.append("vllm was left out: give --vllm-python, an interpreter that has vLLM.")
        else:
            systems["vllm"] = stack.enter_context(_vllm(vllm_python))
        rows = [
            row for name, work in cases.items() for row in _compare(name, work, systems, repeats)
        ]
    rows += _scaling_rows(num_pages, repeats)
    reload_tokens = 8192 if device.is_cuda else min(2048, num_pages // _TOKENS_PER_PAGE * 16)
    rows += reload_rows(device, reload_tokens, repeats)
    return Report("KV cache manager", rows, notes)


def chat_workload(length: int, num_pages: int, num_requests: int) -> Workload:
    """Every other prompt begins with a random part of one of the last few."""
    rng, tokens = random.Random(0), np.random.default_rng(0)
    num_warm_up = 2 * num_pages * _TOKENS_PER_PAGE // length
    prompts: list[bytes] = []
    for index in range(num_warm_up + num_requests):
        num_shared = rng.randrange(length) if index % 2 else 0
        shared = rng.choice(prompts[-32:])[: 4 * num_shared] if num_shared else b""
        fresh = tokens.integers(_VOCABULARY, size=length - num_shared, dtype=np.uint32)
        prompts.append(shared + fresh.tobytes())
    return Workload(num_pages, prompts[:num_warm_up], prompts[num_warm_up:])


def measure(workload: Workload) -> tuple[float, int]:
    """With the default settings."""
    manager = _manager(workload)
    _serve(manager, workload.warm_up)
    hits_before = manager.stats().hit_tokens
    gc.collect()
    gc.freeze()  # As on vLLM's side.
    seconds = _serve(manager, workload.timed)
    gc.unfreeze()
    return seconds, manager.stats().hit_tokens - hits_before


def _manager(workload: Workload) -> KVCacheManager:
    num_tokens = workload.num_pages * workload.tokens_per_page
    config = CacheConfig(num_tokens=num_tokens, tokens_per_page=workload.tokens_per_page)
    return KVCacheManager([_GROUP], config)


def _serve(manager: KVCacheManager, prompts: list[bytes]) -> float:
    seconds = 0.0
    for packed in prompts:
        prompt = memoryview(packed).cast("I").tolist()
        start = time.perf_counter()
        sequence = Sequence(prompt)
        if not manager.prepare_context(sequence):
            raise KVFerryError(f"a prompt of {len(prompt):,} tokens does not fit: raise --pages")
        manager.commit(sequence, len(prompt))
        manager.free_resources(sequence)
        del sequence
        seconds += time.perf_counter() - start
    return seconds


def _trace_workload(path: Path, num_pages: int) -> Workload:
    with Trace(path, timed=False) as trace:
        requests = list(islice((each for each in trace if each.input_tokens), _TRACE_REQUESTS))
    if not requests:
        raise KVFerryError(f"{path} holds only empty prompts")
    prompts = [request.prompt(_VOCABULARY).tobytes() for request in requests]
    return Workload(num_pages, prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :])


def _compare(case: str, workload: Workload, systems: dict[str, System], repeats: int) -> list[Row]:
    rounds = [{name: system(workload) for name, system in systems.items()} for _ in range(repeats)]
    medians = {name: statistics.median(each[name][0] for each in rounds) for name in systems}
    num_tokens = sum(map(len, workload.timed)) // 4
    return [
        Row(
            case,
            name,
            seconds / len(workload.timed),
            {"ratio": seconds / medians["kvferry"], "hit_rate": rounds[0][name][1] / num_tokens},
        )
        for name, seconds in medians.items()
    ]


def _scaling_rows(num_pages: int, repeats: int) -> list[Row]:
    length = min(1024, num_pages)
    num_requests = num_pages * _TOKENS_PER_PAGE // length
    cases = {
        f"{pages:,} pages, {count:,} requests": chat_workload(length, pages, count)
        for pages, count in [
            (num_pages, num_requests),
            (10 * num_pages, num_requests),
            (num_pages, 10 * num_requests),
        ]
    }
    rounds = [
        [measure(work)[0] / len(work.timed) for work in cases.values()] for _ in range(repeats)
    ]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return [
        Row(
            case,
            "kvferry",
            seconds,
            {"ratio": seconds / medians[0], "bytes_per_page": _memory(work)},
        )
        for (case, work), seconds in zip(cases.items(), medians, strict=True)
    ]


def _memory(workload: Workload) -> int:
    """What the books occupy after a workload, per page of the cache."""
    tracemalloc.start()
    try:
        manager = _manager(workload)
        _serve(manager, workload.warm_up + workload.timed)
        return tracemalloc.get_traced_memory()[0] // workload.num_pages
    finally:
        tracemalloc.stop()


@contextmanager
def _vllm(python: Path) -> Iterator[System]:
    """vLLM's manager, in a process of its own that is idle while ours is timed."""
    command = [str(python), "-I", str(Path(__file__).with_name("cache_vllm.py"))]
    offline = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | offline,
            )
        except OSError as error:
            raise KVFerryError(f"cannot run {python}: {error.strerror}") from error

        def system(workload: Workload) -> tuple[float, int]:
            assert process.stdin
            assert process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(msgspec.json.encode(workload) + b"\n")
                process.stdin.flush()
            if answer := process.stdout.readline():
                return msgspec.json.decode(answer, type=tuple[float, int])
            process.wait()
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise KVFerryError(f"vLLM's side of the benchmark failed in {python}: {last_line}")

        try:
            yield system
        finally:
            process.kill()
            process.communicate()
