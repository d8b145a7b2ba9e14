"""Counts what sequences ask of a cache, for its hit statistics and its eviction policy."""

import math
import reprlib
from itertools import islice
from typing import Any

from kvferry.cache.page import SUSPENDED_RETENTION
from kvferry.cache.policy import POLICIES, EvictionPolicy
from kvferry.cache.sequence import Sequence
from kvferry.errors import KVFerryError
from kvferry.memory.arguments import warn

_MAX_GRACE = SUSPENDED_RETENTION // 2
"""A page with a higher retention than those of suspended sequences could never be evicted."""


class Usage:
    def __init__(self, eviction: str | EvictionPolicy) -> None:
        self.now = 0
        """The clock for retention: the number of pages that sequences have asked for so far."""
        self.queried_tokens = self.hit_tokens = 0
        self._policy = (
            POLICIES[eviction]() if isinstance(eviction, str) else _CheckedPolicy(eviction)
        )

    def count_prompt(self, sequence: Sequence, capacity: int) -> None:
        """Count a prompt and ask the policy about it, once however often it is admitted.

        `capacity` is passed on to the policy. If the policy raises, nothing is counted.
        """
        chain = sequence.chain
        if not chain.is_counted:
            chain.grace = self._policy.grace(chain.hashes[1:], self.now, capacity)
            chain.is_counted = True
            self.queried_tokens += len(chain.tokens)
            self.hit_tokens += sequence.num_cached
            self.now += len(chain.pages)

    def count_growth(self, sequence: Sequence, start: int, end: int) -> None:
        """Count a sequence's new pages `[start, end)`, except those counted with its prompt."""
        self.now += max(0, end - max(start, len(sequence.chain.grace)))


class _CheckedPolicy:
    """Wraps a user's policy, and checks each answer at once.

    An answer is used only when pages are released, and an error then could not be undone.
    """

    def __init__(self, policy: EvictionPolicy) -> None:
        self._policy = policy

    def grace(self, hashes: list[bytes], now: int, capacity: int) -> list[int]:
        name, num_pages = f"{type(self._policy).__name__}.grace", len(hashes)
        answer = self._policy.grace(hashes, now, capacity)
        try:
            grace = _as_grace(answer)
        except (TypeError, ValueError, OverflowError):
            raise KVFerryError(
                f"{name} must return a number for each hash, not {reprlib.repr(answer)}"
            ) from None
        if len(grace) != num_pages:
            warn(f"{name} did not return one number for each hash")
        return grace


def _as_grace(answer: Any) -> list[Any]:
    """Convert an answer to Python numbers within `_MAX_GRACE`. Fractions are allowed."""
    grace = list(islice(answer, len(answer)))  # `len` refuses a generator, which might never end
    if set(map(type, grace)) <= {int} and max(map(abs, grace), default=0) <= _MAX_GRACE:
        return grace
    if any(map(math.isnan, grace)):  # `isnan` raises TypeError for what is not a number
        raise ValueError("NaN")
    plain = (
        int(each) if math.isfinite(each) and each == int(each) else float(each) for each in grace
    )
    return [min(max(each, -_MAX_GRACE), _MAX_GRACE) for each in plain]
