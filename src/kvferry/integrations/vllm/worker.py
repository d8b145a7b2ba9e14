"""The connector's half in each of vLLM's ranks: it has the KV, a transceiver and the store."""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvferry.handoff import HandoffId, Progress, Transceiver
from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.commands import (
    Abandon,
    Cancel,
    Command,
    Decline,
    Expect,
    Fetch,
    Load,
    Offer,
    Publish,
    Save,
    Skip,
)
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.store.rank import Place, StoreRank
from kvferry.memory import record_event
from kvferry.transport import load_key

log = logging.getLogger(__name__)


@dataclass
class Finished:
    """Requests whose blocks this rank no longer touches. vLLM must hear of each exactly once."""

    sent: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    """Of the loaded, those whose blocks hold nothing of use."""


@dataclass
class _Arrival:
    request_id: str
    handoff: HandoffId
    is_loading: bool = False
    has_failed: bool = False
    is_released: bool = False


class WorkerHalf:
    def __init__(
        self,
        blocks: Blocks,
        model_id: str,
        settings: Settings,
        *,
        rank: int = 0,
        num_ranks: int = 1,
        engine_index: int = 0,
        has_drafter: bool = False,
        place: Place | None = None,
    ) -> None:
        """With a `place` in it, the rank uses the store that `settings` names."""
        self._blocks, self._has_drafter = blocks, has_drafter
        self._news = threading.Event()
        self._offers: dict[HandoffId, str] = {}
        self._unpublished: dict[str, HandoffId] = {}
        """vLLM does not yet keep blocks for these requests, and must not hear of them."""
        self._arrivals: dict[str, _Arrival] = {}
        self._by_handoff: dict[HandoffId, _Arrival] = {}
        self._finished = Finished()
        self._outcomes = Progress()
        self.store = StoreRank(blocks, settings, place, self._news.set) if place else None
        self._transceiver = Transceiver(
            blocks.memory,
            model_id,
            rank=rank,
            num_ranks=num_ranks,
            transport=settings.transport,
            address=settings.address(engine_index * num_ranks + rank),
            key=load_key(settings.key_file),
            lease_s=settings.lease_s,
            timeout_s=settings.handoff_timeout_s,
            checksum=settings.checksum,
            on_progress=self._news.set,
        )

    @property
    def endpoint(self) -> str:
        return self._transceiver.endpoint

    def run(self, commands: Iterable[Command]) -> None:
        transceiver = self._transceiver
        for command in commands:
            match command:
                case Fetch() | Save() | Abandon() if self.store:
                    self.store.run(command)
                case Cancel(request_id) if self.store and request_id in self.store.loading:
                    self.store.cancel(request_id)
                case Offer():
                    self._offer(command)
                case Publish():
                    self._publish(command)
                case Cancel(request_id) if request_id in self._unpublished:
                    transceiver.cancel(handoff := self._unpublished.pop(request_id))
                    del self._offers[handoff]
                case Expect(request_id, ticket, prompt):
                    handoff = transceiver.expect(ticket, prompt)
                    self._by_handoff[handoff] = _Arrival(request_id, handoff)
                    self._arrivals[request_id] = self._by_handoff[handoff]
                case Load():
                    self._load(command)
                case Skip(request_id) if self._blocks.has_state:  # state would have to move
                    transceiver.cancel(self._forget(request_id))
                case Skip(request_id, num_tokens):
                    no_pages: list[list[int]] = [[] for _ in self._blocks.memory.layouts]
                    transceiver.receive(self._forget(request_id), no_pages, start=num_tokens)
                case Cancel(request_id) if arrival := self._arrivals.get(request_id):
                    transceiver.cancel(arrival.handoff)
                    if not arrival.is_loading:
                        self._forget(request_id)
                case Decline(ticket):
                    transceiver.decline(ticket)

    def take_finished(self, wait_s: float = 0.0) -> Finished:
        """While loads are under way, wait up to `wait_s` for one to end."""
        deadline = time.monotonic() + wait_s
        self._poll()
        while wait_s and self._is_awaiting_load() and self._news.wait(deadline - time.monotonic()):
            self._poll()
        finished, self._finished = self._finished, Finished()
        return finished

    def take_outcomes(self) -> Progress:
        """The receipts and failures since the last call."""
        outcomes, self._outcomes = self._outcomes, Progress()
        return outcomes

    def close(self) -> None:
        self._transceiver.close()
        if self.store:
            self.store.close()

    def _offer(self, offer: Offer) -> None:
        try:
            handoff = self._transceiver.offer(offer.ticket)
        except ValueError as error:  # a proxy has given two requests one label
            log.warning("request %r gets no hand-off: %s", offer.request_id, error)
        else:
            self._offers[handoff], self._unpublished[offer.request_id] = offer.request_id, handoff

    def _publish(self, publish: Publish) -> None:
        if (handoff := self._unpublished.pop(publish.request_id, None)) is None:
            self._finished.sent.add(publish.request_id)  # its hand-off has failed already
            return
        # The scheduler has seen a token that this KV gave, but a drafter runs later.
        after = record_event(self._blocks.memory.device) if self._has_drafter else None
        pages = self._blocks.pages(publish.blocks)
        self._transceiver.publish(handoff, pages, publish.num_tokens, after)

    def _load(self, load: Load) -> None:
        arrival = self._arrivals[load.request_id]
        arrival.is_loading = True
        self._blocks.zero(load.to_zero)
        # An earlier step, too, may still be writing to these blocks.
        after = record_event(self._blocks.memory.device)
        pages = self._blocks.pages(load.blocks)
        self._transceiver.receive(arrival.handoff, pages, load.start, after)
        self._report_if_over(arrival)

    def _is_awaiting_load(self) -> bool:
        is_loading = any(each.is_loading for each in self._arrivals.values())
        is_loading = is_loading or bool(self.store and self.store.loading)
        return is_loading and not self._finished.loaded

    def _poll(self) -> None:
        self._news.clear()
        if self.store:
            self._finished.loaded.update(self.store.poll())
        progress = self._transceiver.poll()
        self._outcomes.sent |= progress.sent
        self._outcomes.failed |= progress.failed
        for handoff in progress.received.keys() & self._by_handoff:  # a `Skip` is not counted
            self._outcomes.received[handoff] = progress.received[handoff]
        for handoff, failure in progress.failed.items():
            if arrival := self._by_handoff.get(handoff):
                arrival.has_failed = True
            if request_id := arrival.request_id if arrival else self._offers.get(handoff):
                log.warning("the hand-off of request %r failed: %s", request_id, failure)
        for handoff in progress.released:
            if handoff in self._offers:
                request_id = self._offers.pop(handoff)
                if self._unpublished.pop(request_id, None) is None:
                    self._finished.sent.add(request_id)
            elif arrival := self._by_handoff.get(handoff):
                arrival.is_released = True
                self._report_if_over(arrival)

    def _report_if_over(self, arrival: _Arrival) -> None:
        """A hand-off can fail while its request queues, but vLLM listens only once it loads."""
        if arrival.is_loading and arrival.is_released:
            self._forget(arrival.request_id)
            self._finished.loaded.add(arrival.request_id)
            if arrival.has_failed:
                self._finished.failed.add(arrival.request_id)

    def _forget(self, request_id: str) -> HandoffId:
        handoff = self._arrivals.pop(request_id).handoff
        del self._by_handoff[handoff]
        return handoff
