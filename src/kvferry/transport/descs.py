"""Lists of memory ranges."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import HOST, Device
from kvferry.memory.spans import Pieces


class MemoryType(enum.Enum):
    DRAM = "DRAM"
    VRAM = "VRAM"


class MemoryDescs:
    """(address, length, device id) triples of one memory type, held as one (N, 3) array."""

    __slots__ = ("array", "type")

    def __init__(
        self, type: MemoryType, descs: Iterable[tuple[int, int, int]] | NDArray[np.integer[Any]]
    ) -> None:
        self.type = MemoryType(type)
        self.array = _as_array(descs)

    @classmethod
    def on(cls, device: Device, ranges: Iterable[tuple[int, int]]) -> Self:
        """From (address, length) pairs on one device."""
        memory_type = MemoryType.VRAM if device.is_cuda else MemoryType.DRAM
        return cls(memory_type, [(address, length, device.index) for address, length in ranges])

    def device(self, device_id: int) -> Device:
        return Device("cuda", device_id) if self.type is MemoryType.VRAM else HOST

    def pieces(self) -> Pieces:
        signed = self.array.view(np.int64)
        return Pieces(signed[:, 0], signed[:, 1])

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


def check_paired(local: MemoryDescs, remote: MemoryDescs) -> None:
    """Two lists describe a copy only if their lengths agree one by one."""
    if len(local) != len(remote):
        raise ValueError(f"{len(local)} local descriptors cannot pair with {len(remote)} remote")
    unequal = local.array[:, 1] != remote.array[:, 1]
    if unequal.any():
        index = int(unequal.argmax())
        raise ValueError(
            f"descriptor {index} has length {local.array[index, 1]} locally "
            f"and {remote.array[index, 1]} remotely"
        )


def _as_array(descs: Iterable[tuple[int, int, int]] | NDArray[Any]) -> NDArray[np.uint64]:
    if not isinstance(descs, np.ndarray):
        descs = _from_triples(list(descs))
    if descs.size == 0:
        return np.empty((0, 3), np.uint64)
    if descs.ndim != 2 or descs.shape[1] != 3 or descs.dtype.kind not in "iu":
        raise ValueError(f"descriptors must be (N, 3) integers, not {descs.shape} {descs.dtype}")
    signed = descs.dtype.kind == "i"
    array = np.ascontiguousarray(descs, np.int64 if signed else np.uint64).view(np.uint64)
    if array.max() >> 63:
        if signed:
            raise ValueError("a descriptor holds a negative number")
        if (array[:, 0] + array[:, 1] < array[:, 0]).any():
            raise ValueError("a descriptor wraps around the address space")
    return array


def _from_triples(triples: list[tuple[int, int, int]]) -> NDArray[Any]:
    array = np.array(triples)
    if array.dtype.kind in "iu" or not all(
        isinstance(number, int | np.integer) for number in np.array(triples, object).flat
    ):
        return array
    try:  # NumPy takes integers on both sides of 2**63 for floats
        return np.array([[int(number) for number in triple] for triple in triples], np.uint64)
    except OverflowError as error:
        raise ValueError(f"a descriptor does not fit 64 unsigned bits: {error}") from error
