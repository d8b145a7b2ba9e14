"""A receiver's real connection to one source: a thread that listens, and one that copies."""

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from kvferry.errors import KVFerryError
from kvferry.handoff import messages
from kvferry.handoff.fabric import ReceiverEvents, Turn
from kvferry.handoff.job_thread import JobThread
from kvferry.handoff.messages import Invitation, Profile, ToSource, Try, Unavailable
from kvferry.handoff.outcome import Cause, Failure
from kvferry.handoff.ticket import Endpoint
from kvferry.handoff.transports import Transports
from kvferry.memory import Event
from kvferry.transport import AgentDesc, TransferOp, TransferState, TransferStatus
from kvferry.transport.channel import Channel, ChannelError, FrameError
from kvferry.transport.listener import dial
from kvferry.transport.transfer import Copy

logger = logging.getLogger(__name__)

_AGENT_START_S = 60.0
"""A source may have to start NIXL before it answers. Renewals tell meanwhile if it has died."""


class _Stop:
    """Stops a copy, whether or not it has been submitted yet."""

    def __init__(self) -> None:
        self.is_requested = False
        self.status: TransferStatus | None = None

    def __call__(self) -> None:
        self.is_requested = True
        if self.status is not None:
            self.status.cancel()


class SourceConnection:
    def __init__(
        self,
        endpoint: Endpoint,
        key: bytes,
        timeout_s: float,
        transports: Transports,
        turn: Turn,
        events: ReceiverEvents,
    ) -> None:
        self._endpoint = endpoint
        self._key = key
        self._timeout_s = timeout_s
        self._transports = transports
        self._turn = turn
        self._events = events
        self._peer = f"{endpoint.place} ({secrets.token_hex(3)})"
        self._transport = ""
        self._channel: Channel | None = None
        self._asking: Channel | None = None
        self._unsent: list[ToSource] = []
        self._is_closed = False
        self._jobs = JobThread("kvferry-receive")
        threading.Thread(target=self._listen, name="kvferry-control", daemon=True).start()

    def send(self, message: ToSource) -> None:
        if self._channel is None:
            self._unsent.append(message)
        else:
            self._channel.post(message)

    def choose_transport(self) -> None:
        self._jobs.submit(self._choose)

    def copy(
        self, plan: Sequence[Copy], after: Event | None, ended: Callable[[int | Failure], None]
    ) -> Callable[[], None]:
        stop, agent = _Stop(), self._transports.agent(self._transport)
        with suppress(Exception):  # whatever goes wrong here goes wrong again, and is reported
            if agent.is_connected(self._peer) and (after is None or after.query()):
                # Submitting never blocks, and so the copy runs while our thread is waking up.
                stop.status = agent.submit_plan(TransferOp.READ, plan, self._peer)
        self._jobs.submit(self._copy, plan, after, ended, stop)
        return stop

    def close(self) -> None:
        self._is_closed = True
        for channel in (self._channel, self._asking):
            if channel is not None:
                channel.abort()
        self._transports.forget(self._peer)
        self._jobs.submit(self._transports.forget, self._peer)  # what a trial loads meanwhile
        self._jobs.shutdown()

    def join(self, timeout_s: float) -> None:
        self._jobs.join(timeout_s)

    def _dial(self) -> Channel:
        endpoint = self._endpoint
        return dial((endpoint.host, endpoint.port), endpoint.life, self._key, self._timeout_s)

    def _listen(self) -> None:
        try:
            with self._dial() as channel:
                with self._turn:
                    self._channel = channel
                    while self._unsent:
                        channel.post(self._unsent.pop(0))
                while not self._is_closed:
                    message = channel.receive(messages.TO_RECEIVER, idle=True)
                    if isinstance(message, Invitation | Unavailable):
                        raise FrameError("the source answered a question that we did not ask")
                    with self._turn:
                        self._events.heard(self, message)
        except Exception as error:
            self._lose(Cause.PEER_LOST, error)

    def _lose(self, cause: Cause, error: Exception) -> None:
        if not isinstance(error, KVFerryError):
            logger.exception("the connection to %s failed", self._endpoint.place)
        with self._turn:
            self._events.lost(self, Failure(cause, f"{self._endpoint.place}: {error}"))

    def _ask(self, transport: str) -> Invitation:
        with self._dial() as channel:
            self._asking = channel
            if self._is_closed:
                raise ChannelError("the connection is closed")
            channel.send(Try(transport))
            channel.timeout_s = max(self._timeout_s, _AGENT_START_S)
            while isinstance(answer := channel.receive(messages.TO_RECEIVER), Profile):
                pass
        if isinstance(answer, Invitation):
            return answer
        reason = answer.reason if isinstance(answer, Unavailable) else "it gave a wrong answer"
        raise KVFerryError(f"at the source, {reason}")

    def _choose(self) -> None:
        try:
            link = self._transports.choose(self._peer, self._ask)
        except Exception as error:
            self._lose(Cause.COPY_FAILED, error)
            return
        logger.info("KV from %s comes by %s: %s", self._endpoint.place, link.transport, link.reason)
        self._transport = link.transport
        with self._turn:
            self._events.linked(self, link)

    def _copy(
        self,
        plan: Sequence[Copy],
        after: Event | None,
        ended: Callable[[int | Failure], None],
        stop: _Stop,
    ) -> None:
        result: int | Failure
        try:
            status = stop.status or self._submit_later(plan, after, stop)
            if status.wait() is not TransferState.SUCCESS:
                raise KVFerryError(status.error)
            result = status.checksum
        except Exception as error:
            result = Failure(Cause.COPY_FAILED, str(error))
        with self._turn:
            ended(result)

    def _submit_later(
        self, plan: Sequence[Copy], after: Event | None, stop: _Stop
    ) -> TransferStatus:
        if after is not None:
            after.synchronize()
        if stop.is_requested:
            raise KVFerryError("the copy was cancelled")
        agent = self._transports.agent(self._transport)
        if not agent.is_connected(self._peer):  # the data's connection broke, but not this one
            desc = AgentDesc.deserialize(self._ask(self._transport).agent_desc)
            agent.load_remote_agent(self._peer, desc)
        stop.status = status = agent.submit_plan(TransferOp.READ, plan, self._peer)
        if stop.is_requested:
            status.cancel()
        return status
