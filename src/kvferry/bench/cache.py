"""`kvferry bench cache`: the cost of bookkeeping beside vLLM's, and a reload from the host tier."""

import gc
import os
import random
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec import Struct

from kvferry.bench.report import Report, Row, gpu_name, with_rates, with_ratios
from kvferry.bench.shapes import LLAMA_KV
from kvferry.bench.turns import Reading, take_turns, time_call
from kvferry.cache import CacheConfig, KVCacheManager, Sequence, Tier
from kvferry.errors import KVFerryError
from kvferry.memory import Device, LayerGroup, record_event
from kvferry.replay.trace import Trace

_TOKENS_PER_PAGE = 16
_GROUP = LayerGroup(layers=(0,), num_heads=1, head_dim=1, dtype="bfloat16")
_VOCABULARY = 128_000
_TRACE_REQUESTS = 400
_METHOD = (
    "A time is a median for one request in a full cache: hash, match, allocate, commit and free. A "
    "reload runs from a prompt's arrival until the model may read it, and its limit is one copy."
)


class Workload(Struct, frozen=True):
    """Prompts to time, after a warm-up that fills the cache so that every timed request evicts.

    Tokens are packed as uint32. Each system unpacks a prompt into a list just before it starts the
    clock, as a server would have from a request's JSON.
    """

    num_pages: int
    warm_up: list[bytes]
    timed: list[bytes]
    tokens_per_page: int = _TOKENS_PER_PAGE


System = Callable[[Workload], tuple[float, int]]
"""Serves a workload on a fresh cache. Returns the seconds and hit tokens of its timed part."""


def bench_cache(
    device: Device, vllm_python: Path | None, trace: Path | None, num_pages: int, repeats: int
) -> Report:
    cases = {
        f"{length:,}-token prompts": _chat_workload(length, num_pages, num_pages * 16 // length)
        for length in (256, 1024, 8192)
        if length <= num_pages * _TOKENS_PER_PAGE // 4
    }
    if trace is not None:
        cases[f"the start of {trace.name}"] = _trace_workload(trace, num_pages)
    rows, notes = [], [] if vllm_python else ["vllm was left out: give --vllm-python."]
    with ExitStack() as stack:
        systems: dict[str, System] = {"kvferry": _kvferry}
        if vllm_python:
            systems["vllm"] = stack.enter_context(_vllm(vllm_python))
        for case, work in cases.items():
            timers = {name: partial(_per_request, each, work) for name, each in systems.items()}
            rows += with_ratios(take_turns(case, timers, repeats), "ratio")
    rows += _scaling_rows(num_pages, repeats)
    reload_tokens = 8192 if device.is_cuda else min(2048, num_pages // _TOKENS_PER_PAGE * 16)
    rows += _reload_rows(device, reload_tokens, repeats)
    return Report(
        "KV cache manager", _METHOD, rows, notes, plotted=("gb_per_s",), gpu=gpu_name(device)
    )


def _chat_workload(length: int, num_pages: int, num_requests: int) -> Workload:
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


def _per_request(system: System, workload: Workload) -> Reading:
    seconds, hit_tokens = system(workload)
    num_tokens = sum(map(len, workload.timed)) // 4
    return {"seconds": seconds / len(workload.timed), "hit_rate": hit_tokens / num_tokens}


def _kvferry(workload: Workload) -> tuple[float, int]:
    manager = _manager(workload)
    _serve(manager, workload.warm_up)
    hits_before = manager.stats().hit_tokens
    gc.collect()
    gc.freeze()  # vLLM's side does the same.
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


def _scaling_rows(num_pages: int, repeats: int) -> list[Row]:
    """Compare a baseline with ten times its pages, and with ten times its requests."""
    length = min(1024, num_pages)
    count = num_pages * _TOKENS_PER_PAGE // length
    sizes = (num_pages, count), (10 * num_pages, count), (num_pages, 10 * count)
    cases = {"{:,} pages, {:,} requests".format(*n): _chat_workload(length, *n) for n in sizes}
    timers = {case: partial(_per_request, _kvferry, work) for case, work in cases.items()}
    rows = with_ratios(take_turns("kvferry, as sizes grow", timers, repeats), "ratio")
    return [row.plus(bytes_per_page=_bytes_per_page(cases[row.system])) for row in rows]


def _bytes_per_page(workload: Workload) -> int:
    """The memory that the manager's bookkeeping takes after a workload, per page of the cache."""
    tracemalloc.start()
    try:
        manager = _manager(workload)
        _serve(manager, workload.warm_up + workload.timed)
        return tracemalloc.get_traced_memory()[0] // workload.num_pages
    finally:
        tracemalloc.stop()


def _reload_rows(device: Device, num_tokens: int, repeats: int) -> list[Row]:
    size_bytes = num_tokens * LLAMA_KV.token_bytes
    source = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=device.is_cuda)
    target = torch.ones(size_bytes, dtype=torch.uint8, device=str(device))
    config = CacheConfig(num_tokens=num_tokens + 1, host_size_bytes=2 * size_bytes, reuse="pages")
    prompt = list(range(num_tokens + 1))

    def copy() -> None:
        target.copy_(source, non_blocking=True)
        record_event(device).synchronize()

    def reload() -> float:
        _admit(manager, [1] * manager.max_tokens())  # This evicts the prompt to the host tier.
        before = manager.stats().tiers[Tier.DEVICE].moved_in_pages
        seconds = _admit(manager, prompt)
        loaded = manager.stats().tiers[Tier.DEVICE].moved_in_pages - before
        assert loaded * config.tokens_per_page == num_tokens
        return seconds

    case = f"reload {size_bytes >> 20:,} MiB from the host tier to {device}"
    with KVCacheManager([LLAMA_KV], config, device) as manager:
        _admit(manager, prompt, commit=True)
        timers = {"limit": lambda: time_call(copy), "kvferry": reload}
        rows = take_turns(case, timers, repeats, warm_up=True)
    return with_rates(with_ratios(rows, "ratio"), gb_per_s=size_bytes / 1e9)


def _admit(manager: KVCacheManager, prompt: list[int], commit: bool = False) -> float:
    """Admit a prompt, wait for the copies that this causes, and free it. Returns the wait."""
    start = time.perf_counter()
    sequence = Sequence(prompt)
    manager.prepare_context(sequence)
    while manager.busy:
        manager.poll(timeout_s=1)
    seconds = time.perf_counter() - start
    if commit:
        manager.commit(sequence, len(prompt))
    manager.free_resources(sequence)
    return seconds


@contextmanager
def _vllm(python: Path) -> Iterator[System]:
    """Run `cache_vllm.py`. A `Partner` would need kvferry to be installed beside vLLM."""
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
