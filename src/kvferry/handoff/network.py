"""The real fabric, built on a transport node, the copy kernels and the system's clock."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.handoff import messages, trial
from kvferry.handoff.datagrams import Datagrams
from kvferry.handoff.fabric import Events, Stop
from kvferry.handoff.messages import Probe, Profile, Standing
from kvferry.handoff.outcome import Cause, Failure, Link
from kvferry.handoff.ticket import Endpoint
from kvferry.memory import Device, KVMemory, make_pool
from kvferry.memory.checksum import Sums, Words
from kvferry.memory.route import Stretch
from kvferry.memory.spans import Rows
from kvferry.transport import Address, MemoryDescs, TransferOp
from kvferry.transport.backend import Home, Peer
from kvferry.transport.factory import BACKENDS
from kvferry.transport.handshake import Place
from kvferry.transport.link import LinkSocket
from kvferry.transport.local.exporter import LocalBackend
from kvferry.transport.local.importer import LocalPeer
from kvferry.transport.loop import Pending
from kvferry.transport.messages import OnLink
from kvferry.transport.node import Node
from kvferry.transport.transfer import Copy

logger = logging.getLogger(__name__)

DECODER = msgspec.msgpack.Decoder(OnLink | messages.OnLink)

_TICK_S = 0.05
_HOST_CHECKSUM_BYTES = 64 << 20
"""On the host, checksums are computed this much at a time, so long prompts do not block others."""


class Network:
    """Implements `Fabric`."""

    def __init__(
        self,
        memory: KVMemory,
        transport: str,
        address: Address,
        key: bytes,
        timeout_s: float,
        has_siblings: bool,
    ) -> None:
        if transport not in ("auto", *BACKENDS):
            raise ValueError(f"unknown transport {transport!r}: use auto, {', '.join(BACKENDS)}")
        self._memory = memory
        self._transports = list(BACKENDS) if transport == "auto" else [transport]
        self._key, self._timeout_s, self._address = key, timeout_s, address
        self._has_siblings = has_siblings
        self._datagrams: Datagrams | None = None

    def start(self, lock: AbstractContextManager[Any], events: Events) -> tuple[Endpoint, Probe]:
        self._lock, self._events = lock, events
        memory, names, address = self._memory, self._transports, self._address
        with ExitStack() as stack:
            pool = stack.enter_context(
                make_pool(memory.device, trial.PROBE_BYTES, trial.PROBE_BYTES)
            )
            home = Home(self._key, self._timeout_s, address, memory.device, is_writable=False)
            self.node = node = Node(home, {n: BACKENDS[n] for n in names}, DECODER, events, lock)
            stack.callback(node.close)
            self._loop = home.loop
            stack.callback((copier := home.copier(memory.device)).synchronize)
            probe = trial.fill_probe(pool, copier, memory)
            ranges = [*memory.extents, (pool.base, pool.size_bytes)]
            home.registry.add(MemoryDescs.on(memory.device, ranges))
            port = node.listen_on_port(address.port)
            if address.data_port and "tcp" in names:
                home.stream_port = node.listen_on_port(address.data_port)
            # A transport that was asked for by name must start now, or the constructor fails. With
            # "auto", one that cannot start is skipped later, and the link's `reason` says why.
            with suppress(*(KVFerryError, OSError) if len(names) > 1 else ()):
                if node.backend(names[0]).name == "local":
                    node.listen_on_host()
            if self._has_siblings:
                self._datagrams = Datagrams(
                    node, port, partial(self._deliver, events.heard_standing)
                )
            self._loop.soon(node.serve, self._tick)
            self.close = stack.pop_all().close
        return Endpoint(address.reachable_host, port, node.life), probe

    @property
    def is_own_thread(self) -> bool:
        """Whether the caller is on the network's thread, which must never block."""
        return self._loop.is_own_thread

    def now(self) -> float:
        return self._loop.now()

    def catch_up(self) -> None:
        self.node.catch_up()

    def dial(self, endpoint: Endpoint) -> LinkSocket:
        return self.node.dial(Place(endpoint.life, endpoint.host, endpoint.port))

    def send_standing(self, endpoint: Endpoint, standing: Standing) -> None:
        if self._datagrams is not None:
            self._datagrams.send(endpoint, standing)

    def choose_transport(
        self, connection: LinkSocket, peer: Profile, chosen: Callable[[Link | Failure], None]
    ) -> None:
        async def choose() -> None:
            place = peer.endpoint.place
            result: Link | Failure
            try:
                result = await trial.choose(self.node, connection, peer, self._transports)
            except Exception as error:
                result = Failure(Cause.COPY_FAILED, f"no transport reaches {place}: {error}")
            else:
                logger.info("KV from %s comes by %s: %s", place, result.transport, result.reason)
            with self._lock:
                if connection.lost is None:  # otherwise the receiver gets the `lost` event
                    chosen(result)

        self._loop.soon(self.node.serve, choose)

    def watch(self, event: Pending, ended: Callable[[Exception | None], None]) -> Stop:
        return self._loop.watch(event, partial(self._deliver, ended))

    def compute_checksums(
        self, rows: Sequence[Rows], ended: Callable[[list[Words] | Exception], None]
    ) -> None:
        if not self._memory.device.is_cuda:
            self._loop.spawn(self._checksum_on_workers, rows, ended)
            return
        launched: list[Sums] = []
        try:
            launched.extend(map(self._launch_checksums, rows))
            result: list[Words] | Exception = [sums.values for sums in launched]
        except Exception as error:
            result = error
        # Kernels on one stream run in order, so it is enough to wait for the last.
        self.watch((launched or [Sums.of(0)])[-1].event, lambda error: ended(error or result))

    def copy(
        self,
        connection: LinkSocket,
        theirs: Device,
        plan: Sequence[Stretch],
        ended: Callable[[int | Exception], None],
    ) -> Stop:
        peer, ours, tasks = self._peer(connection), self._memory.device, []
        # If the peer's memory is mapped here, launch the kernel from the caller's own thread. Any
        # other copy runs on the network's thread.
        try:
            if isinstance(peer, LocalPeer) and (copiers := peer.launch_stretches(plan, theirs)):
                self.watch(copiers[-1], lambda e: ended(e or sum([c.checksum for c in copiers])))
                return lambda: None
        except Exception:  # the copy below is queued behind any kernel that was launched
            logger.exception("a copy could not be launched")

        async def transfer() -> int:
            self._memory.check()
            copies = [Copy(ours, to, theirs, of) for to, of in map(Stretch.rows, plan)]
            return await peer.transfer(TransferOp.READ, copies)

        def finish(task: asyncio.Task[int]) -> None:
            error = peer.explain(task)
            self._deliver(ended, KVFerryError(error) if error else task.result())

        def start() -> None:
            tasks.append(peer.start(transfer))
            tasks[0].add_done_callback(finish)

        self._loop.soon(start)
        return lambda: self._loop.soon(lambda: tasks[0].cancel())

    def prepare_to_copy(self) -> None:
        if self._memory.device.is_cuda:
            self.node.home.copier(self._memory.device).wake()

    def show_lease(self) -> int:
        local = self.node.backends.get("local")
        return local.board.show_lease() if isinstance(local, LocalBackend) else 0

    def end_lease(self, lease: int) -> None:
        if isinstance(local := self.node.backends["local"], LocalBackend):
            local.board.end_lease(lease)

    def has_lease(self, connection: LinkSocket, lease: int) -> bool:
        return isinstance(peer := self._peer(connection), LocalPeer) and peer.has_lease(lease)

    def _peer(self, link: LinkSocket) -> Peer:
        return next(each.peers[link] for each in self.node.backends.values() if link in each.peers)

    def _deliver(self, callback: Callable[..., None], *args: object) -> None:
        with self._lock:
            callback(*args)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.node.read_links()
            self._deliver(self._events.tick)

    def _launch_checksums(self, rows: Rows) -> Sums:
        home, device = self.node.home, self._memory.device
        with home.registry.using(device, rows, "published"):
            return home.copier(device).run_sums(rows)

    async def _checksum_on_workers(
        self, all_rows: Sequence[Rows], ended: Callable[[list[Words] | Exception], None]
    ) -> None:
        def checksum_part(rows: Rows, runs: slice) -> Words:
            self._memory.check()
            fields = {
                name: getattr(rows, name)[runs] for name in ("runs", "num_tokens", "first_tokens")
            }
            return self._launch_checksums(replace(rows, **fields)).wait()

        sums = []
        try:
            for rows in all_rows:
                step = max(len(rows.runs) * _HOST_CHECKSUM_BYTES // rows.size_bytes, 1)
                parts = (slice(first, first + step) for first in range(0, len(rows.runs), step))
                sums.append(
                    np.concatenate([await self._loop.work(checksum_part, rows, p) for p in parts])
                )
        except Exception as error:
            self._deliver(ended, error)
        else:
            self._deliver(ended, sums)
