"""Describes where the pages of each layer group are in memory: `PageLayout` and `KVMemory`."""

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
"""The entry in a list of pages for tokens that have no page, because the window has passed them."""


class PageLayout(Struct, frozen=True, kw_only=True):
    """The addresses and strides of one layer group's pages in this process.

    A row is one head's `head_dim` values for one token. Its address in bytes is:

        bases[layer * num_buffers + buffer] + page * page_stride
            + head * head_stride + token * token_stride

    Layers and heads are counted from 0 within the group, and tokens within the page. In a state
    group, `token` counts the rows of a head's matrix.

    `KVMemory.from_tensors` and `KVMemory.from_pools` make layouts for you. Nothing checks that the
    addresses in a layout of your own are right.
    """

    group: LayerGroup
    """The layers and buffers that these pages store."""
    tokens_per_page: int
    """The number of tokens in a page. It does not affect a state group's addresses."""
    bases: tuple[int, ...]
    """The address in page 0 of each buffer of each layer, ordered by layer and then by buffer."""
    page_stride: int
    """The distance in bytes from one page to the next."""
    head_stride: int
    """The distance in bytes from one head to the next within a page."""
    token_stride: int
    """The distance in bytes from one token to the next within a head."""
    opaque: str | None = None
    """A name for the arrangement inside a page, if the strides do not describe it. Such pages are
    copied whole, and only to a layout with the same name and shape."""
    num_pages: int | None = None
    """The number of pages, if it is fixed. None for a pool, which grows and shrinks."""
    buffer_strides: tuple[tuple[int, int, int], ...] = ()
    """The page, head and token strides of each buffer, if the buffers differ in them. When given,
    these replace the three strides above."""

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
        """The layout that kvferry's pools use, with page 0 at the address `base`.

        Each page is contiguous, and is ordered `[layer][buffer][head][token][dim]`.
        """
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
    """The cache's record of a full page whose contents can no longer change.

    The cache discards the record with those contents, so checksums saved on it are never stale.
    """

    sums: dict[int, bytes] | None
    """The page's saved checksums, one for each plane, keyed by the grid's first buffer. They are
    None until `PageSums.keep` saves some."""


class KVMemory(Struct, frozen=True):
    """Describes all the KV memory of one rank, for a `Transceiver` or a store.

    Once they have this description, calls name KV by page number, with one list of pages for each
    layer group. Use a cache manager's `memory`, or build one with `from_tensors` or `from_pools`.
    The constructor itself cannot check that the addresses it is given are right.
    """

    device: Device
    """The device that all the pages are on."""
    layouts: tuple[PageLayout, ...]
    """One layout for each layer group. Lists of pages are given in this order."""
    extents: tuple[tuple[int, int], ...]
    """The `(address, length)` of each range of memory that contains pages. A transceiver lets its
    peers read these ranges."""
    owners: tuple[object, ...] = ()
    """The tensors or pools behind the extents. Referring to them here keeps them allocated."""
    sealed_pages: Callable[[int, int, list[int]], list[SealedPage | None]] | None = None
    """An optional lookup that lets a page be checksummed once, however often it is sent.

    A cache manager supplies it. `sealed_pages(group, first_index, page_numbers)` asks about
    consecutive pages of a sequence, where `page_numbers[i]` is its page `first_index + i`. It
    returns a record for each page that is full, committed, and on the device with that number and
    that index, and None for any other page. It may be called from any thread.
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
        """Return this object, because copied owners would not be at the layouts' addresses."""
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
        """A view of one buffer in kvferry's pools, indexed `[page, head, token, dim]`.

        `layer` is an index in the whole model, and `role` is a buffer's name, such as `"k"`. In a
        state group the view is indexed `[page, head, row, dim]`.

        The view stays valid when the pool is resized. It spans every page that the pool could ever
        have, so index it only with pages that a sequence holds.

        Raises `ValueError` if there is no such buffer or the memory was not made from pools, and
        `KVFerryError` if a pool is closed.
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
        """The layout that contains a buffer, and the buffer's index in its group."""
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
        """Describe pools that store pages in the layout of `PageLayout.packed`.

        `pools[i]` stores the pages of `groups[i]`, with page 0 at the pool's base. Raises
        `ValueError` unless there is one pool for each group and all are on one device.
        """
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
        """Describe an engine's own KV tensors, without copying them.

        - `layers` has an entry for each layer: `(k, v)`, `(latent,)`, a dict of tensors by role, or
          None for a layer without attention. Each tensor is indexed `[page, head, token, dim]`. Any
          strides will do if `dim` is contiguous, so transpose a token-major tensor.
        - `first_layer` is the index in the whole model of `layers[0]`, for pipeline parallelism.
        - `first_head` is the index in the whole model of this rank's first head, for tensor
          parallelism. If it differs between buffers, give a dict with an entry for every role, or a
          list with a number or such a dict for each layer.
        - `windows` has each layer's sliding window in tokens, or None for full attention.
        - `sink_tokens` is the number of first tokens that the windowed layers always attend to.
        - `opaque` names an arrangement inside pages that strides cannot describe. See
          `PageLayout.opaque`.
        - `states` has an entry for each layer: a dict of its recurrent state by role, or None. Each
          tensor is indexed `[page, head, row, dim]`.

        Layers with the same buffers, shapes, strides and window form one layer group. Groups are
        numbered in the order of their first layer, and state groups come last.

        The result keeps the tensors alive. They must not be moved or resized while it is in use.
        Raises `ValueError` or `TypeError` if a tensor cannot store pages or the arguments disagree.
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
    """Make a layout from the page, head and token strides of each buffer."""
    page, head, token = strides[0]
    others = tuple(strides) if len(set(strides)) > 1 else ()
    return PageLayout(
        page_stride=page, head_stride=head, token_stride=token, buffer_strides=others, **fields
    )
