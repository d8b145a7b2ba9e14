"""Decides which workers there are, and which of this machine's cores and GPUs each one gets."""

from msgspec.structs import replace

from kvferry.engine.pacing import make_seats
from kvferry.errors import KVFerryError
from kvferry.memory import cuda
from kvferry.memory.shared import SharedTensors
from kvferry.serve.config import Role, WorkerConfig
from kvferry.serve.launch.cores import share_cores
from kvferry.serve.launch.process import WorkerProcess, prepare_devices
from kvferry.serve.sharing import Sharing

_MAX_WORKERS = 1024


def worker_configs(
    config: WorkerConfig, num_prefill: int = 1, num_decode: int = 1, *, colocated: bool = False
) -> list[WorkerConfig]:
    """One config per worker, prefill first. With `colocated`, `num_decode` workers do both."""
    if colocated and num_prefill not in (0, 1):
        raise KVFerryError("--colocated has no prefill workers: count its workers with --decode")
    counts = {"--decode": num_decode} | ({} if colocated else {"--prefill": num_prefill})
    for flag, count in counts.items():
        if not 1 <= count <= _MAX_WORKERS:
            advice = "" if colocated else "; --colocated serves without a hand-off"
            raise KVFerryError(f"{flag} must be from 1 to {_MAX_WORKERS}, not {count}{advice}")
    roles: list[Role] = ["prefill"] * num_prefill
    roles = ["both"] * num_decode if colocated else roles + ["decode"] * num_decode
    return [
        replace(config, role=role, kv_events=_own_address(config.kv_events, number))
        for number, role in enumerate(roles)
    ]


def _own_address(address: str | None, number: int) -> str | None:
    """Give each worker its own address for events, because only one process can bind an address.

    vLLM offsets the addresses of its ranks in the same way.
    """
    if address is None or number == 0 or address.endswith(":*"):
        return address
    start, _, port = address.rpartition(":")
    has_port = address.startswith("tcp://") and port.isdecimal()
    return f"{start}:{int(port) + number}" if has_port else f"{address}_{number}"


async def place_workers(
    configs: list[WorkerConfig], host: str = "127.0.0.1", *, share_on_cpu: bool = False
) -> list[WorkerProcess]:
    """Divide this machine among workers, and load the weights onto each GPU that has several.

    The workers are not started. Workers on the CPU share weights only with `share_on_cpu`: it
    delays their start, and each would still repack bfloat16 weights for itself.
    """
    device = configs[0].device
    weights: dict[str, SharedTensors] = {}
    if share_on_cpu or device.startswith("cuda") or (device == "auto" and cuda.may_have_gpu()):
        configs, weights = await prepare_devices(configs, share_on_cpu)
    seats = {name: make_seats(sum(one.device == name for one in configs)) for name in weights}
    workers = []
    for config, share in zip(configs, share_cores(len(configs)), strict=True):
        name = config.device
        sharing = Sharing(weights[name], seats[name].pop()) if name in weights else None
        workers.append(WorkerProcess(config, share, host, sharing))
    return workers
