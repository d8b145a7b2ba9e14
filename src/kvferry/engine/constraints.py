"""Computes which tokens a choice may draw next, given a grammar, allowed tokens or bad words.

The answer is a *mask*: one bit for each token, lowest bit first, set if the token is allowed. On a
GPU, a step's masks are computed during its forward pass, on llguidance's threads and without the
GIL.
"""

from __future__ import annotations

import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import cgroups

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Masks = NDArray[np.uint8]

_MAX_THREADS = 16
# An ambiguous grammar can take a second for one mask, and the whole batch waits for it. So when a
# batch's masks take longer than usual plus some slack, its grammars are next timed one by one.
_USUAL_MASK_S, _BATCH_SLACK_S = 0.002, 0.02
# A timed request fails once its masks have exceeded `_SLOW_MASK_S` by `_ALLOWANCE_S` in total.
_SLOW_MASK_S, _ALLOWANCE_S = 0.005, 0.25


class Constraint:
    """The rules that all the choices of one request must obey.

    `matcher` is at the start of its grammar and stays there: each `Guide` advances its own copy.
    """

    def __init__(
        self,
        vocab_size: int,
        matcher: LLMatcher | None = None,
        allowed: Collection[int] | None = None,
        bad_words: Iterable[Sequence[int]] = (),
    ) -> None:
        self.matcher = matcher
        self.vocab_size = vocab_size
        self.error: str | None = None
        """Why no further token can be drawn. The scheduler then fails the request."""
        self.is_timed = False
        """Whether its masks are computed and timed one at a time, because they may be slow."""
        self._excess_s = 0.0
        self._completions: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        """Maps a bad word without its last token to the tokens that would complete a bad word."""
        for word in bad_words:
            self._completions[tuple(word[:-1])].append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._completions} - {0}
        self._fixed_mask: Masks | None = None
        if allowed is not None or () in self._completions:
            bits = np.zeros(vocab_size, bool)
            bits[slice(None) if allowed is None else list(allowed)] = True
            bits[self._completions.pop((), [])] = False
            self._fixed_mask = np.packbits(bits, bitorder="little")

    def narrow(self, mask: Masks, generated: Sequence[int]) -> None:
        """Clear the tokens that `allowed` and `bad_words` rule out, after the grammar's pass."""
        if self._fixed_mask is None and not self._completions:
            return
        if self._fixed_mask is not None:
            mask[: len(self._fixed_mask)] &= self._fixed_mask
        for length in self._prefix_lengths:
            if length <= len(generated):
                for token in self._completions.get(tuple(generated[-length:]), ()):
                    mask[token // 8] &= 0xFF ^ 1 << token % 8
        if not np.unpackbits(mask, count=self.vocab_size, bitorder="little").any():
            self.error = (
                "the grammar, allowed_token_ids and bad_words together rule out every token"
            )

    def note_mask_time(self, cpu_s: float) -> None:
        self._excess_s = max(0.0, self._excess_s + cpu_s - _SLOW_MASK_S)
        self.is_timed = self._excess_s > 0
        if self._excess_s > _ALLOWANCE_S:
            self.error = "the grammar takes too long over each token: make it less ambiguous"


class Guide:
    """One choice's position in its request's constraint."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.has_ended = False
        """The choice has ended. A step launched ahead may still draw for it, but needs no mask."""
        self._num_consumed = 0

    @functools.cached_property
    def matcher(self) -> LLMatcher:
        """The choice's own matcher. It is copied on first use, so a waiting choice has none."""
        assert self.constraint.matcher is not None
        return self.constraint.matcher.deep_copy()

    def take_new(self, generated: Sequence[int]) -> Sequence[int]:
        """Return the tokens that the matcher has not seen. The caller must feed them to it."""
        start, self._num_consumed = self._num_consumed, len(generated)
        return generated[start:]


def mask_bytes(vocab_size: int) -> int:
    """The size of one mask. llguidance writes whole 32-bit words."""
    return -(-vocab_size // 32) * 4


def fill_masks(
    guides: Mapping[Guide, Sequence[int]],
    masks: Masks,
    before_masks: Callable[[], None] | None = None,
) -> None:
    """Write one row of `masks` for each guide, given the tokens that its choice has generated.

    If a constraint has an `error`, its mask allows every token. The step then completes normally
    for the other requests, and the scheduler discards this request's token. `before_masks` is as
    in `StepHandle.draw`.
    """
    masks[:] = 0xFF
    rows = [(guide, row) for row, guide in enumerate(guides) if guide.constraint.matcher]
    timed = [(guide, row) for guide, row in rows if guide.constraint.is_timed]
    if batch := [(guide, row) for guide, row in rows if not guide.constraint.is_timed]:
        _fill_together(batch, guides, masks, before_masks)
    for guide, row in timed:
        if guide.constraint.error is None:
            started_s = time.thread_time()
            # Unlike `consume_tokens`, this accepts more end tokens after the grammar has ended,
            # which a request with `ignore_eos` draws.
            for token in guide.take_new(guides[guide]):
                guide.matcher.consume_token(token)
            guide.matcher.unsafe_compute_mask_ptr(masks[row].ctypes.data, masks.shape[1])
            guide.constraint.note_mask_time(time.thread_time() - started_s)
    for row, (guide, generated) in enumerate(guides.items()):
        constraint = guide.constraint
        if constraint.matcher and guide.matcher.is_error():
            constraint.error = "the grammar is too complex: " + first_line(
                guide.matcher.get_error()
            )
        constraint.narrow(masks[row], generated)
        if constraint.error is not None:
            masks[row] = 0xFF


def first_line(error: str) -> str:
    """The message of an llguidance error, without the dump of its state that follows."""
    return error.strip().partition("\n")[0]


def _fill_together(
    rows: list[tuple[Guide, int]],
    generated: Mapping[Guide, Sequence[int]],
    masks: Masks,
    before_masks: Callable[[], None] | None,
) -> None:
    started_s, executor = time.monotonic(), _executor()
    # A mask is computed for every generated token, so each matcher is at most one token behind.
    drawn = [(each.matcher, token) for each, _ in rows for token in each.take_new(generated[each])]
    if drawn:
        executor.consume_token_par(drawn)
    matchers = [(guide.matcher, row) for guide, row in rows]
    if before_masks:
        before_masks()
    executor.unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks.shape[1], len(masks))
    if time.monotonic() - started_s > _BATCH_SLACK_S + _USUAL_MASK_S * len(rows) / _num_threads():
        for guide, _ in rows:
            guide.constraint.is_timed = True


@functools.cache
def _executor() -> LLExecutor:
    from llguidance import LLExecutor

    return LLExecutor(_num_threads())


@functools.cache
def _num_threads() -> int:
    return max(1, int(min(_MAX_THREADS, len(os.sched_getaffinity(0)), cgroups.cpu_limit())))
