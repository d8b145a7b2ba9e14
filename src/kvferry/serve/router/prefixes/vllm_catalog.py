"""The router's copy of what a vLLM server has cached, built from the KV events that it publishes.

Events refer to a block by a *hash* that the router cannot compute. So the router gives each stored
block a *name* of its own, from the block's tokens and its parent's name, and maps names to hashes.
"""

from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvferry.serve.api.status import GroupShape
from kvferry.serve.router.prefixes.catalog import resumable_pages
from kvferry.serve.router.prefixes.prompts import TokenIds, name_blocks

_Hash = int | bytes
"""vLLM's hash of a block. It is the same in all layer groups that have the same block size."""

_FULL_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_LAST_BLOCK_ONLY = GroupShape(window=1)
"""vLLM keeps recurrent state in the block at whose end it was taken, so only that one is needed."""
_MAX_ADAPTERS = 4096


class _Stored(Struct):
    block_hashes: list[_Hash]
    parent_block_hash: _Hash | None
    token_ids: list[Annotated[int, Meta(ge=0, lt=2**32)]]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class _Removed(Struct):
    block_hashes: list[_Hash]
    medium: str | None = None
    group_idx: int | None = None


class _Batch(Struct, array_like=True):
    time: float
    events: list[dict[str, Any] | Annotated[list[Any], Meta(min_length=1)]]


class VllmCatalog:
    """A vLLM server's blocks. A lookup finds one only if all its ancestors' events were seen."""

    def __init__(self) -> None:
        self.version = 0
        """Increases with every change, so that lookups can be memoized."""
        self.is_complete = False
        """Whether a lookup can find every block that the server has."""
        self._size = 0
        self._is_readable = True
        """False if a layer group is of an unknown kind, or has another block size."""
        self._groups: dict[int, tuple[GroupShape, dict[_Hash, tuple[str | None, ...]]]] = {}
        """By layer group: its shape, and the media (such as GPU or CPU) that have each block."""
        self._hashes: dict[int, _Hash] = {}
        self._names: dict[_Hash, int] = {}
        self._adapters: set[str] = set()

    def forget(self, *, is_empty: bool) -> None:
        """Forget all blocks: because the server has none if `is_empty`, else after lost events."""
        self.version += 1
        self.is_complete = is_empty and self._is_readable
        self._hashes.clear()
        self._names.clear()
        for _, blocks in self._groups.values():
            blocks.clear()

    def apply(self, payload: bytes) -> None:
        """Apply one batch of events, which are maps or, from older versions of vLLM, arrays.

        Raises ValueError if the payload is malformed.
        """
        self.version += 1
        for event in msgspec.msgpack.decode(payload, type=_Batch).events:
            match event.get("type") if isinstance(event, dict) else event[0]:
                case "BlockStored":
                    self._store(msgspec.convert(_as_map(event, _Stored), _Stored))
                case "BlockRemoved":
                    self._remove(msgspec.convert(_as_map(event, _Removed), _Removed))
                case "AllBlocksCleared":
                    self.forget(is_empty=True)

    def prehash(self, prompt: TokenIds) -> None:
        """Hash a whole prompt ahead of its lookup. Any thread may call this."""
        if size := self._size:
            prompt.block_names(size, prompt.num_matchable // size, self._root(prompt))

    def cached_tokens(self, prompt: TokenIds) -> int:
        if not (self._size and self._is_readable):
            return 0
        size, root = self._size, self._root(prompt)

        def hashes(count: int) -> Sequence[object]:
            return list(map(self._hashes.get, prompt.block_names(size, count, root)))

        groups = list(self._groups.values())
        return size * resumable_pages(groups, hashes, prompt.num_matchable // size, size)

    def _root(self, prompt: TokenIds) -> int:
        adapter = prompt.model if prompt.model in self._adapters else None
        return _root([key for key in (adapter, prompt.salt) if key])

    def _store(self, event: _Stored) -> None:
        # An event without tokens announces known blocks in another medium.
        if event.token_ids and event.block_size > 0:
            self._learn(event)
        if (group := self._groups.get(event.group_idx or 0)) is not None:
            blocks = group[1]
            for each in event.block_hashes:
                if event.medium not in (media := blocks.get(each, ())):
                    blocks[each] = (*media, event.medium)

    def _learn(self, event: _Stored) -> None:
        """Record the event's layer group, and name its blocks if their parent is known."""
        self._size = self._size or event.block_size
        if (shape := _shape(event)) is None or event.block_size != self._size:
            self._is_readable = self.is_complete = False
            return
        self._groups.setdefault(event.group_idx or 0, (shape, {}))
        if event.lora_name and len(self._adapters) < _MAX_ADAPTERS:
            self._adapters.add(event.lora_name)
        if len(event.token_ids) != len(event.block_hashes) * self._size:
            return  # A window or state group left blocks out. Another group's event names them.
        if event.parent_block_hash is None:
            keys = event.extra_keys[0] if event.extra_keys else None
            parent = _root(keys or ([event.lora_name] if event.lora_name else []))
        elif event.parent_block_hash in self._names:
            parent = self._names[event.parent_block_hash]
        else:
            self.is_complete &= all(each in self._names for each in event.block_hashes)
            return
        names = name_blocks(parent, array("I", event.token_ids), self._size)
        self._hashes.update(zip(names, event.block_hashes, strict=True))
        self._names.update(zip(event.block_hashes, names, strict=True))

    def _remove(self, event: _Removed) -> None:
        if (group := self._groups.get(event.group_idx or 0)) is None:
            return
        blocks = group[1]
        for each in event.block_hashes:
            if media := tuple(one for one in blocks.pop(each, ()) if one != event.medium):
                blocks[each] = media
            elif each in self._names and not any(each in it for _, it in self._groups.values()):
                self._hashes.pop(self._names.pop(each), None)


def _as_map(event: dict[str, Any] | list[Any], kind: type[Struct]) -> dict[str, Any]:
    """An array event has its type and then its fields in order. Trailing fields may be absent."""
    if isinstance(event, dict):
        return event
    return dict(zip(kind.__struct_fields__, event[1:], strict=False))


def _shape(event: _Stored) -> GroupShape | None:
    if event.kv_cache_spec_sliding_window:
        return GroupShape(window=event.kv_cache_spec_sliding_window)
    if event.kv_cache_spec_kind == "mamba":
        return _LAST_BLOCK_ONLY
    return GroupShape() if event.kv_cache_spec_kind in _FULL_KINDS else None


def _root(keys: list[Any]) -> int:
    """The name of the empty prefix, from the first block's extra keys: its adapter and salt."""
    return hash(repr(keys))
