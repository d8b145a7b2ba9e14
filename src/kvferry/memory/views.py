"""Wraps mapped memory as a torch tensor."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import TYPE_CHECKING

from kvferry.memory.device import Device

if TYPE_CHECKING:
    import torch


def byte_tensor(device: Device, address: int, size_bytes: int, owner: object) -> torch.Tensor:
    """A `uint8` view of the memory at an address. The tensor and its views keep `owner` alive."""
    import torch

    if not device.is_cuda:
        buffer = (ctypes.c_uint8 * size_bytes).from_address(address)
        vars(buffer)["owner"] = owner
        return torch.frombuffer(buffer, dtype=torch.uint8)
    # Torch refuses an array that is marked read-only, so the read-only flag is always False.
    interface = {"version": 3, "shape": (size_bytes,), "typestr": "|u1", "data": (address, False)}
    view = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
    return torch.as_tensor(view, device=str(device))
