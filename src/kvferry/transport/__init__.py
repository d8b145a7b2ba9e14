"""Descriptors, their splitting at chunk edges, and the agents that move bytes between processes."""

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
