"""The engine's side of each hand-off, and who owns its pages while a copy may touch them.

A choice owns its sequence until the choice ends or its hand-off fails. The sequence is then
*detached*: `Handoffs` owns it, and frees it once the transceiver reports that no copy can touch its
pages any more. So a choice may end, or restart on new pages, at any moment.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, msgpack

from kvferry.cache import KVCacheManager, Sequence, SequenceState
from kvferry.engine.choice import Choice
from kvferry.engine.request import HandoffEnded, Issued, Order, Output, Prefix, RequestId
from kvferry.engine.saves import Saves
from kvferry.engine.stats import HandoffTotals
from kvferry.engine.timeline import Timeline
from kvferry.handoff import Failure, HandoffId, Payload, Prompt, Receipt
from kvferry.handoff.core import HandoffCore
from kvferry.handoff.outcome import MAX_DATA_BYTES
from kvferry.memory import Event

# The other half of the payload is for the features, which are at most one token's float32 logits.
_MAX_SCORE_BYTES = MAX_DATA_BYTES // 2


class PrefillResult(Struct, frozen=True, array_like=True):
    """What a prefill worker sends along with the KV, as the hand-off's payload."""

    cached_tokens: int = 0
    """The prefill worker's prefix hit."""
    features: bytes = b""
    """The features of the prompt's last token, from which decode draws the first token."""
    scores: bytes = b""
    """The prompt's score records, if the request asked for them."""

    @classmethod
    def of(cls, receipt: Receipt) -> "PrefillResult":
        """An unreadable payload gives an empty result, whose features the runner then refuses."""
        with suppress(ValueError):
            return msgpack.decode(receipt.payload.data if receipt.payload else b"", type=cls)
        return cls()


def can_hand_off(choice: Choice) -> bool:
    """Whether the prompt has more than one token, and its scores fit in the payload."""
    return choice.target > 1 and not (
        choice.scores and choice.scores.records.nbytes > _MAX_SCORE_BYTES
    )


@dataclass(eq=False, slots=True)
class _OpenHandoff:
    id: HandoffId
    request_id: RequestId
    outgoing: bool
    sequence: Sequence
    choice: Choice | None = None
    """None once the sequence is detached, and for a loan."""
    prompt_tokens: int = 0
    """0 for a loan."""
    timeline: Timeline | None = None
    outcome: Receipt | Failure | None = None
    """Once this is set, the pages stay in quarantine until the transceiver releases them."""


