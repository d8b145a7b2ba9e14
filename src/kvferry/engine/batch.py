"""One step as the scheduler knows it, from its planning until it completes."""

from typing import NamedTuple

import numpy as np

from kvferry.cache import KVCacheManager
from kvferry.engine.choice import Choice
from kvferry.engine.step import Draw, Handed, Scoring, Step


class Entry(NamedTuple):
    """One choice's part in a step."""

    row: int
    num_tokens: int
    draws: range
    export: int | None
    scoring: int | None


class Batch:
    def __init__(
        self, max_rows: int, max_tokens: int, max_scored_tokens: int | None = None
    ) -> None:
        self.counts: dict[Choice, int] = {}
        """The tokens that each choice is to run. With none, it draws from its hand-off."""
        self.entries: dict[Choice, Entry] = {}
        self.must_end_first = False
        """Whether the next step has to wait for this one's outcome."""
        self._rows_left = max_rows
        self._tokens_left = max_tokens
        self._scored_tokens_left = max_scored_tokens or max_tokens

    @property
    def is_full(self) -> bool:
        return self._rows_left <= 0 or self._tokens_left <= 0

    def room_for(self, choice: Choice) -> int:
        room = min(choice.missing, self._tokens_left)
        return (
            min(room, self._scored_tokens_left) if choice.scores and choice.has_unscored else room
        )

    def add(self, choice: Choice, count: int) -> None:
        self.counts[choice] = count
        self._tokens_left -= count
        if choice.scores and choice.has_unscored:
            self._scored_tokens_left -= count
        # Each draw takes a row of logits, so the draws of a large `n` count as rows.
        self._rows_left -= choice.num_draws or 1

    def drop(self, choice: Choice) -> None:
        self.counts.pop(choice, None)
        self.entries.pop(choice, None)

    def launch(self, cache: KVCacheManager) -> Step:
        """Put the choices in flight. Call it after the last allocation, which may move pages."""
        running = [choice for choice, count in self.counts.items() if count]
        handed = [choice for choice, count in self.counts.items() if not count]
        starts = [choice.position for choice in running]
        tokens: list[int] = []
        draws: list[Draw] = []
        exports: list[int] = []
        scorings: list[Scoring] = []
        for row, choice in enumerate(running + handed):
            count, first_draw, export = self.counts[choice], len(draws), None
            tokens += choice.tokens(count)
            scored = None
            if choice.scores and (scoring := choice.scoring(row, count)):
                scored = len(scorings)
                scorings.append(scoring)
            if count == choice.missing and choice.request.send:
                export = len(exports)
                exports.append(row)
            elif count == choice.missing:
                draws += choice.draws(row)
                choice.draws_in_flight, choice.last_draw = choice.draws_in_flight + 1, first_draw
            choice.tokens_in_flight += count
            self.entries[choice] = Entry(row, count, range(first_draw, len(draws)), export, scored)
            # A fork copies its parent's recurrent state, which a later step would have changed.
            self.must_end_first |= len(draws) > first_draw + 1
        # A step that only draws is over before the next could be planned.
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
