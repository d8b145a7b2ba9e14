"""What KV is (layer groups, in the model's own coordinates) and where its pages lie."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, Self

from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.memory.arguments import as_int, set_int, warn, wrong_type
from kvferry.memory.device import Device
from kvferry.memory.pool import Pool
from kvferry.memory.tensors import WatchedTensors, read_layers, read_windows, warn_if_overlapping

if TYPE_CHECKING:
    import torch

NO_PAGE = -1
"""In a list of pages, stands for tokens that are behind the window and have no page."""

_ELEMENT_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
    "uint8": 1,
}


class LayerGroup(Struct, frozen=True, kw_only=True):
    """Layers whose KV has one shape and one lifetime, so that they can share pages.

    Layers and heads are numbered as in the whole model, whichever part of it this process holds.
    """

    layers: tuple[int, ...]
    num_heads: int
    head_dim: int
    dtype: str
    num_buffers: int = 2
    """2 for K and V, 1 for an MLA latent."""
    window: int | None = None
    """A token attends to this many tokens, itself included. None is full attention."""
    sink_tokens: int = 0
    """The first tokens of a sequence, which stay visible outside the window."""
    first_head: int = 0
    """The model's number for the first head held here, under tensor parallelism."""

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str) or self.dtype not in _ELEMENT_BYTES:
            raise ValueError(f"unknown dtype {self.dtype!r}: use one of {list(_ELEMENT_BYTES)}")
        force_setattr(self, "layers", _as_ints(self.layers, "layers"))
        if not self.layers or min(self.layers) < 0 or len(set(self.layers)) < len(self.layers):
            raise ValueError(f"layers must be distinct layer numbers, not {self.layers}")
        for field in ("num_heads", "head_dim", "num_buffers"):
            set_int(self, field, 1)
        for field in ("sink_tokens", "first_head"):
            if getattr(self, field) is None:
                force_setattr(self, field, 0)
            set_int(self, field, 0)
        if self.window is not None:
            set_int(self, "window", 1)
        if self.num_buffers not in (1, 2):
            raise ValueError(f"num_buffers must be 1 or 2, not {self.num_buffers}")

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    @property
    def row_bytes(self) -> int:
        """A row is one token of one head of one buffer: the unit that no layout divides."""
        return self.head_dim * _ELEMENT_BYTES[self.dtype]

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * self.num_buffers * self.num_heads * self.row_bytes

    def visible(self, num_tokens: int) -> list[range]:
        """Which of the first `num_tokens` tokens the next one attends to, in ascending order."""
        num_tokens = as_int(num_tokens, "num_tokens")
        window_start = 0 if self.window is None else num_tokens - self.window + 1
        if window_start <= self.sink_tokens:
            return [range(num_tokens)] if num_tokens else []
        return [part for part in (range(self.sink_tokens), range(window_start, num_tokens)) if part]


class PageLayout(Struct, frozen=True, kw_only=True):
    """Where one layer group's rows lie in a process's address space.

    A row is at `bases[layer * num_buffers + buffer] + page * page_stride + head * head_stride +
    token * token_stride`, in bytes, counting layers and heads within the group and tokens within
    the page.
    """

    group: LayerGroup
    tokens_per_page: int
    bases: tuple[int, ...]
    page_stride: int
    head_stride: int
    token_stride: int
    opaque: str | None = None
    """Names a packing that the strides do not describe. Such pages move whole, and only to a
    layout with the same name and shape."""
    num_pages: int | None = None
    """How many pages there are, if that is fixed. None for a pool, which grows and shrinks."""

    def __post_init__(self) -> None:
        _check_group(self.group)
        force_setattr(self, "bases", _as_ints(self.bases, "bases"))
        num_bases = len(self.group.layers) * self.group.num_buffers
        if len(self.bases) != num_bases:
            raise ValueError(f"expected {num_bases} base addresses, not {len(self.bases)}")
        if min(self.bases) < 0:
            raise ValueError(f"addresses cannot be negative, as {min(self.bases)} is")
        set_int(self, "tokens_per_page", 1)
        for field in ("page_stride", "head_stride", "token_stride"):
            set_int(self, field, 0)
        if self.num_pages is not None:
            set_int(self, "num_pages", 0)
        if not isinstance(self.opaque, str | None):
            raise wrong_type("opaque", "the name of a packing, or None", self.opaque)

    @classmethod
    def packed(cls, group: LayerGroup, tokens_per_page: int, base: int) -> Self:
        """Our own layout: a page is one piece, `[layer][buffer][head][token][dim]`."""
        _check_group(group)
        tokens_per_page, base = as_int(tokens_per_page, "tokens_per_page"), as_int(base, "base")
        if tokens_per_page < 1:
            raise ValueError(f"tokens_per_page must be at least 1, not {tokens_per_page}")
        head_stride = tokens_per_page * group.row_bytes
        page_stride = tokens_per_page * group.token_bytes
        return cls(
            group=group,
            tokens_per_page=tokens_per_page,
            bases=tuple(range(base, base + page_stride, group.num_heads * head_stride)),
            page_stride=page_stride,
            head_stride=head_stride,
            token_stride=group.row_bytes,
        )


class SealedPage(Protocol):
    """The record of a page whose bytes can no longer change. It lasts as long as those bytes."""

    sums: bytes | None
    """The page's checksums, kept here by whoever took them first."""


