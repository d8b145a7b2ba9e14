"""The fast path of a hand-off on CUDA: a copy with everything but its pages prepared in advance.

A hand-off begins on a core that has just woken, where each Python call costs about 10 us, while the
copy itself may take only 20 us. So a launch here is one compiled loop and three driver calls.
"""

import bisect
from collections.abc import Sequence
from typing import cast

import numpy as np

from kvferry.memory import cuda, triton_kernels
from kvferry.memory.address_table import AddressTable
from kvferry.memory.cuda_kernels import row_constants
from kvferry.memory.cuda_queue import Queue
from kvferry.memory.grid import Grid, TokenRuns
from kvferry.memory.jit import compiled
from kvferry.memory.route import Route, Stretch
from kvferry.memory.spans import Ints, Rows

_MAX_RUNS = 1 << 14
_MAX_PAGES = 1 << 40
_ENDED = 1 << 32
"""The initial value of the 64-bit result. The kernel adds the checksum to its low half, so the
result is never zero, and the host can tell when it has arrived."""
_QUERIES_PER_CHECK = 64


class RouteCopier:
    """Copies along one route, one copy at a time.

    Call `add` for each stretch, then `launch`, and then `query` until it returns True.
    """

    def __init__(
        self, queue: Queue, route: Route, our_table: AddressTable | None, their_table: AddressTable
    ) -> None:
        """The tables list the memory that our kernels can access on each side.

        If `our_table` is None, the peer's rows are only read to compute their checksum.
        """
        ours, theirs = route.ours, route.theirs
        src, num_theirs = _locate_planes(route.theirs, route.their_planes, their_table)
        dst, num_ours = src, 0
        if our_table is not None:
            dst, num_ours = _locate_planes(route.ours, route.our_planes, our_table)
        self._shapes = np.array(
            [
                (ours.rows_per_page, ours.page_stride, ours.token_stride, num_ours),
                (theirs.rows_per_page, theirs.page_stride, theirs.token_stride, num_theirs),
            ]
        )
        self._header_size = 1 + 3 * len(src)
        self.num_runs = self._num_queries = 0
        strides = ours.token_stride, theirs.token_stride
        bits = np.bitwise_or.reduce([*dst, *src, *strides, ours.page_stride, theirs.page_stride])
        constants = row_constants(ours.row_bytes, bits, our_table is not None, False)
        self._blocks_per_run = -(-len(src) // constants["PLANES"])
        with queue.context:
            self._table = table = queue.make_table(self._header_size + 4 * _MAX_RUNS)
            planes = np.concatenate([[_ENDED], dst, src, route.ours.keys[route.our_planes]])
            table.numbers[: self._header_size] = planes
            self._runs = table.numbers[self._header_size :][: 4 * _MAX_RUNS]
            self._result = queue.pinned_bytes(8)
            arguments = table.address, table.address, len(src), *strides
            self._launch = queue.prepare(triton_kernels.copy_rows, *arguments, **constants)
        self._word, self._word_address = self._result.data.cast("q"), self._result.ctypes.data
        self._context, self._stream, self._api = queue.context, queue.stream, cuda.api()

    def add(self, stretch: Stretch) -> bool:
        """Add a stretch to the copy. Returns False if a page is not mapped or the table is full."""
        tokens, theirs = stretch.tokens, stretch.their_pages
        ours = theirs[:0] if stretch.our_pages is None else stretch.our_pages
        where = tokens.start, tokens.stop, ours, theirs, stretch.their_first_page
        self.num_runs = _add_runs(self._runs, self.num_runs, self._shapes, *where)
        return self.num_runs > 0

    def launch(self) -> None:
        api, table, stream = self._api, self._table, self._stream
        num_runs, self._word[0] = self.num_runs, 0
        with self._context:
            size_bytes = 8 * (self._header_size + 4 * num_runs)
            cuda.check(api.cuMemcpyHtoDAsync(table.address, table.host_address, size_bytes, stream))
            self._launch(self._blocks_per_run * num_runs)
            cuda.check(api.cuMemcpyDtoHAsync(self._word_address, table.address, 8, stream))

    def query(self) -> bool:
        """Whether the copy has ended.

        The result is downloaded after the kernel on the same stream, so its arrival marks the end.
        """
        if self._word[0]:
            return True
        self._num_queries += 1
        # After a GPU fault the result never arrives, so check the stream for errors now and then.
        if self._num_queries % _QUERIES_PER_CHECK == 0:
            with self._context:
                cuda.check(self._api.cuStreamQuery(self._stream), "CUDA_ERROR_NOT_READY")
        return False

    @property
    def checksum(self) -> int:
        return self._word[0] - _ENDED


class RouteCopiers:
    """The copiers for all routes from one peer, valid until either side's memory changes."""

    def __init__(self, queue: Queue, our_table: AddressTable, their_table: AddressTable) -> None:
        self._queue, self._our_table, self._their_table = queue, our_table, their_table
        self._copiers: dict[tuple[Route, bool], RouteCopier] = {}

    def launch(self, plan: Sequence[Stretch]) -> list[RouteCopier]:
        """Launch one kernel for each route in the plan, and return the copiers that are running.

        If any stretch cannot be copied this way, nothing is launched and the list is empty.
        """
        used: dict[RouteCopier, None] = {}
        try:
            for stretch in plan:
                key = route, is_stored = stretch.route, stretch.our_pages is not None
                if (copier := self._copiers.get(key)) is None:
                    tables = self._our_table if is_stored else None, self._their_table
                    copier = self._copiers[key] = RouteCopier(self._queue, route, *tables)
                used[copier] = None
                if not copier.add(stretch):
                    return []
            for copier in used:
                copier.launch()
            return list(used)
        finally:
            for copier in used:
                copier.num_runs = 0


def _locate_planes(grid: Grid, planes: Ints, table: AddressTable) -> tuple[Ints, int]:
    """Return the local addresses of some planes, and how many pages of them the table covers."""
    size = grid.rows_per_page
    two_pages = TokenRuns.of([range(2 * size)], grid)

    def locate_up_to(page: int) -> Ints | None:
        found = table.translate(grid.rows(planes, two_pages, np.array([0, page])))
        return None if isinstance(found, int) else cast(Rows, found[0]).planes + found[1]

    pages = range(min(grid.num_pages, _MAX_PAGES))
    num_pages = bisect.bisect(pages, False, key=lambda page: locate_up_to(page) is None)
    found = locate_up_to(max(num_pages - 1, 0))
    return (np.zeros_like(planes), 0) if found is None else (found, num_pages)


@compiled
def _add_runs(
    table: Ints,
    count: int,
    shapes: Ints,
    start: int,
    end: int,
    ours: Ints,
    theirs: Ints,
    their_first_page: int,
) -> int:
    """Append the token runs from `start` to `end`, each within one page on both sides.

    Returns the table's new number of token runs, or 0 if a page is out of range or the table is
    full.
    """
    our_size, our_page_stride, our_token_stride, num_ours = shapes[0]
    their_size, their_page_stride, their_token_stride, num_theirs = shapes[1]
    while start < end:
        our_page = ours[start // our_size] if len(ours) else 0
        their_page = theirs[start // their_size - their_first_page]
        is_ours = 0 <= our_page < num_ours or not len(ours)
        if not (is_ours and 0 <= their_page < num_theirs and 4 * count < len(table)):
            return 0
        length = min(our_size - start % our_size, their_size - start % their_size, end - start)
        table[4 * count] = our_page * our_page_stride + start % our_size * our_token_stride
        table[4 * count + 1] = (
            their_page * their_page_stride + start % their_size * their_token_stride
        )
        table[4 * count + 2], table[4 * count + 3] = start, length
        start, count = start + length, count + 1
    return count
