"""Subscribes to a vLLM server's KV events over ZeroMQ, and has missed ones replayed."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from urllib.parse import urlsplit

from msgspec import Struct

from kvferry.errors import KVFerryError, import_extra
from kvferry.serve.router.prefixes.vllm_catalog import VllmCatalog

log = logging.getLogger(__name__)

_NUMBER_BYTES = 8
_END_OF_REPLAY = b"\xff" * _NUMBER_BYTES
_REPLAY_TIMEOUT_MS = 2000
_MAX_BATCH_BYTES = 64 * 2**20


class EventsAddress(Struct, frozen=True):
    """The `endpoint` and the `replay_endpoint` of a server's `--kv-events-config`."""

    events: str
    replay: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `EVENTS` or `EVENTS,REPLAY`."""
        import_extra("zmq", "events")
        addresses = text.split(",")
        if len(addresses) > 2 or not all(map(_can_be_dialled, addresses)):
            raise KVFerryError(
                f"{text!r} is not an address of KV events: write it like tcp://10.0.0.1:5557, "
                "or with the replay address, tcp://10.0.0.1:5557,tcp://10.0.0.1:5558"
            )
        return cls(*addresses)


def _can_be_dialled(address: str) -> bool:
    try:
        parts = urlsplit(address)
        is_tcp = parts.scheme == "tcp" and parts.hostname not in (None, "*") and bool(parts.port)
    except ValueError:
        return False
    return is_tcp or (parts.scheme == "ipc" and bool(parts.netloc or parts.path))


class Subscription:
    """Feeds a catalog from one server, which numbers its batches from 0 each time it starts."""

    def __init__(self, address: EventsAddress, catalog: VllmCatalog) -> None:
        self._zmq = import_extra("zmq", "events")
        self._context = import_extra("zmq.asyncio", "events").Context.instance()
        self._address = address
        self._catalog = catalog
        self._next = 0
        self._last_published = -1
        self._has_warned = False

    async def run(self) -> None:
        """Run until cancelled. Raises KVFerryError if ZeroMQ refuses an address."""
        with self._connect(self._zmq.SUB, self._address.events) as socket:
            socket.subscribe(b"")
            await self._replay()
            while True:
                frames = await socket.recv_multipart()
                if len(frames) != 3:
                    continue
                number = int.from_bytes(frames[1])
                if number <= self._last_published:  # The server has restarted.
                    self._next = 0
                self._last_published = number
                if number > self._next:
                    await self._replay()
                await self._take(number, frames[2])

    async def _replay(self) -> None:
        if self._address.replay is None:
            return
        with self._connect(self._zmq.DEALER, self._address.replay) as socket:
            await socket.send_multipart([b"", self._next.to_bytes(_NUMBER_BYTES)])
            while await socket.poll(_REPLAY_TIMEOUT_MS):
                # Newer versions put the topic before these two.
                frames = (await socket.recv_multipart())[-2:]
                if len(frames) != 2 or frames[0] == _END_OF_REPLAY:
                    return
                await self._take(int.from_bytes(frames[0]), frames[1])

    async def _take(self, number: int, payload: bytes) -> None:
        if number < self._next:
            return  # A replay has already delivered this batch.
        if number > self._next:
            self._lose(f"batches {self._next} to {number - 1} were missed")
        elif number == 0:
            self._catalog.forget(is_empty=True)
        self._next = number + 1
        try:
            self._catalog.apply(payload)
        except ValueError as error:
            self._lose(f"batch {number} cannot be read: {error}")
        await asyncio.sleep(0)  # Reading a backlog never blocks, so let other tasks run.

    def _lose(self, reason: str) -> None:
        """Forget every block, because a lost batch may have removed any of them."""
        self._catalog.forget(is_empty=False)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "KV events from %s: %s; routing on guesses too", self._address.events, reason
            )

    @contextmanager
    def _connect(self, kind: int, address: str) -> Iterator[Any]:
        try:
            with self._context.socket(kind) as socket:
                socket.linger, socket.ipv6 = 0, "[" in address
                socket.maxmsgsize = _MAX_BATCH_BYTES
                socket.connect(address)
                yield socket
        except self._zmq.ZMQError as error:
            raise KVFerryError(f"cannot read KV events from {address}: {error}") from None
