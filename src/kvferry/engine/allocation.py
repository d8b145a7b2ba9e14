"""Gets a waiting choice its index slot and pages from the cache manager."""

from kvferry.cache import KVCacheManager, SequenceState
from kvferry.engine.choice import Choice
from kvferry.engine.saves import Saves


class Allocator:
    def __init__(self, cache: KVCacheManager, saves: Saves, max_batch_tokens: int) -> None:
        self._cache, self._saves = cache, saves
        self._max_batch_tokens = max_batch_tokens

    def allocate(self, choice: Choice) -> bool:
        """Allocate all that the choice needs, or nothing. This may cancel saves to make room."""
        while not self._try_allocate(choice):
            if not self._saves.cancel_oldest(ignore_grace=False):
                return False
        return True

    def can_ever_fit(self, choice: Choice) -> bool:
        """Whether the choice would fit if it had the whole cache to itself."""
        return self._cache.can_hold(choice.target, self._step_tokens(choice))

    def _try_allocate(self, choice: Choice) -> bool:
        cache, sequence = self._cache, choice.sequence
        # If only the first prefill chunk fitted, the choice would preempt itself for ever.
        if choice.num_incoming < choice.target and not self.can_ever_fit(choice):
            return False
        if sequence.state is SequenceState.SUSPENDED:
            num_tokens = min(choice.target, sequence.num_committed + self._max_batch_tokens)
            if cache.resume(sequence, num_tokens):
                return True
            # The sequence reserved its whole prompt before the cache shrank. It now fits only one
            # prefill chunk at a time, so it has to start again.
            if sequence.capacity > num_tokens and not cache.can_hold(sequence.capacity):
                cache.free_resources(sequence)
        if sequence.state is SequenceState.SUSPENDED:  # still suspended: it waits for free pages
            return False
        step_tokens = self._step_tokens(choice)
        if incoming := choice.num_incoming:
            num_tokens = incoming if step_tokens else choice.target
            return cache.prepare_context(
                sequence, num_tokens, handoff=True, handoff_tokens=incoming
            )
        return cache.prepare_context(
            sequence, choice.target, step_tokens, max_cached=choice.max_reusable
        )

    def _step_tokens(self, choice: Choice) -> int | None:
        """How many tokens to reserve at a time, or None to reserve the whole prompt.

        With a sliding window, a prompt that does not fit at once may still fit one prefill chunk at
        a time, because pages behind the window are freed as it advances.
        """
        at_once = choice.request.send or self._cache.can_hold(choice.target)
        return None if at_once else self._max_batch_tokens
