import torch

from kvferry.transport import (
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferOp,
    TransferRequest,
    TransferState,
    make_transfer_agent,
)

theirs, ours = torch.arange(1024), torch.zeros(1024, dtype=torch.int64)
remote, local = (
    MemoryDescs(MemoryType.DRAM, [(t.data_ptr(), t.nbytes, 0)]) for t in (theirs, ours)
)

with make_transfer_agent("tcp", "prefill") as owner, make_transfer_agent("tcp", "decode") as reader:
    owner.register_memory(remote)
    reader.register_memory(local)
    description = owner.get_local_agent_desc().serialize()  # bytes, for another process
    reader.load_remote_agent("prefill", AgentDesc.deserialize(description))
    request = TransferRequest(TransferOp.READ, local, remote, "prefill", notification=b"done")
    assert reader.submit_transfer_requests(request).wait(10) is TransferState.SUCCESS
    assert owner.get_notifications() == {"decode": [b"done"]}
assert torch.equal(ours, theirs)
