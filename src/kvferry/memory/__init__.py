"""Elastic virtual ranges on CUDA and the host, page layouts, and copy kernels."""

from kvferry.memory.allocate import granularity, make_pool
from kvferry.memory.content import Content
from kvferry.memory.device import HOST, Device, Event, OutOfMemoryError, record_event
from kvferry.memory.groups import Buffer, LayerGroup
from kvferry.memory.layout import NO_PAGE, KVMemory, PageLayout
from kvferry.memory.pool import Pool

__all__ = [
    "HOST",
    "NO_PAGE",
    "Buffer",
    "Content",
    "Device",
    "Event",
    "KVMemory",
    "LayerGroup",
    "OutOfMemoryError",
    "PageLayout",
    "Pool",
    "granularity",
    "make_pool",
    "record_event",
]
