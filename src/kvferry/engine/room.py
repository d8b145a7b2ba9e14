"""How a waiting choice takes its room in the cache."""

from kvferry.cache import KVCacheManager, SequenceState
from kvferry.engine.choice import Choice


class Room:
    def __init__(self, cache: KVCacheManager, max_batch_tokens: int) -> None:
        self._cache = cache
        self._max_batch_tokens = max_batch_tokens

    def allocate(self, choice: Choice) -> bool:
        """Take an index slot and the pages for all that is missing, or nothing."""
        cache, sequence = self._cache, choice.sequence
        # Its first chunk might fit, and it would then preempt itself for ever.
        if choice.num_incoming < choice.target and not self.can_ever_fit(choice):
            return False
        if sequence.state is SequenceState.SUSPENDED:
            room = min(choice.target, sequence.num_committed + self._max_batch_tokens)
            if cache.resume(sequence, room):
                return True
            # It took its whole prompt's pages before a shrink, and now fits only chunk by chunk.
            if sequence.capacity > room and not cache.can_hold(sequence.capacity):
                cache.free_resources(sequence)
        if sequence.state is SequenceState.SUSPENDED:  # else it starts anew
            return False
        step_tokens = self._step_tokens(choice)
        if incoming := choice.num_incoming:
            room = incoming if step_tokens else choice.target
            return cache.prepare_context(sequence, room, handoff=True, handoff_tokens=incoming)
        return cache.prepare_context(
            sequence, choice.target, step_tokens, max_cached=choice.max_reusable
        )

    def can_ever_fit(self, choice: Choice) -> bool:
        return self._cache.can_hold(choice.target, self._step_tokens(choice))

    def _step_tokens(self, choice: Choice) -> int | None:
        """Only thanks to a window can a prompt fit chunk by chunk and yet not at once."""
        at_once = choice.request.send or self._cache.can_hold(choice.target)
        return None if at_once else self._max_batch_tokens
