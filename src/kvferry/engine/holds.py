"""Who owns the pages of each open hand-off.

A choice owns its sequence until it ends or its hand-off does. From then on `Holds` does, and
frees it when the transceiver proves that no copy can touch it. So a choice may end, or start
again on other pages, at any moment.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, msgpack

from kvferry.cache import KVCacheManager, Sequence, SequenceState
from kvferry.engine.choice import Choice
from kvferry.engine.request import HandoffEnded, Output, Prefix, RequestId
from kvferry.engine.stats import HandoffTotals
from kvferry.engine.trail import Trail
from kvferry.handoff import Failure, HandoffId, Payload, Prompt, Receipt
from kvferry.handoff.core import HandoffCore
from kvferry.handoff.outcome import MAX_DATA_BYTES
from kvferry.memory import Event

# The features of one token are at most a row of float32 logits.
_MAX_SCORE_BYTES = MAX_DATA_BYTES // 2


class PrefillResult(Struct, frozen=True, array_like=True):
    """What a hand-off brings beside the KV."""

    cached_tokens: int = 0
    """The prefill worker's prefix hit."""
    features: bytes = b""
    """Those of the prompt's last token."""
    scores: bytes = b""

    @classmethod
    def of(cls, receipt: Receipt) -> "PrefillResult":
        """A payload that is none of ours reads as empty, and a step refuses empty features."""
        with suppress(ValueError):
            return msgpack.decode(receipt.payload.data if receipt.payload else b"", type=cls)
        return cls()


def can_hand_off(choice: Choice) -> bool:
    """A prompt of one token is not worth it, and its scores must fit in the payload."""
    return choice.target > 1 and not (
        choice.scores and choice.scores.records.nbytes > _MAX_SCORE_BYTES
    )


@dataclass(eq=False, slots=True)
class _Hold:
    handoff: HandoffId
    request_id: RequestId
    outgoing: bool
    sequence: Sequence
    choice: Choice | None = None
    """None once the sequence has been taken over, and in a loan."""
    prompt_tokens: int = 0
    """0 in a loan."""
    trail: Trail | None = None
    outcome: Receipt | Failure | None = None


