"""The Linux calls for host memory: shared memory files, mappings, advice and free space."""

import ctypes
import errno
import functools
import mmap
import os

import numpy as np
import psutil
from numpy.typing import NDArray

from kvferry.errors import KVFerryError
from kvferry.memory import cgroups
from kvferry.memory.device import OutOfMemoryError

# These constants are spelled out because a Python built against old headers does not define them.
MADV_REMOVE = 9
MADV_HUGEPAGE = 14
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23
_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000


class NoSharedMemoryError(KVFerryError, OSError):
    """The system could not create an in-memory file (a memfd)."""


@functools.cache
def libc() -> ctypes.CDLL:
    """The C library. Calls through it release the GIL."""
    return ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def free_host_bytes() -> int:
    """The host memory that this process can still allocate, within its container's limit."""
    return int(min(psutil.virtual_memory().available, cgroups.memory_room()))


def require_host_bytes(size_bytes: int, user: str) -> None:
    """Raise OutOfMemoryError if the host has less free memory than `size_bytes`.

    Linux would accept the allocation, and kill a process later. `user` names what needs the memory.
    """
    if size_bytes > (room := free_host_bytes()):
        raise OutOfMemoryError(f"{user} needs {size_bytes:,} bytes; the host has {room:,}")


def memory_file(name: str) -> int:
    """Create a memfd. This stands in for `os.memfd_create`, which some builds of Python lack."""
    create = getattr(libc(), "memfd_create", None)
    if create is None:
        raise NoSharedMemoryError("host pools need memfd_create, which is in glibc 2.27 and later")
    descriptor: int = create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise NoSharedMemoryError(f"memfd_create failed: {last_error().strerror}")
    return descriptor


def map_file(descriptor: int, size_bytes: int, *, writable: bool = True) -> int:
    """Map a file shared, and return the address. Unlike `mmap.mmap`, it keeps no descriptor."""
    return _mmap(0, size_bytes, mmap.MAP_SHARED, descriptor, writable)


def detach_file(descriptor: int, address: int, size_bytes: int) -> None:
    """Replace a file's mapping with empty private memory, if the kernel allows it."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_FIXED
    try:
        _mmap(address, size_bytes, flags, -1)
    except OSError:  # Strict overcommit refuses it, and may have unmapped the file by then.
        _mmap(address, size_bytes, mmap.MAP_SHARED | _MAP_FIXED, descriptor)


def _mmap(address: int, size_bytes: int, flags: int, descriptor: int, writable: bool = True) -> int:
    # Indexing makes a new function object, so setting its result type affects no other caller.
    call = libc()["mmap"]
    call.restype = ctypes.c_ssize_t
    where = ctypes.c_void_p(address), ctypes.c_size_t(size_bytes)
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    mapped: int = call(*where, protection, flags, descriptor, ctypes.c_long())
    if mapped == -1:
        raise last_error()
    return mapped


def unmap(address: int, size_bytes: int) -> None:
    libc().munmap(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes))


def host_array(address: int, size_bytes: int) -> NDArray[np.uint8]:
    """A view of this process's memory. It does not keep that memory allocated."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size_bytes).from_address(address)), np.uint8)


def address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def advise(address: int, size_bytes: int, advice: int) -> None:
    if libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), advice):
        raise last_error()


def fault_in(address: int, size_bytes: int, *, writable: bool = True) -> None:
    """Take a mapping's page faults now, because they would make the first copy ten times slower."""
    try:
        advise(address, size_bytes, _MADV_POPULATE_WRITE if writable else _MADV_POPULATE_READ)
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL: Linux before 5.14
            raise
        host_array(address, size_bytes)[:: mmap.PAGESIZE].sum()
