"""The real fabric: TCP for control messages, transfer agents for KV, and the system's clock."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from kvferry.handoff import messages
from kvferry.handoff.connection import SourceConnection
from kvferry.handoff.fabric import ReceiverEvents, RunningSums, SourceEvents, Turn
from kvferry.handoff.job_thread import JobThread
from kvferry.handoff.messages import ToReceiver, Try
from kvferry.handoff.outcome import Cause, Failure
from kvferry.handoff.ticket import Endpoint
from kvferry.handoff.transports import Transports
from kvferry.memory import Event, KVMemory
from kvferry.memory.copier import Copier
from kvferry.memory.spans import Rows
from kvferry.transport import Address, MemoryDescs
from kvferry.transport.channel import Channel
from kvferry.transport.listener import Listener
from kvferry.transport.registry import Registry

_TICK_S = 0.05


class _ReceiverConnection:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def send(self, message: ToReceiver) -> None:
        self._channel.post(message)


class SocketFabric:
    def __init__(
        self, memory: KVMemory, transport: str, address: Address, key: bytes, timeout_s: float
    ) -> None:
        self._memory = memory
        self._transport = transport
        self._address = address
        self._key = key
        self._timeout_s = timeout_s
        self._connections: weakref.WeakSet[SourceConnection] = weakref.WeakSet()
        self._closing = threading.Event()
        self._cleanup = ExitStack()

    @property
    def endpoint(self) -> Endpoint:
        return self._endpoint

    def start(self, turn: Turn, source: SourceEvents, receiver: ReceiverEvents) -> None:
        self._turn, self._source, self._receiver = turn, source, receiver
        memory, address, key, timeout_s = self._memory, self._address, self._key, self._timeout_s
        with ExitStack() as stack:
            sock = stack.enter_context(address.listen(address.port))
            self._copier = Copier(memory.device, own_stream=True)
            self._registry = Registry(lambda geometry: None)
            stack.callback(self._registry.clear)
            self._registry.add(MemoryDescs.on(memory.device, memory.extents))
            self._transports = Transports(memory, self._transport, address, key, timeout_s)
            stack.callback(self._transports.close)
            self._summer = JobThread("kvferry-sums")
            stack.callback(self._join_threads)
            listener = Listener(sock, key, timeout_s, self._serve)
            stack.callback(listener.close)
            self._endpoint = Endpoint(address.reachable_host, listener.name[1], listener.life)
            threading.Thread(target=self._tick, name="kvferry-tick", daemon=True).start()
            self._cleanup = stack.pop_all()

    def now(self) -> float:
        return time.monotonic()

    def dial(self, endpoint: Endpoint) -> SourceConnection:
        connection = SourceConnection(
            endpoint, self._key, self._timeout_s, self._transports, self._turn, self._receiver
        )
        self._connections.add(connection)
        return connection

    def take_sums(
        self,
        rows: Sequence[Rows],
        after: Event | None,
        ended: Callable[[list[RunningSums] | Failure], None],
    ) -> None:
        self._summer.submit(self._sum, rows, after, ended)

    def close(self) -> None:
        self._closing.set()
        self._cleanup.close()

    def _join_threads(self) -> None:
        self._summer.shutdown()
        self._summer.join(self._timeout_s)
        for connection in list(self._connections):
            connection.join(self._timeout_s)

    def _tick(self) -> None:
        while not self._closing.wait(_TICK_S):
            with self._turn:
                self._source.tick()
                self._receiver.tick()

    def _serve(self, channel: Channel) -> None:
        connection = _ReceiverConnection(channel)
        with self._turn:
            self._source.accepted(connection)
        try:
            while not isinstance(message := channel.receive(messages.TO_SOURCE, idle=True), Try):
                with self._turn:
                    self._source.heard(connection, message)
        finally:
            with self._turn:
                self._source.lost(connection)
        channel.post(self._transports.invite(message.transport))
        channel.receive(messages.TO_SOURCE)  # until the asker, having read it all, hangs up

    def _sum(
        self,
        rows: Sequence[Rows],
        after: Event | None,
        ended: Callable[[list[RunningSums] | Failure], None],
    ) -> None:
        result: list[RunningSums] | Failure
        pending = []
        try:
            if after is not None:
                after.synchronize()
            for each in rows:
                with self._registry.using(self._memory.device, each, "published"):
                    pending.append(self._copier.running_sums(each))
            result = [sums.wait() for sums in pending]
        except Exception as error:
            result = Failure(Cause.COPY_FAILED, f"the source cannot read its pages: {error}")
        with self._turn:
            ended(result)
