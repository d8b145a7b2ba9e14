"""The scheduler's record of each step, from when it is planned until it completes."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvferry.cache import KVCacheManager
from kvferry.engine.choice import Choice
from kvferry.engine.step import Draw, Handed, Scoring, Step


class Entry(NamedTuple):
    """Where one choice's inputs are in a `Step`, and so where its outputs are in the `Result`."""

    sequence_index: int
    num_tokens: int
    draws: range
    """Indices into the step's `draws`. The next two fields index `exports` and `scorings`."""
    export: int | None
    scoring: int | None


class Batch:
    """The choices of one step, and what is left of the step's budget."""

    def __init__(
        self, max_size: int, max_tokens: int, max_scored_tokens: int | None = None
    ) -> None:
        self.counts: dict[Choice, int] = {}
        """How many tokens each choice computes. With 0, it only draws from handed-off features."""
        self.entries: dict[Choice, Entry] = {}
        self.must_end_first = False
        """Whether this step must complete before the next one is planned."""
        self._size_left = max_size
        self._tokens_left = max_tokens
        self._scored_tokens_left = max_scored_tokens or max_tokens

    @property
    def is_full(self) -> bool:
        return self._size_left <= 0 or self._tokens_left <= 0

    def tokens_for(self, choice: Choice) -> int:
        """How many of the choice's missing tokens fit in this step."""
        count = min(choice.num_missing, self._tokens_left)
        if choice.scores and choice.has_unscored:
            return min(count, self._scored_tokens_left)
        return count

    def add(self, choice: Choice, count: int) -> None:
        self.counts[choice] = count
        self._tokens_left -= count
        if choice.scores and choice.has_unscored:
            self._scored_tokens_left -= count
        # Each draw needs its own logits, so all `n` first draws count against the batch size.
        self._size_left -= choice.num_draws or 1

    def drop(self, choice: Choice) -> None:
        self.counts.pop(choice, None)
        self.entries.pop(choice, None)

    def launch(self, cache: KVCacheManager) -> Step:
        """Build the step, and count its tokens and draws as in flight on each choice.

        Call this after the step's last allocation, because an allocation may move pages.
        """
        running = [choice for choice, count in self.counts.items() if count]
        handed = [choice for choice, count in self.counts.items() if not count]
        starts = [choice.position for choice in running]
        tokens: list[int] = []
        draws: list[Draw] = []
        exports: list[int] = []
        scorings: list[Scoring] = []
        for sequence_index, choice in enumerate(running + handed):
            count, first_draw, export = self.counts[choice], len(draws), None
            tokens += choice.tokens(count)
            scored = None
            if choice.scores and (scoring := choice.scoring(sequence_index, count)):
                scored = len(scorings)
                scorings.append(scoring)
            if count == choice.num_missing and choice.request.send:
                export = len(exports)
                exports.append(sequence_index)
            elif count == choice.num_missing:
                draws += choice.draws(sequence_index)
                choice.draws_in_flight, choice.last_draw = choice.draws_in_flight + 1, first_draw
            choice.tokens_in_flight += count
            self.entries[choice] = Entry(
                sequence_index, count, range(first_draw, len(draws)), export, scored
            )
            # A fork copies its parent's recurrent state, which a later step would have changed.
            self.must_end_first |= len(draws) > first_draw + 1
        # A step that only draws ends sooner than the next one could be planned.
        self.must_end_first |= not running
        return Step(
            token_ids=np.array(tokens, np.int32),
            starts=np.array(starts, np.int32),
            counts=np.array([self.counts[choice] for choice in running], np.int32),
            page_tables=tuple(cache.page_tables([choice.sequence for choice in running])),
            draws=tuple(draws),
            handed=tuple(Handed(choice.features or b"", choice.target) for choice in handed),
            exports=tuple(exports),
            scorings=tuple(scorings),
        )

    def drain(self) -> Iterator[tuple[Choice, Entry]]:
        """Take each choice out of flight once the step has ended.

        The caller may drop choices while it iterates, and those are then skipped.
        """
        entries = self.entries
        while entries:
            choice = next(iter(entries))
            entry = entries.pop(choice)
            choice.tokens_in_flight -= entry.num_tokens
            choice.draws_in_flight -= bool(entry.draws)
            yield choice, entry


class Pipeline:
    """The batch that is being planned, and the batches in flight, oldest first."""

    def __init__(self) -> None:
        self.planned = Batch(0, 0)
        self.in_flight: deque[Batch] = deque()

    @property
    def is_blocked(self) -> bool:
        """Whether a step in flight must complete before another is planned."""
        return any(batch.must_end_first for batch in self.in_flight)

    def drop(self, choice: Choice) -> None:
        """Take a choice out of every batch. Results that still come for it are ignored."""
        for batch in (self.planned, *self.in_flight):
            batch.drop(choice)
