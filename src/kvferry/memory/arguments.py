"""Reading a caller's numbers, and warning of calls that work but are unlikely to be meant."""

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
    """A whole number of any type, as a Python integer. Infinity stands for no limit.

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
    """Our own copy of a flat list of whole numbers, be it a list, a range, an array or a tensor."""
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
    """As `as_int`, but rounding down, since a size in bytes is often a share of another."""
    if isinstance(value, float) and math.isfinite(value):
        return math.floor(value)
    return as_int(value, name)


def set_int(struct: Struct, field: str, minimum: int) -> None:
    """Make a field of a frozen struct that is being built a Python integer, or refuse it."""
    value = as_int(getattr(struct, field), field)
    if value < minimum:
        raise ValueError(f"{field} must be at least {minimum}, not {value}")
    force_setattr(struct, field, value)
