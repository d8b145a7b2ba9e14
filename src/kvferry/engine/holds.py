"""Who owns the pages of each open hand-off.

A choice owns its sequence until it ends or its hand-off does. From then on `Holds` does, and
frees it when the transceiver proves that no copy can touch it. So a choice may end, or start
again on other pages, at any moment.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field

from kvferry.cache import KVCacheManager, Sequence
from kvferry.engine.choice import Choice
from kvferry.engine.request import HandoffEnded, Output, Request, RequestId
from kvferry.handoff import Failure, HandoffId, Payload, Prompt, Receipt
from kvferry.handoff.core import HandoffCore
from kvferry.memory import Event

_COUNT_BYTES = 4


def read_payload(receipt: Receipt) -> tuple[int, bytes]:
    """The source's prefix hit, and the features of the prompt's last token."""
    data = receipt.payload.data if receipt.payload else b""
    return int.from_bytes(data[:_COUNT_BYTES]), data[_COUNT_BYTES:]


@dataclass
class HandoffTotals:
    completed: int = 0
    recomputed: int = 0
    size_bytes: int = 0
    num_tokens: int = 0
    seconds: float = 0.0
    failures: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False, slots=True)
class _Hold:
    handoff: HandoffId
    request_id: RequestId
    outgoing: bool
    sequence: Sequence
    choice: Choice | None
    """None once the sequence has been taken over."""
    outcome: Receipt | Failure | None = None


class Holds:
    """A request has at most one hand-off, whatever its `n`."""

    def __init__(
        self,
        transceiver: HandoffCore,
        cache: KVCacheManager,
        fence: Callable[[], Event | None],
        emit: Callable[[Output], None],
    ) -> None:
        self.source = transceiver.issue(Prompt(()))
        self._totals = HandoffTotals()
        self._transceiver = transceiver
        self._cache = cache
        self._fence = fence
        self._emit = emit
        self._by_request: dict[RequestId, _Hold] = {}
        self._by_handoff: dict[HandoffId, _Hold] = {}

    def __len__(self) -> int:
        return len(self._by_request)

    def __contains__(self, choice: Choice) -> bool:
        """Whether the choice is still party to a hand-off."""
        hold = self._by_request.get(choice.request_id)
        return hold is not None and hold.choice is choice

    @property
    def num_quarantined(self) -> int:
        return sum(hold.outcome is not None for hold in self._by_request.values())

    def totals(self) -> HandoffTotals:
        return deepcopy(self._totals)

    def count_recompute(self) -> None:
        self._totals.recomputed += 1

    def expect(self, choice: Choice) -> None:
        """Claim the ticket, which keeps its lease renewed while the choice waits for room."""
        request, prompt = choice.request, _prompt(choice.request)
        if (ticket := request.ticket) is None:
            ticket = self._transceiver.labelled(request.source or "", request.label or "", prompt)
        self._open(self._transceiver.expect(ticket, prompt), choice)

    def receive(self, choice: Choice) -> None:
        self._transceiver.receive(
            self._by_request[choice.request_id].handoff,
            self._cache.pages(choice.sequence),
            start=choice.sequence.num_cached,
            after=self._fence(),
        )

    def offer(self, choice: Choice) -> str:
        """Pin the choice's pages and start the lease of a new ticket."""
        self._cache.pin(choice.sequence)
        transceiver, prompt, handoff = self._transceiver, _prompt(choice.request), None
        if (label := choice.request.label) is not None:
            with suppress(ValueError):  # a proxy has given two requests one label
                ticket = transceiver.labelled(self.source, label, prompt)
                handoff = transceiver.offer(ticket)
        if handoff is None:
            handoff = transceiver.offer(ticket := transceiver.issue(prompt))
        self._open(handoff, choice)
        return ticket

    def publish(self, choice: Choice, features: bytes | None) -> None:
        """With the prompt's last token come its `features`, and this worker's prefix hit."""
        cached = (choice.cached_tokens or 0).to_bytes(_COUNT_BYTES)
        self._transceiver.publish(
            self._by_request[choice.request_id].handoff,
            self._cache.pages(choice.sequence),
            choice.sequence.num_committed,
            after=self._fence(),
            payload=None if features is None else Payload(data=cached + features),
        )

    def take_over(self, choice: Choice) -> None:
        """Keep the choice's pages, and return its index slot: slow copies never cost batch rows."""
        self._by_request[choice.request_id].choice = None
        self._cache.release_index_slot(choice.sequence)

    def cancel(self, request_id: RequestId) -> None:
        if hold := self._by_request.get(request_id):
            self._transceiver.cancel(hold.handoff)

    def break_stalemate(self) -> None:
        """Give up the newest offer if it keeps an expected hand-off out of an idle worker.

        Two workers that hand off to each other could each fill up with pages that wait for the
        other. One that only sends, or only receives, never comes to this.
        """
        holds = self._by_request.values()
        offers = [hold for hold in holds if hold.outgoing]
        if 0 < len(offers) < len(holds) and not self.num_quarantined:
            self._transceiver.cancel(offers[-1].handoff)

    def poll(self) -> list[tuple[Choice, Receipt | Failure]]:
        """The choices whose hand-off has ended. Only one that received keeps its sequence."""
        progress = self._transceiver.poll()
        outcomes: dict[HandoffId, Receipt | Failure]
        outcomes = {**progress.received, **progress.sent, **progress.failed}
        ended = []
        for handoff, outcome in outcomes.items():
            hold = self._by_handoff[handoff]
            self._record(hold, outcome)
            if hold.choice and (hold.outgoing or isinstance(outcome, Failure)):
                ended.append((hold.choice, outcome))
                self.take_over(hold.choice)
        for handoff in progress.released:
            hold = self._by_handoff.pop(handoff)
            del self._by_request[hold.request_id]
            if hold.choice and hold.outcome:
                ended.append((hold.choice, hold.outcome))
            else:
                self._cache.free_resources(hold.sequence)
        return ended

    def _open(self, handoff: HandoffId, choice: Choice) -> None:
        outgoing = choice.request.send is not None
        hold = _Hold(handoff, choice.request_id, outgoing, choice.sequence, choice)
        self._by_request[choice.request_id] = self._by_handoff[handoff] = hold

    def _record(self, hold: _Hold, outcome: Receipt | Failure) -> None:
        hold.outcome = outcome
        if isinstance(outcome, Failure):
            self._totals.failures[outcome.cause.value] += 1
        else:
            self._totals.completed += 1
            self._totals.size_bytes += outcome.size_bytes
            self._totals.num_tokens += outcome.num_tokens
            self._totals.seconds += outcome.seconds
        self._emit(HandoffEnded(hold.request_id, "sent" if hold.outgoing else "received", outcome))


def _prompt(request: Request) -> Prompt:
    return Prompt(request.prompt, salt=request.salt)