class KVMemory(Struct, frozen=True):
    """All that a hand-off needs to know of a process's KV: its layouts, and the memory to share.

    Pages are then named by number, in one list per layer group. The constructor takes addresses on
    trust, so prefer `from_pools` and `from_tensors`.
    """

    device: Device
    layouts: tuple[PageLayout, ...]
    extents: tuple[tuple[int, int], ...]
    """(address, length) of each range that holds pages."""
    owners: tuple[object, ...] = ()
    """Keeps those ranges allocated."""
    sealed_pages: Callable[[int, int, list[int]], list[SealedPage | None]] | None = None
    """Lets a page that is sent twice be summed once. A cache manager supplies it.

    In `sealed_pages(group, first_index, page_numbers)`, `page_numbers[i]` is said to be page
    `first_index + i` of a sequence. The answer has the record of each page that is known to be
    full, committed, on the device at that number and at that index; and None for any other. It
    may be called from any thread.
    """

    def __post_init__(self) -> None:
        force_setattr(self, "device", Device.parse(self.device))
        force_setattr(self, "layouts", tuple(self.layouts))
        for layout in self.layouts:
            if not isinstance(layout, PageLayout):
                raise wrong_type("each of layouts", "a PageLayout", layout)
        force_setattr(self, "extents", tuple(_as_ints(each, "an extent") for each in self.extents))
        for extent in self.extents:
            if len(extent) != 2 or min(extent) < 0:
                raise ValueError(f"an extent must be an address and a length, not {extent}")
        if not isinstance(self.owners, tuple):
            owners = tuple(self.owners) if isinstance(self.owners, list) else (self.owners,)
            force_setattr(self, "owners", owners)
        if self.sealed_pages is not None and not callable(self.sealed_pages):
            raise wrong_type("sealed_pages", "a function or None", self.sealed_pages)

    def __deepcopy__(self, _: object) -> Self:
        """Copies of the owners would lie at other addresses than those in the layouts."""
        return self

    def check(self) -> None:
        """Internal: raise KVFerryError if the memory is no longer where the layouts say."""
        if isinstance(self.owners, WatchedTensors):
            self.owners.check()
            return
        for owner in self.owners:
            if isinstance(owner, Pool):
                owner.check()

    @classmethod
    def from_pools(
        cls, groups: Sequence[LayerGroup], pools: Sequence[Pool], tokens_per_page: int
    ) -> Self:
        """One pool per layer group, each filled from its base with packed pages."""
        groups, pools = list(groups), list(pools)
        if not pools or len(pools) != len(groups):
            raise ValueError(
                f"there must be one pool for each layer group, and at least one: "
                f"got {len(pools)} for {len(groups)}"
            )
        for pool in pools:
            if not isinstance(pool, Pool):
                raise wrong_type("each of pools", "a Pool", pool)
            if pool.device != pools[0].device:
                raise ValueError(f"one pool is on {pools[0].device}, another on {pool.device}")
        if len(set(pools)) < len(pools):
            warn("two layer groups have the same pool, so their pages can overwrite each other")
        layouts = tuple(
            PageLayout.packed(group, tokens_per_page, pool.base)
            for group, pool in zip(groups, pools, strict=True)
        )
        extents = tuple((pool.base, pool.reserved_bytes) for pool in pools)
        return cls(pools[0].device, layouts, extents, tuple(pools))

    @classmethod
    def from_tensors(
        cls,
        layers: Sequence[Sequence[torch.Tensor]],
        *,
        first_layer: int = 0,
        first_head: int = 0,
        windows: Sequence[int | None] | None = None,
        sink_tokens: int = 0,
        opaque: str | None = None,
    ) -> Self:
        """Describe an engine's own tensors.

        `layers[i]` is `(k, v)`, or `(latent,)`. Each is indexed `[page, head, token, dim]`, with
        any strides as long as `dim` is contiguous: `transpose` a token-major tensor, which copies
        nothing. Layers that are alike form one layer group; groups are numbered in order of their
        first layer.
        """
        first_layer = as_int(first_layer, "first_layer")
        if first_layer < 0:
            raise ValueError(f"first_layer must be at least 0, not {first_layer}")
        layers = read_layers(layers, first_layer)
        windows = read_windows(windows, len(layers), first_layer)
        alike: dict[object, list[int]] = {}
        for index, buffers in enumerate(layers):
            first = buffers[0]
            key = (len(buffers), first.shape, first.stride(), first.dtype, windows[index])
            alike.setdefault(key, []).append(index)

        layouts = []
        for indices in alike.values():
            first, window = layers[indices[0]][0], windows[indices[0]]
            warn_if_overlapping([tensor for index in indices for tensor in layers[index]])
            page, head, token, _ = (stride * first.element_size() for stride in first.stride())
            group = LayerGroup(
                layers=tuple(first_layer + index for index in indices),
                num_heads=first.shape[1],
                head_dim=first.shape[3],
                dtype=str(first.dtype).removeprefix("torch."),
                num_buffers=len(layers[indices[0]]),
                window=window,
                sink_tokens=sink_tokens if window else 0,
                first_head=first_head,
            )
            layouts.append(
                PageLayout(
                    group=group,
                    tokens_per_page=first.shape[2],
                    bases=tuple(tensor.data_ptr() for index in indices for tensor in layers[index]),
                    page_stride=page,
                    head_stride=head,
                    token_stride=token,
                    opaque=opaque,
                    num_pages=first.shape[0],
                )
            )
        tensors = WatchedTensors(tensor for buffers in layers for tensor in buffers)
        return cls(Device.parse(tensors[0].device), tuple(layouts), tensors.extents(), tensors)


def _check_group(group: object) -> None:
    if not isinstance(group, LayerGroup):
        raise wrong_type("a layer group", "a LayerGroup", group)


def _as_ints(values: Iterable[object], name: str) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise wrong_type(name, "a list of whole numbers", values)
    return tuple(as_int(value, f"each of {name}") for value in values)
