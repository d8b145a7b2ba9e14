"""The worker connector: it runs the scheduler connector's commands on one rank's KV cache.

It owns the rank's `Transceiver`, and translates between that object's hand-off ids and vLLM's
request ids. Copies run in the background. vLLM polls for their results through `take_finished`.
"""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvferry.handoff import HandoffId, Progress, Transceiver
from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.commands import (
    Cancel,
    CancelSave,
    Command,
    Decline,
    Expect,
    Load,
    Offer,
    Publish,
    Skip,
    StoreLoad,
    StoreSave,
)
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.store.worker import StoreLayout, StoreWorker
from kvferry.memory import record_event
from kvferry.transport import load_key

log = logging.getLogger(__name__)


@dataclass
class Finished:
    """The requests whose blocks this rank has stopped using. vLLM must get each exactly once."""

    sent: set[str] = field(default_factory=set)
    """vLLM's `finished_sending`."""
    loaded: set[str] = field(default_factory=set)
    """vLLM's `finished_recving`, which includes the loads that failed."""
    failed: set[str] = field(default_factory=set)
    """vLLM's `failed_recving`."""


@dataclass
class _Incoming:
    """A decode request's hand-off, from its `Expect` until vLLM needs to hear no more of it."""

    request_id: str
    handoff: HandoffId
    is_loading: bool = False
    """True once `Load` has come. From then on vLLM waits for the request in `finished_recving`."""
    has_failed: bool = False
    is_released: bool = False
    """True once the transceiver can no longer write to the request's blocks."""


class WorkerConnector:
    """Runs one rank's hand-offs, and passes the store's commands to its `StoreWorker`."""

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
        store_layout: StoreLayout | None = None,
    ) -> None:
        """`rank` counts within one engine, and `engine_index` counts the data-parallel engines.

        The rank uses the store that `settings` names only if `store_layout` is given.
        """
        self._blocks, self._has_drafter = blocks, has_drafter
        self._has_progress = threading.Event()
        self._offers: dict[HandoffId, str] = {}
        """The request id of each outgoing hand-off, until the transceiver releases it."""
        self._unpublished: dict[str, HandoffId] = {}
        """The offers whose prefill is still running. vLLM is not yet delaying the free of their
        blocks, so they must not appear in `finished_sending`."""
        self._incoming: dict[str, _Incoming] = {}
        self._by_handoff: dict[HandoffId, _Incoming] = {}
        self._finished = Finished()
        self._outcomes = Progress()
        self.store = (
            StoreWorker(blocks, settings, store_layout, self._has_progress.set)
            if store_layout
            else None
        )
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
            on_progress=self._has_progress.set,
        )

    @property
    def endpoint(self) -> str:
        return self._transceiver.endpoint

    def run(self, commands: Iterable[Command]) -> None:
        transceiver = self._transceiver
        for command in commands:
            match command:
                case StoreLoad() | StoreSave() | CancelSave() if self.store:
                    self.store.run(command)
                case Cancel(request_id) if self.store and self.store.is_loading(request_id):
                    self.store.cancel_load(request_id)
                case Offer():
                    self._offer(command)
                case Publish():
                    self._publish(command)
                case Cancel(request_id) if request_id in self._unpublished:
                    transceiver.cancel(handoff := self._unpublished.pop(request_id))
                    del self._offers[handoff]
                case Expect(request_id, ticket, prompt):
                    handoff = transceiver.expect(ticket, prompt)
                    self._by_handoff[handoff] = _Incoming(request_id, handoff)
                    self._incoming[request_id] = self._by_handoff[handoff]
                case Load():
                    self._load(command)
                case Skip(request_id) if self._blocks.has_state:
                    # Even an empty receive would copy the recurrent state.
                    transceiver.cancel(self._forget(request_id))
                case Skip(request_id, num_tokens):
                    no_pages: list[list[int]] = [[] for _ in self._blocks.memory.layouts]
                    transceiver.receive(self._forget(request_id), no_pages, start=num_tokens)
                case Cancel(request_id) if incoming := self._incoming.get(request_id):
                    transceiver.cancel(incoming.handoff)
                    if not incoming.is_loading:
                        self._forget(request_id)
                case Decline(ticket):
                    transceiver.decline(ticket)

    def take_finished(self, wait_s: float = 0.0) -> Finished:
        """Return the requests that have ended since the last call.

        If loads are under way and none has ended, wait up to `wait_s` for one.
        """
        deadline = time.monotonic() + wait_s
        self._poll()
        while (
            wait_s
            and self._is_awaiting_load()
            and self._has_progress.wait(deadline - time.monotonic())
        ):
            self._poll()
        finished, self._finished = self._finished, Finished()
        return finished

    def take_outcomes(self) -> Progress:
        """Return the receipts and failures since the last call, for the statistics."""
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
        # The model's KV is complete, since the scheduler has seen the token that it produced. But a
        # drafter runs after sampling, and may still be writing its own KV.
        after = record_event(self._blocks.memory.device) if self._has_drafter else None
        pages = self._blocks.pages(publish.blocks)
        self._transceiver.publish(handoff, pages, publish.num_tokens, after)

    def _load(self, load: Load) -> None:
        incoming = self._incoming[load.request_id]
        incoming.is_loading = True
        self._blocks.zero(load.to_zero)
        # The copy must wait for the zeroing, and for any earlier step that writes to these blocks.
        after = record_event(self._blocks.memory.device)
        pages = self._blocks.pages(load.blocks)
        self._transceiver.receive(incoming.handoff, pages, load.start, after)
        self._report_if_ended(incoming)

    def _is_awaiting_load(self) -> bool:
        is_loading = any(each.is_loading for each in self._incoming.values())
        is_loading = is_loading or bool(self.store and self.store.has_loads())
        return is_loading and not self._finished.loaded

    def _poll(self) -> None:
        self._has_progress.clear()
        if self.store:
            self._finished.loaded.update(self.store.poll())
        progress = self._transceiver.poll()
        self._outcomes.sent |= progress.sent
        self._outcomes.failed |= progress.failed
        for handoff in progress.received.keys() & self._by_handoff:  # a `Skip` is not counted
            self._outcomes.received[handoff] = progress.received[handoff]
        for handoff, failure in progress.failed.items():
            if incoming := self._by_handoff.get(handoff):
                incoming.has_failed = True
            if request_id := incoming.request_id if incoming else self._offers.get(handoff):
                log.warning("the hand-off of request %r failed: %s", request_id, failure)
        for handoff in progress.released:
            if handoff in self._offers:
                request_id = self._offers.pop(handoff)
                if self._unpublished.pop(request_id, None) is None:
                    self._finished.sent.add(request_id)
            elif incoming := self._by_handoff.get(handoff):
                incoming.is_released = True
                self._report_if_ended(incoming)

    def _report_if_ended(self, incoming: _Incoming) -> None:
        """A hand-off can fail while its request queues, but vLLM expects no report until `Load`."""
        if incoming.is_loading and incoming.is_released:
            self._forget(incoming.request_id)
            self._finished.loaded.add(incoming.request_id)
            if incoming.has_failed:
                self._finished.failed.add(incoming.request_id)

    def _forget(self, request_id: str) -> HandoffId:
        handoff = self._incoming.pop(request_id).handoff
        del self._by_handoff[handoff]
        return handoff
