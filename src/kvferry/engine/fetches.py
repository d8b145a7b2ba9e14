"""Brings in KV that exists elsewhere, so that this worker does not have to compute it.

    add ─► plan ─► (the scheduler allocates pages) ─► begin ─► poll ─► finish

KV can come from three places: a prefill worker (the whole prompt), a peer's cache (a prefix), or
the store (a prefix). The first two are hand-offs, so `Handoffs.poll` reports their end, and `poll`
here reports only loads from the store. A prefix is fetched at most once for each prompt: if that
fails, the tokens are computed.
"""

from collections.abc import Callable

from kvferry.cache import KVCacheManager
from kvferry.engine.choice import Choice
from kvferry.engine.handoffs import Handoffs
from kvferry.engine.request import Prefix
from kvferry.engine.speeds import Speeds
from kvferry.engine.timeline import Stage
from kvferry.handoff import Receipt
from kvferry.memory import Event
from kvferry.store import Hit, Job, KVStore

# A lookup's deadline also counts its wait for a thread, so a long queue of lookups would time out.
_MAX_LOOKUPS = 32


class Fetches:
    """Decides where each choice's KV comes from, and sets `Choice.num_incoming` to match."""

    def __init__(
        self,
        store: KVStore | None,
        cache: KVCacheManager,
        handoffs: Handoffs,
        speeds: Speeds,
        record_event: Callable[[], Event | None],
    ) -> None:
        self._store, self._cache, self._handoffs, self._speeds = store, cache, handoffs, speeds
        self._record_event = record_event
        self._unplanned: set[Choice] = set()
        """The choices that may still look for a prefix at a peer or in the store."""
        self._loans: dict[Choice, Prefix] = {}
        """The prefixes that peers have lent, until they are claimed or declined."""
        self._lookups: dict[Choice, Job[Hit | None]] = {}
        self._running_lookups: list[Job[Hit | None]] = []
        self._hits: dict[Choice, Hit] = {}
        self._loads: dict[Choice, Job[int]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._running_lookups or self._loads)

    def add(self, choice: Choice) -> None:
        """Take in a new request. If a prefill worker has its KV, claim the ticket right away."""
        request = choice.request
        self._unplanned.add(choice)
        if request.prefix:
            self._loans[choice] = request.prefix
        if request.receives:
            choice.num_incoming = choice.target
            self._handoffs.expect(choice, request.ticket)

    def plan(self, choice: Choice) -> bool:
        """Decide what a waiting choice will fetch. Returns False until the store has answered."""
        if choice in self._handoffs:
            return True
        if choice.has_unscored:  # Fetched KV comes without scores.
            self.drop(choice)
            return True
        if choice in self._unplanned:
            if (self._store or choice in self._loans) and not self._choose_source(choice):
                return False
            self._unplanned.remove(choice)
        # Since the plan was made, another request may have put the same tokens in the cache.
        if choice.num_incoming and self._cache.probe(choice.sequence) >= choice.num_incoming:
            self.drop(choice)
        return True

    def begin(self, choice: Choice) -> Stage:
        """Start the copy into the choice's pages, and return the stage that the request enters."""
        sequence, after = choice.sequence, self._record_event()
        if self._store and (hit := self._hits.pop(choice, None)):
            place = self._cache.pages(sequence), sequence.num_cached, after
            self._loads[choice] = self._store.load(choice.prompt(), hit, *place)
            return Stage.STORE_FETCH
        if choice not in self._handoffs and (loan := self._loans.pop(choice, None)):
            self._handoffs.expect(choice, loan.ticket)
        self._handoffs.receive(choice, after)
        return Stage.PEER_FETCH if choice.num_incoming < choice.target else Stage.HANDOFF

    def poll(self) -> list[tuple[Choice, int]]:
        """The choices whose load from the store has ended, and how many tokens each now has."""
        self._running_lookups = [job for job in self._running_lookups if not job.done()]
        ended = [choice for choice, job in self._loads.items() if job.done()]
        return [(choice, self._loads.pop(choice).result()) for choice in ended]

    def note_peer_fetch(self, receipt: Receipt) -> None:
        self._speeds.note_fetch(receipt)

    def finish(self, choice: Choice, num_tokens: int) -> None:
        """Commit the KV that arrived, if any, for a choice that is about to run."""
        if choice.num_incoming:
            self._cache.commit(choice.sequence, num_tokens)
            self._cache.unpin(choice.sequence)
        choice.num_incoming = 0
        self._unplanned.discard(choice)

    def drop(self, choice: Choice) -> None:
        """Give up the choice's fetch. After this, no load from the store writes to its pages."""
        for job in (self._lookups.pop(choice, None), self._loads.pop(choice, None)):
            if job:
                job.cancel()
        self._hits.pop(choice, None)
        self._decline_loan(choice)
        self._unplanned.discard(choice)
        choice.num_incoming = 0

    def _choose_source(self, choice: Choice) -> bool:
        """Use the peer's loan if that beats computing, unless the store has a longer prefix."""
        if choice not in self._lookups:
            if len(self._running_lookups) >= _MAX_LOOKUPS:
                return False
            num_known, loan = self._cache.probe(choice.sequence), self._loans.get(choice)
            if loan and self._speeds.is_worth_fetching(loan.num_tokens - num_known):
                num_known = choice.num_incoming = loan.num_tokens
            else:
                self._decline_loan(choice)
            if self._store is None:
                return True
            self._lookups[choice] = self._store.find(choice.prompt(), num_known)
            self._running_lookups.append(self._lookups[choice])
        if not self._lookups[choice].done():
            return False
        if hit := self._lookups.pop(choice).result():
            self._decline_loan(choice)
            self._hits[choice], choice.num_incoming = hit, hit.num_tokens
        return True

    def _decline_loan(self, choice: Choice) -> None:
        if loan := self._loans.pop(choice, None):
            self._handoffs.decline(loan.ticket)
