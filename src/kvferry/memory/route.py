"""Pairs the planes of two layouts, so that tokens can be copied from one to the other."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from kvferry.memory.grid import Grid, TokenRuns
from kvferry.memory.spans import Ints, Rows


class Route(Struct, frozen=True, eq=False, dict=True):
    """The planes that one of our grids receives from one of a source's grids.

    `our_planes[i]` is copied from `their_planes[i]`. `our_grid` and `their_grid` are the indices of
    `ours` and `theirs` in each side's list of grids.
    """

    our_grid: int
    ours: Grid
    our_planes: Ints
    their_grid: int
    theirs: Grid
    their_planes: Ints

    @cached_property
    def packed_planes(self) -> tuple[int, bytes]:
        """The source's grid index and planes, in the form that messages carry."""
        return self.their_grid, self.their_planes.tobytes()

    @cached_property
    def token_bytes(self) -> int:
        return len(self.our_planes) * self.ours.row_bytes


class Stretch(Struct, frozen=True, eq=False):
    """A range of tokens to copy along a route, with each side's pages for them."""

    route: Route
    tokens: range
    our_pages: Ints | None
    """None if the tokens are only read to compute their checksum."""
    their_pages: Ints
    their_first_page: int
    """The index of `their_pages[0]` among the sequence's pages."""

    def rows(self) -> tuple[Rows | None, Rows]:
        """The rows to write on our side, if any, and the rows to read on the source's."""
        route = self.route
        runs = TokenRuns.of([self.tokens], route.ours, route.theirs)
        theirs = route.theirs.rows(
            route.their_planes, runs, self.their_pages, self.their_first_page
        )
        if self.our_pages is None:
            return None, theirs
        return route.ours.rows(route.our_planes, runs, self.our_pages), theirs


def shares_planes(ours: Sequence[Grid], theirs: Sequence[Grid]) -> bool:
    return any(np.isin(our.ids, their.ids).any() for our in ours for their in theirs)


def find_routes(
    ours: Sequence[Grid], sources: Sequence[Sequence[Grid]], first_source: int
) -> list[list[Route]]:
    """Return the routes from each source rank, which together cover each of our planes once.

    If several sources have a plane, it comes from the first of them, counting from `first_source`
    and wrapping around. Raises LookupError if no source has one of our planes.
    """
    routes: list[list[Route]] = [[] for _ in sources]
    for our_grid, grid in enumerate(ours):
        missing = np.ones(len(grid.ids), bool)
        for source in np.roll(np.arange(len(sources)), -first_source).tolist():
            for their_grid, theirs in enumerate(sources[source]):
                planes = np.flatnonzero(missing & np.isin(grid.ids, theirs.ids))
                if len(planes):
                    order = np.argsort(theirs.ids)
                    found = order[theirs.ids.searchsorted(grid.ids[planes], sorter=order)]
                    routes[source].append(Route(our_grid, grid, planes, their_grid, theirs, found))
                    missing[planes] = False
        if missing.any():
            raise LookupError(f"no source rank holds {grid.name(int(missing.argmax()))}")
    return routes
