"""Reloading a prompt from the host tier, beside one contiguous copy of as many bytes."""

import statistics
import time

import torch

from kvferry.bench.report import Row
from kvferry.cache import CacheConfig, KVCacheManager, Sequence, Tier
from kvferry.memory import Device, LayerGroup, record_event

_LLAMA_8B = LayerGroup(layers=tuple(range(32)), num_heads=8, head_dim=128, dtype="bfloat16")


def reload_rows(device: Device, num_tokens: int, repeats: int) -> list[Row]:
    """Timed from the prompt's arrival until the model may read it, into free device pages."""
    size_bytes = num_tokens * _LLAMA_8B.token_bytes
    source = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=device.is_cuda)
    target = torch.ones(size_bytes, dtype=torch.uint8, device=str(device))
    config = CacheConfig(num_tokens=num_tokens + 1, host_size_bytes=2 * size_bytes, reuse="pages")
    prompt = list(range(num_tokens + 1))
    times: dict[str, list[float]] = {"limit": [], "kvferry": []}
    with KVCacheManager([_LLAMA_8B], config, device) as manager:
        _admit(manager, prompt, commit=True)
        for _ in range(repeats + 1):
            _admit(manager, [1] * manager.max_tokens())  # Pushes the prompt down to the host.
            before = manager.stats().tiers[Tier.DEVICE].moved_in_pages
            times["kvferry"].append(_admit(manager, prompt))
            loaded = manager.stats().tiers[Tier.DEVICE].moved_in_pages - before
            assert loaded * config.tokens_per_page == num_tokens
            start = time.perf_counter()
            target.copy_(source, non_blocking=True)
            record_event(device).synchronize()
            times["limit"].append(time.perf_counter() - start)
    medians = {system: statistics.median(each[1:]) for system, each in times.items()}
    return [
        Row(
            f"reload {size_bytes >> 20:,} MiB from the host tier to {device}",
            system,
            seconds,
            {"ratio": seconds / medians["limit"], "gb_per_s": size_bytes / seconds / 1e9},
        )
        for system, seconds in medians.items()
    ]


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
