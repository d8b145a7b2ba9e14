"""Patches that make a seed cheaper, and change nothing that happens in it."""

from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

from kvferry.handoff import core, source_links
from kvferry.memory import grid, host
from kvferry.store import names, store


def returning(value):
    """Stands in for a function. A `MagicMock` would too, but it is far slower to build."""
    return lambda *_, **__: value


@contextmanager
def shortcuts():
    # Grids never change, so a worker, its store and its peers can share those of equal layouts.
    cached_grids = cache(grid.make_grids)

    def make_grids(layouts):
        return list(cached_grids(tuple(layouts)))

    with ExitStack() as stack:
        for module in (core, grid, names, source_links, store):
            stack.enter_context(mock.patch.object(module, "make_grids", make_grids))
        # Asking the system for its free memory is slow, and no seed may depend on the answer.
        stack.enter_context(mock.patch.object(host, "free_host_bytes", returning(1 << 40)))
        yield
