"""What KV is (layer groups, in the model's own coordinates) and where its pages lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, Self

from msgspec import Struct

from kvferry.memory.device import Device
from kvferry.memory.pool import Pool
from kvferry.memory.tensors import WatchedTensors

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
        if self.dtype not in _ELEMENT_BYTES:
            raise ValueError(f"unknown dtype {self.dtype!r}: use one of {list(_ELEMENT_BYTES)}")
        if not self.layers or min(self.layers) < 0 or len(set(self.layers)) < len(self.layers):
            raise ValueError(f"layers must be distinct layer numbers, not {self.layers}")
        least = {"num_heads": 1, "head_dim": 1, "window": 1, "sink_tokens": 0, "first_head": 0}
        for field, minimum in least.items():
            value = getattr(self, field)
            if value is not None and value < minimum:
                raise ValueError(f"{field} must be at least {minimum}, not {value}")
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
        num_bases = len(self.group.layers) * self.group.num_buffers
        if len(self.bases) != num_bases:
            raise ValueError(f"expected {num_bases} base addresses, not {len(self.bases)}")
        if self.tokens_per_page < 1:
            raise ValueError(f"tokens_per_page must be at least 1, not {self.tokens_per_page}")
        if min(self.page_stride, self.head_stride, self.token_stride, *self.bases) < 0:
            raise ValueError("addresses and strides cannot be negative")

    @classmethod
    def packed(cls, group: LayerGroup, tokens_per_page: int, base: int) -> Self:
        """Our own layout: a page is one piece, `[layer][buffer][head][token][dim]`."""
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

    Pages are then named by number, in one list per layer group.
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
        if not layers:
            raise ValueError("there must be at least one layer of tensors")
        device = layers[0][0].device
        alike: dict[object, list[int]] = {}
        for index, buffers in enumerate(layers):
            _check_layer(first_layer + index, buffers, device)
            first = buffers[0]
            window = windows[index] if windows else None
            key = (len(buffers), first.shape, first.stride(), first.dtype, window)
            alike.setdefault(key, []).append(index)

        layouts = []
        for indices in alike.values():
            first = layers[indices[0]][0]
            window = windows[indices[0]] if windows else None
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
        return cls(Device.parse(device), tuple(layouts), _extents(tensors), tensors)


def _check_layer(layer: int, buffers: Sequence[torch.Tensor], device: torch.device) -> None:
    for tensor in buffers:
        if tensor.dim() != 4 or tensor.stride(3) != 1 or tensor.numel() == 0:
            raise ValueError(
                f"layer {layer}: expected [page, head, token, dim] with dim contiguous, "
                f"not shape {tuple(tensor.shape)} with strides {tensor.stride()}"
            )
        if tensor.device != device:
            raise ValueError(f"layer {layer} is on {tensor.device}, the first layer on {device}")
    if len({(tensor.shape, tensor.stride(), tensor.dtype) for tensor in buffers}) != 1:
        raise ValueError(f"layer {layer}: K and V must have one shape, strides and dtype")


def _extents(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, int], ...]:
    """For each allocation, the span that the tensors cover in it."""
    spans: dict[int, tuple[int, int]] = {}
    for tensor in tensors:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        allocation = tensor.untyped_storage().data_ptr()
        known_start, known_end = spans.get(allocation, (start, end))
        spans[allocation] = (min(start, known_start), max(end, known_end))
    return tuple((start, end - start) for start, end in sorted(spans.values()))
