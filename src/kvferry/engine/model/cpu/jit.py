# mypy: disallow-untyped-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""How the CPU's kernels are compiled and spread over threads, and the arithmetic that they share.

Numba's disk cache checks only the file that defines the cached function. So after editing this file
or `intrinsics.py`, touch the files that use them.
"""

import ctypes
import math
from typing import Any

import numba
import numpy as np
import torch

from kvferry.engine.model.cpu.intrinsics import pointer

LOG2_E = math.log2(math.e)
_EXP2_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))

FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}
"""All of LLVM's fast math except the assumption that no number is NaN or infinite. The engine finds
damaged weights and overflows only if such numbers reach the output."""

inner = numba.njit(fastmath=FAST_MATH, error_model="numpy", _nrt=False, forceinline=True)
"""Compiles an inlined helper, without the reference counting of arrays that would slow it."""
kernel = numba.njit(fastmath=FAST_MATH, error_model="numpy", cache=True, nogil=True)
"""Compiles a kernel that Python calls."""
threaded_kernel = numba.cfunc("void(voidptr)", cache=True, error_model="numpy")
"""Compiles a kernel for `run_on_threads`. It takes the address of a record of its arguments."""

# Use torch's OpenMP threads. Numba's `prange` would start others, which compete for the same cores.
_omp_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_omp_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def run_on_threads(function: Any, address: int) -> None:
    """Run a `threaded_kernel` on each of torch's threads, without the GIL."""
    _omp_parallel(function.address, address, torch.get_num_threads(), 0)


@inner
def exp2(x):
    """2**x for x below 127, to float32's precision. Unlike libm's, it vectorises."""
    x = np.float32(-127) if x < -127 else x  # Unlike `larger`, this passes a NaN on.
    whole = np.rint(x)
    fraction = np.float32(0)
    for coefficient in _EXP2_SERIES:
        fraction = fraction * (x - whole) + coefficient
    return fraction * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@inner
def load_bfloat16(address, index):
    return np.uint32(pointer(address, np.uint16)[index] << 16).view(np.float32)


@inner
def store_bfloat16(address, index, value):
    """Rounds to the nearest, and ties to even."""
    bits = np.float32(value).view(np.uint32)
    pointer(address, np.uint16)[index] = np.uint32(bits + (bits >> 16 & 1) + 0x7FFF) >> 16
