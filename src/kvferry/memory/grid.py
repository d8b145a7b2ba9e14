"""From layouts, pages and token ranges to the rows that a kernel copies."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.memory import checksum
from kvferry.memory.jit import compiled
from kvferry.memory.layout import PageLayout
from kvferry.memory.pool import find_pool
from kvferry.memory.spans import MAX_ADDRESS, MAX_ROW_BYTES, Ints, Rows

MAX_PLANES = 1 << 20


class NoSuchPageError(KVFerryError):
    """A page number is past the end of its layer group's memory."""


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
        most = MAX_ADDRESS // max(layout.page_stride, 1)
        self.num_pages = most if layout.num_pages is None else min(layout.num_pages, most)

    def with_num_pages(self) -> "Grid":
        """For our own memory: pages end where the pool does, or where the next plane begins."""
        layout, stride = self.layout, max(self.layout.page_stride, 1)
        if layout.num_pages is not None:
            return self
        pool = find_pool(max(layout.bases))
        end = MAX_ADDRESS if pool is None else pool.base + pool.reserved_bytes
        gaps = np.diff(np.sort(self.addresses), append=end)
        room = min(gaps[gaps > stride].tolist(), default=stride)
        return Grid(replace(layout, num_pages=-(-room // stride)))

    def aliases(self, other: "Grid") -> bool:
        """Whether a page number means the same memory in both."""
        is_alike = self.layout.page_stride == other.layout.page_stride
        return is_alike and not set(self.layout.bases).isdisjoint(other.layout.bases)

    def overlaps_itself(self) -> bool:
        """Whether rows share bytes, as when K is V, or V is K from a later page on."""
        layout, size = self.layout, self.layout.tokens_per_page
        pages = np.arange(min(self.num_pages, 2)) * layout.page_stride
        tokens = np.array(list({0, 1 % size, size - 1})) * layout.token_stride
        rows = np.add.outer(self.addresses, np.add.outer(pages, tokens))
        shifts, offsets = np.divmod(self.addresses, max(layout.page_stride, 1))
        order = np.lexsort((shifts, offsets))
        if ((np.diff(offsets[order]) == 0) & (np.diff(shifts[order]) < self.num_pages)).any():
            return True
        return bool((np.diff(np.sort(rows, None)) < layout.group.row_bytes).any())

    def needed(self, total: int, start: int, end: int) -> list[range]:
        """Of tokens `start` to `end` in a prompt of `total`, those that decode attends to."""
        layout = self.layout
        if start >= end:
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
        size = self.layout.tokens_per_page
        return slice(start // size, -(-end // size))

    def pages_of(self, pages: Ints, parts: Sequence[range], first_page: int = 0) -> Ints:
        """The entries of a list for the tokens of `parts`. Raises ValueError if it is too short."""
        size, found = self.layout.tokens_per_page, []
        for part in parts:
            if len(pages) < (end := -(-part.stop // size) - first_page):
                raise ValueError(f"pages are missing for tokens {part.start} to {part.stop}")
            found.append(pages[part.start // size - first_page : end])
        return found[0] if len(found) == 1 else np.concatenate([pages[:0], *found])

    def check_pages(self, pages: Ints, parts: Sequence[range], first_page: int = 0) -> Ints:
        """As `pages_of`, but a negative page is missing too, and one too high NoSuchPageError."""
        least, most = _bounds(used := self.pages_of(pages, parts, first_page))
        if least < 0:
            raise ValueError(f"pages are missing for tokens {parts[0].start} to {parts[-1].stop}")
        if most >= self.num_pages:
            raise NoSuchPageError(
                f"page {most} is outside registered memory: layer "
                f"{self.layout.group.layers[0]} has room for {self.num_pages} pages"
            )
        return used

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
    def of(cls, parts: Sequence[range], ours: Grid, theirs: Grid | None = None) -> "Runs":
        sizes = ours.layout.tokens_per_page, (theirs or ours).layout.tokens_per_page
        found = [_runs(part.start, part.stop, *sizes) for part in parts or [range(0)]]
        return cls(*found[0]) if len(found) == 1 else cls(*np.concatenate(found, axis=1))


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
    _bounds(page)  # compiles the loops before a hand-off waits for them
    grids[0].rows(slice(None), Runs.of([range(1)], grids[0]), page)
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
