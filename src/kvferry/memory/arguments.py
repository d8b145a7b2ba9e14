"""Converts and checks the arguments of public functions, and warns about likely mistakes."""

import math
import numbers
import operator
import reprlib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr
from numpy.typing import NDArray


def warn(message: str) -> None:
    """Issue a RuntimeWarning that points at the first caller outside kvferry."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("kvferry."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__} {reprlib.repr(value)}")


def as_int(value: Any, name: str) -> int:
    """Convert a whole number of any type to a Python integer. Infinity becomes `sys.maxsize`.

    NumPy's integers must not reach our arithmetic, because they overflow and wrap around.
    """
    if type(value) is int:
        return value
    if isinstance(value, bool):
        warn(f"{name} is {value}, which is taken as the number {int(value)}")
    try:
        return operator.index(value)
    except (TypeError, RuntimeError):  # torch raises the latter for a tensor that has no data
        pass
    if isinstance(value, numbers.Real):
        if value == math.inf:
            return sys.maxsize
        if float(value).is_integer():
            return int(float(value))
    raise wrong_type(name, "a whole number", value)


def as_ints(values: Iterable[object], name: str) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise wrong_type(name, "a list of whole numbers", values)
    return tuple(as_int(value, f"each of {name}") for value in values)


def as_int_array(values: Any, name: str) -> NDArray[np.int64]:
    """Copy a flat list, range, array or tensor of whole numbers into a new int64 array."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "i":
        return values.astype(np.int64)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be a flat list of whole numbers: {error}") from None
    if array.ndim > 1:
        raise ValueError(f"{name} must be a flat list, not one of shape {list(array.shape)}")
    if array.ndim == 0 or (array.dtype.kind == "b" and array.size):
        raise wrong_type(name, "a list of whole numbers", values)
    if array.dtype.kind in "iu":
        return array.astype(np.int64)
    try:
        return np.array([as_int(value, f"each of {name}") for value in array.tolist()], np.int64)
    except OverflowError:
        raise ValueError(f"{name} must hold numbers that fit in 64 bits") from None


def as_size(value: Any, name: str) -> int:
    """Like `as_int`, but round a float down, because sizes are often computed as fractions."""
    if isinstance(value, float) and math.isfinite(value):
        return math.floor(value)
    return as_int(value, name)


def set_int(struct: Struct, field: str, minimum: int) -> None:
    """In a frozen struct's `__post_init__`, convert a field to an `int` and check its minimum."""
    value = as_int(getattr(struct, field), field)
    if value < minimum:
        raise ValueError(f"{field} must be at least {minimum}, not {value}")
    force_setattr(struct, field, value)
