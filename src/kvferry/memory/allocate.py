"""Picks a device, and makes the kind of pool that it needs."""

import mmap

from kvferry.errors import KVFerryError
from kvferry.memory import cuda
from kvferry.memory.arguments import as_int, as_size
from kvferry.memory.device import HOST, Device
from kvferry.memory.host_pool import HostPool
from kvferry.memory.pool import Pool


def granularity(device: Device | str) -> int:
    """What every chunk size on the device must be a multiple of."""
    device = Device.parse(device)
    return cuda.granularity(device.index) if device.is_cuda else mmap.PAGESIZE


def make_pool(
    device: Device | str, reserved_bytes: int, chunk_size: int, pinned: bool = False
) -> Pool:
    """An empty pool that can grow to `reserved_bytes`, rounded up to whole chunks.

    The chunks of a `pinned` host pool are page-locked, so that GPU kernels can reach them. That is
    done through the GPU that is torch's current device in this call.
    """
    device = Device.parse(device)
    reserved_bytes = as_size(reserved_bytes, "reserved_bytes")
    chunk_size = as_int(chunk_size, "chunk_size")
    unit = granularity(device)
    if chunk_size <= 0 or chunk_size % unit:
        raise ValueError(f"chunk_size must be a multiple of {unit} on {device}, not {chunk_size}")
    if reserved_bytes <= 0:
        raise ValueError(f"reserved_bytes must be positive, not {reserved_bytes}")
    reserved_bytes += -reserved_bytes % chunk_size
    if device.is_cuda:
        from kvferry.memory.cuda_pool import CudaPool

        return CudaPool(device, reserved_bytes, chunk_size)
    return HostPool(reserved_bytes, chunk_size, _current_gpu() if pinned else None)


def _current_gpu() -> int:
    import torch

    if not torch.cuda.is_available():
        raise cuda.CudaError("a pinned pool needs a CUDA GPU, and torch finds none")
    return torch.cuda.current_device()


def pick_device(name: str) -> Device:
    """The device that a user's `auto`, `cpu`, `cuda` or `cuda:N` means on this machine."""
    try:
        device = Device.parse("cuda" if name == "auto" else name)
    except ValueError as error:
        raise KVFerryError(str(error)) from None
    if not device.is_cuda:
        return device
    import torch

    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device.index < num_gpus:
        return device
    if name == "auto":
        return HOST
    found = f"only {num_gpus} GPU(s)" if num_gpus else "no GPU"
    raise KVFerryError(f"--device {name}: torch finds {found} here; use --device cpu")
