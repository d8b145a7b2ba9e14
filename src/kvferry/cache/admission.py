"""Admitting a sequence: choose a prefix match, hold its pages, and register the sequence."""

from msgspec import Struct

from kvferry.cache.config import Reuse
from kvferry.cache.match import Match, Matcher
from kvferry.cache.page_cache import PageCache
from kvferry.cache.registry import SequenceRegistry
from kvferry.cache.sequence import Sequence, SequenceState, check_sequence
from kvferry.cache.sequence_pages import SequencePages
from kvferry.memory.arguments import as_int


class Limits(Struct, frozen=True):
    """The arguments of `prepare_context`, checked and with their defaults filled in."""

    num_tokens: int
    step_tokens: int | None
    max_cached: int
    is_handoff: bool
    handoff_tokens: int
    """The KV up to here is matched or handed off. It is 0 without a hand-off."""


def read_limits(
    sequence: Sequence,
    num_tokens: int | None,
    step_tokens: int | None,
    handoff: bool,
    handoff_tokens: int | None,
    max_cached: int | None,
) -> Limits:
    check_sequence(sequence)
    if sequence.state is not SequenceState.WAITING:
        raise ValueError(f"{sequence} must be WAITING to be admitted")
    length = len(sequence)
    end = length if num_tokens is None else as_int(num_tokens, "num_tokens")
    step_tokens = None if step_tokens is None else as_int(step_tokens, "step_tokens")
    last = length - 1 if handoff_tokens is None else as_int(handoff_tokens, "handoff_tokens")
    if not 0 <= last <= length or (handoff_tokens is not None and not handoff):
        raise ValueError(f"handoff_tokens needs handoff=True, and is from 0 to {length}")
    handed_off = last if handoff else 0
    if end < handed_off or (step_tokens is not None and (step_tokens < 1 or handoff)):
        raise ValueError(
            f"num_tokens must be at least {handed_off}, and step_tokens positive and not given "
            f"for a hand-off: got {num_tokens} and {step_tokens}"
        )
    if (most := last if max_cached is None else as_int(max_cached, "max_cached")) < 0:
        raise ValueError(f"max_cached must be at least 0, not {max_cached}")
    return Limits(end, step_tokens, min(end, last, most), bool(handoff), handed_off)


class Admission:
    """The ways in which a WAITING sequence gets pages. Each is all or nothing."""

    def __init__(self, cache: PageCache, registry: SequenceRegistry, reuse: Reuse) -> None:
        self._cache = cache
        self._registry = registry
        self._reuse = reuse
        self._matcher = Matcher(cache, reuse)

    def probe(self, sequence: Sequence) -> int:
        check_sequence(sequence)
        return self._matcher.match(sequence.chain, len(sequence) - 1, 0)[0].num_tokens

    def admit(self, sequence: Sequence, limits: Limits) -> bool:
        if not self._registry.has_free_slot:
            return False
        handoff_tokens = limits.handoff_tokens
        matches = self._matcher.match(sequence.chain, limits.max_cached, handoff_tokens)
        # Resuming from a snapshot takes room for both the snapshot and its copy. If that is short,
        # waiting beats computing the whole prompt, unless no sequence is left to free any room.
        if matches[-1].sources and not self._registry.holds_pages:
            matches.append(self._matcher.empty_match())
        for match in matches:
            num_cached, capacity = match.num_tokens, limits.num_tokens
            if limits.step_tokens is not None:
                capacity = min(capacity, num_cached + limits.step_tokens)
            if pages := self._hold(sequence, match, max(num_cached, handoff_tokens), capacity):
                if self._cache.state_groups:
                    pages.want_snapshots(
                        self._matcher.plan_snapshots(sequence.chain, num_cached, handoff_tokens)
                    )
                if limits.is_handoff:
                    pages.expect_handoff()
                self._registry.start(sequence, pages, is_pinned=limits.is_handoff)
                return True
        return False

    def fork(self, parent: Sequence) -> Sequence | None:
        parent_pages = self._registry.active(parent)
        match = parent_pages.match_for_fork()
        if not self._registry.has_free_slot:
            return None
        child = parent.branch()
        if (pages := self._hold(child, match, parent.num_committed, parent.capacity)) is None:
            return None
        pages.inherit(parent_pages)
        self._registry.start_fork(child, pages)
        return child

    def pin_prefix(self, sequence: Sequence, max_tokens: int) -> bool:
        """Hold and pin up to `max_tokens` of the cached prefix. False if nothing was held.

        The sequence gets no index slot, and does not count as a query in the statistics.
        """
        for match in self._matcher.match(sequence.chain, max_tokens, 0):
            size = match.num_tokens
            if size and (pages := self._hold(sequence, match, size, size)):
                sequence.chain.is_counted = True
                self._registry.start(sequence, pages, is_pinned=True, takes_slot=False)
                return True
        return False

    def _hold(
        self, sequence: Sequence, match: Match, first_computed: int, capacity: int
    ) -> SequencePages | None:
        pages = SequencePages(sequence, self._cache, self._reuse, first_computed)
        return pages if pages.hold(match, capacity) else None
