"""Hands KV from the processes that prefill to those that decode."""

import time
from collections.abc import Callable
from typing import Self

from kvferry.errors import KVFerryError
from kvferry.handoff.core import HandoffCore
from kvferry.handoff.network import Network
from kvferry.handoff.outcome import Link
from kvferry.handoff.ticket import Endpoint
from kvferry.memory import KVMemory
from kvferry.transport import Address
from kvferry.transport.key import use_key
from kvferry.transport.node import warn_if_dropped


class Transceiver(HandoffCore):
    """One per rank. It can be a source (`offer`, `publish`) and a receiver (`expect`, `receive`).

    `model_id` is any text that differs whenever the weights do. A source holds pages for `lease_s`
    after it last heard from a receiver; a receiver gives up on a source that makes no progress for
    `timeout_s`. `on_progress` is called, from any thread, when `poll` has news. It must not block.
    """

    def __init__(
        self,
        memory: KVMemory,
        model_id: str,
        *,
        rank: int = 0,
        num_ranks: int = 1,
        transport: str = "auto",
        address: Address | None = None,
        key: bytes | None = None,
        lease_s: float = 30.0,
        timeout_s: float = 10.0,
        checksum: bool = True,
        on_progress: Callable[[], None] | None = None,
    ) -> None:
        key, address = use_key(key), Address.or_default(address)
        self._network = Network(memory, transport, address, key, timeout_s, num_ranks != 1)
        super().__init__(
            memory,
            model_id,
            self._network,
            key,
            rank=rank,
            num_ranks=num_ranks,
            lease_s=lease_s,
            timeout_s=timeout_s,
            checksum=checksum,
            on_progress=on_progress,
        )
        warn_if_dropped(self, self._network.node)

    def meet(self, endpoint: str) -> Link:
        """Do now what the first hand-off from a source would: compare layouts, pick a transport.

        Unlike the other verbs this blocks, and it raises KVFerryError if the two cannot hand off.
        """
        source = Endpoint.parse(endpoint)
        if self._network.node.home.loop.is_own_thread:
            raise KVFerryError("meet blocks, so it cannot be called from on_progress")
        with self._ledger:
            if self._is_closed:
                raise KVFerryError("the transceiver is closed")
            meeting = self._receiver.sources.meet(source)
        return meeting.result()

    def close(self) -> None:
        """Fail the open hand-offs, and stop using the memory."""
        if self._network.node.lifetime.is_inherited:
            return
        # What we have told a source is lost if we hang up while it is still being dialled.
        for _ in range(0 if self._network.node.home.loop.is_own_thread else 100):
            if all(each.profile for each in self._receiver.sources.by_connection.copy().values()):
                break
            time.sleep(0.01)
        self._network.catch_up()
        with self._ledger:
            self._is_closed = True
            self._source.close()
            self._receiver.close()
        self._network.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
