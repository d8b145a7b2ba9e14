"""Which tokens a choice may draw next, under a grammar, a list of allowed tokens or bad words.

The answer is a *mask*: one bit for each token, lowest bit first. On a GPU the masks of a step are
computed while its forward pass runs, on llguidance's threads and without the GIL.
"""

from __future__ import annotations

import functools
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvferry.memory import cgroups

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Masks = NDArray[np.uint8]

_MAX_THREADS = 16
# A mask takes up to two milliseconds, but an ambiguous grammar's can take a second, and the
# whole batch waits for it. After a slow batch its grammars are timed one by one, and a request
# fails once its masks have used up their allowance of CPU time.
_USUAL_MASK_S, _SLOW_MASK_S, _BATCH_SLACK_S, _ALLOWANCE_S = 0.002, 0.005, 0.02, 0.25


class Constraint:
    """What all the choices of one request must obey. `matcher` is at its grammar's start."""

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
        """Why its grammar cannot go on. The request then fails."""
        self.is_timed = False
        self._excess_s = 0.0
        self._completions: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        """By all but the last token of a bad word: the tokens that would complete it."""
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
        """Clear what the lists of tokens rule out from a mask that the grammar has filled."""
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
    """One choice's way through its request's constraint."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.has_ended = False
        """Its choice has ended, though a step that was launched ahead may still draw for it."""
        self._num_followed = 0

    @functools.cached_property
    def matcher(self) -> LLMatcher:
        """Copied at the first draw, so that a choice that waits takes no memory for it."""
        assert self.constraint.matcher is not None
        return self.constraint.matcher.deep_copy()

    def take_new(self, generated: Sequence[int]) -> Sequence[int]:
        """The tokens that the matcher has not been given yet."""
        start, self._num_followed = self._num_followed, len(generated)
        return generated[start:]


def mask_bytes(vocab_size: int) -> int:
    """llguidance writes whole 32-bit words."""
    return -(-vocab_size // 32) * 4


def fill_masks(guides: Mapping[Guide, Sequence[int]], masks: Masks) -> None:
    """Write a row of `masks` for each guide, given the tokens that its choice has generated.

    A guide whose constraint has an `error` afterwards is allowed every token.
    """
    masks[:] = 0xFF
    rows = [(guide, row) for row, guide in enumerate(guides) if guide.constraint.matcher]
    timed = [(guide, row) for guide, row in rows if guide.constraint.is_timed]
    if batch := [(guide, row) for guide, row in rows if not guide.constraint.is_timed]:
        _fill_together(batch, guides, masks)
    for guide, row in timed:
        if guide.constraint.error is None:
            started_s = time.thread_time()
            guide.matcher.consume_tokens(list(guide.take_new(guides[guide])))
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
    """The rest of an llguidance error is a dump of its state."""
    return error.strip().partition("\n")[0]


def _fill_together(
    rows: list[tuple[Guide, int]], generated: Mapping[Guide, Sequence[int]], masks: Masks
) -> None:
    started_s, executor = time.monotonic(), _executor()
    # A guide is asked once a token, so no matcher has more than one to catch up with.
    drawn = [(each.matcher, token) for each, _ in rows for token in each.take_new(generated[each])]
    if drawn:
        executor.consume_token_par(drawn)
    matchers = [(guide.matcher, row) for guide, row in rows]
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
