"""Frees each sequence that has ended, and writes its KV to the store in the background.

The sequence is freed first, so its index slot is available at once and its pages are in the prefix
cache. A save then pins that cached prefix, as a loan to a peer does. Saves are cancelled when
requests need their pages.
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
    pinned: Sequence
    started_s: float


class Saves:
    def __init__(
        self,
        store: KVStore | None,
        cache: KVCacheManager,
        record_event: Callable[[], Event | None],
        clock: Callable[[], float],
    ) -> None:
        self._store, self._cache = store, cache
        self._record_event, self._clock = record_event, clock
        self._open: list[_Save] = []
        self._cannot_rewind = any(group.window or group.state for group in cache.groups)

    def __len__(self) -> int:
        return len(self._open)

    def free_and_save(self, sequence: Sequence, prompt_tokens: int) -> None:
        """Free a sequence, and save its KV at each position where a later prompt may continue.

        Those positions are its end, its prompt's end, and the end of its prefix hit. Nothing is
        saved for a loan, whose `prompt_tokens` is 0.
        """
        end = sequence.num_committed
        # A repeat of the prompt has to compute the last token again. Windows and recurrent state
        # cannot be rewound to do that, so they are saved one token before the prompt's end.
        positions = {sequence.num_cached, min(prompt_tokens - self._cannot_rewind, end), end}
        self._cache.free_resources(sequence)
        if self._store is not None and prompt_tokens:
            for position in sorted(positions):
                if FOLDER_TOKENS <= position <= end:
                    self._save(self._store, sequence.branch(), position)

    def poll(self) -> None:
        for save in [save for save in self._open if save.job.done()]:
            self._end(save)

    def cancel_oldest(self, *, ignore_grace: bool) -> bool:
        """Cancel the oldest save to release its pages, and return whether one was cancelled.

        A save that is younger than `GRACE_S` is spared, unless `ignore_grace` is set.
        """
        if not self._open:
            return False
        if not ignore_grace and self._clock() - self._open[0].started_s < GRACE_S:
            return False
        self._end(self._open[0])
        return True

    def _save(self, store: KVStore, pinned: Sequence, position: int) -> None:
        cache = self._cache
        if not cache.pin_prefix(pinned, position):
            return
        if (
            pinned.state is SequenceState.ACTIVE
            and pinned.num_cached > position - cache.tokens_per_page
        ):
            prompt = Prompt(pinned.chain.tokens[: pinned.num_cached], pinned.salt)
            job = store.save(prompt, cache.pages(pinned), self._record_event())
            self._open.append(_Save(job, pinned, self._clock()))
        else:
            cache.free_resources(pinned)

    def _end(self, save: _Save) -> None:
        save.job.cancel()
        self._open.remove(save)
        self._cache.free_resources(save.pinned)
