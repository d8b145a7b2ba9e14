"""Moves bytes between the registered memory of two processes.

Users call a `TransferAgent`. The hand-off uses the layers below the agent directly. Start with
`agent.py` to see the interface, and then read `node.py` and `backend.py`. From the top down:

- The public interface: `factory` makes an `agent`, which takes `descs` and a `transfer` request,
  and describes itself with an `agent_desc`.
- `node` is one process's end of all its links. It runs on the threads in `loop`.
- `backend` defines what a transport must provide. The three transports are `local` (map the peer's
  memory), `nixl` (RDMA through UCX) and `tcp`, whose bytes `streaming` moves.
- `registry` tracks the memory that may be copied, and `geometry` is the snapshot of it that peers
  receive.
- The wire: `handshake` opens a connection to an `address` and authenticates it with the `key`. A
  `link` then carries `messages` in `frames`.
- `regions`, `splitter` and `cutting` cut descriptors at the edges of physical chunks.
"""

from kvferry.transport.address import Address
from kvferry.transport.agent import TransferAgent
from kvferry.transport.agent_desc import AgentDesc
from kvferry.transport.descs import MemoryDescs, MemoryType
from kvferry.transport.factory import make_transfer_agent
from kvferry.transport.key import load_key
from kvferry.transport.regions import VramRegionInfo, VramRegionMap
from kvferry.transport.splitter import VmmDescSplitter
from kvferry.transport.transfer import TransferOp, TransferRequest, TransferState, TransferStatus

__all__ = [
    "Address",
    "AgentDesc",
    "MemoryDescs",
    "MemoryType",
    "TransferAgent",
    "TransferOp",
    "TransferRequest",
    "TransferState",
    "TransferStatus",
    "VmmDescSplitter",
    "VramRegionInfo",
    "VramRegionMap",
    "load_key",
    "make_transfer_agent",
]
