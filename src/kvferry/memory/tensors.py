"""An engine's own tensors: keeping their memory allocated, and noticing when it moves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from kvferry.errors import KVFerryError
from kvferry.memory.pool import find_pool

if TYPE_CHECKING:
    import torch


class WatchedTensors(tuple["torch.Tensor", ...]):
    """The tensors of a `KVMemory`, with where their memory was when it was described.

    A tensor does not pin its address: `resize_` and `share_memory_` free the old memory, and after
    `set_` or an assignment to `data` the engine writes its KV somewhere else.
    """

    def __init__(self, _: Iterable[torch.Tensor]) -> None:
        import torch

        # The engine usually keeps the tensor that these are views of, and so would move that one.
        bases = [tensor._base for tensor in self if tensor._base is not None]
        self._tensors = list({id(tensor): tensor for tensor in (*self, *bases)}.values())
        self._address_of, self._size_of = torch.Tensor.data_ptr, torch.UntypedStorage.nbytes
        self._addresses = list(map(self._address_of, self._tensors))
        storages = (tensor.untyped_storage() for tensor in self)
        # Holding these keeps the old memory allocated when a tensor is given other storage.
        self._storages = list({storage.data_ptr(): storage for storage in storages}.values())
        self._sizes = list(map(self._size_of, self._storages))
        self._pools = {pool for pool in map(find_pool, self._addresses) if pool is not None}

    def check(self) -> None:
        # Sizes count too, as a storage that is freed and made smaller may get its address back.
        if list(map(self._size_of, self._storages)) != self._sizes:
            raise _changed("has had its storage resized")
        if list(map(self._address_of, self._tensors)) != self._addresses:
            raise _changed("has moved, as it does in share_memory_, set_ or an assignment to data")
        for pool in self._pools:
            pool.check()


def _changed(how: str) -> KVFerryError:
    return KVFerryError(
        f"a tensor that was given to KVMemory.from_tensors {how}: "
        "describe the tensors again, and make a new transceiver"
    )
