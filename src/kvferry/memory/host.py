"""Host memory by address."""

import ctypes
import errno
import functools
import mmap
import os

import numpy as np
import psutil
from numpy.typing import NDArray

from kvferry.memory import cgroups

_MADV_POPULATE_WRITE = 23


@functools.cache
def libc() -> ctypes.CDLL:
    """The C library. Calls through it release the GIL."""
    return ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def free_host_bytes() -> int:
    """What this process may still take, of the machine's memory and under its container's limit."""
    return int(min(psutil.virtual_memory().available, cgroups.memory_room()))


def host_array(address: int, size_bytes: int) -> NDArray[np.uint8]:
    """A view of this process's memory. It does not keep that memory allocated."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size_bytes).from_address(address)), np.uint8)


def address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def advise(address: int, size_bytes: int, advice: int) -> None:
    if libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), advice):
        raise last_error()


def fault_in(address: int, size_bytes: int) -> None:
    """Take a mapping's page faults now: they would make the first copy ten times slower."""
    try:
        advise(address, size_bytes, _MADV_POPULATE_WRITE)
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL: Linux before 5.14
            raise
        host_array(address, size_bytes)[:: mmap.PAGESIZE].sum()
