"""Reads an object's rows into pages through a staging buffer, and checksums them on the way."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvferry.memory.grid import Grid, TokenRuns
from kvferry.memory.spans import Ints, Rows
from kvferry.store.format import Header, Section, read_exactly
from kvferry.store.medium import DamagedError, Reader
from kvferry.store.staging import StagingBuffer


class Destination:
    """The rows that are wanted in one of the caller's grids, and which planes still lack them."""

    def __init__(self, grid: Grid, parts: list[range], pages: Ints) -> None:
        self.grid, self.parts, self.pages = grid, parts, pages
        self.is_missing = np.ones(len(grid.ids), bool)


class _Placement:
    """Maps the planes of one section of an object to the planes that a destination still lacks.

    Creating one marks those planes as no longer missing.
    """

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
        runs = TokenRuns.of(parts, grid)
        starts = np.array([part.start for part in parts])
        within = starts.searchsorted(runs.first_tokens, "right") - 1
        self._target = grid.rows(ours, runs, destination.pages)
        self._runs = (
            np.take(offsets, within) + (runs.first_tokens - starts[within]) * grid.row_bytes
        )
        self._plane_bytes = section.plane_bytes

    def rows(self, planes: slice, address: int) -> tuple[Rows, Rows] | None:
        """The target and source of a copy, for the batch of `planes` that is staged at `address`.

        Returns None if the destination wants none of these planes.
        """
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
    """The planes that a section and a grid share: their indices in each, in the section's order."""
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


class Batch(Struct, frozen=True):
    """Some planes of a section, which have been read into a staging buffer's host memory."""

    staging: StagingBuffer
    section: Section
    planes: slice
    size_bytes: int
    copies: list[tuple[Rows, Rows]]
    """The target and source of each copy into the caller's pages."""

    def copy(self) -> int:
        """Copy the wanted rows into pages. Returns the checksum of all rows, wanted or not."""
        staging = self.staging
        staging.upload(self.size_bytes)
        checksum = sum(staging.copy(*rows) for rows in self.copies)
        if sum(target.size_bytes for target, _ in self.copies) < self.size_bytes:
            return staging.copy(None, self.section.rows(self.planes, staging.address))
        return checksum


def read_batches(
    reader: Reader, header: Header, staging: StagingBuffer, destinations: Sequence[Destination] = ()
) -> Iterator[Batch]:
    """Read the rows that follow the header. This touches neither the device nor any page.

    The batches share `staging`, so copy each before taking the next. Their rows are unverified
    until the sum of their checksums has passed `check_end`.
    """
    for section in header.sections:
        placements = [_Placement(section, each) for each in destinations]
        for planes, buffer in staging.batches(section):
            read_exactly(reader, buffer)
            copies = [rows for each in placements if (rows := each.rows(planes, staging.address))]
            yield Batch(staging, section, planes, len(buffer), copies)
