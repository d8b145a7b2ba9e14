"""Copies to and from another process's private host memory, which cannot be mapped."""

import ctypes

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.memory import host, host_kernels
from kvferry.memory.spans import Ints, Pieces

IOV_MAX = 1024
"""The most pieces that Linux accepts in one vectored system call."""
_PART_BYTES = 4 << 20


def io_vectors(pieces: Pieces) -> Ints:
    """Pieces as an array of `struct iovec`.

    An empty piece gets the address 0, because Linux checks the address even if the length is 0.
    """
    return np.column_stack((pieces.addresses * (pieces.lengths > 0), pieces.lengths))


def copy_across(pid: int, local: Pieces, remote: Pieces, write: bool) -> None:
    """Copy with `process_vm_readv`, or with `process_vm_writev` if `write` is set.

    These calls need permission to trace the process, which Yama or a container's policy may deny.
    """
    call = host.libc().process_vm_writev if write else host.libc().process_vm_readv
    parts = list(zip(local.parts(_PART_BYTES), remote.parts(_PART_BYTES), strict=True))

    def copy_parts(first: int, end: int) -> None:
        for part in parts[first:end]:
            ours, theirs = map(io_vectors, part)
            for start in range(0, len(ours), IOV_MAX):
                batch = ours[start : start + IOV_MAX]
                count = ctypes.c_ulong(len(batch))
                here = ctypes.c_void_p(batch.ctypes.data)
                there = ctypes.c_void_p(theirs[start:].ctypes.data)
                moved = call(pid, here, count, there, count, ctypes.c_ulong(0))
                if moved != batch[:, 1].sum():
                    cause = host.last_error().strerror if moved < 0 else "part of it is not mapped"
                    raise KVFerryError(f"cannot reach the memory of process {pid}: {cause}")

    host_kernels.run_in_parallel(len(parts), local.size_bytes, copy_parts)
