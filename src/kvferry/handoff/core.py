"""The methods that an engine calls for a hand-off. Sockets, threads and clocks are the fabric's."""

from collections.abc import Callable
from contextlib import suppress

from kvferry.handoff import messages
from kvferry.handoff.fabric import Connection, Fabric
from kvferry.handoff.messages import Profile, Standing, ToReceiver, ToSource
from kvferry.handoff.outcome import (
    MAX_SHARED_DATA_BYTES,
    Cause,
    Failure,
    HandoffError,
    HandoffId,
    Link,
    Payload,
    Progress,
)
from kvferry.handoff.prompt import Prompt, read_prompt
from kvferry.handoff.receiver import Receiver
from kvferry.handoff.source import Source
from kvferry.handoff.ticket import MAX_RANKS, Ticket, labelled_ticket, model_digest
from kvferry.handoff.tracker import Side, Tracker
from kvferry.memory import Event, KVMemory
from kvferry.memory.arguments import as_int, warn, wrong_type
from kvferry.memory.grid import make_grids, with_num_pages
from kvferry.memory.lifetime import Unique
from kvferry.memory.page_lists import Pages, PagesInUse
from kvferry.transport.frames import FrameError

_CLOSED = Failure(Cause.CANCELLED, "the transceiver is closed")
_DECLINED = Failure(Cause.CANCELLED, "the ticket was declined")
_OTHER_PROMPT = Failure(Cause.BAD_TICKET, "the ticket is for another prompt")


class _Dispatcher:
    """Implements `Events`: routes each of the fabric's events to the source, the receiver or both.

    A link carries hand-offs in both directions, so either end may have either role.
    """

    profile: Profile
    source: Source
    receiver: Receiver

    def opened(self, connection: Connection) -> None:
        connection.send(self.profile)

    def heard(self, connection: Connection, message: object) -> None:
        if isinstance(message, ToReceiver):
            self.receiver.heard(connection, message)
        elif isinstance(message, Profile):
            self.source.heard_profile(connection, message)
            self.receiver.sources.heard_profile(connection, message)
        elif isinstance(message, ToSource):
            self.source.heard(connection, message)
            if isinstance(message, messages.Linked):
                self.receiver.sources.share(connection)
        else:
            raise FrameError(f"a transceiver does not expect {type(message).__name__}")

    def lost(self, connection: Connection, reason: str) -> None:
        self.source.lost(connection, reason)
        self.receiver.sources.lost(connection, reason)

    def heard_standing(self, standing: Standing) -> None:
        self.source.heard_standing(standing)

    def tick(self) -> None:
        self.source.tick()
        self.receiver.tick()


