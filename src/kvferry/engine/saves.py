"""Writes to the store what a sequence leaves in the cache when it ends.

The sequence is freed first, so its index slot and its reusable pages are available at once. A save
then pins the cached prefix, as a loan to a peer does, and gives way when requests need the room.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvferry.cache import KVCacheManager, Sequence, SequenceState
from kvferry.handoff import Prompt
from kvferry.memory import Event
from kvferry.store import Job, KVStore
from kvferry.store.names import FOLDER_TOKENS
from kvferry.store.saving import GRACE_S


class _Save(NamedTuple):
    job: Job[bool]
    held: Sequence
    started_s: float


class Saves:
    def __init__(
        self,
        store: KVStore | None,
        cache: KVCacheManager,
        fence: Callable[[], Event | None],
        clock: Callable[[], float],
    ) -> None:
        self._store, self._cache, self._fence, self._clock = store, cache, fence, clock
        self._open: list[_Save] = []
        self._is_position_bound = any(group.window or group.state for group in cache.groups)

    def __len__(self) -> int:
        return len(self._open)

    def free(self, sequence: Sequence, prompt_tokens: int) -> None:
        """Free a sequence, and save it at each position from which a later prompt may go on.

        Those are its end, its prompt's end, and where it parted from an earlier prompt.
        """
        end = sequence.num_committed
        # A repeat of the prompt must run its last token, which windows and state cannot undo.
        positions = {sequence.num_cached, min(prompt_tokens - self._is_position_bound, end), end}
        self._cache.free_resources(sequence)
        if self._store is not None and prompt_tokens:
            for position in sorted(positions):
                if FOLDER_TOKENS <= position <= end:
                    self._save(self._store, sequence.branch(), position)

    def poll(self) -> None:
        for save in [save for save in self._open if save.job.done()]:
            self._end(save)

    def give_way(self, *, at_once: bool) -> bool:
        """Cancel the oldest save, if there is one. Unless `at_once`, it first has its grace."""
        if not self._open or not (at_once or self._clock() - self._open[0].started_s >= GRACE_S):
            return False
        self._end(self._open[0])
        return True

    def _save(self, store: KVStore, held: Sequence, position: int) -> None:
        cache = self._cache
        if not cache.pin_prefix(held, position):
            return
        if (
            held.state is SequenceState.ACTIVE
            and held.num_cached > position - cache.tokens_per_page
        ):
            prompt = Prompt(held.chain.tokens[: held.num_cached], held.salt)
            job = store.save(prompt, cache.pages(held), self._fence())
            self._open.append(_Save(job, held, self._clock()))
        else:
            cache.free_resources(held)

    def _end(self, save: _Save) -> None:
        save.job.cancel()
        self._open.remove(save)
        self._cache.free_resources(save.held)
