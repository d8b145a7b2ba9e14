"""`kvferry bench store`: loads beside a plain read, and lookups as the store fills."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from kvferry.bench.report import Report, Row, gpu_name, with_rates
from kvferry.bench.shapes import LLAMA_KV, MODEL_ID
from kvferry.bench.turns import take_turns, time_call, time_calls
from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt
from kvferry.memory import HOST, Device, LayerGroup
from kvferry.store import KVStore

_TINY = LayerGroup(layers=(0,), num_heads=1, head_dim=2, dtype="bfloat16")
_MAX_THREADS = 8
_OBJECT_COUNTS = 2000, 20_000
_LOOKUP_TOKENS, _LOOKUPS = 25_600, 200
_METHOD = (
    "A time is a median. Our load includes its lookup and verification, while a plain read only "
    "fills host memory. Cold files come from the disk, and warm ones from the page cache."
)


def bench_store(
    folder: Path, device: Device, num_tokens: int, lookups: bool, repeats: int
) -> Report:
    rows = _lookup_rows(folder / "lookups") if lookups else []
    rows += _load_rows(folder / "loads", device, num_tokens, repeats)
    title = f"The store, with KV in {MODEL_ID} on {device}"
    return Report(title, _METHOD, rows, plotted=("gb_per_s",), gpu=gpu_name(device))


def _random_prompt(num_tokens: int) -> Prompt:
    return Prompt(np.random.randint(1 << 30, size=num_tokens).tolist())


def _admit(cache: KVCacheManager, num_tokens: int) -> list[np.ndarray]:
    if not cache.prepare_context(sequence := Sequence([0] * num_tokens)):
        raise KVFerryError(f"the cache has no room for {num_tokens} tokens")
    return cache.pages(sequence)


def _save(store: KVStore, prompt: Prompt, pages: list[np.ndarray]) -> None:
    if not store.save(prompt, pages).result():
        raise KVFerryError(f"cannot write to the store: {store.stats().last_error}")


def _load_rows(folder: Path, device: Device, num_tokens: int, repeats: int) -> list[Row]:
    prompt = _random_prompt(num_tokens)
    with (
        KVCacheManager([LLAMA_KV], CacheConfig(num_tokens=num_tokens), device) as cache,
        KVStore(folder, cache.memory, "loads", timeout_s=60) as store,
        ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as threads,
    ):
        pages = _admit(cache, num_tokens)
        cache.pools[0].tensor()[: num_tokens * LLAMA_KV.token_bytes].random_()
        _save(store, prompt, pages)
        files = list(folder.rglob("*-chunk-*"))
        buffers = [np.ones(file.stat().st_size, np.uint8) for file in files]

        def load() -> None:
            hit = store.find(prompt, max_tokens=num_tokens).result()
            if hit is None or store.load(prompt, hit, pages).result() != num_tokens:
                raise KVFerryError(f"a load fell short: {store.stats().last_error}")

        systems: dict[str, Callable[[], object]] = {
            "read, one thread": lambda: list(map(_read, files, buffers)),
            "read, a thread a core": lambda: list(threads.map(_read, files, buffers)),
            "kvferry": load,
        }
        rows = []
        for state, dropped in (("cold", files), ("warm", [])):
            timers = {name: partial(_time_without, dropped, each) for name, each in systems.items()}
            rows += take_turns(f"{num_tokens:,} tokens, {state}", timers, repeats)
    return with_rates(rows, gb_per_s=sum(map(len, buffers)) / 1e9)


def _read(file: Path, buffer: np.ndarray) -> None:
    with file.open("rb", buffering=0) as stream:
        stream.readinto(buffer.data)


def _time_without(files: list[Path], work: Callable[[], object]) -> float:
    """Drop these files from the page cache, and then time `work`."""
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return time_call(work)


def _lookup_rows(folder: Path) -> list[Row]:
    """Compare a small and a large store of tiny objects. Half of them come from short prompts."""
    prompt, memory_mib = _random_prompt(_LOOKUP_TOKENS), []
    longer, unknown = Prompt([*prompt.tokens, *range(300)]), _random_prompt(_LOOKUP_TOKENS)
    with (
        KVCacheManager([_TINY], CacheConfig(num_tokens=_LOOKUP_TOKENS), HOST) as cache,
        KVStore(folder / "few", cache.memory, "lookups") as few,
        KVStore(folder / "many", cache.memory, "lookups") as many,
    ):
        pages = _admit(cache, _LOOKUP_TOKENS)
        stores = dict(zip(_OBJECT_COUNTS, (few, many), strict=True))
        for count, store in stores.items():
            _save(store, prompt, pages)
            while (written := store.stats().written_objects) < count:
                _save(store, _random_prompt(100 if written < count / 2 else _LOOKUP_TOKENS), pages)
            memory_mib.append(psutil.Process().memory_info().rss >> 20)
        rows = []
        for case, wanted in (("a hit", longer), ("a miss", unknown)):
            lookups = {f"{n:,} objects": partial(_find, each, wanted) for n, each in stores.items()}
            times = time_calls(f"lookup of {_LOOKUP_TOKENS:,} tokens, {case}", lookups, _LOOKUPS)
            rows += [row.plus(process_mib=n) for row, n in zip(times, memory_mib, strict=True)]
    return rows


def _find(store: KVStore, prompt: Prompt) -> None:
    store.find(prompt).result()
