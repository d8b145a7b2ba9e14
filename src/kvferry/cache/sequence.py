"""A sequence: its tokens, and the salt, adapter and contents that its KV also depends on."""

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
    """Where a sequence stands with its manager. Only the manager's methods change it.

    | From | By | To |
    |---|---|---|
    | WAITING | `prepare_context` | ACTIVE or LOADING |
    | LOADING | `poll` | ACTIVE, or WAITING if a page came back corrupt |
    | ACTIVE | `suspend` | SUSPENDED |
    | SUSPENDED | `resume` | ACTIVE or LOADING, or WAITING if a page was lost |
    | any | `free_resources` | WAITING |
    """

    WAITING = auto()
    """The sequence is not admitted, and holds nothing."""
    LOADING = auto()
    """The sequence holds its pages, but tier copies still use some. Do not touch them yet."""
    ACTIVE = auto()
    """The sequence holds its pages on the device, and the model may read and write them."""
    SUSPENDED = auto()
    """The sequence has no index slot, and its pages move to lower tiers as others need room."""


class Priority(Struct, frozen=True):
    """An eviction priority for the tokens `[start, end)` of a sequence.

    Pages of a lower `level` are evicted first, and tokens that no priority covers have level 0. A
    page takes the highest level of any token in it or after it, in any sequence that has used it.
    Raises `ValueError` for an empty range, or a level or a duration that is out of bounds.
    """

    start: int
    """The position of the first token."""
    end: int | None
    """The position after the last token, or None for all tokens, generated ones included."""
    level: int
    """From -100 to 100."""
    duration_s: float | None = None
    """How long the level lasts after the sequence releases a page, or None for no limit. Only a
    level above 0 can have a duration."""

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
    """The tokens of one choice of one request, for which a `KVCacheManager` keeps pages.

    `tokens` is a list or an array of at least one id, each from 0 to 2**32 - 1; other ids raise
    `ValueError`. `len(sequence)` is the number of tokens. Two sequences share the pages of a common
    prefix only if their `salt` and `adapter` are equal, and so are their `contents` in that prefix.

    The manager sets `state`, `index_slot` and the counts of tokens, so only read those.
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
        """Whether the sequence holds pages, and whether the model may use them."""
        self.index_slot: int | None = None
        """The sequence's row of the page table, or None if it has none."""
        self.num_cached = 0
        """How many leading tokens the last admission found in the cache."""
        self.num_loaded: dict[Tier, int] = {}
        """How many of `num_cached` had to be loaded from each tier below the device."""
        self.num_committed = 0
        """How many leading tokens have their KV written, cached tokens included."""
        self.capacity = 0
        """How many tokens the sequence has reserved room for."""
        contents = () if contents == () else read_contents(contents, len(tokens))
        self.chain = HashChain(salt, adapter, contents)
        """Internal: the tokens and their hashes."""
        self.extend(tokens)

    @property
    def salt(self) -> str | None:
        """A string that keeps prefixes apart, such as a tenant's id, like vLLM's `cache_salt`.

        Changing it raises `ValueError` unless the sequence is WAITING.
        """
        return self.chain.salt

    @salt.setter
    def salt(self, salt: str | None) -> None:
        if hasattr(self, "chain"):  # a subclass may set it before it calls our constructor
            self._rescope(salt, self.adapter)

    @property
    def adapter(self) -> str | None:
        """The id of the adapter, such as a LoRA, with which the KV is computed.

        Changing it raises `ValueError` unless the sequence is WAITING.
        """
        return self.chain.adapter

    @adapter.setter
    def adapter(self, adapter: str | None) -> None:
        if hasattr(self, "chain"):
            self._rescope(self.salt, adapter)

    @property
    def contents(self) -> tuple[Content, ...]:
        """The ranges of placeholder tokens, such as an image's, with a digest of what each means.

        From the page in which a content starts, the sequence shares pages only with sequences that
        have the same content there.
        """
        return self.chain.contents

    @property
    def priorities(self) -> tuple[Priority, ...]:
        """The eviction priorities. Set them at any time: they apply as pages are released."""
        return self._priorities

    @priorities.setter
    def priorities(self, priorities: Iterable[Priority]) -> None:
        self._priorities = tuple(map(_as_priority, priorities))

    def extend(self, tokens: Collection[int]) -> None:
        """Append generated or draft tokens. `KVCacheManager.resize_context` makes room for them.

        Raises `ValueError` unless `tokens` is a flat list or array of ids from 0 to 2**32 - 1.
        """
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
        """Internal: a WAITING sequence with the same tokens, salt, adapter and so on."""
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
    """Accept any real number but NaN, as a priority's fields are only compared and scaled."""
    is_fraction = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return float(value) if is_fraction and value == value else as_int(value, name)


def _as_priority(value: Any) -> Priority:
    if isinstance(value, Priority):
        return value
    try:
        return Priority(value.start, value.end, value.level, getattr(value, "duration_s", None))
    except AttributeError:
        raise wrong_type("each of priorities", "a Priority", value) from None
