"""Decide which workers there are, and which cores and GPU each gets on this machine."""

import os

from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.serve.config import Role, WorkerConfig
from kvferry.serve.launch.cores import share_cores
from kvferry.serve.launch.process import WorkerProcess, budget_gpus

_MAX_WORKERS = 1024
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


def worker_configs(
    config: WorkerConfig, num_prefill: int = 1, num_decode: int = 1, *, colocated: bool = False
) -> list[WorkerConfig]:
    """With `colocated`, `num_decode` workers do both phases."""
    for flag, count in (("--prefill", num_prefill), ("--decode", num_decode)):
        if not 1 <= count <= _MAX_WORKERS:
            raise KVFerryError(
                f"{flag} must be from 1 to {_MAX_WORKERS}, not {count}; "
                "--colocated serves without a hand-off"
            )
    if colocated and num_prefill > 1:
        raise KVFerryError("--colocated has no prefill workers: count its workers with --decode")
    roles: list[Role] = ["prefill"] * num_prefill
    roles = ["both"] * num_decode if colocated else roles + ["decode"] * num_decode
    return [replace(config, role=role) for role in roles]


async def place_workers(
    configs: list[WorkerConfig], host: str = "127.0.0.1"
) -> list[WorkerProcess]:
    """Share out this machine before any worker loads. The workers are not started."""
    device = configs[0].device
    if device.startswith("cuda") or (device == "auto" and any(map(os.path.exists, _GPU_DRIVERS))):
        configs = await budget_gpus(configs)
    shares = share_cores(len(configs))
    return [WorkerProcess(*pair, host) for pair in zip(configs, shares, strict=True)]
