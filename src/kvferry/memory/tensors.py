"""Checks the tensors given to `KVMemory.from_tensors`, and sorts them into layer groups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import as_int, warn, wrong_type
from kvferry.memory.groups import PLAIN_ROLES, Buffer, LayerGroup
from kvferry.memory.pool import find_pool

if TYPE_CHECKING:
    import torch

Layers: TypeAlias = "Sequence[Sequence[torch.Tensor] | Mapping[str, torch.Tensor] | None]"
FirstHeads: TypeAlias = "int | Mapping[str, int] | Sequence[int | Mapping[str, int] | None]"
_Layer: TypeAlias = "dict[str, torch.Tensor]"


class WatchedTensors(tuple["torch.Tensor", ...]):
    """The tensors of a `KVMemory`, with their original addresses, so that `check` detects a move.

    A tensor's address is not fixed. `resize_` and `share_memory_` free the old memory, and after
    `set_` or an assignment to `data` the engine writes its KV somewhere else.
    """

    def __init__(self, _: Iterable[torch.Tensor]) -> None:
        import torch

        # These are often views of a tensor that the engine keeps. If the engine moves anything it
        # will be that base tensor, so watch it too.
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
        """Pickle without the tensors, because their copies would be at other addresses."""
        return WatchedTensors, ((),)

    def extents(self) -> tuple[tuple[int, int], ...]:
        """For each allocation, the address and length of the range that the tensors cover in it."""
        spans: dict[int, tuple[int, int]] = {}
        for tensor in self:
            start, end = tensor.data_ptr(), tensor.data_ptr() + _span_bytes(tensor)
            allocation = tensor.untyped_storage().data_ptr()
            known_start, known_end = spans.get(allocation, (start, end))
            spans[allocation] = (min(start, known_start), max(end, known_end))
        return tuple((start, end - start) for start, end in sorted(spans.values()))

    def check(self) -> None:
        """Raise KVFerryError if a tensor's memory has moved, been resized or been closed."""
        if not self:
            raise KVFerryError(
                "this KVMemory was unpickled, so it has the addresses but not the tensors: "
                "call KVMemory.from_tensors in the process that uses it"
            )
        # Sizes count too, as a storage that is freed and made smaller may get its address back.
        if list(map(self._size_of, self._storages)) != self._sizes:
            raise _changed("has had its storage resized")
        if list(map(self._address_of, self._tensors)) != self._addresses:
            raise _changed("has moved, as it does in share_memory_, set_ or an assignment to data")
        for pool in self._pools:
            pool.check()


class TensorGroup(NamedTuple):
    group: LayerGroup
    layers: list[tuple[torch.Tensor, ...]]
    """For each layer of the group, its tensors in the order of the group's buffers."""


def group_tensors(
    layers: Layers,
    states: Layers | None,
    first_layer: int,
    first_head: FirstHeads,
    windows: Sequence[int | None] | None,
    sink_tokens: int,
) -> list[TensorGroup]:
    """Sort the arguments of `KVMemory.from_tensors` into layer groups."""
    if (first_layer := as_int(first_layer, "first_layer")) < 0:
        raise ValueError(f"first_layer must be at least 0, not {first_layer}")
    attention = _read_layers(layers, first_layer, "layers")
    recurrent = [] if states is None else _read_layers(states, first_layer, "states")
    if attention and recurrent and len(attention) != len(recurrent):
        raise ValueError(f"states has {len(recurrent)} entries for {len(attention)} layers")
    _check_together([*enumerate(attention, first_layer), *enumerate(recurrent, first_layer)])
    sizes = _read_windows(windows, len(attention), first_layer)
    heads = _read_first_heads(first_head, [attention, recurrent], first_layer)
    alike: dict[Any, dict[int, _Layer]] = {}
    for is_state, entries in ((False, attention), (True, recurrent)):
        for index, layer in enumerate(entries):
            if not is_state and len({tensor.shape[2] for tensor in layer.values()}) > 1:
                raise ValueError(f"layer {first_layer + index}'s buffers differ in tokens per page")
            shapes = frozenset(
                (role, heads[index][role], t.shape, t.stride(), t.dtype)
                for role, t in layer.items()
            )
            key = is_state, None if is_state else sizes[index], shapes
            if layer:
                alike.setdefault(key, {})[first_layer + index] = layer

    groups = []
    for (is_state, window, _), members in alike.items():
        number, first = next(iter(members.items()))
        tensors = [tuple(layer[role] for role in first) for layer in members.values()]
        _warn_if_overlapping(tensors)
        group = LayerGroup(
            layers=tuple(members),
            window=window,
            sink_tokens=sink_tokens if window else 0,
            state=is_state,
            **_describe(first, heads[number - first_layer], is_state),
        )
        groups.append(TensorGroup(group, tensors))
    if not isinstance(first_head, list | tuple):
        _check_sharding([each.group for each in groups], isinstance(first_head, Mapping))
    return groups


def _read_first_heads(
    first_head: FirstHeads, kinds: list[list[_Layer]], first_layer: int
) -> list[dict[str, int]]:
    """For each layer, the first head of each attention or state buffer, by role."""
    num_layers = max(map(len, kinds))
    entries = first_head if isinstance(first_head, list | tuple) else [first_head] * num_layers
    if len(entries) != num_layers:
        raise ValueError(f"first_head has {len(entries)} entries for {num_layers} layers")
    found: list[dict[str, int]] = [{} for _ in entries]
    for layers in kinds:
        for number, (layer, entry, heads) in enumerate(zip(layers, entries, found, strict=False)):
            for role in layer:
                if role in heads:
                    raise ValueError(
                        f"layer {first_layer + number} has {role!r} in both layers and states: "
                        "give the two buffers different roles"
                    )
                if isinstance(entry, Mapping) and role not in entry:
                    raise ValueError(
                        f"first_head has no entry for {role!r}: give 0 if it is replicated"
                    )
                head = entry[role] if isinstance(entry, Mapping) else entry
                heads[role] = 0 if head is None else as_int(head, "first_head")
    return found