class HandoffCore(Unique):
    """A `Transceiver` without the network, so that a simulation can run it on a fabric of its own.

    Each method checks its arguments, takes the lock, and calls `Source` or `Receiver`. None of them
    waits for a peer.
    """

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
        if not isinstance(memory, KVMemory):
            raise wrong_type("memory", "a KVMemory, such as `cache.memory`", memory)
        if on_progress is not None and not callable(on_progress):
            raise wrong_type("on_progress", "a function or None", on_progress)
        rank, num_ranks = as_int(rank, "rank"), as_int(num_ranks, "num_ranks")
        if not 0 <= rank < num_ranks <= MAX_RANKS:
            raise ValueError(f"rank {rank} of {num_ranks}: there can be 1 to {MAX_RANKS} ranks")
        if not all(hasattr(each, "__float__") and each > 0 for each in (lease_s, timeout_s)):
            raise ValueError(f"lease_s and timeout_s must be positive: {lease_s!r}, {timeout_s!r}")
        memory.check()
        model_digest(model_id)  # raises unless it is text
        model_id = str.__str__(model_id)  # a subclass, such as NumPy's, cannot be sent
        grids = make_grids(layouts := tuple(map(with_num_pages, memory.layouts)))
        self._fabric = fabric
        self._key = key
        self._is_closed = False
        self._tracker = tracker = Tracker(PagesInUse(grids), on_progress)
        with tracker:  # holds back the fabric's events until the source and the receiver exist
            endpoint, probe = fabric.start(tracker, dispatcher := _Dispatcher())
            self._profile = dispatcher.profile = profile = Profile(
                model_id,
                rank,
                num_ranks,
                endpoint,
                memory.device,
                layouts,
                float(lease_s),
                bool(checksum),
                probe,
            )
            parts = profile, memory, grids, fabric, tracker
            self._source = dispatcher.source = Source(*parts)
            self._receiver = dispatcher.receiver = Receiver(*parts, float(timeout_s))

    @property
    def endpoint(self) -> str:
        """This transceiver's address as text, for `issue_ticket` and `meet`.

        The text is `host:port/life`. The last part is random, so a process that restarts on the
        same port has a new endpoint.
        """
        return str(self._profile.endpoint)

    def issue(self, prompt: Prompt) -> str:
        """Return a new ticket for the KV of `prompt`, with this transceiver as its source.

        A ticket is signed text, which may reach the receiver by any route. It is good for one
        hand-off, once it has been passed to `offer`. Raises `ValueError` if the source has several
        ranks: `issue_ticket` makes one ticket for all of them.
        """
        if self._profile.num_ranks > 1:
            raise ValueError("with several ranks, call issue_ticket with every rank's endpoint")
        return Ticket.new(self._profile.model_id, prompt, (self._profile.endpoint,)).encode(
            self._key
        )

    def labelled(self, source: str, label: str, prompt: Prompt) -> str:
        """Return a ticket that the source and the receiver can each derive on their own.

        Both sides call this with the same arguments, so the receiver can `expect` the ticket
        without waiting for the source to send it. `source` is any earlier ticket of that source,
        used or not, and supplies its endpoints and its model. `label` is random text, which must be
        new for each hand-off.

        If `source` is not a valid ticket, it is returned as it is, and `offer` or `expect` then
        refuses it.
        """
        return labelled_ticket(self._key, source, label, prompt)

    def offer(self, ticket: str) -> HandoffId:
        """Start the lease of a ticket, and return the id to pass to `publish`.

        Call this on every source rank, and only once the prompt's pages are allocated. The source
        then always allocates before the receiver, so two full caches cannot wait for each other.

        Raises `ValueError` if the ticket is invalid, does not name this transceiver, or is on offer
        already. A ticket that has been used or declined gets an id, which `poll` reports as failed.
        """
        try:
            opened = Ticket.open(ticket, self._key)
        except HandoffError as error:
            raise ValueError(str(error)) from None
        if self._profile.endpoint not in opened.sources:
            raise ValueError("the ticket does not name this transceiver as a source")
        with self._tracker:
            if self._is_closed:
                return self._tracker.refuse(Side.SOURCE, _CLOSED)
            return self._source.offer(opened)

    def publish(
        self,
        handoff: HandoffId,
        pages: Pages,
        num_tokens: int,
        after: Event | None = None,
        payload: Payload | None = None,
    ) -> None:
        """Let the receiver copy the KV of the prompt's first `num_tokens` tokens.

        Call this on every source rank: once when prefill ends, or after each prefill chunk so that
        copying overlaps prefill. Leave the pages as they are until `poll` reports the hand-off as
        released. The call does nothing if the hand-off has ended.

        - `pages` has one list of page numbers for each layer group, starting at the prompt's first
          token, as `KVCacheManager.pages` returns them.
        - `after` is an event that ends when the KV has been written, such as `record_event`
          returns. None means that it is written already.
        - `payload` is delivered in the receiver's `Receipt`. Give it no later than with the last
          token.

        Recurrent state is sent with the ticket's last token. It must be the state after exactly
        that token, so do not run the sequence again until the hand-off is released.

        Raises `ValueError` if pages are missing, are being received into, or differ from those that
        were published for the same tokens before.
        """
        handoff = self._check_call(handoff, Side.SOURCE, after)
        if (num_tokens := as_int(num_tokens, "num_tokens")) < 0:
            raise ValueError(f"num_tokens must be at least 0, not {num_tokens}")
        if not isinstance(payload, Payload | None):
            raise wrong_type("payload", "a Payload or None", payload)
        if payload and len(payload.data) > MAX_SHARED_DATA_BYTES and self._profile.num_ranks > 1:
            raise ValueError(
                f"with several source ranks, a payload holds at most {MAX_SHARED_DATA_BYTES} bytes"
            )
        lists = self._tracker.pages.read_lists(pages)
        with self._tracker:
            self._source.publish(handoff, lists, num_tokens, after, payload)

    def expect(self, ticket: str, prompt: Prompt) -> HandoffId:
        """Claim a ticket, and return the id to pass to `receive`.

        Call this on every receiving rank as soon as the request arrives, even if it has no pages
        yet. From now on the transceiver renews the source's lease, until the hand-off ends or is
        cancelled.

        `prompt` is the prompt whose KV the caller wants. A ticket that is invalid, or is for
        another prompt, does not raise: `poll` reports it as failed with `Cause.BAD_TICKET`.
        """
        prompt = read_prompt(prompt)
        try:
            opened = Ticket.open(ticket, self._key)
        except HandoffError as error:
            with self._tracker:
                return self._tracker.refuse(Side.RECEIVER, error.failure)
        with self._tracker:
            if self._is_closed:
                return self._tracker.refuse(Side.RECEIVER, _CLOSED)
            handoff = self._receiver.expect(opened)
            # The prompt is checked after the claim is sent, so hashing it overlaps the round trip.
            if opened.prompt_digest != prompt.digest() or opened.num_tokens != len(prompt.tokens):
                self._decline(opened)
                self._receiver.cancel(handoff, _OTHER_PROMPT)
        return handoff

    def receive(
        self, handoff: HandoffId, pages: Pages, start: int = 0, after: Event | None = None
    ) -> None:
        """Start to copy the KV of the prompt's tokens from `start` on into `pages`.

        Call this once on every receiving rank, even if no token is missing, because that is what
        releases the source's pages. Use the KV once `poll` reports the hand-off as received. If it
        fails, keep the pages until it is reported as released. The call does nothing if the
        hand-off has ended.

        - `pages` has one list of page numbers for each layer group, starting at the prompt's first
          token, as `KVCacheManager.pages` returns them.
        - `start` is the number of tokens whose KV the pages hold already. With opaque pages it must
          lie on a page boundary. Recurrent state is copied whatever `start` is.
        - `after` is an event that ends when the pages may be overwritten, such as `record_event`
          returns. None means at once.

        Raises `ValueError` if pages are missing, are named twice, or belong to any hand-off
        that is not yet released.
        """
        handoff = self._check_call(handoff, Side.RECEIVER, after)
        lists, start = self._tracker.pages.read_lists(pages), as_int(start, "start")
        with self._tracker:
            self._receiver.receive(handoff, lists, start, after)

    def cancel(self, handoff: HandoffId) -> None:
        """Fail a hand-off with `Cause.CANCELLED` on both sides and all ranks, unless it has ended.

        Either side may call this. Keep the pages until `poll` reports the hand-off as released. An
        id that this transceiver did not return gives a warning.
        """
        handoff = handoff if handoff is None else HandoffId(as_int(handoff, "handoff"))
        if self._tracker.side_of(handoff or 0) is None:
            warn(f"hand-off {handoff} is not this transceiver's, so nothing is cancelled")
        self._tracker.lifetime.check_process()
        # A receiver that saw our lease in shared memory may have succeeded already. Read its `Done`
        # first, so that both sides report the same outcome.
        self._fabric.catch_up()
        with self._tracker:
            self._source.cancel(handoff)
            self._receiver.cancel(handoff, Failure(Cause.CANCELLED, "the receiver cancelled"))

    def decline(self, ticket: str) -> None:
        """Tell a ticket's source that nobody will fetch its KV, so that it can release the pages.

        Use this for a ticket that was never passed to `expect`. An invalid ticket is ignored.
        """
        with suppress(HandoffError):
            opened = Ticket.open(ticket, self._key)
            with self._tracker:
                self._decline(opened)

    def poll(self) -> Progress:
        """Return what has happened to this transceiver's hand-offs since the last call.

        Call this once per scheduler step, or after `on_progress`. It is cheap enough to call in a
        tight loop. It reads the links and checks the copies itself, so it does not have to wait for
        a background thread to notice their end.
        """
        return self._tracker.poll(self._fabric.catch_up)

    def links(self) -> list[Link]:
        """Return the transport in use with each peer: first the sources, then the receivers."""
        with self._tracker:
            return self._receiver.sources.links + self._source.links

    def _decline(self, ticket: Ticket) -> None:
        for endpoint in () if self._is_closed else ticket.sources:
            if endpoint == self._profile.endpoint:
                self._source.decline(ticket.id, _DECLINED)
            else:
                self._receiver.sources.send(endpoint, messages.Decline(ticket.id, _DECLINED))

    def _check_call(self, handoff: HandoffId, side: Side, after: object) -> HandoffId:
        handoff = HandoffId(as_int(handoff, "handoff"))
        if self._tracker.side_of(handoff) != side:
            method = "offer" if side is Side.SOURCE else "expect"
            raise ValueError(f"hand-off {handoff} did not come from this transceiver's `{method}`")
        if after is not None and not callable(getattr(after, "query", None)):
            raise wrong_type("after", "an event with `query`, such as `record_event` gives", after)
        return handoff
