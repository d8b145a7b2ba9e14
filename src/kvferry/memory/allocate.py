"""Makes the kind of pool that a device needs."""

import mmap

from kvferry.memory import cuda
from kvferry.memory.device import Device
from kvferry.memory.pool import Pool


def granularity(device: Device) -> int:
    """What every chunk size on the device must be a multiple of."""
    return cuda.granularity(device.index) if device.is_cuda else mmap.PAGESIZE


def make_pool(device: Device, reserved_bytes: int, chunk_size: int, pinned: bool = False) -> Pool:
    """An empty pool that can grow to `reserved_bytes`, rounded up to whole chunks.

    The chunks of a `pinned` host pool are page-locked, so that GPU kernels can reach them.
    """
    unit = granularity(device)
    if chunk_size <= 0 or chunk_size % unit:
        raise ValueError(f"chunk_size must be a multiple of {unit} on {device}, not {chunk_size}")
    if reserved_bytes <= 0:
        raise ValueError(f"reserved_bytes must be positive, not {reserved_bytes}")
    reserved_bytes += -reserved_bytes % chunk_size
    if device.is_cuda:
        from kvferry.memory.cuda_pool import CudaPool

        return CudaPool(device, reserved_bytes, chunk_size)
    from kvferry.memory.host_pool import HostPool

    return HostPool(reserved_bytes, chunk_size, pinned)
