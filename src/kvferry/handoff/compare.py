"""Refuses a peer whose KV is not ours in another arrangement, and names the field."""

from kvferry.handoff.messages import Profile
from kvferry.handoff.outcome import Cause, HandoffError
from kvferry.memory import PageLayout


def compare(ours: Profile, theirs: Profile) -> None:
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
    if ours.checksum:
        _require("checksum", True, theirs.checksum)
    _require("model_id (the model, or its weights)", ours.model_id, theirs.model_id)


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
