"""A sequence: the tokens of one request, and their hash chain."""

import json
import struct
from collections.abc import Collection, Iterable
from enum import Enum, auto
from hashlib import blake2b, sha256
from typing import Self

import numpy as np
from msgspec import Struct

TOKEN_BYTES = 4
MAX_PRIORITY = 100


class SequenceState(Enum):
    """Only the manager changes it.

    WAITING   --prepare_context--> ACTIVE or LOADING
    LOADING   --poll-->            ACTIVE, or WAITING if a page came back corrupt
    ACTIVE    --suspend-->         SUSPENDED
    SUSPENDED --resume-->          ACTIVE or LOADING, or WAITING if a page was lost
    any       --free_resources-->  WAITING
    """

    WAITING = auto()
    """Holds nothing."""
    LOADING = auto()
    """Holds its pages, but copies between tiers still use some: do not read or write them yet."""
    ACTIVE = auto()
    SUSPENDED = auto()
    """Has no index slot, and its pages move to lower tiers as others need the room."""


class Priority(Struct, frozen=True):
    """Pages of a lower `level` are evicted first. Tokens that no range covers have level 0."""

    start: int
    end: int | None
    """None reaches to the last token, generated ones included."""
    level: int

    def __post_init__(self) -> None:
        if self.start < 0 or (self.end is not None and self.end <= self.start):
            raise ValueError(f"a priority needs 0 <= start < end, not {self.start} to {self.end}")
        if abs(self.level) > MAX_PRIORITY:
            raise ValueError(f"a priority's level must be within ±{MAX_PRIORITY}, not {self.level}")


class Sequence:
    """The tokens of one request. Only sequences of equal `salt` and `adapter` share pages.

    The other attributes are for reading; the manager sets them.
    """

    def __init__(
        self,
        tokens: Collection[int],
        *,
        salt: str | None = None,
        adapter: str | None = None,
        priorities: Iterable[Priority] = (),
    ) -> None:
        if not len(tokens):
            raise ValueError("a sequence needs at least one token")
        self.salt = salt
        self.adapter = adapter
        self.priorities = tuple(priorities)
        self.state = SequenceState.WAITING
        self.index_slot: int | None = None
        self.num_cached = 0
        """Tokens that its last admission found in the cache."""
        self.num_committed = 0
        """Tokens whose KV is written."""
        self.capacity = 0
        """Tokens that it has room for."""
        self.chain = HashChain(salt, adapter)
        self.extend(tokens)

    def extend(self, tokens: Collection[int]) -> None:
        """Append generated or draft tokens."""
        if isinstance(tokens, np.ndarray) and tokens.dtype == "<u4" and tokens.ndim == 1:
            self.chain.tokens += tokens.tobytes()
            return
        if isinstance(tokens, np.ndarray):
            tokens = tokens.tolist()
        try:
            self.chain.tokens += struct.pack(f"<{len(tokens)}I", *tokens)
        except struct.error as error:
            raise ValueError(f"token ids must be integers from 0 to 2**32 - 1: {error}") from None

    def __len__(self) -> int:
        return len(self.chain.tokens) // TOKEN_BYTES

    def __repr__(self) -> str:
        return (
            f"<Sequence of {len(self)} tokens, {self.num_committed} committed, {self.state.name}>"
        )


def hash_page(parent: bytes, tokens: bytes) -> bytes:
    return sha256(parent + tokens).digest()


def unpack_tokens(tokens: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(tokens) // TOKEN_BYTES}I", tokens)


class HashChain:
    """A sequence's tokens, cut into pages and hashed once however often it asks for admission."""

    def __init__(self, salt: str | None, adapter: str | None) -> None:
        self.tokens = bytearray()
        self.pages: list[bytes] = []
        """The tokens of each whole page."""
        # The root uses another function than the links, so no salt can imitate a link.
        self.hashes = [blake2b(json.dumps([salt, adapter]).encode(), digest_size=32).digest()]
        """`hashes[i]` stands for the salt, the adapter and all the tokens before page `i`."""
        self.counted = False
        """Whether the hit statistics and the eviction policy have seen this prompt."""
        self.grace: list[int] = []
        """What the policy then said of each page."""

    def advance(self, tokens_per_page: int) -> None:
        """Hash the pages that have become whole."""
        size = tokens_per_page * TOKEN_BYTES
        if self.pages and len(self.pages[0]) != size:
            self.pages, self.hashes = [], self.hashes[:1]
        fresh = bytes(self.tokens[len(self.pages) * size :])
        pages = [fresh[at : at + size] for at in range(0, len(fresh) - size + 1, size)]
        link = self.hashes[-1]
        # `hash_page`, written out: this line is the largest cost of an admission.
        self.hashes += [link := sha256(link + tokens).digest() for tokens in pages]
        self.pages += pages

    def slice(self, start: int, end: int) -> bytes:
        return bytes(self.tokens[start * TOKEN_BYTES : end * TOKEN_BYTES])

    def truncate(self, num_tokens: int, tokens_per_page: int) -> None:
        del self.tokens[num_tokens * TOKEN_BYTES :]
        del self.pages[num_tokens // tokens_per_page :]
        del self.hashes[num_tokens // tokens_per_page + 1 :]

    def copy_from(self, other: Self) -> None:
        self.tokens, self.pages = other.tokens.copy(), other.pages.copy()
        self.hashes, self.grace, self.counted = other.hashes.copy(), other.grace, other.counted
