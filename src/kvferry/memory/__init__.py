"""Elastic virtual ranges on CUDA and the host, page layouts, and copy kernels."""

from kvferry.memory.device import HOST, Device, Event
from kvferry.memory.layout import NO_PAGE, KVMemory, LayerGroup, PageLayout

__all__ = ["HOST", "NO_PAGE", "Device", "Event", "KVMemory", "LayerGroup", "PageLayout"]
