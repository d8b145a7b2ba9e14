"""From layouts, pages and token ranges to the rows that a kernel copies."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from kvferry.memory import PageLayout, checksum
from kvferry.memory.jit import compiled
from kvferry.memory.spans import Ints, Rows
from kvferry.transport.geometry import MAX_ADDRESS
from kvferry.transport.messages import MAX_ROW_BYTES

Pages: TypeAlias = Sequence[ArrayLike]
"""For each layer group, the page of tokens 0 to `tokens_per_page`, then the next, and so on."""

MAX_PLANES = 1 << 20


class Grid:
    """A layout's planes, in the order [layer][buffer][head], with their places in the model."""

    def __init__(self, layout: PageLayout) -> None:
        _check_limits(layout)
        self.layout = layout
        group = layout.group
        axes = group.layers, range(group.num_buffers), group.heads
        layers, buffers, heads = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
        offsets = np.arange(group.num_heads) * layout.head_stride
        self.addresses: Ints = np.add.outer(np.array(layout.bases), offsets).ravel()
        self.keys = checksum.plane_keys(layers, buffers, heads)
        """The same for a plane on every rank and in every layout, and different for any other."""

    def needed(self, total: int, start: int, end: int) -> list[range]:
        """Of tokens `start` to `end` in a prompt of `total`, those that decode attends to."""
        visible = self.layout.group.visible(total)
        if self.layout.opaque is not None and start < end:
            size = self.layout.tokens_per_page
            end += -end % size
            visible = [range(part.start - part.start % size, end) for part in visible]
        clipped = (range(max(part.start, start), min(part.stop, end)) for part in visible)
        return [part for part in clipped if part]

    def page_span(self, start: int, end: int) -> slice:
        """The entries of a page list that hold tokens `start` to `end`."""
        size = self.layout.tokens_per_page
        return slice(start // size, -(-end // size))

    def check_pages(self, pages: Ints, parts: Sequence[range], first_page: int = 0) -> None:
        """Raise ValueError unless there is a page for every token of `parts`."""
        most = MAX_ADDRESS // max(self.layout.page_stride, 1)
        for part in parts:
            span = self.page_span(part.start, part.stop)
            used = pages[span.start - first_page : span.stop - first_page]
            if len(used) < span.stop - span.start or not _are_within(used, most):
                raise ValueError(f"pages are missing for tokens {part.start} to {part.stop}")

    def rows(self, planes: Ints | slice, runs: "Runs", pages: Ints, first_page: int = 0) -> Rows:
        layout = self.layout
        strides = layout.tokens_per_page, layout.page_stride, layout.token_stride
        return Rows(
            planes=self.addresses[planes],
            runs=_offsets(runs.first_tokens, pages, first_page, *strides),
            token_stride=layout.token_stride,
            row_bytes=layout.group.row_bytes,
            num_tokens=runs.num_tokens,
            first_tokens=runs.first_tokens,
            plane_keys=self.keys[planes],
        )


class Runs(Struct, frozen=True, eq=False):
    """Stretches of tokens that each lie within one page, in both layouts."""

    first_tokens: Ints
    num_tokens: Ints

    @classmethod
    def of(cls, part: range, ours: Grid, theirs: Grid | None = None) -> "Runs":
        sizes = ours.layout.tokens_per_page, (theirs or ours).layout.tokens_per_page
        return cls(*_runs(part.start, part.stop, *sizes))


def read_pages(pages: Pages, grids: Sequence[Grid]) -> list[Ints]:
    """Our own copy of a caller's page lists."""
    arrays = [np.array(group_pages, np.int64) for group_pages in pages]
    if len(arrays) != len(grids) or any(array.ndim != 1 for array in arrays):
        raise ValueError(f"expected {len(grids)} list(s) of pages, one for each layer group")
    return arrays


def whole_pages(grids: Sequence[Grid]) -> int:
    """The number of tokens that every cut must be a multiple of, for the sake of opaque pages."""
    return math.lcm(*(g.layout.tokens_per_page for g in grids if g.layout.opaque is not None))


def make_grids(layouts: Sequence[PageLayout]) -> list[Grid]:
    layers = list(itertools.chain.from_iterable(layout.group.layers for layout in layouts))
    if not layers or len(set(layers)) < len(layers):
        raise ValueError("each layer must be in exactly one layer group")
    if sum(len(layout.bases) * layout.group.num_heads for layout in layouts) > MAX_PLANES:
        raise ValueError(f"a rank can hand off at most {MAX_PLANES} planes")
    grids, page = [Grid(layout) for layout in layouts], np.zeros(1, np.int64)
    grids[0].check_pages(page, [range(1)])  # compiles the loops before a hand-off waits for them
    grids[0].rows(slice(None), Runs.of(range(1), grids[0]), page)
    return grids


def _check_limits(layout: PageLayout) -> None:
    group, word = layout.group, checksum.WORD_BYTES
    strides = layout.page_stride, layout.head_stride, layout.token_stride
    if any(number % word for number in (group.row_bytes, *strides, *layout.bases)):
        raise ValueError(f"a head's bytes, addresses and strides must be multiples of {word}")
    if layout.opaque is not None and group.sink_tokens:
        raise ValueError("opaque pages cannot have sink tokens")
    limits = {
        "a layer number": (max(group.layers), 1 << 15),
        "a head number": (group.heads.stop, 1 << 15),
        "a head's bytes": (group.row_bytes, MAX_ROW_BYTES),
        "tokens_per_page": (layout.tokens_per_page, 1 << 20),
        "token_stride": (layout.token_stride, 1 << 30),
        "a stride": (max(strides), 1 << 44),
        "an address": (max(layout.bases), MAX_ADDRESS // 2),
    }
    for name, (value, limit) in limits.items():
        if value > limit:
            raise ValueError(f"{name} can be at most {limit}, not {value}")


# These lie between a claim and its copy. On a core that has just woken, each of the dozen NumPy
# calls that they replace costs as much as all three.


@compiled
def _are_within(pages: Ints, most: int) -> bool:
    return bool(pages.min() >= 0 and pages.max() <= most)


@compiled
def _runs(start: int, end: int, size: int, other_size: int) -> tuple[Ints, Ints]:
    most_edges = end // size - start // size + end // other_size - start // other_size
    first_tokens = np.empty(most_edges + 2, np.int64)  # with the start and the end
    count = 0
    while start < end:
        first_tokens[count] = start
        start = min(start + size - start % size, start + other_size - start % other_size, end)
        count += 1
    first_tokens[count] = end
    return first_tokens[:count], first_tokens[1 : count + 1] - first_tokens[:count]


@compiled
def _offsets(
    tokens: Ints, pages: Ints, first_page: int, size: int, page_stride: int, token_stride: int
) -> Ints:
    return pages[tokens // size - first_page] * page_stride + tokens % size * token_stride