class Holds:
    """A choice is party to one hand-off at a time. Only a request's first choice has any.

    A *loan* is a hand-off of a prefix from the cache, which belongs to no request.
    `free` is given each sequence that is done with, and the length of its prompt.
    """

    def __init__(
        self,
        transceiver: HandoffCore,
        cache: KVCacheManager,
        fence: Callable[[], Event | None],
        emit: Callable[[Output], None],
        free: Callable[[Sequence, int], None],
    ) -> None:
        self.source = transceiver.issue(Prompt(()))
        self._totals = HandoffTotals()
        self._transceiver = transceiver
        self._cache = cache
        self._fence = fence
        self._emit = emit
        self._free = free
        self._by_choice: dict[Choice, _Hold] = {}
        self._by_handoff: dict[HandoffId, _Hold] = {}
        self._unpublished_loans: list[_Hold] = []
        """Their pages are still on the way up from a lower tier."""

    def __len__(self) -> int:
        return len(self._by_handoff)

    def __contains__(self, choice: Choice) -> bool:
        """Whether the choice is still party to a hand-off."""
        return choice in self._by_choice

    @property
    def num_quarantined(self) -> int:
        return sum(hold.outcome is not None for hold in self._by_handoff.values())

    def totals(self) -> HandoffTotals:
        return deepcopy(self._totals)

    def count_recompute(self) -> None:
        self._totals.recomputed += 1

    def expect(self, choice: Choice, ticket: str | None) -> None:
        """Claim the ticket, which keeps its lease renewed while the choice waits for room."""
        request, prompt = choice.request, prompt_of(choice, choice.num_incoming)
        if ticket is None:
            ticket = self._transceiver.labelled(request.source or "", request.label or "", prompt)
        self._open(self._transceiver.expect(ticket, prompt), choice, outgoing=False)

    def decline(self, ticket: str) -> None:
        self._transceiver.decline(ticket)

    def receive(self, choice: Choice, after: Event | None) -> None:
        sequence, handoff = choice.sequence, self._by_choice[choice].handoff
        self._transceiver.receive(handoff, self._cache.pages(sequence), sequence.num_cached, after)

    def offer(self, choice: Choice) -> str:
        """Pin the choice's pages and start the lease of a new ticket."""
        self._cache.pin(choice.sequence)
        transceiver, prompt, handoff = self._transceiver, prompt_of(choice), None
        if (label := choice.request.label) is not None:
            with suppress(ValueError):  # a proxy has given two requests one label
                ticket = transceiver.labelled(self.source, label, prompt)
                handoff = transceiver.offer(ticket)
        if handoff is None:
            handoff = transceiver.offer(ticket := transceiver.issue(prompt))
        self._open(handoff, choice, outgoing=True)
        return ticket

    def publish(self, choice: Choice, features: bytes | None) -> None:
        """`features` come with the prompt's last token."""
        payload = None
        if features is not None:
            scores = choice.scores.records.tobytes() if choice.scores else b""
            result = PrefillResult(choice.cached_tokens or 0, features, scores)
            payload = Payload(data=msgpack.encode(result))
        self._publish(self._by_choice[choice], payload)

    def lend(self, loan_id: RequestId, prompt: list[int], salt: str | None) -> Prefix | None:
        """Offer what the cache has of a prompt, short of its last token."""
        if not self._cache.pin_prefix(sequence := Sequence(prompt, salt=salt), len(prompt) - 1):
            return None
        ticket = self._transceiver.issue(Prompt(prompt[: sequence.num_cached], salt))
        loan = _Hold(self._transceiver.offer(ticket), loan_id, True, sequence)
        self._by_handoff[loan.handoff] = loan
        self._unpublished_loans.append(loan)
        self._publish_loans()
        return Prefix(ticket, sequence.num_cached)

    def take_over(self, choice: Choice) -> None:
        """Keep the choice's pages, and return its index slot: slow copies never cost batch rows."""
        self._by_choice.pop(choice).choice = None
        self._cache.release_index_slot(choice.sequence)

    def cancel(self, request_id: RequestId) -> None:
        for hold in self._by_handoff.values():
            if hold.request_id == request_id:
                self._transceiver.cancel(hold.handoff)

    def break_stalemate(self) -> None:
        """Give up the newest offer that keeps a request out of an idle worker and need not.

        A loan is only a favour. Beyond those, two workers that hand off to each other could each
        fill up with pages that wait for the other.
        """
        holds = self._by_handoff.values()
        offers = [hold for hold in holds if hold.outgoing]
        dispensable = [hold for hold in offers if not hold.prompt_tokens]
        dispensable = dispensable or (offers if len(offers) < len(holds) else [])
        if dispensable and not self.num_quarantined:
            self._transceiver.cancel(dispensable[-1].handoff)

    def poll(self) -> list[tuple[Choice, Receipt | Failure]]:
        """The choices whose hand-off has ended. Only one that received keeps its sequence."""
        self._publish_loans()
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
            if hold.choice and hold.outcome:
                ended.append((hold.choice, hold.outcome))
                del self._by_choice[hold.choice]
            else:
                self._free(hold.sequence, hold.prompt_tokens)
        return ended

    def _open(self, handoff: HandoffId, choice: Choice, *, outgoing: bool) -> None:
        length, trail = len(choice.request.prompt), choice.request.trail
        hold = _Hold(handoff, choice.request_id, outgoing, choice.sequence, choice, length, trail)
        self._by_choice[choice] = self._by_handoff[handoff] = hold

    def _publish(self, hold: _Hold, payload: Payload | None = None) -> None:
        pages, num_tokens = self._cache.pages(hold.sequence), hold.sequence.num_committed
        self._transceiver.publish(hold.handoff, pages, num_tokens, self._fence(), payload)

    def _publish_loans(self) -> None:
        loans, self._unpublished_loans = self._unpublished_loans, []
        for loan in loans:
            if loan.outcome:
                continue
            if loan.sequence.state is SequenceState.LOADING:
                self._unpublished_loans.append(loan)
            elif loan.sequence.state is SequenceState.ACTIVE:
                self._publish(loan)
            else:  # a page came back corrupt
                self._transceiver.cancel(loan.handoff)

    def _record(self, hold: _Hold, outcome: Receipt | Failure) -> None:
        hold.outcome = outcome
        if isinstance(outcome, Failure):
            self._totals.failures[outcome.cause.value] += 1
        else:
            self._totals.completed += 1
            self._totals.size_bytes += outcome.size_bytes
            self._totals.num_tokens += outcome.num_tokens
            self._totals.seconds += outcome.seconds
        direction: Literal["sent", "received"] = "sent" if hold.outgoing else "received"
        self._emit(HandoffEnded(hold.request_id, direction, outcome, hold.trail))


def prompt_of(choice: Choice, num_tokens: int | None = None) -> Prompt:
    """From the sequence's array of tokens, which is read far sooner than the request's list."""
    end = len(choice.request.prompt) if num_tokens is None else num_tokens
    return Prompt(choice.sequence.chain.tokens[:end], salt=choice.request.salt)
