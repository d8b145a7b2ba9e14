"""Reads an object into pages, and verifies it on the way."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from msgspec.structs import replace

from kvferry.memory.grid import Grid, Runs
from kvferry.memory.spans import Ints, Rows
from kvferry.store.format import (
    DamagedError,
    Header,
    Section,
    check_seal,
    check_trailer,
    read_exactly,
)
from kvferry.store.medium import Reader
from kvferry.store.staging import Staging


class Destination:
    """The rows of one grid that are wanted, and which of its planes have not had them yet."""

    def __init__(self, grid: Grid, parts: list[range], pages: Ints) -> None:
        self.grid, self.parts, self.pages = grid, parts, pages
        self.is_missing = np.ones(len(grid.ids), bool)


class _Placement:
    """Where some of a section's planes go."""

    def __init__(self, section: Section, destination: Destination) -> None:
        grid, parts = destination.grid, destination.parts
        theirs, ours = _pair(section.planes, grid)
        is_new = destination.is_missing[ours]
        self.theirs, ours = theirs[is_new], ours[is_new]
        if not len(ours):
            return
        offsets = [offset for part in parts if (offset := section.offset_of(part)) is not None]
        if section.row_bytes != grid.row_bytes or len(offsets) < len(parts):
            raise DamagedError(f"it lacks rows of {grid.name(int(ours[0]))}")
        destination.is_missing[ours] = False
        runs = Runs.of(parts, grid)
        starts = np.array([part.start for part in parts])
        within = starts.searchsorted(runs.first_tokens, "right") - 1
        self._target = grid.rows(ours, runs, destination.pages)
        self._runs = (
            np.take(offsets, within) + (runs.first_tokens - starts[within]) * grid.row_bytes
        )
        self._plane_bytes = section.plane_bytes

    def rows(self, planes: slice, address: int) -> tuple[Rows, Rows] | None:
        """The target and the source for those of its planes that lie in the staging buffer."""
        first, end = self.theirs.searchsorted((planes.start, planes.stop))
        if first == end:
            return None
        whole = self._target
        target = replace(
            whole, planes=whole.planes[first:end], plane_keys=whole.plane_keys[first:end]
        )
        addresses = address + (self.theirs[first:end] - planes.start) * self._plane_bytes
        return target, replace(
            target, planes=addresses, runs=self._runs, token_stride=whole.row_bytes
        )


@functools.lru_cache(64)
def _pair(planes: bytes, grid: Grid) -> tuple[Ints, Ints]:
    """The planes that both have: their places in the section, ascending, and in the grid."""
    _, theirs, ours = np.intersect1d(np.frombuffer(planes, "<i8"), grid.ids, return_indices=True)
    order = theirs.argsort()
    return theirs[order], ours[order]


def has_any(header: Header, destinations: Sequence[Destination]) -> bool:
    """Whether the object holds a plane that is still missing."""
    return any(
        each.is_missing[_pair(section.planes, each.grid)[1]].any()
        for section in header.sections
        for each in destinations
    )


def read_rows(
    reader: Reader,
    header: Header,
    staging: Staging,
    destinations: Sequence[Destination] = (),
    copying: Callable[[int], AbstractContextManager[None]] = lambda size_bytes: nullcontext(),
) -> None:
    """Read all that follows the header. If this raises, the wanted rows may hold anything.

    `copying` is entered for each piece that has been read, around all that touches the device.
    """
    total = 0
    for section in header.sections:
        placements = [_Placement(section, each) for each in destinations]
        for planes, buffer in staging.pieces(section):
            read_exactly(reader, buffer)
            copies = [rows for each in placements if (rows := each.rows(planes, staging.address))]
            with copying(len(buffer)):
                staging.upload(len(buffer))
                copied = sum(staging.copy(*rows) for rows in copies)
                # The checksum covers the whole object, also the rows that we do not need.
                if sum(target.size_bytes for target, _ in copies) < len(buffer):
                    copied = staging.copy(None, section.rows(planes, staging.address))
            total += copied
    check_trailer(reader, total)
    check_seal(reader, header)
