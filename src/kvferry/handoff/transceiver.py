"""`Transceiver`: the hand-off's protocol on top of real sockets, threads and copy kernels."""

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
    """Sends the KV of prompts to other processes, and receives it from them. Each rank has one.

    To send, call `issue`, `offer` and `publish`. To receive, call `expect` and `receive`. One
    transceiver may do both. Each side learns the outcome from `poll`, and must keep its pages until
    `poll` reports the hand-off as released.

    Any thread may call any method, and only `meet` and `close` block. A wrong argument raises
    `TypeError` or `ValueError` and changes nothing. Every other fault is reported by `poll`. Call
    `close` when done, or use the transceiver in a `with` block.

    - `memory` says where this rank's pages lie: `cache.memory`, or `KVMemory.from_tensors(...)`.
    - `model_id` is any text that changes whenever the weights do. Both sides must give the same.
    - `rank` and `num_ranks` place this process among the tensor-parallel and pipeline ranks of its
      own side.
    - `transport` is `"local"`, `"nixl"`, `"tcp"`, or `"auto"` to choose one for each source.
    - `address` is where to listen for peers. The default is a free port on loopback.
    - `key` signs tickets and authenticates peers, so all of them need the same one. The default is
      this user's key file, as `load_key()` reads it.
    - `lease_s` is how long a source keeps a ticket's pages without hearing from a receiver.
    - `timeout_s` is how long a receiver waits for a source or a copy that makes no progress.
    - `checksum` turns the verification of KV on. A receiver that has it on refuses a source that
      has it off.
    - `on_progress` is called, on any thread, when `poll` has something to report. It must not
      block.

    Raises `KVFerryError` if it cannot listen at `address`, or cannot start a transport that was
    asked for by name.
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
        """Connect to a source ahead of time, so that the first hand-off from it is not delayed.

        `endpoint` is the source's `endpoint`. This compares the two layouts and chooses a
        transport, blocks until that is done, and returns the choice. Raises `KVFerryError` if the
        source cannot be reached or the two cannot hand off. Do not call it from `on_progress`.
        """
        source = Endpoint.parse(endpoint)
        if self._network.is_own_thread:
            raise KVFerryError("meet blocks, so it cannot be called from on_progress")
        with self._tracker:
            if self._is_closed:
                raise KVFerryError("the transceiver is closed")
            meeting = self._receiver.sources.meet(source)
        return meeting.result()

    def close(self) -> None:
        """Fail the open hand-offs, close the links, and stop using the memory.

        Close the transceiver before freeing its memory. A second call does nothing, and neither
        does a call in a forked child.
        """
        if self._network.node.lifetime.is_inherited:
            return
        # Messages for a source that is still being dialled, such as a `Decline`, are only queued.
        # Give those links up to a second to come up, or the messages would be lost.
        for _ in range(0 if self._network.is_own_thread else 100):
            if not self._receiver.sources.is_dialling:
                break
            time.sleep(0.01)
        self._network.catch_up()
        with self._tracker:
            self._is_closed = True
            self._source.close()
            self._receiver.sources.close()
        self._network.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
