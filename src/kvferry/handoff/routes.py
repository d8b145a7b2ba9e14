"""Compares two sides' layouts, and decides which source rank gives a receiver each plane."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from kvferry.handoff.messages import Profile
from kvferry.handoff.outcome import Cause, HandoffError
from kvferry.memory import PageLayout
from kvferry.memory.grid import Grid
from kvferry.memory.spans import Ints


class Route(Struct, frozen=True, eq=False, dict=True):
    """Planes that one of a source's layer groups gives to one of ours, paired by their keys."""

    our_group: int
    ours: Grid
    our_planes: Ints
    their_group: int
    theirs: Grid
    their_planes: Ints

    @cached_property
    def claimed_planes(self) -> bytes:
        return self.their_planes.astype("<u4").tobytes()


def compare(ours: Profile, theirs: Profile) -> None:
    """Refuse a peer whose KV is not ours in another arrangement, naming the field."""
    for our_layout in ours.layouts:
        for their_layout in theirs.layouts:
            if not set(our_layout.group.layers).isdisjoint(their_layout.group.layers):
                _compare_layouts(our_layout, their_layout)
    if ours.num_ranks == theirs.num_ranks == 1:
        our_heads, their_heads = (
            {layer: each.group.heads for each in side.layouts for layer in each.group.layers}
            for side in (ours, theirs)
        )
        _require("the number of layers", len(our_heads), len(their_heads))
        for layer, heads in our_heads.items():
            _require(f"num_heads of layer {layer}", len(heads), len(their_heads.get(layer, ())))
    _require("model_id (the model, or its weights)", ours.model_id, theirs.model_id)


def shares_planes(ours: Sequence[Grid], theirs: Sequence[Grid]) -> bool:
    return any(np.isin(our.keys, their.keys).any() for our in ours for their in theirs)


def find_routes(
    ours: Sequence[Grid], sources: Sequence[Sequence[Grid]], rank: int
) -> list[list[Route]]:
    """For each source rank, what we take from it. Each of our planes is taken exactly once.

    Where several ranks hold a plane, receiving ranks start their search at different ones.
    """
    routes: list[list[Route]] = [[] for _ in sources]
    for our_group, grid in enumerate(ours):
        missing = np.ones(len(grid.keys), bool)
        for source in np.roll(np.arange(len(sources)), -rank).tolist():
            for their_group, theirs in enumerate(sources[source]):
                our_planes = np.flatnonzero(missing & np.isin(grid.keys, theirs.keys))
                if len(our_planes):
                    order = np.argsort(theirs.keys)
                    their_planes = order[
                        theirs.keys.searchsorted(grid.keys[our_planes], sorter=order)
                    ]
                    route = Route(our_group, grid, our_planes, their_group, theirs, their_planes)
                    routes[source].append(route)
                    missing[our_planes] = False
        if missing.any():
            group = grid.layout.group
            shape = len(group.layers), group.num_buffers, group.num_heads
            layer, _, head = np.unravel_index(missing.argmax(), shape)
            detail = f"no source rank holds head {group.heads[head]} of layer {group.layers[layer]}"
            raise HandoffError(Cause.MISMATCH, detail)
    return routes


def _compare_layouts(ours: PageLayout, theirs: PageLayout) -> None:
    for field in ("dtype", "head_dim", "num_buffers", "window", "sink_tokens"):
        _require(field, getattr(ours.group, field), getattr(theirs.group, field))
    _require("opaque", ours.opaque, theirs.opaque)
    if ours.opaque is None:
        return
    for field in ("tokens_per_page", "head_stride", "token_stride"):
        _require(f"{field} of opaque pages", getattr(ours, field), getattr(theirs, field))
    _require("num_heads of opaque pages", ours.group.num_heads, theirs.group.num_heads)
    if set(ours.group.heads) & set(theirs.group.heads):
        _require("first_head of opaque pages", ours.group.first_head, theirs.group.first_head)


def _require(field: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        detail = f"{field} differs: {ours!r} at the receiver, {theirs!r} at the source"
        raise HandoffError(Cause.MISMATCH, detail)
