"""Asks the system about memory that is no pool of ours. A wrong address would crash a kernel."""

import ctypes
import mmap
from pathlib import Path

from kvferry.memory import Device, cuda, host
from kvferry.memory.spans import Pieces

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
    """False once a range has gone back to the system. An allocator that keeps it hides that."""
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


def hull_of(pieces: Pieces) -> tuple[int, int]:
    return int(pieces.addresses.min()), int((pieces.addresses + pieces.lengths).max())
