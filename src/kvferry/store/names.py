"""What objects are called. A lookup needs only names, so the store needs no index.

A prompt's full-attention KV is cut into *chunk objects* of `CHUNK_TOKENS` tokens, and a shorter
last one. Sliding windows and recurrent state are valid only at the position where they were saved,
and go into one *resume object* for that position. Each rank writes its own *shard* of an object.

An object's name holds a hash of the prompt up to the object's end. A whole chunk object has a
folder of its own, named by that hash. Any other object may end at any token, which a lookup cannot
guess. So it goes into an `-ends` folder named by the hash at the last multiple of `FOLDER_TOKENS`,
and one listing covers that many positions.

Folder names leave the model out, so a listing also shows when only other weights have the KV.
"""

import hashlib
import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Self

import msgspec
import numpy as np
from msgspec import Struct

from kvferry.handoff.prompt import Prompt
from kvferry.memory import PageLayout
from kvferry.memory.grid import make_grids, whole_pages
from kvferry.store.medium import Medium

CHUNK_TOKENS = 256
FOLDER_TOKENS = 32
"""How many positions share an `-ends` folder. Shorter prompts are not stored, since all of them
would share one folder."""

_FILE_NAME = re.compile(
    r"([0-9a-f]{16})-(chunk|resume)-([0-9]{1,9})-([0-9a-f]{32})-([0-9]{1,3})of([0-9]{1,3})"
)


class Kind(StrEnum):
    CHUNK = "chunk"
    RESUME = "resume"


class Schema(Struct, frozen=True):
    """What two workers must have in common to use each other's objects.

    Page sizes and ranks are not part of it, unless pages are opaque.
    """

    model_id: str
    digest: str
    """A hash of `model_id` and of the model's kinds of buffer. Every object's name starts with it.
    """
    chunk_tokens: int
    """`CHUNK_TOKENS`, rounded up to whole pages if they are opaque."""
    has_resume: bool
    """Whether the model has sliding windows or recurrent state, and so needs resume objects."""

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

    def objects(self, start: int, end: int) -> list[tuple[Kind, range]]:
        """The kind and tokens of each object of a prompt that is saved at `end` tokens.

        Chunk objects that end at or before token `start` are left out.
        """
        size = self.chunk_tokens
        firsts = range(start - start % size, end, size)
        chunks = [(Kind.CHUNK, range(first, min(first + size, end))) for first in firsts]
        return [*chunks, (Kind.RESUME, range(end))] if self.has_resume else chunks


def _packing(layout: PageLayout, index: int) -> object:
    """The shape and inner order of opaque pages, which a reader's pages must share. Else None."""
    if layout.opaque is None:
        return None
    page_stride, head_stride, token_stride = layout.strides(index)
    return (
        layout.opaque,
        0 if layout.group.state else layout.tokens_per_page,
        layout.group.all_buffers[index].num_heads,
        # A head stride that spans pages grows with the cache's size, which must not change names.
        head_stride if head_stride < page_stride else 0,
        token_stride,
    )


def kind_of(layout: PageLayout) -> Kind:
    return Kind.RESUME if layout.group.state or layout.group.window else Kind.CHUNK


class Name(Struct, frozen=True):
    """The name of one rank's shard of an object. The object is stored once all its shards are."""

    folder: str
    model: str
    """The `Schema.digest` of the writer."""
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
        """A complete set of shards of this object, or an empty list if `listed` has none.

        Writers with different numbers of ranks may each have stored a set. The one with our own
        number of ranks is preferred.
        """
        sets: dict[int, list[Name]] = {self.num_ranks: []}
        wanted = self.model, self.kind, self.end, self.prefix
        for other in listed:
            if (other.model, other.kind, other.end, other.prefix) == wanted:
                sets.setdefault(other.num_ranks, []).append(other)
        return next((names for count, names in sets.items() if len(names) == count), [])


def list_names(medium: Medium, folders: Iterable[str]) -> list[Name]:
    """The objects in these folders. Files with other names are left out."""
    return [name for path in medium.list(list(folders)) if (name := Name.parse(path))]


class Namer:
    """Names the objects of one prompt, which `read_prompt` has checked."""

    def __init__(self, schema: Schema, prompt: Prompt, rank: int = 0, num_ranks: int = 1) -> None:
        self.num_tokens = len(prompt.tokens)
        self._schema, self._shard = schema, (rank, num_ranks)
        self._tokens = np.asarray(prompt.tokens, "<i8")
        self._contents = prompt.contents
        scope = Prompt((), prompt.salt, prompt.adapter).digest()
        self._running = [hashlib.sha256(scope)]
        """The state of the hash after each multiple of `CHUNK_TOKENS` tokens."""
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
        """The hash of the salt, the adapter, the first `end` tokens and the contents among them."""
        running = self._running[end // CHUNK_TOKENS].copy()
        running.update(self._tokens[end - end % CHUNK_TOKENS : end].data)
        contents = msgspec.msgpack.encode([each for each in self._contents if each.start < end])
        return hashlib.sha256(running.digest() + contents).hexdigest()[:32]
