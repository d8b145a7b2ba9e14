"""The verbs of a hand-off, apart from sockets, threads and clocks."""

from collections.abc import Callable
from contextlib import suppress

from kvferry.handoff import messages
from kvferry.handoff.fabric import Connection, Fabric
from kvferry.handoff.ledger import Ledger, Side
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
from kvferry.handoff.receiver import Receiver
from kvferry.handoff.source import Source
from kvferry.handoff.ticket import (
    MAX_RANKS,
    Prompt,
    Ticket,
    labelled_ticket,
    model_digest,
    read_prompt,
)
from kvferry.memory import Event, KVMemory
from kvferry.memory.arguments import as_int, warn, wrong_type
from kvferry.memory.grid import make_grids, with_num_pages
from kvferry.memory.lifetime import Unique
from kvferry.memory.page_lists import Pages, PagesInUse
from kvferry.transport.frames import FrameError

_CLOSED = Failure(Cause.CANCELLED, "the transceiver is closed")
_DECLINED = Failure(Cause.CANCELLED, "the ticket was declined")
_OTHER_PROMPT = Failure(Cause.BAD_TICKET, "the ticket is for another prompt")


class _Switchboard:
    """Passes the fabric's events on. Either end of a link may be a source, a receiver, or both."""

    profile: Profile
    source: Source
    receiver: Receiver

    def opened(self, connection: Connection) -> None:
        connection.send(self.profile)

    def heard(self, connection: Connection, message: object) -> None:
        if isinstance(message, ToReceiver):
            self.receiver.heard(connection, message)
        elif isinstance(message, Profile):
            self.source.introduced(connection, message)
            self.receiver.sources.introduced(connection, message)
        elif isinstance(message, ToSource):
            self.source.heard(connection, message)
            if isinstance(message, messages.Linked):
                self.receiver.sources.share(connection)
        else:
            raise FrameError(f"a transceiver does not expect {type(message).__name__}")

    def lost(self, connection: Connection, reason: str) -> None:
        self.source.lost(connection, reason)
        self.receiver.lost(connection, reason)

    def told(self, standing: Standing) -> None:
        self.source.told(standing)

    def tick(self) -> None:
        self.source.tick()
        self.receiver.tick()


