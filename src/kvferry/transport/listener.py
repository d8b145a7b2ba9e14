"""Opens channels. Both ends prove that they hold the key before any message is read.

    dialler:  "KVFY", u16 version, the life it expects (16 bytes), a nonce (16 bytes)
    listener: a verdict (1 byte), u16 version, a nonce
    dialler:  its proof (32 bytes)
    listener: a verdict, its proof

A life is the random id of one listener, so a process that restarts on a port is not mistaken for
the one before it.
"""

import enum
import hmac
import logging
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable

from kvferry.transport.channel import Channel, ChannelError
from kvferry.transport.key import sign

logger = logging.getLogger(__name__)

PROTOCOL_VERSION = 1
LIFE_BYTES = 16
MAX_CONNECTIONS = 1024

_MAGIC = b"KVFY"
_PREFIX = struct.Struct("<4sH")
_CHALLENGE = struct.Struct("<BH16s")
_NONCE_BYTES = 16
_PROOF_BYTES = 32


class _Verdict(enum.IntEnum):
    WELCOME = 0
    VERSION = 1
    LIFE = 2
    KEY = 3
    USER = 4


_REFUSALS = {
    _Verdict.VERSION: "unknown protocol version {theirs}: this side speaks {ours}",
    _Verdict.LIFE: "the peer has restarted since it gave out this address",
    _Verdict.KEY: "wrong key: give both peers the same --key-file",
    _Verdict.USER: "the peer runs as another user",
}


class RefusedError(ChannelError):
    """The handshake ended in a refusal."""

    def __init__(self, verdict: int, their_version: int = PROTOCOL_VERSION) -> None:
        known = verdict in _REFUSALS
        reason = _REFUSALS[_Verdict(verdict)] if known else "the peer is not kvferry"
        super().__init__(reason.format(theirs=their_version, ours=PROTOCOL_VERSION))


def peer_credentials(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end of a Unix socket, as the kernel vouches for them."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def dial(target: str | tuple[str, int], life: bytes, key: bytes, timeout_s: float) -> Channel:
    """Connect to a Unix socket by name, or to a host and port."""
    try:
        sock = _connect(target, timeout_s)
    except (OSError, OverflowError, UnicodeError) as error:
        place = "on this host" if isinstance(target, str) else "at {} port {}".format(*target)
        raise ChannelError(f"cannot reach the peer {place}: {error}") from error
    channel = Channel(sock, timeout_s)
    try:
        _configure(sock)
        if _is_stranger(sock):
            raise RefusedError(_Verdict.USER)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        channel.write(_PREFIX.pack(_MAGIC, PROTOCOL_VERSION) + life + nonce)
        verdict, version, their_nonce = _CHALLENGE.unpack(channel.read(_CHALLENGE.size))
        if verdict:
            raise RefusedError(verdict, version)
        transcript = life + nonce + their_nonce
        channel.write(sign(key, "dialler", transcript))
        answer = channel.read(1 + _PROOF_BYTES)
        if answer[0] or not hmac.compare_digest(answer[1:], sign(key, "listener", transcript)):
            raise RefusedError(_Verdict.KEY)
    except BaseException:
        channel.close()
        raise
    return channel


class Listener:
    """Gives each peer that proves the key a thread, which runs `serve` and then hangs up."""

    def __init__(
        self, sock: socket.socket, key: bytes, timeout_s: float, serve: Callable[[Channel], None]
    ) -> None:
        self.life = secrets.token_bytes(LIFE_BYTES)
        self.name = sock.getsockname()
        self._socket = sock
        self._key = key
        self._timeout_s = timeout_s
        self._serve = serve
        self._sessions: dict[Channel, threading.Thread] = {}
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="kvferry-listen", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._socket.close()
        for channel, thread in self._sessions.copy().items():
            channel.abort()
            thread.join()

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock, _ = self._socket.accept()
            except OSError as error:
                if not self._closed:
                    logger.warning("cannot accept a connection: %s", error)
                    time.sleep(0.1)
                continue
            if len(self._sessions) >= MAX_CONNECTIONS:
                logger.warning("refused a connection: %d are open already", MAX_CONNECTIONS)
                sock.close()
                continue
            channel = Channel(sock, self._timeout_s)
            thread = threading.Thread(
                target=self._run, args=(channel,), name="kvferry-session", daemon=True
            )
            self._sessions[channel] = thread
            thread.start()

    def _run(self, channel: Channel) -> None:
        try:
            with channel:
                self._admit(channel)
                self._serve(channel)
        except RefusedError as error:
            logger.warning("refused a connection: %s", error)
        except ChannelError as error:
            logger.debug("a connection ended: %s", error)
        finally:
            del self._sessions[channel]

    def _admit(self, channel: Channel) -> None:
        _configure(channel.socket)
        magic, version = _PREFIX.unpack(channel.read(_PREFIX.size))
        if magic != _MAGIC:
            raise RefusedError(-1)
        verdict, greeting = _Verdict.VERSION, b""
        if version == PROTOCOL_VERSION:
            greeting = bytes(channel.read(LIFE_BYTES + _NONCE_BYTES))
            verdict = _Verdict.WELCOME if greeting.startswith(self.life) else _Verdict.LIFE
        if _is_stranger(channel.socket):
            verdict = _Verdict.USER
        nonce = secrets.token_bytes(_NONCE_BYTES)
        channel.write(_CHALLENGE.pack(verdict, PROTOCOL_VERSION, nonce))
        if verdict:
            raise RefusedError(verdict, version)
        transcript = greeting + nonce
        proof = channel.read(_PROOF_BYTES)
        if not hmac.compare_digest(proof, sign(self._key, "dialler", transcript)):
            channel.write(bytes([_Verdict.KEY]) + bytes(_PROOF_BYTES))
            raise RefusedError(_Verdict.KEY)
        channel.write(bytes([_Verdict.WELCOME]) + sign(self._key, "listener", transcript))


def _connect(target: str | tuple[str, int], timeout_s: float) -> socket.socket:
    if not isinstance(target, str):
        return socket.create_connection(target, timeout_s)
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout_s)
        sock.connect(target)
    except OSError:
        sock.close()
        raise
    return sock


def _is_stranger(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX and peer_credentials(sock)[1] != os.geteuid()


def _configure(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanishes closes nothing. These find it out within 4 s of silence.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
