"""Checks that a source has the same model as a receiver, and a layout that can be converted."""

from kvferry.handoff.messages import Profile
from kvferry.handoff.outcome import Cause, HandoffError
from kvferry.memory import PageLayout

_Buffers = dict[int, dict[str, tuple[PageLayout, int]]]
"""For each layer and role: the layout that holds the buffer, and the buffer's index in it."""


def check_compatible(ours: Profile, theirs: Profile) -> None:
    """Raise `HandoffError`, naming the first field that differs, if the two cannot hand off."""
    our_layers, their_layers = _buffers(ours), _buffers(theirs)
    are_whole = ours.num_ranks == theirs.num_ranks == 1
    # A receiver with one rank holds the whole model, so it must have every state layer of theirs.
    if ours.num_ranks == 1 and (left := _state_layers(theirs) - _state_layers(ours)):
        _require(f"state of layer {min(left)}", False, True)
    if are_whole:
        _require("the number of layers", len(our_layers), len(their_layers))
    compared = set()
    for layer in sorted(our_layers.keys() & their_layers.keys()):
        our_roles, their_roles = our_layers[layer], their_layers[layer]
        field = "the list of roles" if len(our_roles) == len(their_roles) else "num_buffers"
        _require(f"{field} of layer {layer}", sorted(our_roles), sorted(their_roles))
        for role, (layout, index) in our_roles.items():
            other, other_index = their_roles[role]
            if (pair := (id(layout), id(other), role)) not in compared:
                compared.add(pair)
                name = f"layer {layer}'s {role}"
                _compare_buffers(name, layout, index, other, other_index, are_whole)
    if ours.checksum:
        _require("checksum", True, theirs.checksum)
    _require("model_id (the model, or its weights)", ours.model_id, theirs.model_id)


def _state_layers(profile: Profile) -> set[int]:
    return {layer for each in profile.layouts if each.group.state for layer in each.group.layers}


def _buffers(profile: Profile) -> _Buffers:
    found: _Buffers = {}
    for layout in profile.layouts:
        for index, buffer in enumerate(layout.group.all_buffers):
            for layer in layout.group.layers:
                found.setdefault(layer, {})[buffer.role] = layout, index
    return found


def _compare_buffers(
    name: str, ours: PageLayout, index: int, theirs: PageLayout, their_index: int, are_whole: bool
) -> None:
    our_buffer, their_buffer = ours.group.all_buffers[index], theirs.group.all_buffers[their_index]
    for field in ("state", "window", "sink_tokens"):
        _require(f"{field} of {name}", getattr(ours.group, field), getattr(theirs.group, field))
    for field in ("dtype", "head_dim", "num_rows", *["num_heads"] * are_whole):
        _require(f"{field} of {name}", getattr(our_buffer, field), getattr(their_buffer, field))
    _require("opaque", ours.opaque, theirs.opaque)
    if ours.opaque is None:
        return
    if not ours.group.state:
        _require("tokens_per_page of opaque pages", ours.tokens_per_page, theirs.tokens_per_page)
    our_strides, their_strides = ours.strides(index), theirs.strides(their_index)
    _require("head_stride of opaque pages", our_strides[1], their_strides[1])
    _require("token_stride of opaque pages", our_strides[2], their_strides[2])
    _require("num_heads of opaque pages", our_buffer.num_heads, their_buffer.num_heads)
    if set(our_buffer.heads) & set(their_buffer.heads):
        _require("first_head of opaque pages", our_buffer.first_head, their_buffer.first_head)


def _require(field: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        detail = f"{field} differs: {ours!r} at the receiver, {theirs!r} at the source"
        raise HandoffError(Cause.MISMATCH, detail)
