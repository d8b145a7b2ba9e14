"""Signed datagrams between the ranks of one source, which exchange no KV and so have no link."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from kvferry.handoff.messages import Standing
from kvferry.handoff.ticket import Endpoint
from kvferry.transport import frames, handshake
from kvferry.transport.key import sign
from kvferry.transport.node import Node

logger = logging.getLogger(__name__)

_DECODER = msgspec.msgpack.Decoder(Standing)
_MAX_BYTES = 1 << 16
_SIGNATURE_BYTES = 32


class Datagrams:
    """Sends and receives `Standing`s: by a Unix socket within a host, and by UDP between hosts.

    UDP uses the same port number as the transceiver's links.
    """

    def __init__(self, node: Node, port: int, on_standing: Callable[[Standing], None]) -> None:
        self._node = node
        self._on_standing = on_standing
        self._addresses: dict[Endpoint, Any] = {}
        host = node.home.address.host
        self._unix = self._listen(socket.AF_UNIX, _unix_name(node.life))
        self._udp = self._listen(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port))

    def send(self, to: Endpoint, standing: Standing) -> None:
        body = msgspec.msgpack.encode(standing)
        data = sign(self._node.home.key, "standing", to.life + body) + body
        try:
            self._unix.sendto(data, _unix_name(to.life))
        except OSError:
            self._node.home.loop.spawn(self._send_by_udp, to, data)

    async def _send_by_udp(self, to: Endpoint, data: bytes) -> None:
        # A failure needs no report here: the sibling's lease expires, and it names the silent rank.
        with suppress(OSError, ValueError, KeyError):
            if to not in self._addresses:
                loop = self._node.home.loop
                found = await handshake.resolve(loop, to.host, to.port, socket.SOCK_DGRAM)
                self._addresses[to] = dict(reversed(found))[self._udp.family]
            self._udp.sendto(data, self._addresses[to])

    def _listen(self, family: int, address: Any) -> socket.socket:
        self._node.other_sockets.append(sock := socket.socket(family, socket.SOCK_DGRAM))
        sock.setblocking(False)
        try:
            sock.bind(address)
        except OSError as error:  # the other socket may be all that these ranks need
            logger.warning("cannot receive datagrams from other ranks at %r: %s", address, error)
        else:
            self._node.home.loop.soon(self._node.serve, self._serve, sock)
        return sock

    async def _serve(self, sock: socket.socket) -> None:
        while True:
            with suppress(OSError, frames.FrameError):
                data = await asyncio.get_running_loop().sock_recv(sock, _MAX_BYTES)
                signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
                expected = sign(self._node.home.key, "standing", self._node.life + body)
                if hmac.compare_digest(signature, expected):
                    self._on_standing(frames.decode(_DECODER, body))
            await asyncio.sleep(0)  # yield, so that a flood of datagrams cannot starve the links


def _unix_name(life: bytes) -> str:
    return f"{handshake.unix_name(life)}-ranks"
