"""Pairs the planes of two layouts, so that tokens can be copied from one to the other."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from kvferry.memory.grid import Grid, Runs
from kvferry.memory.spans import Ints, Rows


class Route(Struct, frozen=True, eq=False, dict=True):
    """Planes that one of a source's grids gives to one of ours, paired by their ids."""

    our_grid: int
    ours: Grid
    our_planes: Ints
    their_grid: int
    theirs: Grid
    their_planes: Ints

    @cached_property
    def packed_planes(self) -> tuple[int, bytes]:
        """The source's grid and planes, as a message names them."""
        return self.their_grid, self.their_planes.tobytes()

    @cached_property
    def token_bytes(self) -> int:
        return len(self.our_planes) * self.ours.row_bytes


class Stretch(Struct, frozen=True, eq=False):
    """Some tokens to copy along a route."""

    route: Route
    tokens: range
    our_pages: Ints | None
    """None if the tokens are only read, for their checksum."""
    their_pages: Ints
    their_first_page: int
    """The place in the sequence of `their_pages[0]`."""

    def rows(self) -> tuple[Rows | None, Rows]:
        """Our side and theirs."""
        route = self.route
        runs = Runs.of([self.tokens], route.ours, route.theirs)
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
    """For each source, what we take from it. Each of our planes is taken exactly once.

    A plane that several sources hold comes from the first of them, counting from `first_source`.
    Raises LookupError for a plane that none holds.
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
