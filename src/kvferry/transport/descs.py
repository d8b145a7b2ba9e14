"""`MemoryDescs`: the lists of memory ranges that transfer agents register and copy."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import HOST, Device
from kvferry.memory.jit import compiled
from kvferry.memory.spans import Pieces

Hull: TypeAlias = tuple[int, int]
"""One `(start, end)` range that contains all the ranges of a list."""


class MemoryType(enum.Enum):
    """The kind of memory that descriptors refer to."""

    DRAM = "DRAM"
    """Host memory."""
    VRAM = "VRAM"
    """GPU memory."""


class MemoryDescs:
    """A list of memory ranges of one `MemoryType`, each given as `(address, length, device_id)`.

    `descs` is an iterable of such triples, or an integer array of shape (N, 3). A contiguous array
    of 64-bit integers is used without a copy. Lengths are in bytes. `device_id` is the GPU's index
    for `VRAM`, and is ignored for `DRAM`.

    The object supports `len`, and iterates over its triples. Raises `ValueError` if `descs` has
    another shape or is not integers.
    """

    __slots__ = ("array", "type")

    def __init__(
        self, type: MemoryType, descs: Iterable[tuple[int, int, int]] | NDArray[np.integer[Any]]
    ) -> None:
        self.type = MemoryType(type)
        """The `MemoryType` of all the ranges."""
        self.array = _as_array(descs)
        """The triples, as a `uint64` array of shape (N, 3)."""

    @classmethod
    def on(cls, device: Device, ranges: Iterable[tuple[int, int]]) -> Self:
        """Make descriptors from `(address, length)` pairs that are all on one device."""
        device = device if isinstance(device, Device) else Device.parse(device)
        memory_type = MemoryType.VRAM if device.is_cuda else MemoryType.DRAM
        return cls(memory_type, [(address, length, device.index) for address, length in ranges])

    def device(self, device_id: int) -> Device:
        """Internal: the device that a descriptor's `device_id` refers to."""
        return Device("cuda", device_id) if self.type is MemoryType.VRAM else HOST

    def pieces(self, hull: Hull | None = None) -> Pieces:
        """Internal: the descriptors as a span, which shares their array."""
        signed = self.array.view(np.int64)
        return Pieces(signed[:, 0], signed[:, 1], hull)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        return map(tuple, self.array.tolist())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MemoryDescs):
            return NotImplemented
        return self.type is other.type and np.array_equal(self.array, other.array)

    def __repr__(self) -> str:
        return f"MemoryDescs({self.type}, {self.array!r})"


def require_descs(descs: object) -> None:
    if not isinstance(descs, MemoryDescs):
        raise TypeError(f"memory is named by MemoryDescs, not by {type(descs).__name__}")


def check_pairs(local: MemoryDescs, remote: MemoryDescs) -> tuple[Hull, Hull, bool]:
    """Raise unless two lists of descriptors pair up as the two sides of a copy.

    Returns each list's hull, and whether each list stays on a single device.
    """
    require_descs(local)
    require_descs(remote)
    if len(local.array) != len(remote.array):
        raise ValueError(f"{len(local)} local descriptors cannot pair with {len(remote)} remote")
    is_bad, local_hull, remote_hull, is_one_device_each = _scan_pairs(
        local.array.reshape(-1), remote.array.reshape(-1)
    )
    if not is_bad:
        return local_hull, remote_hull, is_one_device_each
    (here, ours, _), (there, theirs, _) = local.array.T, remote.array.T
    bad = np.argmax((ours != theirs) | (here + ours < here) | (there + ours < there))
    if ours[bad] == theirs[bad]:
        raise ValueError(f"descriptor {bad} is negative, or wraps around the address space")
    raise ValueError(f"descriptor {bad} has length {ours[bad]} locally and {theirs[bad]} remotely")


@compiled
def _scan_pairs(local: NDArray[np.uint64], remote: NDArray[np.uint64]) -> Any:
    """The loop of `check_pairs`. With flat arrays and no branch, it compiles to vector code."""
    our_start = their_start = np.uint64(2**64 - 1)
    our_end = their_end = other_devices = faults = np.uint64(0)
    for index in range(len(local) // 3):
        here, there, length = local[3 * index], remote[3 * index], local[3 * index + 1]
        wraps = (here + length < here) | (there + length < there)
        faults |= (length ^ remote[3 * index + 1]) | np.uint64(wraps)
        our_start, our_end = min(our_start, here), max(our_end, here + length)
        their_start, their_end = min(their_start, there), max(their_end, there + length)
        other_devices |= (local[3 * index + 2] ^ local[2]) | (remote[3 * index + 2] ^ remote[2])
    return faults != 0, (our_start, our_end), (their_start, their_end), other_devices == 0


def _as_array(descs: Iterable[tuple[int, int, int]] | NDArray[Any]) -> NDArray[np.uint64]:
    if not isinstance(descs, np.ndarray):
        descs = _from_triples(list(descs))
    if descs.size == 0:
        return np.empty((0, 3), np.uint64)
    if descs.ndim != 2 or descs.shape[1] != 3 or descs.dtype.kind not in "iu":
        raise ValueError(f"descriptors must be (N, 3) integers, not {descs.shape} {descs.dtype}")
    dtype = np.int64 if descs.dtype.kind == "i" else np.uint64
    return np.ascontiguousarray(descs, dtype).view(np.uint64)


def _from_triples(triples: list[tuple[int, int, int]]) -> NDArray[Any]:
    array = np.array(triples)
    if array.dtype.kind == "i" and array.min(initial=0) < 0:
        raise ValueError("a descriptor holds a negative number")
    if array.dtype.kind in "iu" or not all(
        isinstance(number, int | np.integer) for number in np.array(triples, object).flat
    ):
        return array
    try:  # NumPy takes integers on both sides of 2**63 for floats
        return np.array([[int(number) for number in triple] for triple in triples], np.uint64)
    except OverflowError as error:
        raise ValueError(f"a descriptor does not fit 64 unsigned bits: {error}") from error
