"""Tensors in memory that a file descriptor owns, which can therefore outlive any one process."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from kvferry.memory import cuda, host
from kvferry.memory.allocate import granularity
from kvferry.memory.backing import Backing
from kvferry.memory.device import Device
from kvferry.memory.mappings import Mapping
from kvferry.memory.views import byte_tensor

if TYPE_CHECKING:
    from torch import Tensor

# This matches torch's own alignment on a GPU, so libraries choose the same kernels for our tensors.
_ALIGNMENT_BYTES = 512


class TensorPlace(Struct, frozen=True, array_like=True):
    """The position and shape of one contiguous tensor in the shared memory."""

    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]


class SharedTensors(Struct, frozen=True):
    """Named tensors in one allocation of shared memory, on the host or on a GPU.

    The memory lasts while any process has the descriptor open or the memory mapped. A process that
    only keeps the descriptor and passes it on needs neither torch nor CUDA.
    """

    device: Device
    fd: int
    size_bytes: int
    places: dict[str, TensorPlace]
    """Each tensor's place, by name. Names with equal places refer to the same tensor."""

    def map(self, *, writable: bool = False) -> dict[str, Tensor]:
        """Map the memory for the rest of this process's life, and return the tensors by name."""
        import torch

        backing = Backing(self.device, "pool", 0, self.size_bytes, (0,), (self.size_bytes,))
        mapping = Mapping(backing, self.device, writable=writable)
        mapping.extend(backing.chunks(), [self.fd], None)
        memory = byte_tensor(self.device, mapping.address, self.size_bytes, mapping)
        tensors = {}
        for place in set(self.places.values()):
            dtype = getattr(torch, place.dtype)
            end = place.offset_bytes + math.prod(place.shape) * dtype.itemsize
            tensors[place] = memory[place.offset_bytes : end].view(dtype).view(place.shape)
        return {name: tensors[place] for name, place in self.places.items()}


def allocate_like(
    tensors: dict[str, Tensor], device: Device, adjacent: Iterable[list[Tensor]] = ()
) -> SharedTensors:
    """Make room for a copy of each tensor. The caller writes the values, and owns the descriptor.

    Each list in `adjacent` holds tensors of one dtype, which are laid end to end in that order.
    """
    by_id: dict[int, TensorPlace] = {}
    end = 0
    for neighbours in [*adjacent, *([tensor] for tensor in tensors.values())]:
        end += -end % _ALIGNMENT_BYTES
        for tensor in neighbours:
            if id(tensor) not in by_id:
                dtype = str(tensor.dtype).removeprefix("torch.")
                by_id[id(tensor)] = TensorPlace(end, dtype, tuple(tensor.shape))
                end += tensor.nbytes or tensor.itemsize  # two empty tensors get two places
    size_bytes = end + -end % granularity(device)
    places = {name: by_id[id(tensor)] for name, tensor in tensors.items()}
    return SharedTensors(device, _allocate(device, size_bytes), size_bytes, places)


def _allocate(device: Device, size_bytes: int) -> int:
    """Return a descriptor for new shared memory.

    This does not use a pool, because closing a host pool empties it for every process.
    """
    if device.is_cuda:
        with cuda.context(device.index):
            handle = cuda.create_chunk(device.index, size_bytes)
            try:
                return cuda.export_chunk(handle)
            finally:
                cuda.call("cuMemRelease", handle)  # from here on the descriptor keeps it allocated
    host.require_host_bytes(size_bytes, "the shared memory")
    fd = host.memory_file("kvferry-shared")
    os.ftruncate(fd, size_bytes)
    return fd
