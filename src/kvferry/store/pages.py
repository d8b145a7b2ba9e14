"""The pages that a caller gives to one load or save, and which of their rows each object covers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from kvferry.memory import Event, KVMemory, cuda
from kvferry.memory.grid import Grid
from kvferry.memory.spans import Ints
from kvferry.store.jobs import Job
from kvferry.store.names import Kind, kind_of


class CallerPages(Struct, frozen=True):
    """A caller's page list for each grid. Touch the pages only after `wait`, within `copying`."""

    memory: KVMemory
    lists: Sequence[tuple[Grid, Ints]]
    after: Event

    def wait(self) -> None:
        """Block until the caller's `after` event has ended."""
        # On a thread that never chose a GPU, waiting would otherwise create a context on GPU 0.
        with cuda.context_for(self.memory.device):
            self.after.synchronize()

    @contextlib.contextmanager
    def copying(self, job: Job[Any]) -> Iterator[None]:
        """Keep the job from ending during a copy. Raises if it has ended or the memory is gone."""
        with job.copying():
            self.memory.check()
            yield

    def rows(
        self, kind: Kind, total: int, tokens: range, num_cached: int = 0
    ) -> Iterator[tuple[Grid, list[range], Ints]]:
        """For each grid that an object of this `kind` covers: the grid, its rows and its pages.

        `tokens` is the object's range in a prefix of `total` tokens. The first `num_cached` tokens
        are left out, because the pages have them already.
        """
        for grid, pages in self.lists:
            end = min(tokens.stop, total)
            if kind_of(grid.layout) is kind and (
                parts := grid.needed(total, tokens.start, end, num_cached)
            ):
                yield grid, parts, pages
