"""Picks a device, and makes the kind of pool that it needs."""

import mmap

from kvferry.errors import KVFerryError
from kvferry.memory import cuda
from kvferry.memory.arguments import as_int, as_size
from kvferry.memory.device import HOST, Device
from kvferry.memory.host_pool import HostPool
from kvferry.memory.pool import Pool


def granularity(device: Device | str) -> int:
    """The allocation unit of a device, in bytes. Every `chunk_size` must be a multiple of it.

    On a GPU this is the CUDA driver's minimum for virtual memory, and on the host it is the
    operating system's page size. Raises `KVFerryError` for a CUDA device if there is no GPU.
    """
    device = Device.parse(device)
    return cuda.granularity(device.index) if device.is_cuda else mmap.PAGESIZE


def make_pool(
    device: Device | str, reserved_bytes: int, chunk_size: int, pinned: bool = False
) -> Pool:
    """Reserve addresses on a device, and return an empty `Pool`. Call `resize` to give it memory.

    - `reserved_bytes` is the most that the pool can grow to. It is rounded up to whole chunks.
    - `chunk_size` is the number of bytes that the pool gains or loses at once. It must be a
      multiple of `granularity(device)`.
    - `pinned` makes a host pool out of pinned memory, which GPU kernels can read and write. The
      memory is registered with the GPU that is torch's current device during this call. A GPU pool
      ignores it.

    Raises `ValueError` for a bad size, `OutOfMemoryError` if the addresses cannot be reserved, and
    `KVFerryError` if a GPU is needed and there is none.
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
