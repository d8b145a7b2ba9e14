"""What objects are called. A name is all that a lookup sees, so the store needs no index.

A prompt's full-attention KV is cut into *chunk* objects. Sliding windows and recurrent state are
of use only at the position where they were saved, and go into one *resume* object for it.

An object is named by a hash of the prompt up to its end. Its folder is named by the hash at the
last multiple of `FOLDER_TOKENS`, so listing a few folders finds objects that end anywhere. Many
prompts may end in one such folder, so a whole chunk, which they all need, has a folder of its own.
The model is not in a folder's name, so a listing also shows that only other weights have the KV.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Self

import msgspec
import numpy as np
from msgspec import Struct

from kvferry.handoff.ticket import Prompt
from kvferry.memory import PageLayout
from kvferry.memory.grid import make_grids, whole_pages

CHUNK_TOKENS = 256
FOLDER_TOKENS = 32
"""Nothing shorter is stored, since all such prompts would share one folder."""

_FILE_NAME = re.compile(
    r"([0-9a-f]{16})-(chunk|resume)-([0-9]{1,9})-([0-9a-f]{32})-([0-9]{1,3})of([0-9]{1,3})"
)


class Kind(StrEnum):
    CHUNK = "chunk"
    RESUME = "resume"


class Schema(Struct, frozen=True):
    """What must be equal for one worker to use another's objects. Page sizes and ranks are not."""

    model_id: str
    digest: str
    chunk_tokens: int
    has_resume: bool

    @classmethod
    def of(cls, model_id: str, layouts: Iterable[PageLayout]) -> Self:
        layouts = list(layouts)
        traits = {
            msgspec.msgpack.encode(
                (
                    (buffer.role, buffer.dtype, buffer.head_dim, buffer.num_rows),
                    (layout.group.window, layout.group.sink_tokens, layout.group.state),
                    _packing(layout, index),
                )
            )
            for layout in layouts
            for index, buffer in enumerate(layout.group.all_buffers)
        }
        identity = msgspec.msgpack.encode((model_id, sorted(traits)))
        unit = whole_pages([grid for layout in layouts for grid in make_grids([layout])])
        has_resume = any(kind_of(layout) is Kind.RESUME for layout in layouts)
        digest = hashlib.sha256(identity).hexdigest()[:16]
        return cls(model_id, digest, CHUNK_TOKENS + -CHUNK_TOKENS % unit, has_resume)

    def chunks(self, start: int, end: int) -> Iterator[range]:
        """Of a prompt that was saved at `end`, the chunks with any token from `start` on."""
        size = self.chunk_tokens
        for first in range(start - start % size, end, size):
            yield range(first, min(first + size, end))


def _packing(layout: PageLayout, index: int) -> object:
    """Opaque pages can be read only into pages of the same shape, and of the same inner order."""
    if layout.opaque is None:
        return None
    page_stride, head_stride, token_stride = layout.strides(index)
    return (
        layout.opaque,
        0 if layout.group.state else layout.tokens_per_page,
        layout.group.all_buffers[index].num_heads,
        # A stride from head to head that spans pages depends on the cache's size.
        head_stride if head_stride < page_stride else 0,
        token_stride,
    )


def kind_of(layout: PageLayout) -> Kind:
    return Kind.RESUME if layout.group.state or layout.group.window else Kind.CHUNK


class Name(Struct, frozen=True):
    """Each rank of a writer stores its own planes, so an object is whole only with its siblings."""

    folder: str
    model: str
    kind: Kind
    end: int
    prefix: str
    """The hash of the prompt's first `end` tokens."""
    rank: int = 0
    num_ranks: int = 1

    @classmethod
    def parse(cls, path: str) -> Self | None:
        folder, _, file = path.rpartition("/")
        if not (match := _FILE_NAME.fullmatch(file)):
            return None
        model, kind, end, prefix, rank, num_ranks = match.groups()
        name = cls(folder, model, Kind(kind), int(end), prefix, int(rank), int(num_ranks))
        return name if name.rank < name.num_ranks and name.path == path else None

    @property
    def path(self) -> str:
        shard = f"{self.rank}of{self.num_ranks}"
        return f"{self.folder}/{self.model}-{self.kind}-{self.end}-{self.prefix}-{shard}"

    def shards_among(self, listed: Iterable["Name"]) -> list["Name"]:
        """One writer's whole set of objects for the same KV, or none. Our own sharding is best."""
        sets: dict[int, list[Name]] = {self.num_ranks: []}
        wanted = self.model, self.kind, self.end, self.prefix
        for other in listed:
            if (other.model, other.kind, other.end, other.prefix) == wanted:
                sets.setdefault(other.num_ranks, []).append(other)
        return next((names for count, names in sets.items() if len(names) == count), [])


class Namer:
    """Names the objects of one prompt, which `read_prompt` has checked."""

    def __init__(self, schema: Schema, prompt: Prompt, rank: int = 0, num_ranks: int = 1) -> None:
        self.num_tokens = len(prompt.tokens)
        self._schema, self._shard = schema, (rank, num_ranks)
        self._tokens = np.asarray(prompt.tokens, "<i8")
        self._contents = prompt.contents
        scope = Prompt((), prompt.salt, prompt.adapter).digest()
        self._running = [hashlib.sha256(scope)]
        """The hash so far, after each multiple of `CHUNK_TOKENS`."""
        for start in range(0, self.num_tokens - CHUNK_TOKENS + 1, CHUNK_TOKENS):
            self._running.append(running := self._running[-1].copy())
            running.update(self._tokens[start : start + CHUNK_TOKENS].data)

    def name(self, kind: Kind, end: int) -> Name:
        prefix = self.prefix(end)
        is_whole = kind is Kind.CHUNK and not end % self._schema.chunk_tokens
        folder = f"{prefix[:2]}/{prefix[2:]}" if is_whole else self.folder_of_ends(end)
        return Name(folder, self._schema.digest, kind, end, prefix, *self._shard)

    def folder_of_ends(self, end: int) -> str:
        prefix = self.prefix(end - end % FOLDER_TOKENS)
        return f"{prefix[:2]}/{prefix[2:]}-ends"

    def prefix(self, end: int) -> str:
        running = self._running[end // CHUNK_TOKENS].copy()
        running.update(self._tokens[end - end % CHUNK_TOKENS : end].data)
        contents = msgspec.msgpack.encode([each for each in self._contents if each.start < end])
        return hashlib.sha256(running.digest() + contents).hexdigest()[:32]
