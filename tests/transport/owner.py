"""An agent with some memory, for either end of a transfer."""

import importlib.util

import numpy as np
import pytest
import torch

from kvferry.memory import HOST, Device, cuda, make_pool
from kvferry.transport import AgentDesc, MemoryDescs, make_transfer_agent
from kvferry.transport.nixl.initiator import NixlPeer

MIB = 1 << 20
GPU = Device("cuda")

needs_nixl = pytest.mark.skipif(
    not any(map(importlib.util.find_spec, ("nixl_cu13", "nixl_cu12"))), reason="needs NIXL"
)
BACKENDS = [
    "local",
    "tcp",
    *(pytest.param(name, marks=needs_nixl) for name in ("nixl", "nixl-always", "nixl-never")),
]
POOLS = ["host-pool", pytest.param("cuda-pool", marks=pytest.mark.gpu)]


class AlwaysStages(NixlPeer):
    def _must_stage(self, copy):
        return True


class NeverStages(NixlPeer):
    def _must_stage(self, copy):
        return False

    def _min_direct_bytes(self, copy):
        return 0


def make_agent(backend, name, **options):
    """`nixl-always` and `nixl-never` are `nixl` agents that are held to one of its two paths."""
    transport, _, staging = backend.partition("-")
    agent = make_transfer_agent(transport, name, **options)
    if staging:
        agent._backend.peer_type = {"always": AlwaysStages, "never": NeverStages}[staging]
    return agent


def pattern(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def foreign_chunks(gpu, sizes, is_exportable):
    """Map CUDA virtual memory as another library would. Returns its base, and is never freed."""
    driver = cuda.api()
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu
    if is_exportable:
        kinds = driver.CUmemAllocationHandleType
        properties.requestedHandleTypes = kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    with cuda.context(gpu):
        base = address = cuda.reserve(sum(sizes))
        for size in sizes:
            cuda.map_chunk(cuda.call("cuMemCreate", size, properties, 0), address, size, gpu)
            address += size
    return base


class Owner:
    def __init__(self, backend, name, **options):
        self.agent = make_agent(backend, name, **options)
        self.memory = {}

    def allocate(self, kind, size, chunk_size=2 * MIB, reserved=None):
        """Make and register memory of a kind, such as `host-pool`. Returns its device and base."""
        device = GPU if kind.startswith("cuda") else HOST
        pool = None
        if kind.endswith("pool"):
            pool = make_pool(device, reserved or size, chunk_size, pinned=kind == "pinned-pool")
            pool.resize(-(-size // chunk_size))
            tensor = pool.tensor()
        else:
            tensor = torch.empty(size, dtype=torch.uint8, device=str(device))
        descs = MemoryDescs.on(device, [(tensor.data_ptr(), len(tensor))])
        self.agent.register_memory(descs)
        self.memory[tensor.data_ptr()] = tensor, pool, descs
        return device, tensor.data_ptr()

    def deregister(self, base):
        self.agent.deregister_memory(self.memory[base][2])

    def free(self, base):
        self.deregister(base)
        if pool := self.memory.pop(base)[1]:
            pool.close()

    def fill(self, base, size, seed):
        tensor = self.memory[base][0]
        tensor[:size] = torch.from_numpy(pattern(size, seed))
        if tensor.is_cuda:
            torch.cuda.synchronize()

    def read(self, base, size):
        return self.memory[base][0][:size].cpu().numpy().copy()

    def resize(self, base, num_chunks):
        self.memory[base][1].resize(num_chunks)

    def retired_bytes(self, base):
        return self.memory[base][1].retired_bytes

    def desc(self):
        return self.agent.get_local_agent_desc().serialize()

    def load(self, name, desc):
        self.agent.load_remote_agent(name, AgentDesc.deserialize(desc))

    def notifications(self):
        return self.agent.get_notifications()

    def close(self):
        self.agent.close()
        for _, pool, _ in self.memory.values():
            if pool:
                pool.close()
