"""Brings the start of a prompt from the store or from a peer's cache, so that it is not computed.

    plan ─► (the scheduler allocates) ─► begin ─► poll

A fetch from a peer is a hand-off of fewer tokens than the prompt has, so its end comes through
`Holds`. Each prompt gets one plan: if its fetch fails, it is computed.
"""

from kvferry.cache import KVCacheManager
from kvferry.engine.choice import Choice
from kvferry.engine.holds import Holds, prompt_of
from kvferry.engine.speeds import Speeds
from kvferry.engine.trail import Stage
from kvferry.memory import Event
from kvferry.store import Hit, Job, KVStore

# A lookup's deadline runs while it waits for a thread, so a crowd must not start all of theirs.
_MAX_LOOKUPS = 32


class Fetches:
    def __init__(
        self, store: KVStore | None, cache: KVCacheManager, holds: Holds, speeds: Speeds
    ) -> None:
        self._store, self._cache, self._holds, self._speeds = store, cache, holds, speeds
        self._lookups: dict[Choice, Job[Hit | None]] = {}
        self._running_lookups: list[Job[Hit | None]] = []
        self._hits: dict[Choice, Hit] = {}
        self._loads: dict[Choice, Job[int]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._running_lookups or self._loads)

    def plan(self, choice: Choice) -> bool:
        """Set what is to come from elsewhere. False while the store's answer is awaited."""
        if choice in self._holds:
            return True
        if choice.has_unscored:
            self.drop(choice)
            return True
        if choice.may_fetch and (self._store or choice.prefix) and not self._choose(choice):
            return False
        choice.may_fetch = False
        # Another request may have brought as much into the cache since the plan was made.
        if choice.num_incoming and self._cache.probe(choice.sequence) >= choice.num_incoming:
            self.drop(choice)
        return True

    def begin(self, choice: Choice, after: Event | None) -> Stage:
        """Start to write its pages, which are on the device. Returns where the KV comes from."""
        sequence = choice.sequence
        if self._store and (hit := self._hits.pop(choice, None)):
            place = self._cache.pages(sequence), sequence.num_cached, after
            self._loads[choice] = self._store.load(prompt_of(choice), hit, *place)
            return Stage.STORE_FETCH
        if choice not in self._holds and choice.prefix:
            self._holds.expect(choice, choice.prefix.ticket)
            choice.prefix = None
        self._holds.receive(choice, after)
        return Stage.PEER_FETCH if choice.num_incoming < choice.target else Stage.HANDOFF

    def poll(self) -> list[tuple[Choice, int]]:
        """The loads from the store that have ended, each with the tokens that it now has."""
        self._running_lookups = [job for job in self._running_lookups if not job.done()]
        ended = [choice for choice, job in self._loads.items() if job.done()]
        return [(choice, self._loads.pop(choice).result()) for choice in ended]

    def drop(self, choice: Choice) -> None:
        """Give up whatever it was to fetch. No load from the store touches its pages after this."""
        for job in (self._lookups.pop(choice, None), self._loads.pop(choice, None)):
            if job:
                job.cancel()
        self._hits.pop(choice, None)
        self._decline(choice)
        choice.num_incoming = 0

    def _choose(self, choice: Choice) -> bool:
        if choice not in self._lookups:
            if len(self._running_lookups) >= _MAX_LOOKUPS:
                return False
            held = self._cache.probe(choice.sequence)
            if choice.prefix and self._speeds.is_worth_fetching(choice.prefix.num_tokens - held):
                held = choice.num_incoming = choice.prefix.num_tokens
            else:
                self._decline(choice)
            if self._store is None:
                return True
            self._lookups[choice] = self._store.find(prompt_of(choice), held)
            self._running_lookups.append(self._lookups[choice])
        if not self._lookups[choice].done():
            return False
        if hit := self._lookups.pop(choice).result():
            self._decline(choice)
            self._hits[choice], choice.num_incoming = hit, hit.num_tokens
        return True

    def _decline(self, choice: Choice) -> None:
        if choice.prefix:
            self._holds.decline(choice.prefix.ticket)
            choice.prefix = None
