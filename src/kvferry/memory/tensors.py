"""An engine's own tensors: which can hold pages, and noticing when their memory moves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from typing import TYPE_CHECKING

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import as_int, warn, wrong_type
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

    def __reduce__(self) -> tuple[object, ...]:
        """The tensors stay behind, since copies of them would lie at other addresses."""
        return WatchedTensors, ((),)

    def extents(self) -> tuple[tuple[int, int], ...]:
        """For each allocation, the address and length of the span that the tensors cover in it."""
        spans: dict[int, tuple[int, int]] = {}
        for tensor in self:
            start, end = tensor.data_ptr(), tensor.data_ptr() + _span_bytes(tensor)
            allocation = tensor.untyped_storage().data_ptr()
            known_start, known_end = spans.get(allocation, (start, end))
            spans[allocation] = (min(start, known_start), max(end, known_end))
        return tuple((start, end - start) for start, end in sorted(spans.values()))

    def check(self) -> None:
        if not self:
            raise KVFerryError(
                "this KVMemory was unpickled, so its addresses are those of another's tensors: "
                "call KVMemory.from_tensors in the process that uses it"
            )
        # Sizes count too, as a storage that is freed and made smaller may get its address back.
        if list(map(self._size_of, self._storages)) != self._sizes:
            raise _changed("has had its storage resized")
        if list(map(self._address_of, self._tensors)) != self._addresses:
            raise _changed("has moved, as it does in share_memory_, set_ or an assignment to data")
        for pool in self._pools:
            pool.check()


def read_layers(
    layers: Iterable[Iterable[torch.Tensor]], first_layer: int
) -> list[tuple[torch.Tensor, ...]]:
    """Each layer's buffers, once it is certain that their shapes and strides describe memory."""
    if not isinstance(layers, Iterable):
        raise wrong_type("layers", "a list of (k, v) or (latent,)", layers)
    found: list[tuple[torch.Tensor, ...]] = []
    for number, layer in enumerate(layers, first_layer):
        if not isinstance(layer, Iterable):
            raise wrong_type(f"layer {number}", "(k, v) or (latent,)", layer)
        found.append(buffers := tuple(layer))
        for tensor in buffers:
            _check_tensor(tensor, f"layer {number}")
            if tensor.device != (device := found[0][0].device):
                raise ValueError(f"layer {number} is on {tensor.device}, the first on {device}")
        if len(buffers) not in (1, 2):
            raise ValueError(f"layer {number} has {len(buffers)} tensors: give (k, v) or (latent,)")
        if len({(tensor.shape, tensor.stride(), tensor.dtype) for tensor in buffers}) != 1:
            raise ValueError(f"layer {number}: K and V must have one shape, strides and dtype")
    if not found:
        raise ValueError("there must be at least one layer of tensors")
    if any(tensor.requires_grad for buffers in found for tensor in buffers):
        warn("a KV tensor requires grad, but autograd will not see what a hand-off writes to it")
    return found


def read_windows(
    windows: Sequence[int | None] | None, num_layers: int, first_layer: int
) -> list[int | None]:
    """One window, or None, for each of the layers that were given."""
    if not isinstance(windows, Sized | None):
        raise wrong_type("windows", "a list with an entry for each layer", windows)
    if windows is None or not len(windows):
        return [None] * num_layers
    entries = (windows[index] for index in range(len(windows)))
    sizes = [None if entry is None else as_int(entry, "a window") for entry in entries]
    if len(sizes) != num_layers:
        problem = f"windows has {len(sizes)} entries for {num_layers} layers"
        # A list for the whole model is harmless only if it reads the same from either start.
        from_first_layer = sizes[first_layer : first_layer + num_layers]
        is_ambiguous = (
            len(from_first_layer) == num_layers and from_first_layer != sizes[:num_layers]
        )
        if len(sizes) < num_layers or is_ambiguous:
            raise ValueError(f"{problem}: give one for each entry of layers")
        warn(f"{problem}, so the last are ignored")
    return sizes[:num_layers]


def warn_if_overlapping(tensors: list[torch.Tensor]) -> None:
    """For the tensors of one layer group, which have one shape. Such KV can still be sent."""
    overlaps = len({tensor.data_ptr() for tensor in tensors}) < len(tensors)
    covered = 1
    for stride, size in sorted(zip(tensors[0].stride(), tensors[0].shape, strict=True)):
        overlaps |= size > 1 and stride < covered
        covered += (size - 1) * stride
    if overlaps:
        warn(
            "a KV tensor is given twice or overlaps itself, as after expand(), "
            "so KV that is received into it would overwrite other KV"
        )


def _check_tensor(tensor: torch.Tensor, name: str) -> None:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(f"each buffer of {name}", "a torch.Tensor", tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise ValueError(f"{name}: a sparse, nested or lazily negated tensor cannot hold pages")
    if tensor.dim() != 4 or tensor.stride(3) != 1 or tensor.numel() == 0:
        raise ValueError(
            f"{name}: expected [page, head, token, dim] with dim contiguous, "
            f"not shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )
    try:
        storage = tensor.untyped_storage()
        start = 0 if storage.device.type == "meta" else storage.data_ptr()
        is_backed = start and tensor.data_ptr() + _span_bytes(tensor) <= start + storage.nbytes()
    except RuntimeError:  # a subclass that only wraps other tensors
        is_backed = False
    if not is_backed:
        raise ValueError(
            f"{name}: the {type(tensor).__name__} on {tensor.device} has no memory of its own: "
            "it is a meta or fake tensor, wraps others, or has had its storage freed"
        )


def _span_bytes(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * step for size, step in steps)) * tensor.element_size()


def _changed(how: str) -> KVFerryError:
    return KVFerryError(
        f"a tensor that was given to KVMemory.from_tensors {how}: "
        "describe the tensors again, and make a new transceiver"
    )