class HandoffCore(Unique):
    """Every verb is thread-safe, and none waits on a peer.

    A wrong argument raises, and changes nothing. All else that goes wrong comes out of `poll`.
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
        self._ledger = ledger = Ledger(PagesInUse(grids), on_progress)
        with ledger:  # no event is delivered until there is somebody to take it
            endpoint, probe = fabric.start(ledger, board := _Switchboard())
            self._profile = board.profile = profile = Profile(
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
            parts = profile, memory, grids, fabric, ledger
            self._source = board.source = Source(*parts)
            self._receiver = board.receiver = Receiver(*parts, float(timeout_s))

    @property
    def endpoint(self) -> str:
        """Where this transceiver is, in this life of its process."""
        return str(self._profile.endpoint)

    def issue(self, prompt: Prompt) -> str:
        """A new ticket to `offer`. With several ranks, make one for all with `issue_ticket`."""
        if self._profile.num_ranks > 1:
            raise ValueError("with several ranks, call issue_ticket with every rank's endpoint")
        return Ticket.new(self._profile.model_id, prompt, (self._profile.endpoint,)).seal(self._key)

    def labelled(self, source: str, label: str, prompt: Prompt) -> str:
        """The ticket that a source and a receiver both make from one random `label`.

        With it the receiver can `expect` before the source has answered anyone. `source` is any
        earlier ticket of that source's.
        """
        return labelled_ticket(self._key, source, label, prompt)

    def offer(self, ticket: str) -> HandoffId:
        """Start the ticket's lease, on every source rank.

        Offer only once the pages are reserved. Then receivers reserve second, in both orders, and
        two full pools can never wait for each other.
        """
        try:
            opened = Ticket.open(ticket, self._key)
        except HandoffError as error:
            raise ValueError(str(error)) from None
        if self._profile.endpoint not in opened.sources:
            raise ValueError("the ticket does not name this transceiver as a source")
        with self._ledger:
            if self._is_closed:
                return self._ledger.refuse(Side.SOURCE, _CLOSED)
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
        State is sent with the ticket's last token, and must then be that after exactly this token.
        Do not step the sequence again until the hand-off is released.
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
        lists = self._ledger.pages.read_lists(pages)
        with self._ledger:
            self._source.publish(handoff, lists, num_tokens, after, payload)

    def expect(self, ticket: str, prompt: Prompt) -> HandoffId:
        """Claim a ticket, on every receiving rank, and keep its lease renewed from now on."""
        prompt = read_prompt(prompt)
        try:
            opened = Ticket.open(ticket, self._key)
        except HandoffError as error:
            with self._ledger:
                return self._ledger.refuse(Side.RECEIVER, error.failure)
        with self._ledger:
            if self._is_closed:
                return self._ledger.refuse(Side.RECEIVER, _CLOSED)
            handoff = self._receiver.expect(opened)
            # The claim is on its way while we hash the prompt.
            if opened.prompt_digest != prompt.digest() or opened.num_tokens != len(prompt.tokens):
                self._decline(opened)
                self._receiver.cancel(handoff, _OTHER_PROMPT)
        return handoff

    def receive(
        self, handoff: HandoffId, pages: Pages, start: int = 0, after: Event | None = None
    ) -> None:
        """Copy the prompt's tokens from `start` on into `pages`, once `after` has ended.

        Call it even if nothing is missing: that is what frees the source's pages. State is
        always copied, whatever `start` is.
        """
        handoff = self._check_call(handoff, Side.RECEIVER, after)
        lists, start = self._ledger.pages.read_lists(pages), as_int(start, "start")
        with self._ledger:
            self._receiver.receive(handoff, lists, start, after)

    def cancel(self, handoff: HandoffId) -> None:
        """Fail a hand-off on both sides and all ranks, unless it has ended already."""
        handoff = handoff if handoff is None else HandoffId(as_int(handoff, "handoff"))
        if self._ledger.side_of(handoff or 0) is None:
            warn(f"hand-off {handoff} is not this transceiver's, so nothing is cancelled")
        self._ledger.lifetime.check_process()
        self._fabric.catch_up()  # a receiver that saw our lease may have reported success
        with self._ledger:
            self._source.cancel(handoff)
            self._receiver.cancel(handoff, Failure(Cause.CANCELLED, "the receiver cancelled"))

    def decline(self, ticket: str) -> None:
        """Tell a ticket's source that nobody will fetch it. A bad ticket is ignored."""
        with suppress(HandoffError):
            opened = Ticket.open(ticket, self._key)
            with self._ledger:
                self._decline(opened)

    def poll(self) -> Progress:
        """The news since the last call. It looks for itself, so it waits for no other thread."""
        return self._ledger.poll(self._fabric.catch_up)

    def links(self) -> list[Link]:
        """To the sources that we read from, then from the receivers that read from us."""
        with self._ledger:
            return self._receiver.links + self._source.links

    def _decline(self, ticket: Ticket) -> None:
        for endpoint in () if self._is_closed else ticket.sources:
            if endpoint == self._profile.endpoint:
                self._source.decline(ticket.id, _DECLINED)
            else:
                connection = self._receiver.sources.get(endpoint).connection
                connection.send(messages.Decline(ticket.id, _DECLINED))

    def _check_call(self, handoff: HandoffId, side: Side, after: object) -> HandoffId:
        handoff = HandoffId(as_int(handoff, "handoff"))
        if self._ledger.side_of(handoff) != side:
            verb = "offer" if side is Side.SOURCE else "expect"
            raise ValueError(f"hand-off {handoff} did not come from this transceiver's `{verb}`")
        if after is not None and not callable(getattr(after, "query", None)):
            raise wrong_type("after", "an event with `query`, such as `record_event` gives", after)
        return handoff
