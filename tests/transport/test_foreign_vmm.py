"""CUDA virtual memory that other code has mapped is shared like a pool of ours."""

import os
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvferry.memory import cuda
from kvferry.transport import AgentDesc, MemoryDescs, TransferOp, TransferRequest, TransferState
from tests.remote import Remote
from tests.transport.owner import GPU, MIB, Owner, foreign_chunks, pattern

pytestmark = pytest.mark.gpu

SIZE = 48 * MIB  # more than two of torch's segments


class ForeignOwner(Owner):
    def __init__(self):
        # Some builds read this on import, before the fork, so the setter is called too.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        super().__init__("local", "theirs")

    def allocate_foreign(self, kind):
        if kind == "torch":
            torch.cuda.init()
            torch.cuda.memory._set_allocator_settings("expandable_segments:True")
            return self.allocate("cuda-tensor", SIZE)[1]
        base = foreign_chunks(0, [8 * MIB, 8 * MIB, 32 * MIB], is_exportable=kind == "exportable")
        interface = {"version": 3, "shape": (SIZE,), "typestr": "|u1", "data": (base, False)}
        tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
        self.agent.register_memory(descs := MemoryDescs.on(GPU, [(base, SIZE)]))
        self.memory[base] = tensor, None, descs
        return base

    def is_vmm(self, base):
        with cuda.context(0):
            return cuda.is_vmm(base)


@pytest.mark.parametrize("kind", ["torch", "exportable", "private"])
def test_foreign_chunks_are_mapped_if_they_can_be_exported(kind):
    with closing(Owner("local", "ours")) as ours, Remote(ForeignOwner) as theirs:
        _, base = ours.allocate("cuda-pool", SIZE)
        far = theirs.allocate_foreign(kind)
        assert theirs.is_vmm(far)
        assert AgentDesc.deserialize(theirs.desc()).vram_regions.lookup(far).chunk_size > 0
        theirs.fill(far, SIZE, seed=2)
        ours.load("them", theirs.desc())
        local, remote = (MemoryDescs.on(GPU, [(at, SIZE)]) for at in (base, far))
        for op, seed in ((TransferOp.READ, 2), (TransferOp.WRITE, 3)):
            ours.fill(base, SIZE, seed=3)
            status = ours.agent.submit_transfer_requests(TransferRequest(op, local, remote, "them"))
            assert status.wait(120) is TransferState.SUCCESS, status.error
            assert np.array_equal(ours.read(base, SIZE), pattern(SIZE, seed))
            assert np.array_equal(theirs.read(far, SIZE), pattern(SIZE, seed))

        detours = ours.agent.detours("them")
        streams = ours.agent._remotes["them"].peer._idle_streams
        if kind == "private":
            assert ["cannot export a chunk" in each for each in detours] == [True]
            assert streams
        else:
            assert (detours, streams) == ([], [])
