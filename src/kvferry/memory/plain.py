"""Checks and allocates plain memory, meaning any memory outside kvferry's pools.

We do not track such memory, so we ask the kernel or the CUDA driver whether it is safe to touch.
"""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvferry.memory import cuda, host
from kvferry.memory.device import Device

_MS_ASYNC = 1


def is_writable(start: int, end: int) -> bool:
    """Whether a host range can be written. Raises ValueError if it cannot even be read."""
    covered, writable = start, True
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(b" ", 2)
        low, high = (int(number, 16) for number in span.split(b"-"))
        if low <= covered < min(high, end) and permissions.startswith(b"r"):
            covered, writable = high, writable and b"w" in permissions
    if covered < end:
        raise ValueError(f"no host memory is mapped at {covered:#x}")
    return writable


def is_allocated(device: Device, start: int, end: int) -> bool:
    """Whether a range is still mapped. Freed memory that an allocator caches counts as mapped."""
    if not device.is_cuda:
        start -= start % mmap.PAGESIZE
        return not host.libc().msync(
            ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MS_ASYNC
        )
    try:
        with cuda.context(device.index):
            cuda.allocation_at(start)
            cuda.allocation_at(end - 1)
    except cuda.CudaError:
        return False
    return True


def allocate(device: Device, size_bytes: int) -> tuple[int, Callable[[], None]]:
    """Allocate a buffer, and return its address and a function that frees it.

    Keep the function for as long as the buffer is in use: on the host, dropping it frees the
    buffer.
    """
    if not device.is_cuda:
        buffer = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        with suppress(OSError):  # not every kernel has huge pages
            buffer.madvise(host.MADV_HUGEPAGE)
        return host.address_of(buffer), buffer.close

    def free() -> None:
        with cuda.context(device.index):
            cuda.call("cuMemFree", address)

    with cuda.context(device.index):
        address = int(cuda.call("cuMemAlloc", size_bytes))
    return address, free
