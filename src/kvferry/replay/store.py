"""A model of `kvferry.store` that keeps only the names and sizes of its objects.

The real store hashes, writes and reads every object on other threads, which is far too slow for a
trace. The model follows the same rules, and a test compares the two. A chunk here is always a
*chunk object*: `CHUNK_TOKENS` tokens of full-attention KV.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from kvferry.memory import LayerGroup
from kvferry.replay.request import Tokens
from kvferry.store.finder import LOOK_BACK_TOKENS
from kvferry.store.names import CHUNK_TOKENS, FOLDER_TOKENS, Kind

_LOOK_BACK_CHUNKS = 1 + LOOK_BACK_TOKENS // CHUNK_TOKENS
"""How far before the last whole chunk the store looks for a place to resume from."""


class _Name(NamedTuple):
    kind: Kind
    end: int
    chunks: int
    """A hash of the whole chunks up to `end`."""
    tail: int
    """A hash of the tokens after those."""


class StoredPrompt:
    """Tokens with the hashes that name their objects."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        whole = tokens[: len(tokens) - len(tokens) % CHUNK_TOKENS]
        chunks = whole.view(f"V{CHUNK_TOKENS * tokens.itemsize}").tolist()
        self.hashes = list(accumulate(chunks, lambda *pair: hash(pair), initial=0))

    def name(self, kind: Kind, end: int) -> _Name:
        count, rest = divmod(end, CHUNK_TOKENS)
        tail = hash(self.tokens[end - rest : end].tobytes()) if rest else 0
        return _Name(kind, end, self.hashes[count], tail)


class StoreModel:
    """Keeps full attention in chunks, and windows and state only where a save ended."""

    def __init__(self, groups: Sequence[LayerGroup], size_bytes: int | None) -> None:
        self._resume_groups = [group for group in groups if group.window or group.state]
        self._token_bytes = sum(group.token_bytes for group in groups if not group.window)
        self._size_bytes, self._used_bytes = size_bytes, 0
        self._objects: OrderedDict[_Name, int] = OrderedDict()
        """Each object's size, in the order of eviction."""
        self._ends: dict[int, dict[int, int]] = {}
        """Counts the objects that end inside a chunk, by their `chunks` hash and their `end`."""

    @property
    def has_windows_or_state(self) -> bool:
        """If so, a prefix can be loaded only up to a position at which it was saved."""
        return bool(self._resume_groups)

    def find(self, prompt: StoredPrompt, start: int, max_tokens: int) -> int:
        """How many tokens a reader would have after a load, if it has `start` already."""
        # With full attention alone, part of an object can be used.
        spare = 0 if self._resume_groups else -max_tokens % CHUNK_TOKENS
        last = min(max_tokens + spare, len(prompt.tokens))
        count = start // CHUNK_TOKENS
        while (end := (count + 1) * CHUNK_TOKENS) <= last and self._has(prompt, Kind.CHUNK, end):
            count += 1
        first = max(count - _LOOK_BACK_CHUNKS, 0) if self._resume_groups else count
        ends = {
            end for each in prompt.hashes[first : count + 1] for end in self._ends.get(each, ())
        }
        ends.update(
            range(count * CHUNK_TOKENS, (count - _LOOK_BACK_CHUNKS) * CHUNK_TOKENS, -CHUNK_TOKENS)
        )
        kinds = list(Kind) if self._resume_groups else [Kind.CHUNK]
        for end in sorted((end for end in ends if start < end <= last), reverse=True):
            if all(self._has(prompt, kind, end) for kind in kinds):
                return min(end, max_tokens)
        return start

    def save(self, prompt: StoredPrompt, end: int) -> None:
        """Save the first `end` tokens. Later chunks count as older, so they are evicted first."""
        if end < FOLDER_TOKENS:
            return
        for name, size_bytes in self._objects_from_last(prompt, end):
            if name in self._objects:
                self._objects.move_to_end(name)
            else:
                self._objects[name] = size_bytes
                self._used_bytes += size_bytes
                self._count_end(name, 1)
        while self._size_bytes is not None and self._used_bytes > self._size_bytes:
            name, size_bytes = self._objects.popitem(last=False)
            self._used_bytes -= size_bytes
            self._count_end(name, -1)

    def _has(self, prompt: StoredPrompt, kind: Kind, end: int) -> bool:
        return prompt.name(kind, end) in self._objects

    def _objects_from_last(self, prompt: StoredPrompt, end: int) -> Iterator[tuple[_Name, int]]:
        if self._resume_groups:
            yield (
                prompt.name(Kind.RESUME, end),
                sum(_resume_bytes(g, end) for g in self._resume_groups),
            )
        if rest := end % CHUNK_TOKENS:
            yield prompt.name(Kind.CHUNK, end), rest * self._token_bytes
        for chunk_end in range(end - rest, 0, -CHUNK_TOKENS):
            yield prompt.name(Kind.CHUNK, chunk_end), CHUNK_TOKENS * self._token_bytes

    def _count_end(self, name: _Name, change: int) -> None:
        if name.end % CHUNK_TOKENS:
            ends = self._ends.setdefault(name.chunks, {})
            ends[name.end] = ends.get(name.end, 0) + change
            if not ends[name.end]:
                del ends[name.end]
            if not ends:
                del self._ends[name.chunks]


def _resume_bytes(group: LayerGroup, end: int) -> int:
    if group.state:
        return group.page_bytes(1)
    return sum(map(len, group.visible(end))) * group.token_bytes
