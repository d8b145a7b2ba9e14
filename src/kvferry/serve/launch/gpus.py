"""Share GPUs among workers. Left to themselves, two on one card would each take all of it."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from kvferry.cache.sizing import bytes_for_tokens
from kvferry.engine.model import ModelFacts, inspect_model
from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.allocate import pick_device
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.loading import spare_bytes


def budget_workers(configs: list[WorkerConfig]) -> list[WorkerConfig]:
    """Fix the device and the cache size of workers that differ only in their roles."""
    import torch

    first = configs[0]
    device = pick_device(first.device)
    if not device.is_cuda:
        return configs
    indices = [device.index] if ":" in first.device else range(torch.cuda.device_count())
    free_bytes = {Device("cuda", index): torch.cuda.mem_get_info(index)[0] for index in indices}
    return divide_gpus(configs, inspect_model(first.model, device, first.dtype), free_bytes)


def divide_gpus(
    configs: list[WorkerConfig], facts: ModelFacts, free_bytes: Mapping[Device, int]
) -> list[WorkerConfig]:
    """Put each worker where its share is largest. A card's workers get equal shares of it."""
    num_workers: Counter[Device] = Counter()
    devices = []
    for _ in configs:
        devices.append(max(free_bytes, key=lambda card: free_bytes[card] / (num_workers[card] + 1)))
        num_workers[devices[-1]] += 1
    return [
        _fit(replace(config, device=str(device)), facts, free_bytes[device], num_workers[device])
        for config, device in zip(configs, devices, strict=True)
    ]


def _fit(
    config: WorkerConfig, facts: ModelFacts, free_bytes: int, num_workers: int
) -> WorkerConfig:
    size_of = partial(bytes_for_tokens, facts.groups, config.tokens_per_page)
    asked = size_of(config.cache_tokens) if config.cache_tokens else config.cache_size
    cache_bytes = max(asked or 0, size_of(1))
    share_bytes = free_bytes // num_workers
    spare = spare_bytes(config, facts, share_bytes)
    if spare >= cache_bytes:
        return replace(config, cache_size=spare) if asked is None else config

    ways_out = [f"a cache of at most {_gib(spare)}"] if asked and spare > 0 else []
    if num_workers > 1 and spare_bytes(config, facts, free_bytes) > 0:
        ways_out.append("fewer workers" if config.role == "both" else "--colocated")
        ways_out.append("more GPUs")
    raise KVFerryError(
        f"{config.device} has {_gib(free_bytes)} free, too little for {num_workers} of "
        f"{config.model}: each needs {_gib(facts.weight_bytes)} of weights, "
        f"{_gib(share_bytes - spare - facts.weight_bytes)} to run and {_gib(cache_bytes)} of "
        f"cache; use {' or '.join(ways_out) or 'a smaller model or a larger GPU'}"
    )


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
