"""Compiles loops over arrays and raw addresses."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

_Loop = TypeVar("_Loop", bound=Callable[..., object])


def compiled(loop: _Loop) -> _Loop:
    """Compile on first use, keep the result on disk, and run without the GIL."""
    return cast(_Loop, numba.njit(nogil=True, cache=True, error_model="numpy")(loop))
