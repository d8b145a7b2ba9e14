"""From layouts, pages and token ranges to the rows that a kernel copies."""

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
    """The planes of those buffers of a layout that one kernel can copy, as they have one shape.

    Planes are in the order [layer][buffer][head]. In a state group there is one page, and the rows
    of a head's matrix take the place of its tokens.
    """

    def __init__(self, layout: PageLayout, group: int, buffers: list[int]) -> None:
        """`group` is the layout's place in its memory, and `buffers` their places in a layer."""
        self.layout, self.group, self.first_buffer = layout, group, buffers[0]
        layers, described = layout.group.layers, layout.group.all_buffers
        first, self._roles = described[buffers[0]], [described[each].role for each in buffers]
        self.is_state, self.row_bytes, self._heads = (
            layout.group.state,
            first.row_bytes,
            first.heads,
        )
        self.rows_per_page = layout.group.rows_per_page(first, layout.tokens_per_page)
        self.page_stride, head_stride, self.token_stride = layout.strides(buffers[0])
        self._bases = np.reshape(layout.bases, (len(layers), -1))[:, buffers].ravel()
        self.addresses: Ints = np.add.outer(self._bases, np.arange(first.num_heads) * head_stride)
        self.addresses = self.addresses.ravel()
        axes = layers, list(map(checksum.role_number, self._roles)), first.heads
        layer, role, head = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
        self.keys = checksum.plane_keys(layer, role, head)
        self.ids: Ints = role << 31 | layer << 15 | head
        """The same for a plane on every rank and in every layout, and different for any other."""
        most = MAX_ADDRESS // max(self.page_stride, 1)
        self.num_pages = most if layout.num_pages is None else min(layout.num_pages, most)

    def name(self, plane: int) -> str:
        layers = self.layout.group.layers
        shape = len(layers), len(self._roles), len(self._heads)
        layer, buffer, head = np.unravel_index(plane, shape)
        return f"head {self._heads[head]} of layer {layers[layer]}, for {self._roles[buffer]}"

    def aliases(self, other: "Grid") -> bool:
        """Whether a page number means the same memory in both."""
        is_alike = self.page_stride == other.page_stride
        return is_alike and bool(np.isin(self._bases, other._bases).any())

    def overlaps_itself(self) -> bool:
        """Whether rows share bytes, as when K is V, or V is K from a later page on."""
        size = self.rows_per_page
        pages = np.arange(min(self.num_pages, 2)) * self.page_stride
        tokens = np.array(list({0, 1 % size, size - 1})) * self.token_stride
        rows = np.add.outer(self.addresses, np.add.outer(pages, tokens))
        shifts, offsets = np.divmod(self.addresses, max(self.page_stride, 1))
        order = np.lexsort((shifts, offsets))
        if ((np.diff(offsets[order]) == 0) & (np.diff(shifts[order]) < self.num_pages)).any():
            return True
        return bool((np.diff(np.sort(rows, None)) < self.row_bytes).any())

    def needed(self, total: int, start: int, end: int, held: int = 0) -> list[range]:
        """The rows that decode needs of tokens `start` to `end`, in a prompt of `total`.

        It has the first `held` tokens already. State travels with the last token, whatever it has.
        """
        layout = self.layout
        if self.is_state:
            return [range(self.rows_per_page)] if start < end == total else []
        if (start := max(start, held)) >= end:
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
        """The entries of a page list that hold tokens `start` to `end`."""
        size = self.rows_per_page
        return slice(0, 1) if self.is_state else slice(start // size, -(-end // size))

    def pages_of(self, pages: Ints, parts: Sequence[range], first_page: int = 0) -> Ints:
        """The entries of a list for the tokens of `parts`. Raises ValueError if it is too short."""
        size, found = self.rows_per_page, []
        for part in parts:
            if len(pages) < (end := -(-part.stop // size) - first_page):
                raise self._missing(part.start, part.stop)
            found.append(pages[part.start // size - first_page : end])
        return found[0] if len(found) == 1 else np.concatenate([pages[:0], *found])

    def check_pages(self, pages: Ints, parts: Sequence[range], first_page: int = 0) -> Ints:
        """As `pages_of`, but a negative page is missing too, and one too high NoSuchPageError."""
        least, most = _bounds(used := self.pages_of(pages, parts, first_page))
        if least < 0:
            raise self._missing(parts[0].start, parts[-1].stop)
        if most >= self.num_pages:
            raise NoSuchPageError(
                f"page {most} is outside registered memory: layer "
                f"{self.layout.group.layers[0]} has room for {self.num_pages} pages"
            )
        return used

    def rows(self, planes: Ints | slice, runs: "Runs", pages: Ints, first_page: int = 0) -> Rows:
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


class Runs(Struct, frozen=True, eq=False):
    """Stretches of tokens that each lie within one page, in both layouts."""

    first_tokens: Ints
    num_tokens: Ints

    @classmethod
    def of(cls, parts: Sequence[range], ours: Grid, theirs: Grid | None = None) -> "Runs":
        sizes = ours.rows_per_page, (theirs or ours).rows_per_page
        found = [_runs(part.start, part.stop, *sizes) for part in parts or [range(0)]]
        return cls(*found[0]) if len(found) == 1 else cls(*np.concatenate(found, axis=1))


def whole_pages(grids: Sequence[Grid]) -> int:
    """The number of tokens that every cut must be a multiple of, for the sake of opaque pages."""
    opaque = (grid for grid in grids if grid.layout.opaque is not None and not grid.is_state)
    return math.lcm(*(grid.rows_per_page for grid in opaque))


def make_grids(layouts: Sequence[PageLayout]) -> list[Grid]:
    """One grid for each layout, or several where its buffers differ in shape."""
    buffers = [(layout.group.layers, b) for layout in layouts for b in layout.group.all_buffers]
    if sum(len(layers) * buffer.num_heads for layers, buffer in buffers) > MAX_PLANES:
        raise ValueError(f"a rank can hand off at most {MAX_PLANES} planes")
    names = [(n, checksum.role_number(buffer.role)) for layers, buffer in buffers for n in layers]
    if not names or len(set(names)) < len(names):
        raise ValueError("each buffer of a layer must be in exactly one layer group")
    grids, page = [], np.zeros(1, np.int64)
    for group, layout in enumerate(layouts):
        alike: dict[object, list[int]] = {}
        for index, buffer in enumerate(layout.group.all_buffers):
            _check_limits(layout, buffer, layout.strides(index))
            shape = buffer.heads, buffer.num_rows, buffer.row_bytes, layout.strides(index)
            alike.setdefault(shape, []).append(index)
        grids += [Grid(layout, group, indices) for indices in alike.values()]
    _bounds(page)  # compiles the loops before a hand-off waits for them
    grids[0].rows(slice(None), Runs.of([range(1)], grids[0]), page)
    return grids


def with_num_pages(layout: PageLayout) -> PageLayout:
    """For our own memory: pages end where the pool does, or where the next plane begins."""
    if layout.num_pages is not None:
        return layout
    grids, pool = make_grids([layout]), find_pool(max(layout.bases))
    end = MAX_ADDRESS if pool is None else pool.base + pool.reserved_bytes
    gaps = np.diff(np.sort(np.concatenate([grid.addresses for grid in grids])), append=end)
    stride = max(1, *(grid.page_stride for grid in grids))
    room = min(gaps[gaps > stride].tolist(), default=stride)
    return replace(layout, num_pages=-(-room // stride))


def _check_limits(layout: PageLayout, buffer: Buffer, strides: tuple[int, int, int]) -> None:
    group, word = layout.group, checksum.WORD_BYTES
    if any(number % word for number in (buffer.row_bytes, *strides, *layout.bases)):
        raise ValueError(f"a head's bytes, addresses and strides must be multiples of {word}")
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
            raise ValueError(f"{name} can be at most {limit}, not {value}")


# These lie between a claim and its copy. On a core that has just woken, each of the dozen NumPy
# calls that they replace costs as much as all three.


@compiled
def _bounds(pages: Ints) -> tuple[int, int]:
    return (pages.min(), pages.max()) if len(pages) else (0, -1)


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
