"""The verbs of a hand-off, apart from sockets, threads and clocks."""

from collections.abc import Callable
from contextlib import suppress
from operator import index

import msgspec

from kvferry.handoff.fabric import Fabric
from kvferry.handoff.ledger import Ledger
from kvferry.handoff.messages import Profile
from kvferry.handoff.outcome import Cause, Failure, HandoffError, HandoffId, Link, Payload, Progress
from kvferry.handoff.receiver import Receiver
from kvferry.handoff.rows import Pages, make_grids
from kvferry.handoff.source import Source
from kvferry.handoff.ticket import MAX_RANKS, Prompt, Ticket, issue_ticket
from kvferry.memory import Event, KVMemory

_CLOSED = Failure(Cause.CANCELLED, "the transceiver is closed")


class HandoffCore:
    """Every verb is thread-safe, and none waits on a peer. What goes wrong comes out of `poll`."""

    def __init__(
        self,
        memory: KVMemory,
        model_id: str,
        fabric: Fabric,
        key: bytes,
        *,
        rank: int = 0,
        num_ranks: int = 1,
        lease_s: float = 30.0,
        timeout_s: float = 10.0,
        checksum: bool = True,
        on_progress: Callable[[], None] | None = None,
    ) -> None:
        if not 0 <= rank < num_ranks <= MAX_RANKS:
            raise ValueError(f"rank {rank} of {num_ranks}: there can be 1 to {MAX_RANKS} ranks")
        if not (lease_s > 0 and timeout_s > 0):
            raise ValueError(f"lease_s and timeout_s must be positive: {lease_s}, {timeout_s}")
        grids = make_grids(memory.layouts)
        self._profile = Profile(
            model_id, index(rank), index(num_ranks), memory.device, memory.layouts, float(lease_s)
        )
        try:
            msgspec.msgpack.encode(self._profile)
        except TypeError as error:
            raise ValueError(f"layouts must be made of plain ints: {error}") from None
        self._fabric = fabric
        self._key = key
        self._is_closed = False
        self._ledger = ledger = Ledger(on_progress)
        self._source = Source(self._profile, grids, fabric, ledger, checksum)
        self._receiver = Receiver(self._profile, grids, fabric, ledger, checksum, timeout_s)
        fabric.start(ledger, self._source, self._receiver)

    @property
    def endpoint(self) -> str:
        """Where this transceiver is, in this life of its process."""
        return str(self._fabric.endpoint)

    def issue(self, prompt: Prompt) -> str:
        """A new ticket to `offer`. With several ranks, make one for all with `issue_ticket`."""
        if self._profile.num_ranks > 1:
            raise ValueError("with several ranks, call issue_ticket with every rank's endpoint")
        return issue_ticket(self._key, self._profile.model_id, prompt, [self.endpoint])

    def offer(self, ticket: str) -> HandoffId:
        """Start the ticket's lease, on every source rank.

        Offer only once the pages are reserved. Then receivers reserve second, in both orders, and
        two full pools can never wait for each other.
        """
        try:
            opened = Ticket.open(ticket, self._key)
        except HandoffError as error:
            raise ValueError(str(error)) from None
        if self._fabric.endpoint not in opened.sources:
            raise ValueError("the ticket does not name this transceiver as a source")
        with self._ledger:
            if self._is_closed:
                return self._ledger.refuse(_CLOSED)
            return self._source.offer(opened)

    def publish(
        self,
        handoff: HandoffId,
        pages: Pages,
        num_tokens: int,
        after: Event | None = None,
        payload: Payload | None = None,
    ) -> None:
        """The first `num_tokens` are in `pages` once `after` has ended, and stay until released.

        Call it once when prefill ends, or after each chunk so that copying overlaps prefill.
        """
        with self._ledger:
            self._source.publish(handoff, pages, index(num_tokens), after, payload)

    def expect(self, ticket: str, prompt: Prompt) -> HandoffId:
        """Claim a ticket, on every receiving rank, and keep its lease renewed from now on."""
        try:
            opened = Ticket.open(ticket, self._key)
            if opened.prompt_digest != prompt.digest():
                self.decline(ticket)
                raise HandoffError(Cause.BAD_TICKET, "the ticket is for another prompt")
        except HandoffError as error:
            with self._ledger:
                return self._ledger.refuse(error.failure)
        with self._ledger:
            if self._is_closed:
                return self._ledger.refuse(_CLOSED)
            return self._receiver.expect(opened)

    def receive(
        self, handoff: HandoffId, pages: Pages, start: int = 0, after: Event | None = None
    ) -> None:
        """Copy the prompt's tokens from `start` on into `pages`, once `after` has ended.

        Call it even if nothing is missing: that is what frees the source's pages.
        """
        with self._ledger:
            self._receiver.receive(handoff, pages, index(start), after)

    def cancel(self, handoff: HandoffId) -> None:
        """Fail a hand-off on both sides and all ranks, unless it has ended already."""
        with self._ledger:
            self._source.cancel(handoff)
            self._receiver.cancel(handoff)

    def decline(self, ticket: str) -> None:
        """Tell a ticket's source that nobody will fetch it. A bad ticket is ignored."""
        with suppress(HandoffError):
            opened = Ticket.open(ticket, self._key)
            with self._ledger:
                for endpoint in () if self._is_closed else opened.sources:
                    if endpoint == self._fabric.endpoint:
                        self._source.decline(opened.id)
                    else:
                        self._receiver.decline(opened.id, endpoint)

    def poll(self) -> Progress:
        with self._ledger:
            return self._ledger.take()

    def links(self) -> list[Link]:
        """To the sources that we read from, then from the receivers that read from us."""
        with self._ledger:
            return self._receiver.links + self._source.links
