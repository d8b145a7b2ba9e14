"""Where the pages of layer groups lie."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol, Self

from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.memory.arguments import as_int, as_ints, set_int, warn, wrong_type
from kvferry.memory.device import Device
from kvferry.memory.groups import ELEMENT_BYTES, LayerGroup
from kvferry.memory.pool import Pool, find_pool
from kvferry.memory.tensors import FirstHeads, Layers, TensorGroup, WatchedTensors, group_tensors

if TYPE_CHECKING:
    import torch

NO_PAGE = -1
"""In a list of pages, stands for tokens that are behind the window and have no page."""


class PageLayout(Struct, frozen=True, kw_only=True):
    """Where one layer group's rows lie in a process's address space.

    A row is at `bases[layer * num_buffers + buffer] + page * page_stride + head * head_stride +
    token * token_stride`, in bytes, counting layers and heads within the group and tokens within
    the page. In a state group, `token` counts the rows of a head's matrix.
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
    buffer_strides: tuple[tuple[int, int, int], ...] = ()
    """The page, head and token strides of each buffer, where the buffers differ in them."""

    def __post_init__(self) -> None:
        _check_group(self.group)
        force_setattr(self, "bases", as_ints(self.bases, "bases"))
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
        if not isinstance(self.buffer_strides, Iterable):
            raise wrong_type("buffer_strides", "a list of strides by buffer", self.buffer_strides)
        strides = tuple(as_ints(each, "a buffer's strides") for each in self.buffer_strides)
        force_setattr(self, "buffer_strides", strides)
        if len(strides) not in (0, self.group.num_buffers) or any(
            len(each) != 3 or min(each) < 0 for each in strides
        ):
            raise ValueError("buffer_strides needs a page, head and token stride for each buffer")

    def strides(self, buffer: int) -> tuple[int, int, int]:
        """Internal: the page, head and token strides of one of the group's buffers."""
        shared = self.page_stride, self.head_stride, self.token_stride
        return self.buffer_strides[buffer] if self.buffer_strides else shared

    @classmethod
    def packed(cls, group: LayerGroup, tokens_per_page: int, base: int) -> PageLayout:
        """Our own layout: a page is one piece, `[layer][buffer][head][token][dim]`."""
        _check_group(group)
        tokens_per_page, base = as_int(tokens_per_page, "tokens_per_page"), as_int(base, "base")
        if tokens_per_page < 1:
            raise ValueError(f"tokens_per_page must be at least 1, not {tokens_per_page}")
        sizes = group.packed_bytes(tokens_per_page) * len(group.layers)
        strides = [
            (
                sum(sizes),
                group.rows_per_page(each, tokens_per_page) * each.row_bytes,
                each.row_bytes,
            )
            for each in group.all_buffers
        ]
        bases = tuple(accumulate(sizes[:-1], initial=base))
        return _layout(strides, group=group, tokens_per_page=tokens_per_page, bases=bases)


class SealedPage(Protocol):
    """The record of a page whose bytes can no longer change. It lasts as long as those bytes."""

    sums: dict[int, bytes] | None
    """The checksums of the page's buffers, kept here by whoever took them first."""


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
        force_setattr(self, "extents", tuple(as_ints(each, "an extent") for each in self.extents))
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

    def tensor(self, layer: int, role: str) -> torch.Tensor:
        """One buffer in our pools, as `[page, head, token, dim]`. It stays valid through resizes.

        In a state group it is `[page, head, row, dim]`. It spans every page that the pool could
        ever have, so index it only with pages you hold.
        """
        import torch

        self.check()
        layout, index = self._find(layer := as_int(layer, "layer"), role)
        group, buffer = layout.group, layout.group.all_buffers[index]
        base = layout.bases[group.layers.index(layer) * group.num_buffers + index]
        pool = find_pool(base)
        if pool is None or layout != PageLayout.packed(group, layout.tokens_per_page, pool.base):
            raise ValueError("this memory was not made from pools: use your own tensors")
        item_bytes, strides = ELEMENT_BYTES[buffer.dtype], layout.strides(index)
        num_rows = group.rows_per_page(buffer, layout.tokens_per_page)
        elements = pool.tensor().view(getattr(torch, buffer.dtype))
        return elements.as_strided(
            (pool.reserved_bytes // strides[0], buffer.num_heads, num_rows, buffer.head_dim),
            (*(stride // item_bytes for stride in strides), 1),
            (base - pool.base) // item_bytes,
        )

    def _find(self, layer: int, role: str) -> tuple[PageLayout, int]:
        """The layout that holds a buffer, and the buffer's place in its group."""
        if not isinstance(role, str):
            raise wrong_type("role", "a name such as 'k'", role)
        found = {
            buffer.role: (layout, index)
            for layout in self.layouts
            if layer in layout.group.layers
            for index, buffer in enumerate(layout.group.all_buffers)
        }
        if role not in found:
            raise ValueError(f"layer {layer} has no buffer {role!r} here, only {list(found)}")
        return found[role]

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
        layers: Layers,
        *,
        first_layer: int = 0,
        first_head: FirstHeads = 0,
        windows: Sequence[int | None] | None = None,
        sink_tokens: int = 0,
        opaque: str | None = None,
        states: Layers | None = None,
    ) -> Self:
        """Describe an engine's own tensors.

        `layers[i]` is `(k, v)`, `(latent,)`, a dict of tensors by role, or None for a layer without
        attention. Each is indexed `[page, head, token, dim]`, with any strides as long as `dim` is
        contiguous: `transpose` a token-major tensor, which copies nothing. `states[i]` is None, or
        a dict of that layer's recurrent state, each `[page, head, row, dim]`.

        `first_head` is the model's number for the first head held here. Where buffers differ in
        their heads, it is a dict with an entry for every role, or a list with a number or such a
        dict for each layer.

        Layers that are alike form one layer group. Groups are numbered in order of their first
        layer, those of `layers` before those of `states`.
        """
        groups = group_tensors(layers, states, first_layer, first_head, windows, sink_tokens)
        layouts = tuple(_layout_of(each, opaque) for each in groups)
        tensors = WatchedTensors(t for each in groups for layer in each.layers for t in layer)
        return cls(Device.parse(tensors[0].device), layouts, tensors.extents(), tensors)


def _check_group(group: object) -> None:
    if not isinstance(group, LayerGroup):
        raise wrong_type("a layer group", "a LayerGroup", group)


def _layout_of(tensors: TensorGroup, opaque: str | None) -> PageLayout:
    first = tensors.layers[0]
    strides = [tuple(step * each.element_size() for step in each.stride()[:3]) for each in first]
    return _layout(
        strides,
        group=tensors.group,
        tokens_per_page=1 if tensors.group.state else first[0].shape[2],
        bases=tuple(tensor.data_ptr() for layer in tensors.layers for tensor in layer),
        opaque=opaque,
        num_pages=first[0].shape[0],
    )


def _layout(strides: list[Any], **fields: Any) -> PageLayout:
    """A layout with these page, head and token strides for each buffer."""
    page, head, token = strides[0]
    others = tuple(strides) if len(set(strides)) > 1 else ()
    return PageLayout(
        page_stride=page, head_stride=head, token_stride=token, buffer_strides=others, **fields
    )
