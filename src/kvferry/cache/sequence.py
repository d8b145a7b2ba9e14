"""A sequence: the tokens of one request, and their hash chain."""

import json
import numbers
from array import array
from collections.abc import Collection, Iterable, Sized
from enum import Enum, auto
from hashlib import blake2b, sha256
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.memory.arguments import as_int, warn, wrong_type

TOKEN_BYTES = 4
MAX_PRIORITY = 100
_UNORDERED = (set, frozenset, dict)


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
        for field in ("start", "level") if self.end is None else ("start", "end", "level"):
            force_setattr(self, field, _as_number(getattr(self, field), f"a priority's {field}"))
        if self.start < 0 or (self.end is not None and self.end <= self.start):
            raise ValueError(f"a priority needs 0 <= start < end, not {self.start} to {self.end}")
        if abs(self.level) > MAX_PRIORITY:
            raise ValueError(f"a priority's level must be within ±{MAX_PRIORITY}, not {self.level}")


class Sequence:
    """The tokens of one request. Only sequences of equal `salt` and `adapter` share pages.

    Those two can be changed while it is WAITING, and `priorities` at any time. The other attributes
    are for reading; the manager sets them.
    """

    def __init__(
        self,
        tokens: Collection[int],
        *,
        salt: str | None = None,
        adapter: str | None = None,
        priorities: Iterable[Priority] = (),
    ) -> None:
        if not isinstance(tokens, Sized):
            raise wrong_type("tokens", "a list or an array of token ids", tokens)
        if not len(tokens):
            raise ValueError("a sequence needs at least one token")
        self.priorities = priorities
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

    @property
    def salt(self) -> str | None:
        return self.chain.salt

    @salt.setter
    def salt(self, salt: str | None) -> None:
        if hasattr(self, "chain"):  # a subclass may set it before it calls our constructor
            self._rescope(salt, self.adapter)

    @property
    def adapter(self) -> str | None:
        return self.chain.adapter

    @adapter.setter
    def adapter(self, adapter: str | None) -> None:
        if hasattr(self, "chain"):
            self._rescope(self.salt, adapter)

    @property
    def priorities(self) -> tuple[Priority, ...]:
        return self._priorities

    @priorities.setter
    def priorities(self, priorities: Iterable[Priority]) -> None:
        self._priorities = tuple(map(_as_priority, priorities))

    def extend(self, tokens: Collection[int]) -> None:
        """Append generated or draft tokens."""
        if not isinstance(tokens, list):
            if isinstance(tokens, np.ndarray) and tokens.dtype == np.uint32 and tokens.ndim == 1:
                self.chain.tokens.frombytes(tokens.tobytes())
                return
            if isinstance(tokens, _UNORDERED):
                warn(
                    f"tokens are a {type(tokens).__name__}, which may not hold the prompt in order"
                )
        try:
            self.chain.tokens.fromlist(tokens if isinstance(tokens, list) else list(tokens))
        except (OverflowError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"token ids must be a flat list of integers from 0 to 2**32 - 1: {error}"
            ) from None

    def branch(self) -> "Sequence":
        """Internal: a WAITING sequence with the same tokens, scope and priorities."""
        child = Sequence([0], priorities=self.priorities)
        child.chain = self.chain.copy()
        return child

    def __copy__(self) -> Self:
        """A copy has its own tokens. Whatever its state says, it holds nothing in any manager."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), chain=self.chain.copy())
        return other

    def _rescope(self, salt: str | None, adapter: str | None) -> None:
        if (salt, adapter) == (self.salt, self.adapter):
            return
        if self.state is not SequenceState.WAITING:
            raise ValueError(f"{self} has KV of its old salt and adapter: free it to change them")
        chain = HashChain(salt, adapter)
        chain.tokens = self.chain.tokens
        self.chain = chain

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
        self.salt = salt
        self.adapter = adapter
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

    def truncate(self, num_tokens: int) -> None:
        del self.tokens[num_tokens:]
        # The pages' size is that of whichever manager last hashed them.
        if self.pages and (count := num_tokens * TOKEN_BYTES // len(self.pages[0])) < len(
            self.pages
        ):
            self._keep_pages(count)

    def copy(self) -> "HashChain":
        other = object.__new__(HashChain)
        vars(other).update(vars(self), _running=self._running.copy())
        other.tokens, other.pages, other.hashes = self.tokens[:], self.pages[:], self.hashes[:]
        return other

    def __getstate__(self) -> dict[str, Any]:
        """A running hash cannot be pickled, so it is taken again from the pages."""
        return {name: value for name, value in vars(self).items() if name != "_running"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._keep_pages(len(self.pages))

    def _keep_pages(self, count: int) -> None:
        del self.pages[count:], self.hashes[count + 1 :]
        self._running = sha256(self.hashes[0] + b"".join(self.pages))


def check_sequence(sequence: object) -> None:
    if not isinstance(sequence, Sequence):
        raise wrong_type("sequence", "a kvferry.cache.Sequence", sequence)


def _as_number(value: Any, name: str) -> float:
    """Fractions are in order, as these are only compared and scaled. NaN is not."""
    is_fraction = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return float(value) if is_fraction and value == value else as_int(value, name)


def _as_priority(value: Any) -> Priority:
    if isinstance(value, Priority):
        return value
    try:
        return Priority(value.start, value.end, value.level)
    except AttributeError:
        raise wrong_type("each of priorities", "a Priority", value) from None


def _scope(salt: str | None, adapter: str | None) -> bytes:
    try:
        return blake2b(json.dumps([salt, adapter]).encode()).digest()
    except TypeError:
        raise wrong_type("salt and adapter", "strings or None", (salt, adapter)) from None


_UNSCOPED = _scope(None, None)
