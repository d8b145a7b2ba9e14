"""Snapshots of one sequence's recurrent state.

A sequence overwrites its state at every step, so another can resume only where a copy was kept.
A snapshot is a page in its group's prefix tree, under the tokens of the page that it ends in.
"""

from kvferry.cache.config import Reuse
from kvferry.cache.page import Page
from kvferry.cache.ranking import release_ranked
from kvferry.cache.sequence import Sequence
from kvferry.cache.store import PageStore


class Snapshots:
    """Pages are in dicts by layer group, with one for each state group."""

    def __init__(
        self, sequence: Sequence, store: PageStore, live: dict[int, Page], reuse: Reuse
    ) -> None:
        self.wanted: list[int] = []
        """The positions at which snapshots are still to be kept, in ascending order."""
        self.awaited_at: int | None = None
        """The position whose state a hand-off is to write. Until then the pages hold nothing."""
        self.held: dict[int, Page] = {}
        """The snapshot that `rewind` can go back to. It is suspended with the live pages."""
        self._sequence = sequence
        self._store = store
        self._live = live
        self._reuse = reuse
        self._held_at = 0
        self._prompt_tokens = len(sequence)
        self._last_in_answer: dict[int, Page] = {}
        self._may_be_ahead = False
        """Room that a step may have used was given back, and nothing was committed since."""

    def check_commit(self, num_tokens: int) -> None:
        if self.awaited_at is not None and num_tokens < self.awaited_at:
            raise ValueError(
                f"a hand-off brings the state after {self.awaited_at} tokens, so {num_tokens} "
                "cannot be committed"
            )

    def advance(self, is_offered: bool, now: int) -> None:
        """The state is now that of the committed tokens."""
        position, self.awaited_at = self._sequence.num_committed, None
        self._may_be_ahead = False
        if self.held and position > self._held_at:
            self._release(self.held, self._held_at, now)
            self.held = {}
        if self.wanted and self.wanted[0] <= position:
            self.wanted = [later for later in self.wanted if later > position]
            if is_offered and self._can_be_found() and (pages := self._copy()):
                self._offer(pages)
                self._release(pages, position, now)

    def hold(self, is_offered: bool) -> bool:
        """Keep a snapshot that cannot be evicted until the sequence commits more."""
        if self.awaited_at is not None:
            raise ValueError("commit a hand-off's tokens before taking a snapshot")
        if self.held or not self._sequence.num_committed:
            return True
        is_offered = is_offered and self._can_be_found()
        if is_offered:
            self._drop_last_in_answer()
        self.held, self._held_at = self._copy(), self._sequence.num_committed
        if self.held and is_offered:
            self._offer(self.held)
            if self._held_at > self._prompt_tokens:
                self._last_in_answer = self.held
        return bool(self.held)

    def rewind(self, num_tokens: int) -> None:
        """Undo what steps may have done in the room past `num_tokens`, or refuse."""
        sequence = self._sequence
        if self.held and num_tokens == sequence.num_committed < sequence.capacity:
            for group, page in self.held.items():
                self._store.mover.copy(group, page, self._live[group])
            self._may_be_ahead = False
        elif num_tokens < min(len(sequence), sequence.capacity):
            raise ValueError(
                f"cannot rewind {sequence} to {num_tokens} tokens: recurrent state goes back only "
                "to a snapshot. Call snapshot() before a step with draft tokens, then rewind to "
                f"the {sequence.num_committed} committed tokens and run the accepted ones again"
            )
        elif num_tokens < sequence.capacity:
            self._may_be_ahead = True
        self.wanted = [position for position in self.wanted if position <= num_tokens]

    def offer_live_state(self) -> None:
        """Make the sequence's own pages a snapshot, now that it has ended.

        If it had room for a token that was never committed, a step may have run that token. The
        state would then be ahead of its name, so it is dropped.
        """
        sequence = self._sequence
        may_be_ahead = self._may_be_ahead or sequence.capacity > sequence.num_committed
        if not (may_be_ahead or self.awaited_at) and self._can_be_found():
            self._offer(self._live)

    def release(self, now: int) -> None:
        """Let go of all its pages, as the sequence is freed or suspended."""
        self._release(self.held, self._held_at, now)
        self._release(self._live, self._sequence.num_committed, now)

    def _drop_last_in_answer(self) -> None:
        """Drafting takes a snapshot at every step. Were all kept, they would flush the cache."""
        for group, page in self._last_in_answer.items():
            if not (page.holders or page.suspensions):
                self._store.discard(group, page)
        self._last_in_answer = {}

    def _can_be_found(self) -> bool:
        is_whole = self._sequence.num_committed % self._store.tokens_per_page == 0
        return self._reuse == "partial" or is_whole

    def _copy(self) -> dict[int, Page]:
        """Copies of the live pages, or none if there is no room for all."""
        groups = range(len(self._store.trees))
        fresh = self._store.acquire([[] for _ in groups], [int(g in self._live) for g in groups])
        if fresh is None:
            return {}
        for group, page in self._live.items():
            self._store.mover.copy(group, page, fresh[group][0])
        return {group: fresh[group][0] for group in self._live}

    def _offer(self, pages: dict[int, Page]) -> None:
        sequence, size = self._sequence, self._store.tokens_per_page
        sequence.chain.advance(size)
        index = (sequence.num_committed - 1) // size
        tokens = sequence.chain.slice(index * size, sequence.num_committed)
        for group, page in pages.items():
            self._store.offer_snapshot(group, page, index, tokens, sequence)

    def _release(self, pages: dict[int, Page], position: int, now: int) -> None:
        index = max(position - 1, 0) // self._store.tokens_per_page
        for group, page in pages.items():
            release_ranked(self._store, group, [page], index, self._sequence, now)