class Handoffs:
    """Tracks every hand-off from its offer or claim until its pages are released.

    A choice takes part in one hand-off at a time, and only a request's first choice does. A *loan*
    is a hand-off of a cached prefix to a peer, and belongs to no request.
    """

    def __init__(
        self,
        transceiver: HandoffCore,
        cache: KVCacheManager,
        saves: Saves,
        record_event: Callable[[], Event | None],
        emit: Callable[[Output], None],
    ) -> None:
        self.source = transceiver.issue(Prompt(()))
        self._totals = HandoffTotals()
        self._transceiver = transceiver
        self._cache = cache
        self._record_event = record_event
        self._emit = emit
        self._saves = saves
        self._by_choice: dict[Choice, _OpenHandoff] = {}
        self._by_handoff: dict[HandoffId, _OpenHandoff] = {}
        self._unpublished_loans: list[_OpenHandoff] = []
        """Loans whose pages are still being loaded from a lower tier."""

    def __len__(self) -> int:
        return len(self._by_handoff)

    def __contains__(self, choice: Choice) -> bool:
        """Whether the choice is sending or receiving, and has not been detached."""
        return choice in self._by_choice

    @property
    def num_quarantined(self) -> int:
        return sum(entry.outcome is not None for entry in self._by_handoff.values())

    def totals(self) -> HandoffTotals:
        return deepcopy(self._totals)

    def count_recompute(self) -> None:
        self._totals.recomputed += 1

    def expect(self, choice: Choice, ticket: str | None) -> None:
        """Claim a ticket, which keeps its lease renewed while the choice waits for pages.

        If `ticket` is None, it is derived from the request's `source` and `label`.
        """
        request, prompt = choice.request, choice.prompt(choice.num_incoming)
        if ticket is None:
            ticket = self._transceiver.labelled(request.source or "", request.label or "", prompt)
        self._open(self._transceiver.expect(ticket, prompt), choice, outgoing=False)

    def decline(self, ticket: str) -> None:
        self._transceiver.decline(ticket)

    def receive(self, choice: Choice, after: Event | None) -> None:
        sequence, handoff = choice.sequence, self._by_choice[choice].id
        self._transceiver.receive(handoff, self._cache.pages(sequence), sequence.num_cached, after)

    def send(self, choice: Choice, features: bytes | None = None) -> None:
        """Let the receiver copy what a context-only request has computed so far.

        `features` are given once the whole prompt is computed. The ticket is issued on the first
        call, except that `Order.CONTEXT_FIRST` waits for the call that has `features`.
        """
        if choice not in self._by_choice:
            if features is None and choice.request.send is Order.CONTEXT_FIRST:
                return
            self._emit(Issued(choice.request_id, self._offer(choice), choice.cached_tokens or 0))
        if not choice.sequence.num_committed:
            return
        payload = None
        if features is not None:
            scores = choice.scores.records.tobytes() if choice.scores else b""
            result = PrefillResult(choice.cached_tokens or 0, features, scores)
            payload = Payload(data=msgpack.encode(result))
        self._publish(self._by_choice[choice], payload)

    def lend(self, loan_id: RequestId, prompt: list[int], salt: str | None) -> Prefix | None:
        """Offer the prompt's cached prefix, which never includes the prompt's last token."""
        if not self._cache.pin_prefix(sequence := Sequence(prompt, salt=salt), len(prompt) - 1):
            return None
        ticket = self._transceiver.issue(Prompt(prompt[: sequence.num_cached], salt))
        loan = _OpenHandoff(self._transceiver.offer(ticket), loan_id, True, sequence)
        self._by_handoff[loan.id] = loan
        self._unpublished_loans.append(loan)
        self._publish_loans()
        return Prefix(ticket, sequence.num_cached)

    def detach(self, choice: Choice) -> None:
        """Take over the choice's pages and free its index slot, so a slow copy blocks no slot."""
        self._by_choice.pop(choice).choice = None
        self._cache.release_index_slot(choice.sequence)

    def cancel(self, request_id: RequestId) -> None:
        for entry in self._by_handoff.values():
            if entry.request_id == request_id:
                self._transceiver.cancel(entry.id)

    def break_deadlock(self) -> None:
        """Cancel one offer, when requests are waiting and only offers can be holding the memory.

        Loans go first, since the peer can compute the tokens instead. Other offers are cancelled
        only if this worker is also waiting to receive: two workers that hand off to each other
        could both fill up with pages that the other has no room to take. Nothing is cancelled while
        pages are in quarantine, because their release may be enough.
        """
        offers = [each for each in self._by_handoff.values() if each.outgoing]
        loans = [each for each in offers if not each.prompt_tokens]
        is_receiving = len(offers) < len(self._by_handoff)
        dispensable = loans or (offers if is_receiving else [])
        if dispensable and not self.num_quarantined:
            self._transceiver.cancel(dispensable[-1].id)

    def poll(self) -> list[tuple[Choice, Receipt | Failure]]:
        """Return the choices whose hand-off has ended, and free the pages that were released.

        Only a choice that received its KV keeps its sequence. The others have been detached.
        """
        self._publish_loans()
        progress = self._transceiver.poll()
        outcomes: dict[HandoffId, Receipt | Failure]
        outcomes = {**progress.received, **progress.sent, **progress.failed}
        ended = []
        for handoff, outcome in outcomes.items():
            entry = self._by_handoff[handoff]
            self._record(entry, outcome)
            if entry.choice and (entry.outgoing or isinstance(outcome, Failure)):
                ended.append((entry.choice, outcome))
                self.detach(entry.choice)
        for handoff in progress.released:
            entry = self._by_handoff.pop(handoff)
            if entry.choice and entry.outcome:
                ended.append((entry.choice, entry.outcome))
                del self._by_choice[entry.choice]
            else:
                self._saves.free_and_save(entry.sequence, entry.prompt_tokens)
        return ended

    def _offer(self, choice: Choice) -> str:
        """Pin the choice's pages and start the lease of a new ticket."""
        self._cache.pin(choice.sequence)
        transceiver, prompt, handoff = self._transceiver, choice.prompt(), None
        if (label := choice.request.label) is not None:
            with suppress(ValueError):  # a proxy has given two requests one label
                ticket = transceiver.labelled(self.source, label, prompt)
                handoff = transceiver.offer(ticket)
        if handoff is None:
            handoff = transceiver.offer(ticket := transceiver.issue(prompt))
        self._open(handoff, choice, outgoing=True)
        return ticket

    def _open(self, handoff: HandoffId, choice: Choice, *, outgoing: bool) -> None:
        length, timeline = len(choice.request.prompt), choice.request.timeline
        entry = _OpenHandoff(
            handoff, choice.request_id, outgoing, choice.sequence, choice, length, timeline
        )
        self._by_choice[choice] = self._by_handoff[handoff] = entry

    def _publish(self, entry: _OpenHandoff, payload: Payload | None = None) -> None:
        pages, num_tokens = self._cache.pages(entry.sequence), entry.sequence.num_committed
        self._transceiver.publish(entry.id, pages, num_tokens, self._record_event(), payload)

    def _publish_loans(self) -> None:
        loans, self._unpublished_loans = self._unpublished_loans, []
        for loan in loans:
            if loan.outcome:
                continue
            if loan.sequence.state is SequenceState.LOADING:
                self._unpublished_loans.append(loan)
            elif loan.sequence.state is SequenceState.ACTIVE:
                self._publish(loan)
            else:  # a page was corrupt when it was loaded from its tier
                self._transceiver.cancel(loan.id)

    def _record(self, entry: _OpenHandoff, outcome: Receipt | Failure) -> None:
        entry.outcome = outcome
        if isinstance(outcome, Failure):
            self._totals.failures[outcome.cause.value] += 1
        else:
            self._totals.completed += 1
            self._totals.size_bytes += outcome.size_bytes
            self._totals.num_tokens += outcome.num_tokens
            self._totals.seconds += outcome.seconds
        direction: Literal["sent", "received"] = "sent" if entry.outgoing else "received"
        self._emit(HandoffEnded(entry.request_id, direction, outcome, entry.timeline))
