"""What a vLLM server's cache holds, according to the KV events that it publishes."""

from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvferry.serve.api.status import GroupShape
from kvferry.serve.router.catalog import resumable_pages
from kvferry.serve.router.token_ids import TokenIds, name_blocks

_Hash = int | bytes
"""vLLM's own name for a block. It is the same in all layer groups of one block size."""

_FULL_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_LAST_BLOCK_ONLY = GroupShape(window=1)
"""vLLM keeps recurrent state in the block at whose end it was taken."""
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
    """A block can be found only if the events of all the blocks before it were seen too."""

    def __init__(self) -> None:
        self.version = 0
        """Rises with every change."""
        self.is_complete = False
        """Whether every block that the server holds can be found."""
        self._size = 0
        self._is_readable = True
        self._groups: dict[int, tuple[GroupShape, dict[_Hash, tuple[str | None, ...]]]] = {}
        """For each layer group, the media that hold each of its blocks."""
        self._hashes: dict[int, _Hash] = {}
        self._names: dict[_Hash, int] = {}
        self._adapters: set[str] = set()

    def forget(self, *, is_empty: bool) -> None:
        """`is_empty` says that the server holds nothing either. Otherwise events were lost."""
        self.version += 1
        self.is_complete = is_empty and self._is_readable
        self._hashes.clear()
        self._names.clear()
        for _, blocks in self._groups.values():
            blocks.clear()

    def apply(self, payload: bytes) -> None:
        """Take one batch, whose events are maps or, from older versions, arrays.

        Raises ValueError if it is no batch.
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

    def prepare(self, prompt: TokenIds) -> None:
        """Hash all of a prompt ahead. Any thread may."""
        if size := self._size:
            prompt.block_names(size, prompt.num_matchable // size, self._root(prompt))

    def held_tokens(self, prompt: TokenIds) -> int:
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
        self._size = self._size or event.block_size
        if (shape := _shape(event)) is None or event.block_size != self._size:
            self._is_readable = self.is_complete = False
            return
        self._groups.setdefault(event.group_idx or 0, (shape, {}))
        if event.lora_name and len(self._adapters) < _MAX_ADAPTERS:
            self._adapters.add(event.lora_name)
        if len(event.token_ids) != len(event.block_hashes) * self._size:
            return  # A window or a state skipped blocks, which another group's event will name.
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
    """An array has the event's type, and then its fields in order, less some at the end."""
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
    """The first block's extra keys are its adapter and its salt."""
    return hash(repr(keys))
