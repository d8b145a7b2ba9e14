"""Divides GPUs among workers. Otherwise two workers on one GPU would each try to fill it."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from kvferry.cache.sizing import bytes_for_tokens
from kvferry.engine.model import ModelFacts
from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.loading import running_bytes


def divide_gpus(
    configs: list[WorkerConfig], facts: ModelFacts, free_bytes: Mapping[Device, int]
) -> list[WorkerConfig]:
    """Choose a device and a cache size for each of several workers of the same model.

    A GPU has one copy of the weights, and its workers get equal shares of the remaining memory.
    Each worker goes where its share is largest.
    """
    num_workers: Counter[Device] = Counter()
    devices = []

    def next_share(card: Device) -> float:
        return (free_bytes[card] - facts.weight_bytes) / (num_workers[card] + 1)

    for _ in configs:
        devices.append(max(free_bytes, key=next_share))
        num_workers[devices[-1]] += 1
    return [
        _fit(replace(config, device=str(device)), facts, free_bytes[device], num_workers[device])
        for config, device in zip(configs, devices, strict=True)
    ]


def _fit(
    config: WorkerConfig, facts: ModelFacts, free_bytes: int, num_workers: int
) -> WorkerConfig:
    """Give a worker the cache that its share leaves room for, or check the one it asks for."""
    size_of = partial(bytes_for_tokens, facts.groups, config.tokens_per_page)
    asked = size_of(config.cache_tokens) if config.cache_tokens else config.cache_size
    cache_bytes = max(asked or 0, size_of(1))
    rest_bytes, to_run = free_bytes - facts.weight_bytes, running_bytes(config, facts)
    spare = rest_bytes // num_workers - to_run
    if spare >= cache_bytes:
        return replace(config, cache_size=spare) if asked is None else config

    ways_out = [f"a cache of at most {_gib(spare)}"] if asked and spare > 0 else []
    if num_workers > 1 and rest_bytes > to_run:
        ways_out.append("fewer workers" if config.role == "both" else "--colocated")
        ways_out.append("more GPUs")
    workers = f"each of {num_workers} workers" if num_workers > 1 else "its worker"
    raise KVFerryError(
        f"{config.device} has {_gib(free_bytes)} free, too little for {config.model}: it has "
        f"{_gib(facts.weight_bytes)} of weights, and {workers} needs {_gib(to_run)} to run and "
        f"{_gib(cache_bytes)} of cache; "
        f"use {' or '.join(ways_out) or 'a smaller model or a larger GPU'}"
    )


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
