"""Turns a layout, page numbers and a range of tokens into the rows that a kernel copies."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.memory import checksum
from kvferry.memory.groups import Buffer
from kvferry.memory.jit import compiled
from kvferry.memory.layout import PageLayout
from kvferry.memory.pool import find_pool
from kvferry.memory.spans import MAX_ADDRESS, MAX_ROW_BYTES, Ints, Rows

MAX_PLANES = 1 << 20


class NoSuchPageError(KVFerryError):
    """A page number is past the end of its layer group's memory."""


class Grid:
    """The planes of one layer group that a single kernel launch can copy.

    A launch needs one row size and one set of strides, so a layer group whose buffers differ in
    those has several grids. Planes are ordered by layer, then buffer, then head.

    A state group has a single page, and the rows of each head's matrix are treated as its tokens.
    """

    def __init__(self, layout: PageLayout, group: int, buffers: list[int]) -> None:
        """`group` is an index in `KVMemory.layouts`, and `buffers` are indices in `all_buffers`."""
        self.layout, self.group, self.first_buffer = layout, group, buffers[0]
        layers, described = layout.group.layers, layout.group.all_buffers
        first = described[buffers[0]]
        self.is_state = layout.group.state
        self.row_bytes = first.row_bytes
        self.rows_per_page = layout.group.rows_per_page(first, layout.tokens_per_page)
        self.page_stride, head_stride, self.token_stride = layout.strides(buffers[0])
        self._heads = [(index, head) for index in buffers for head in described[index].heads]
        indices, heads = np.transpose(self._heads)
        offsets = (heads - [described[index].first_head for index in indices]) * head_stride
        bases = np.reshape(layout.bases, (len(layers), -1))[:, indices]
        self.addresses: Ints = (bases + offsets).ravel()
        """The address of each plane's first row in page 0."""
        roles = np.array([checksum.role_number(each.role) for each in described])[indices]
        layer, role, head = map(np.ravel, np.broadcast_arrays(np.c_[list(layers)], roles, heads))
        self.keys = checksum.plane_keys(layer, role, head)
        self.ids: Ints = role << 31 | layer << 15 | head
        """Identifies each plane in the whole model. The id is the same on every rank and in every
        layout."""
        most = MAX_ADDRESS // max(self.page_stride, 1)
        self.num_pages = most if layout.num_pages is None else min(layout.num_pages, most)

    def end_of(self, page: int) -> int:
        """The address just past the last byte that any plane has in this page."""
        last_row = page * self.page_stride + (self.rows_per_page - 1) * self.token_stride
        return int(self.addresses.max()) + last_row + self.row_bytes

    def name(self, plane: int) -> str:
        """Describe a plane for an error message."""
        group, (layer, place) = self.layout.group, divmod(plane, len(self._heads))
        index, head = self._heads[place]
        return f"head {head} of layer {group.layers[layer]}, for {group.all_buffers[index].role}"

    def needed(self, total: int, start: int, end: int, num_cached: int = 0) -> list[range]:
        """Of tokens `start` to `end` in a prompt of `total`, the ranges that the receiver needs.

        The receiver already has the first `num_cached` tokens, and does not need those behind a
        sliding window. Opaque layouts round the ranges out to whole pages. State is needed only
        with the prompt's last token, and regardless of `num_cached`.
        """
        layout = self.layout
        if self.is_state:
            return [range(self.rows_per_page)] if start < end == total else []
        if (start := max(start, num_cached)) >= end:
            return []
        if layout.opaque is None and layout.group.window is None:
            return [range(start, end)]
        visible = layout.group.visible(total)
        if layout.opaque is not None:
            end += -end % layout.tokens_per_page
            visible = [range(p.start - p.start % layout.tokens_per_page, end) for p in visible]
        clipped = (range(max(part.start, start), min(part.stop, end)) for part in visible)
        return [part for part in clipped if part]

    def page_span(self, start: int, end: int) -> slice:
        """The slice of a sequence's page list that covers tokens `start` to `end`."""
        size = self.rows_per_page
        return slice(0, 1) if self.is_state else slice(start // size, -(-end // size))

    def pages_of(self, pages: Ints, parts: Sequence[range], first_page: int = 0) -> Ints:
        """The page numbers for the token ranges in `parts`.

        `pages[0]` is page `first_page` of the sequence. Raises ValueError if the list is too short.
        """
        size, found = self.rows_per_page, []
        for part in parts:
            if len(pages) < (end := -(-part.stop // size) - first_page):
                raise self._missing(part.start, part.stop)
            found.append(pages[part.start // size - first_page : end])
        return found[0] if len(found) == 1 else np.concatenate([pages[:0], *found])

    def check_pages(self, pages: Ints, parts: Sequence[range], first_page: int = 0) -> Ints:
        """Like `pages_of`, but also check the page numbers.

        Raises ValueError for a negative page number, and NoSuchPageError for one that is too high.
        """
        least, most = _bounds(used := self.pages_of(pages, parts, first_page))
        if least < 0:
            raise self._missing(parts[0].start, parts[-1].stop)
        if most >= self.num_pages:
            raise NoSuchPageError(
                f"page {most} is outside registered memory: layer "
                f"{self.layout.group.layers[0]} has room for {self.num_pages} pages"
            )
        return used

    def rows(
        self, planes: Ints | slice, runs: "TokenRuns", pages: Ints, first_page: int = 0
    ) -> Rows:
        """The addresses of some token runs in the selected planes, given a sequence's page list."""
        strides = self.rows_per_page, self.page_stride, self.token_stride
        return Rows(
            planes=self.addresses[planes],
            runs=_offsets(runs.first_tokens, pages, first_page, *strides),
            token_stride=self.token_stride,
            row_bytes=self.row_bytes,
            num_tokens=runs.num_tokens,
            first_tokens=runs.first_tokens,
            plane_keys=self.keys[planes],
        )

    def _missing(self, start: int, end: int) -> ValueError:
        if self.is_state:
            return ValueError(f"the page is missing for the state of layer group {self.group}")
        return ValueError(f"pages are missing for tokens {start} to {end}")


class TokenRuns(Struct, frozen=True, eq=False):
    """Token runs: ranges of consecutive tokens, none of which crosses a page boundary."""

    first_tokens: Ints
    num_tokens: Ints

    @classmethod
    def of(cls, parts: Sequence[range], ours: Grid, theirs: Grid | None = None) -> "TokenRuns":
        """Cut token ranges at the page boundaries of one grid, or of both sides of a copy."""
        sizes = ours.rows_per_page, (theirs or ours).rows_per_page
        found = [_runs(part.start, part.stop, *sizes) for part in parts or [range(0)]]
        return cls(*found[0]) if len(found) == 1 else cls(*np.concatenate(found, axis=1))


def whole_pages(grids: Sequence[Grid]) -> int:
    """The number of tokens that a copy's boundaries must be a multiple of.

    Opaque pages can only move whole. If no layout is opaque, the answer is 1.
    """
    opaque = (grid for grid in grids if grid.layout.opaque is not None and not grid.is_state)
    return math.lcm(*(grid.rows_per_page for grid in opaque))


def make_grids(layouts: Sequence[PageLayout]) -> list[Grid]:
    """Make one grid for each layout, or several where its buffers differ in shape.

    Raises ValueError if a layout is beyond the limits of the copy kernels.
    """
    buffers = [(layout.group.layers, b) for layout in layouts for b in layout.group.all_buffers]
    if sum(len(layers) * buffer.num_heads for layers, buffer in buffers) > MAX_PLANES:
        raise ValueError(f"a rank can hand off at most {MAX_PLANES} planes")
    _check_roles(buffers)
    grids, page = [], np.zeros(1, np.int64)
    for group, layout in enumerate(layouts):
        alike: dict[object, list[int]] = {}
        for index, buffer in enumerate(layout.group.all_buffers):
            _check_limits(layout, buffer, index)
            shape = buffer.num_rows, buffer.row_bytes, layout.strides(index)
            alike.setdefault(shape, []).append(index)
        grids += [Grid(layout, group, indices) for indices in alike.values()]
    # Call the compiled loops once now, so that the first hand-off does not wait for the compiler.
    _bounds(page)
    grids[0].rows(slice(None), TokenRuns.of([range(1)], grids[0]), page)
    return grids


def with_num_pages(layout: PageLayout) -> PageLayout:
    """Fill in a missing `num_pages`, for a layout of this process's own memory.

    A plane's pages end where the next plane begins, or else where the pool ends.
    """
    if layout.num_pages is not None:
        return layout
    grids, pool = make_grids([layout]), find_pool(max(layout.bases))
    end = MAX_ADDRESS if pool is None else pool.base + pool.reserved_bytes
    addresses = np.concatenate([grid.addresses for grid in grids])
    strides = np.concatenate([np.full(len(g.addresses), max(g.page_stride, 1)) for g in grids])
    order = np.argsort(addresses)
    counts = -(-np.diff(addresses[order], append=end) // strides[order])
    return replace(layout, num_pages=min(counts[counts > 1].tolist(), default=1))


def _check_roles(buffers: list[tuple[tuple[int, ...], Buffer]]) -> None:
    """Check that a layer and a role number identify one buffer, because plane ids rely on that."""
    if not buffers:
        raise ValueError("there must be at least one layer group")
    roles: dict[int, str] = {}
    seen: set[tuple[int, str]] = set()
    for layers, buffer in buffers:
        role = buffer.role
        if (other := roles.setdefault(checksum.role_number(role), role)) != role:
            raise ValueError(f"the roles {other} and {role} have the same hash: rename one")
        for layer in layers:
            if (layer, role) in seen:
                raise ValueError(f"layer {layer}'s {role} must be in exactly one layer group")
            seen.add((layer, role))


def _check_limits(layout: PageLayout, buffer: Buffer, index: int) -> None:
    group, strides, word = layout.group, layout.strides(index), checksum.WORD_BYTES
    where = f"layer {group.layers[0]}'s {buffer.role}"
    bases = layout.bases[index :: group.num_buffers]
    if any(number % word for number in (buffer.row_bytes, *strides, *bases)):
        raise ValueError(
            f"a head's bytes, addresses and strides must be multiples of {word}, but {where} has "
            f"rows of {buffer.row_bytes} bytes and strides of {strides}, from {bases[0]:#x}: "
            "pad the rows, or describe several as one"
        )
    if layout.opaque is not None and group.sink_tokens:
        raise ValueError("opaque pages cannot have sink tokens")
    limits = {
        "a layer number": (max(group.layers), 1 << 15),
        "a head number": (buffer.heads.stop, 1 << 15),
        "a head's bytes": (buffer.row_bytes, MAX_ROW_BYTES),
        "tokens_per_page": (layout.tokens_per_page, 1 << 20),
        "num_rows": (buffer.num_rows, 1 << 20),
        "token_stride": (strides[2], 1 << 30),
        "a stride": (max(strides), 1 << 44),
        "an address": (max(layout.bases), MAX_ADDRESS // 2),
    }
    for name, (value, limit) in limits.items():
        if value > limit:
            raise ValueError(f"{name} can be at most {limit}, not {value} as in {where}")


# These three loops are on a hand-off's critical path, between the claim and the copy. They replace
# a dozen NumPy calls, each of which costs as much as all three on a core that has just woken.


@compiled
def _bounds(pages: Ints) -> tuple[int, int]:
    return (pages.min(), pages.max()) if len(pages) else (0, -1)


@compiled
def _runs(start: int, end: int, size: int, other_size: int) -> tuple[Ints, Ints]:
    """Cut tokens at the multiples of two page sizes. Returns the first tokens and the lengths."""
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
