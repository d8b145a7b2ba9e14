"""vLLM's servers as the benchmarks start them, alone, with a cache, or as a routed pair."""

import ctypes.util
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from kvferry.bench.serve_load import Driver
from kvferry.bench.serve_systems import Command, System, free_port, router_system
from kvferry.errors import KVFerryError
from kvferry.serve.launch.cores import share_cores

CONNECTORS: dict[str, dict[str, Any]] = {
    "kvferry": {
        "kv_connector": "KVFerryConnector",
        "kv_connector_module_path": "kvferry.integrations.vllm",
    },
    "nixl": {"kv_connector": "NixlConnector"},
    "nixl-push": {"kv_connector": "NixlPushConnector"},
}

_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}

_ASK_FOR_GPU = """
import json, torch
card = torch.cuda.is_available() and torch.cuda.get_device_properties(0)
print(json.dumps(card and [card.name, card.total_memory]))
"""


class Gpu(NamedTuple):
    name: str
    size_bytes: int


def find_gpu(python: str) -> Gpu | None:
    """Return the first GPU that another interpreter's torch can use."""
    try:
        answer = subprocess.run([python, "-c", _ASK_FOR_GPU], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise KVFerryError(f"{python} is not a Python that has vLLM: it imports no torch") from None
    card = json.loads(answer.stdout.splitlines()[-1])
    return Gpu(*card) if card else None


class Vllm(Struct, frozen=True):
    """An installation of vLLM, and what it is to serve."""

    python: str
    model: str
    dtype: str
    on_gpu: bool = False
    flags: tuple[str, ...] = ()
    compiles_on_cpu: bool = False
    """On a GPU, vLLM always compiles the model."""

    def command(self, port: int, cores: Sequence[int], cache_bytes: int = 1 << 30) -> Command:
        server = (self.python, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1")
        options = ("--port", str(port), "--model", self.model, "--dtype", self.dtype, *self.flags)
        if not self.on_gpu:
            eager = () if self.compiles_on_cpu else ("--enforce-eager",)
            return Command((*server, *options, *eager), self._cpu_env(cores))
        # Servers that share a card cannot size their caches by its free memory.
        sizes = ("--kv-cache-memory-bytes", str(cache_bytes), "--gpu-memory-utilization", "0.01")
        # Without this setting, NIXL reads from another process on the card at 0.3 GB/s.
        env = _LOOPBACK | {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
        return Command((*server, *options, *sizes), env)

    def alone(self, cache_bytes: int = 1 << 30, num_shares: int = 1) -> System:
        """One server, on one of `num_shares` equal shares of the cores."""
        port, name = free_port(), "vllm" if self.on_gpu or self.compiles_on_cpu else "vllm-eager"
        command = self.command(port, share_cores(num_shares)[0].cores, cache_bytes)
        return System(name, (command,), port)

    def with_store(self, directory: str) -> System:
        settings = {"kv_connector_extra_config": {"store": directory}}
        return self._with_connector("kvferry", CONNECTORS["kvferry"] | settings)

    def with_lmcache(self, adapter: str, directory: str) -> System:
        """One vLLM server, and LMCache's own server, which keeps the KV in `directory`."""
        port, tier = free_port(), json.dumps({"type": adapter, "base_path": directory})
        arguments = (
            *(self.python, "-m", "lmcache.cli.main", "server", "--host", "127.0.0.1"),
            *("--port", str(port), "--http-port", str(free_port()), "--disable-observability"),
            *("--l1-size-gb", "2", "--no-l1-use-lazy", "--eviction-policy", "LRU"),
            *("--supported-transfer-mode", "auto", "--periodic-notifier-interval-ms", "1"),
            *("--l2-adapter", tier),
        )
        settings = {"host": "tcp://127.0.0.1", "port": port, "eager_prefetch": True}
        transfer = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_connector_extra_config": {f"lmcache.mp.{k}": v for k, v in settings.items()},
        }
        system = self._with_connector(f"lmcache, {adapter}", transfer)
        return replace(system, commands=(Command(arguments, _LOOPBACK), *system.commands))

    def pair(self, connector: str = "nixl", cache_bytes: Sequence[int] = (1 << 30,) * 2) -> System:
        """A prefill and a decode server behind our router, on the cores that our workers get."""
        transfer, ports, commands = dict(CONNECTORS[connector]), (free_port(), free_port()), []
        if not self.on_gpu and connector != "kvferry":
            transfer["kv_buffer_device"] = "cpu"
        for role, share, port, size_bytes in zip(
            ("kv_producer", "kv_consumer"), share_cores(2), ports, cache_bytes, strict=True
        ):
            worker = self.command(port, share.cores, size_bytes)
            flags = ("--kv-transfer-config", json.dumps(transfer | {"kv_role": role}))
            env = {**worker.env, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
            commands.append(Command((*worker.arguments, *flags), env))
        router = router_system(f"vllm-{connector}", ports)
        return replace(router, commands=(*commands, *router.commands))

    def _with_connector(self, name: str, transfer: dict[str, Any]) -> System:
        flags = ("--kv-transfer-config", json.dumps(transfer | {"kv_role": "kv_both"}))
        return replace(replace(self, flags=self.flags + flags).alone(), name=name)

    def _cpu_env(self, cores: Sequence[int]) -> dict[str, str]:
        # vLLM's manual advises both libraries for speed. The second comes with vLLM.
        intel_openmp = Path(self.python).absolute().parent.parent.glob("lib/libiomp5.so")
        preloads = [ctypes.util.find_library("tcmalloc_minimal"), *intel_openmp]
        return _LOOPBACK | {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
            "LD_PRELOAD": ":".join(str(library) for library in preloads if library),
        }


async def computed_tokens(driver: Driver) -> int:
    """The number of prompt tokens that a vLLM server has computed itself since it started."""
    text = (await driver.client.get("/metrics")).decode()
    return int(read_metric(text, "vllm:prompt_tokens_by_source_total", source="local_compute"))


def read_metric(text: str, name: str, **labels: str) -> float:
    """The sum of a metric's samples that have these labels, in Prometheus's text format."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
