"""A sequence: the tokens of one request, and all else that its KV is found by."""

import numbers
import sys
from collections.abc import Collection, Iterable, Sized
from enum import Enum, auto
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.cache.chain import HashChain
from kvferry.cache.config import Tier
from kvferry.memory.arguments import as_int, warn, wrong_type
from kvferry.memory.content import Content, read_contents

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
    duration_s: float | None = None
    """How long the level lasts after the sequence lets go of a page. None is for ever."""

    def __post_init__(self) -> None:
        for field in ("start", "level") if self.end is None else ("start", "end", "level"):
            force_setattr(self, field, _as_number(getattr(self, field), f"a priority's {field}"))
        if self.start < 0 or (self.end is not None and self.end <= self.start):
            raise ValueError(f"a priority needs 0 <= start < end, not {self.start} to {self.end}")
        if abs(self.level) > MAX_PRIORITY:
            raise ValueError(f"a priority's level must be within ±{MAX_PRIORITY}, not {self.level}")
        if self.duration_s is not None:
            duration_s = _as_number(self.duration_s, "a priority's duration_s")
            if duration_s < 0 or self.level <= 0:
                raise ValueError(
                    "a priority that expires needs a level above 0 and a duration_s of at least 0, "
                    f"not {self.level} and {duration_s}"
                )
            force_setattr(self, "duration_s", float(min(duration_s, sys.maxsize)))


class Sequence:
    """The tokens of one request. Only sequences of equal `salt` and `adapter` share pages.

    Those two can be changed while it is WAITING, and `priorities` at any time. The other attributes
    are for reading; the manager sets them. From the page in which one of its `contents` starts, it
    shares pages only with sequences that have that content there too.
    """

    def __init__(
        self,
        tokens: Collection[int],
        *,
        salt: str | None = None,
        adapter: str | None = None,
        priorities: Iterable[Priority] = (),
        contents: Iterable[Content] = (),
    ) -> None:
        if not isinstance(tokens, list) and not isinstance(tokens, Sized):
            raise wrong_type("tokens", "a list or an array of token ids", tokens)
        if not len(tokens):
            raise ValueError("a sequence needs at least one token")
        self.priorities = priorities
        self.state = SequenceState.WAITING
        self.index_slot: int | None = None
        self.num_cached = 0
        """Tokens that its last admission found in the cache."""
        self.num_loaded: dict[Tier, int] = {}
        """Those of them that were in each tier below the device."""
        self.num_committed = 0
        """Tokens whose KV is written."""
        self.capacity = 0
        """Tokens that it has room for."""
        contents = () if contents == () else read_contents(contents, len(tokens))
        self.chain = HashChain(salt, adapter, contents)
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
    def contents(self) -> tuple[Content, ...]:
        return self.chain.contents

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
        chain = HashChain(salt, adapter, self.contents)
        chain.tokens = self.chain.tokens
        self.chain = chain

    def __len__(self) -> int:
        return len(self.chain.tokens)

    def __repr__(self) -> str:
        return (
            f"<Sequence of {len(self)} tokens, {self.num_committed} committed, {self.state.name}>"
        )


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
        return Priority(value.start, value.end, value.level, getattr(value, "duration_s", None))
    except AttributeError:
        raise wrong_type("each of priorities", "a Priority", value) from None
