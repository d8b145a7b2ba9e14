"""Tracks the KV that this worker has offered under tickets, after the HTTP replies have gone out.

A proxy may attach a label of its own choosing to a prefill request. If the proxy never sees the
reply, and so has no ticket, it can still use the label to free the KV or to wait for the hand-off.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from kvferry.engine import RequestId

# A label is needed only shortly after its request, so the oldest ones may be forgotten.
_MAX_LABELS = 8192


class Offers:
    """Use this only on the event loop. `cancel` cancels an engine request and its hand-off."""

    def __init__(self, cancel: Callable[[RequestId], None]) -> None:
        self._cancel = cancel
        self._open: dict[RequestId, list[Callable[[], None]]] = {}
        """For each offer whose hand-off has not ended, the callbacks that wait for its end."""
        self._labels: OrderedDict[str, RequestId | None] = OrderedDict()
        """The request that each label names, or None if the label has been declined."""

    def opened(self, request_id: RequestId) -> None:
        self._open[request_id] = []

    def ended(self, request_id: RequestId) -> None:
        for callback in self._open.pop(request_id, ()):
            callback()

    def when_ended(self, request_id: RequestId, callback: Callable[[], None]) -> None:
        """Call `callback` when the request's hand-off ends in any way, or now if none is open."""
        if request_id in self._open:
            self._open[request_id].append(callback)
        else:
            callback()

    def label(self, label: str, request_id: RequestId) -> None:
        """Attach a label to a request, or cancel the request if the label is already declined."""
        if label in self._labels and self._labels[label] is None:
            self._cancel(request_id)
        else:
            self._remember(label, request_id)

    def decline(self, label: str) -> None:
        """Cancel the request that has this label.

        The decline is remembered, because it travels on a connection of its own and may arrive
        before the request does.
        """
        if (request_id := self._labels.get(label)) is not None:
            self._cancel(request_id)
        self._remember(label, None)

    async def wait(self, label: str) -> None:
        """Wait until the hand-off with this label has ended. An unknown label returns at once."""
        if (request_id := self._labels.get(label)) is not None:
            self.when_ended(request_id, (ended := asyncio.Event()).set)
            await ended.wait()

    def _remember(self, label: str, request_id: RequestId | None) -> None:
        self._labels[label] = request_id
        if len(self._labels) > _MAX_LABELS:
            self._labels.popitem(last=False)
