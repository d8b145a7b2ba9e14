"""Snapshots of one sequence's recurrent state.

A sequence overwrites its state at every step, so another can resume only where a copy was kept.
A snapshot is a page in its group's prefix tree, under the tokens of the page that it ends in.
"""

from kvferry.cache.config import Reuse
from kvferry.cache.page import Page
from kvferry.cache.page_cache import PageCache
from kvferry.cache.retention import release_pages
from kvferry.cache.sequence import Sequence


class Snapshots:
    """Takes the snapshots of one sequence, and restores its state from one on a rewind.

    A state is a dict from each state group to its page. `live` is the one that the model updates.
    """

    def __init__(
        self, sequence: Sequence, cache: PageCache, live: dict[int, Page], reuse: Reuse
    ) -> None:
        self.wanted: list[int] = []
        """The positions at which snapshots are still to be kept, in ascending order."""
        self.awaited_at: int | None = None
        """The position whose state a hand-off will write. Until then, `live` is garbage."""
        self.held: dict[int, Page] = {}
        """The snapshot that `rewind` can go back to. It is suspended with the live pages."""
        self._sequence = sequence
        self._cache = cache
        self._live = live
        self._reuse = reuse
        self._held_at = 0
        self._prompt_tokens = len(sequence)
        self._last_in_answer: dict[int, Page] = {}
        """The latest snapshot that `hold` took past the prompt."""
        self._may_be_ahead = False
        """Whether the live state may include uncommitted tokens whose room a rewind gave back."""

    def want(self, positions: list[int]) -> None:
        self.wanted = positions

    def expect_handoff(self, position: int) -> None:
        self.awaited_at = position

    def check_commit(self, num_tokens: int) -> None:
        if self.awaited_at is not None and num_tokens < self.awaited_at:
            raise ValueError(
                f"a hand-off brings the state after {self.awaited_at} tokens, so {num_tokens} "
                "cannot be committed"
            )

    def after_commit(self, is_caching: bool) -> None:
        """Release a held snapshot that the commit has passed, and take any that was wanted."""
        position, self.awaited_at = self._sequence.num_committed, None
        self._may_be_ahead = False
        if self.held and position > self._held_at:
            self._release(self.held, self._held_at)
            self.held = {}
        if self.wanted and self.wanted[0] <= position:
            self.wanted = [later for later in self.wanted if later > position]
            if is_caching and self._can_be_matched() and (pages := self._copy()):
                self._insert(pages)
                self._release(pages, position)

    def hold(self, is_caching: bool) -> bool:
        """Take a snapshot, and hold it until the sequence commits more. False if no room."""
        if self.awaited_at is not None:
            raise ValueError("commit a hand-off's tokens before taking a snapshot")
        if self.held or not self._sequence.num_committed:
            return True
        is_caching = is_caching and self._can_be_matched()
        if is_caching:
            self._drop_last_in_answer()
        self.held, self._held_at = self._copy(), self._sequence.num_committed
        if self.held and is_caching:
            self._insert(self.held)
            if self._held_at > self._prompt_tokens:
                self._last_in_answer = self.held
        return bool(self.held)

    def rewind(self, num_tokens: int) -> None:
        """Restore the held snapshot if steps may have run past `num_tokens`, or else raise."""
        sequence = self._sequence
        if self.held and num_tokens == sequence.num_committed < sequence.capacity:
            for group, page in self.held.items():
                self._cache.mover.copy(group, page, self._live[group])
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

    def cache_live_state(self) -> None:
        """Make the live pages a snapshot, now that the sequence has ended.

        If the sequence had room for a token that was never committed, a step may have run that
        token. The state would then not match the tokens that it is cached under, so it is dropped.
        """
        sequence = self._sequence
        may_be_ahead = self._may_be_ahead or sequence.capacity > sequence.num_committed
        if not (may_be_ahead or self.awaited_at) and self._can_be_matched():
            self._insert(self._live)

    def release(self) -> None:
        """Release the live pages and any held snapshot, as the sequence is freed or suspended."""
        self._release(self.held, self._held_at)
        self._release(self._live, self._sequence.num_committed)

    def _drop_last_in_answer(self) -> None:
        """Speculative decoding takes a snapshot every step. Keeping all would flush the cache."""
        for group, page in self._last_in_answer.items():
            if not (page.holders or page.suspensions):
                self._cache.discard(group, page)
        self._last_in_answer = {}

    def _can_be_matched(self) -> bool:
        is_whole = self._sequence.num_committed % self._cache.tokens_per_page == 0
        return self._reuse == "partial" or is_whole

    def _copy(self) -> dict[int, Page]:
        """Copies of the live pages, or none if there is no room for all."""
        groups = range(len(self._cache.groups))
        fresh = self._cache.hold([[] for _ in groups], [int(g in self._live) for g in groups])
        if fresh is None:
            return {}
        for group, page in self._live.items():
            self._cache.mover.copy(group, page, fresh[group][0])
        return {group: fresh[group][0] for group in self._live}

    def _insert(self, pages: dict[int, Page]) -> None:
        sequence, size = self._sequence, self._cache.tokens_per_page
        sequence.chain.advance(size)
        index = (sequence.num_committed - 1) // size
        tokens = sequence.chain.slice(index * size, sequence.num_committed)
        for group, page in pages.items():
            self._cache.insert_snapshot(group, page, index, tokens, sequence)

    def _release(self, pages: dict[int, Page], position: int) -> None:
        index = max(position - 1, 0) // self._cache.tokens_per_page
        for group, page in pages.items():
            release_pages(self._cache, group, [page], index, self._sequence)
