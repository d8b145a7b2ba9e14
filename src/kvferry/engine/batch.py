"""The step being planned: which choices run, and how many tokens of each."""

from itertools import chain

import numpy as np

from kvferry.cache import KVCacheManager
from kvferry.engine.choice import Choice
from kvferry.engine.step import Step


class Batch:
    def __init__(self, max_rows: int, max_tokens: int) -> None:
        self.counts: dict[Choice, int] = {}
        self._rows_left = max_rows
        self._tokens_left = max_tokens

    @property
    def is_full(self) -> bool:
        return self._rows_left <= 0 or self._tokens_left <= 0

    def room_for(self, choice: Choice) -> int:
        return min(choice.missing, self._tokens_left)

    def add(self, choice: Choice, count: int) -> None:
        self.counts[choice] = count
        self._tokens_left -= count
        # Each draw takes a row of logits, so the draws of a large `n` count as rows.
        self._rows_left -= choice.num_draws or 1

    def to_step(self, cache: KVCacheManager) -> Step:
        """Call it after the last allocation, which may move pages."""
        sequences = [choice.sequence for choice in self.counts]
        starts = [sequence.num_committed for sequence in sequences]
        counts = list(self.counts.values())
        tokens = chain.from_iterable(map(Choice.tokens, self.counts, starts, counts))
        draws = [
            draw
            for row, (choice, count) in enumerate(self.counts.items())
            if count == choice.missing
            for draw in choice.draws(row)
        ]
        return Step(
            token_ids=np.fromiter(tokens, np.int32, sum(counts)),
            starts=np.array(starts, np.int32),
            counts=np.array(counts, np.int32),
            page_tables=tuple(cache.page_tables(sequences)),
            draws=tuple(draws),
        )