def _check_sharding(groups: list[LayerGroup], is_by_role: bool) -> None:
    """Refuse a non-zero `first_head` that is shared by buffers with different numbers of heads.

    It cannot be right for shards of both sizes, and no checksum would reveal the mistake.
    """
    counts: dict[str, int] = {}
    for buffer in (each for group in groups for each in group.all_buffers if each.first_head):
        count = counts.setdefault(buffer.role if is_by_role else "", buffer.num_heads)
        if count != buffer.num_heads:
            way = "a list by layer" if is_by_role else "a dict by role or a list by layer"
            problem = (
                f"first_head is {buffer.first_head} for one buffer of {count} head(s) and for a "
                f"{buffer.role} of {buffer.num_heads}: give {way}, with 0 for what is replicated"
            )
            if is_by_role or any(group.buffers for group in groups):
                raise ValueError(problem)
            warn(problem)  # only a warning for plain K and V layers, to stay compatible
            return


def _describe(layer: _Layer, first_heads: dict[str, int], is_state: bool) -> dict[str, Any]:
    """The `LayerGroup` arguments that describe a layer's buffers, in the short form if possible."""
    shapes: list[dict[str, Any]] = [
        {
            "num_heads": tensor.shape[1],
            "head_dim": tensor.shape[3],
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "first_head": first_heads[role],
        }
        for role, tensor in layer.items()
    ]
    if not is_state and tuple(layer) in PLAIN_ROLES.values() and shapes[0] == shapes[-1]:
        return shapes[0] | {"num_buffers": len(layer)}
    buffers = [
        Buffer(role=role, num_rows=tensor.shape[2] if is_state else 1, **shape)
        for (role, tensor), shape in zip(layer.items(), shapes, strict=True)
    ]
    return {"buffers": buffers}


def _read_layers(layers: Layers, first_layer: int, name: str) -> list[_Layer]:
    """Check each layer's tensors, and return them by role."""
    forms = "a dict of tensors by role" + (", (k, v) or (latent,)" if name == "layers" else "")
    if not isinstance(layers, Iterable):
        raise wrong_type(name, f"a list with, for each layer, {forms}", layers)
    found: list[_Layer] = []
    for number, layer in enumerate(layers, first_layer):
        if layer is None or isinstance(layer, Mapping):
            found.append(buffers := dict(layer or {}))
        elif not isinstance(layer, Iterable) or name == "states":
            raise wrong_type(f"layer {number}", forms, layer)
        elif len(tensors := tuple(layer)) not in PLAIN_ROLES:
            raise ValueError(f"layer {number} has {len(tensors)} tensors: give {forms}")
        else:
            found.append(buffers := dict(zip(PLAIN_ROLES[len(tensors)], tensors, strict=True)))
        for role, tensor in buffers.items():
            _check_tensor(
                tensor, f"layer {number}'s {role}", "row" if name == "states" else "token"
            )
        if len({len(tensor) for tensor in buffers.values()}) > 1:
            raise ValueError(f"layer {number}'s buffers differ in their number of pages")
    return found


def _check_together(layers: list[tuple[int, _Layer]]) -> None:
    tensors = [(number, tensor) for number, layer in layers for tensor in layer.values()]
    if not tensors:
        raise ValueError("there must be at least one layer of tensors")
    for number, tensor in tensors:
        if tensor.device != (device := tensors[0][1].device):
            raise ValueError(f"layer {number} is on {tensor.device}, the first on {device}")
    if any(tensor.requires_grad for _, tensor in tensors):
        warn("a KV tensor requires grad, but autograd will not see what a hand-off writes to it")


def _read_windows(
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
        # The caller may have passed the whole model's list. That is harmless only if our layers get
        # the same windows whether the list starts at layer 0 or at `first_layer`.
        from_first_layer = sizes[first_layer : first_layer + num_layers]
        is_ambiguous = (
            len(from_first_layer) == num_layers and from_first_layer != sizes[:num_layers]
        )
        if len(sizes) < num_layers or is_ambiguous:
            raise ValueError(f"{problem}: give one for each entry of layers")
        warn(f"{problem}, so the last are ignored")
    return sizes[:num_layers]


def _warn_if_overlapping(layers: list[tuple[torch.Tensor, ...]]) -> None:
    """Warn if one group's tensors overlap. Such KV can be sent, but not received."""
    addresses = [tensor.data_ptr() for layer in layers for tensor in layer]
    overlaps = len(set(addresses)) < len(addresses)
    for tensor in layers[0]:
        covered = 1
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            overlaps |= size > 1 and stride < covered
            covered += (size - 1) * stride
    if overlaps:
        warn(
            "a KV tensor is given twice or overlaps itself, as after expand(), "
            "so KV that is received into it would overwrite other KV"
        )


def _check_tensor(tensor: torch.Tensor, name: str, row: str) -> None:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(name, "a torch.Tensor", tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise ValueError(f"{name}: a sparse, nested or lazily negated tensor cannot hold pages")
    if tensor.dim() != 4 or tensor.numel() == 0 or (tensor.stride(3) != 1 and tensor.shape[3] > 1):
        raise ValueError(
            f"{name}: expected [page, head, {row}, dim] with dim contiguous, "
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
