"""A sequence: the tokens of one request, and their hash chain."""

import json
from array import array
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
        if isinstance(tokens, np.ndarray) and tokens.dtype == np.uint32 and tokens.ndim == 1:
            self.chain.tokens.frombytes(tokens.tobytes())
            return
        try:
            self.chain.tokens.fromlist(tokens if isinstance(tokens, list) else list(tokens))
        except (OverflowError, TypeError) as error:
            raise ValueError(f"token ids must be integers from 0 to 2**32 - 1: {error}") from None

    def __len__(self) -> int:
        return len(self.chain.tokens)

    def __repr__(self) -> str:
        return (
            f"<Sequence of {len(self)} tokens, {self.num_committed} committed, {self.state.name}>"
        )


class HashChain:
    """A sequence's tokens, cut into pages and hashed once however often it asks for admission.

    The chain is one running SHA-256, read off at the end of each page. Its first block is a digest
    of the salt and the adapter, so no tokens can imitate another scope.
    """

    def __init__(self, salt: str | None, adapter: str | None) -> None:
        self.tokens = array("I")
        self.pages: list[bytes] = []
        """The tokens of each whole page."""
        self.hashes = [_UNSCOPED if salt is None and adapter is None else _scope(salt, adapter)]
        """`hashes[i]` stands for the salt, the adapter and all the tokens before page `i`."""
        self.counted = False
        """Whether the hit statistics and the eviction policy have seen this prompt."""
        self.grace: list[int] = []
        """What the policy then said of each page."""
        self._running = sha256(self.hashes[0])

    def advance(self, tokens_per_page: int) -> None:
        """Hash the pages that have become whole."""
        size, done = tokens_per_page * TOKEN_BYTES, len(self.pages)
        if done and len(self.pages[0]) != size:
            self._keep_pages(done := 0)
        if count := len(self.tokens) // tokens_per_page - done:
            pages = np.frombuffer(self.tokens, f"V{size}", count, done * size).tolist()
            update, digest = self._running.update, self._running.digest
            for page in pages:
                update(page)
                self.hashes.append(digest())
            self.pages += pages

    def slice(self, start: int, end: int) -> bytes:
        return self.tokens[start:end].tobytes()

    def truncate(self, num_tokens: int, tokens_per_page: int) -> None:
        del self.tokens[num_tokens:]
        if num_tokens // tokens_per_page < len(self.pages):
            self._keep_pages(num_tokens // tokens_per_page)

    def copy_from(self, other: Self) -> None:
        self.tokens, self.pages, self.hashes = other.tokens[:], other.pages[:], other.hashes[:]
        self.grace, self.counted, self._running = other.grace, other.counted, other._running.copy()

    def _keep_pages(self, count: int) -> None:
        del self.pages[count:], self.hashes[count + 1 :]
        self._running = sha256(self.hashes[0] + b"".join(self.pages))


def _scope(salt: str | None, adapter: str | None) -> bytes:
    return blake2b(json.dumps([salt, adapter]).encode()).digest()


_UNSCOPED = _scope(None, None)
