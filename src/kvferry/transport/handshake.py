"""Opens connections. Both ends prove that they have the key before any message is read.

    dialler:  "KVFY", u16 version, the life it expects (16 bytes), a nonce (16 bytes), its purpose
    listener: a verdict (1 byte), u16 version, a nonce
    dialler:  its proof (32 bytes)
    listener: a verdict, its proof

A *life* is a random id that a node picks when it starts, so that a process which restarts on the
same port is not mistaken for its predecessor. The magic, the version and the first verdict have the
same format in every version of the protocol, so that mismatched peers can report both versions.
"""

import asyncio
import contextlib
import enum
import hmac
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.transport.key import sign
from kvferry.transport.loop import Loop

PROTOCOL_VERSION = 3
LIFE_BYTES = 16

_MAGIC = b"KVFY"
_PREFIX = struct.Struct("<4sH")
_GREETING = struct.Struct("<16s16sB")
_CHALLENGE = struct.Struct("<BH16s")
_NONCE_BYTES = 16
_PROOF_BYTES = 32


class LinkError(KVFerryError):
    """A connection is unusable: it could not be made, broke, timed out, or carried invalid data."""


class Purpose(enum.IntEnum):
    LINK = 0
    """Carries control messages."""
    STREAM = 1
    """Carries bulk data, so that the link's messages never queue behind it."""


class Place(Struct, frozen=True):
    """Where to dial a peer, and the life that is expected to answer there."""

    life: bytes
    host: str = ""
    port: int | None = None
    """None if the peer listens only on its Unix socket."""


class _Verdict(enum.IntEnum):
    WELCOME = 0
    VERSION = 1
    LIFE = 2
    KEY = 3
    USER = 4


_REFUSALS = {
    _Verdict.VERSION: "the peer speaks protocol version {theirs} and this side speaks version "
    "{ours}: run the same release of kvferry on both",
    _Verdict.LIFE: "the peer has restarted since it gave out this address",
    _Verdict.KEY: "wrong key: give both peers the same --key-file",
    _Verdict.USER: "the peer runs as another user",
}


class RefusedError(LinkError):
    """The handshake ended in a refusal."""

    def __init__(self, verdict: int, their_version: int = 0) -> None:
        known = verdict in _REFUSALS
        reason = _REFUSALS[_Verdict(verdict)] if known else "the peer is not kvferry"
        super().__init__(reason.format(theirs=their_version, ours=PROTOCOL_VERSION))


def unix_name(life: bytes) -> str:
    """The name of a node's Unix socket. It is abstract, so even a crash leaves no file behind."""
    return f"\0kvferry-{life.hex()}"


def peer_credentials(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end of a Unix socket, as the kernel reports them."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


async def dial(
    loop: Loop, place: Place, purpose: Purpose, key: bytes, timeout_s: float, try_unix: bool
) -> socket.socket:
    """Connect to a peer and authenticate.

    With `try_unix`, the Unix socket is tried before TCP, because only it can pass file descriptors.
    """
    async with progress_within(timeout_s):
        sock = await _connect(loop, place, try_unix)
        try:
            _configure(sock)
            greeting = _GREETING.pack(place.life, secrets.token_bytes(_NONCE_BYTES), purpose)
            await write(sock, _PREFIX.pack(_MAGIC, PROTOCOL_VERSION) + greeting)
            verdict, version, nonce = _CHALLENGE.unpack(await read(sock, _CHALLENGE.size))
            if verdict:
                raise RefusedError(verdict, version)
            await write(sock, sign(key, "dialler", greeting + nonce))
            answer = await read(sock, 1 + _PROOF_BYTES)
            expected = sign(key, "listener", greeting + nonce)
            if answer[0] or not hmac.compare_digest(answer[1:], expected):
                raise RefusedError(_Verdict.KEY)
        except BaseException:
            sock.close()
            raise
    return sock


async def admit(sock: socket.socket, life: bytes, key: bytes, timeout_s: float) -> int:
    """Run the listener's side of the handshake, and return the dialler's `Purpose`."""
    async with progress_within(timeout_s):
        _configure(sock)
        magic, version = _PREFIX.unpack(await read(sock, _PREFIX.size))
        if magic != _MAGIC:
            raise RefusedError(-1)
        verdict, greeting = _Verdict.VERSION, b""
        if version == PROTOCOL_VERSION:
            greeting = await read(sock, _GREETING.size)
            verdict = _Verdict.WELCOME if greeting.startswith(life) else _Verdict.LIFE
        if _is_other_user(sock):
            verdict = _Verdict.USER
        nonce = secrets.token_bytes(_NONCE_BYTES)
        await write(sock, _CHALLENGE.pack(verdict, PROTOCOL_VERSION, nonce))
        if verdict:
            raise RefusedError(verdict, version)
        proof = await read(sock, _PROOF_BYTES)
        if not hmac.compare_digest(proof, sign(key, "dialler", greeting + nonce)):
            await write(sock, bytes([_Verdict.KEY]) + bytes(_PROOF_BYTES))
            raise RefusedError(_Verdict.KEY)
        await write(sock, bytes([_Verdict.WELCOME]) + sign(key, "listener", greeting + nonce))
    return greeting[-1]


@contextlib.asynccontextmanager
async def progress_within(timeout_s: float | None) -> AsyncIterator[None]:
    """Put a deadline on a wait for a peer, and turn timeouts and socket errors into `LinkError`."""
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            yield
    except OSError as error:
        if deadline.expired():
            raise LinkError(f"the peer made no progress for {timeout_s:g} s") from None
        raise LinkError(f"the connection broke: {error}") from error


async def read(sock: socket.socket, size: int) -> bytes:
    data = bytearray()  # grows with what arrives, not with what was announced
    while len(data) < size:
        part = await asyncio.get_running_loop().sock_recv(sock, min(size - len(data), 1 << 20))
        if not part:
            raise LinkError("the peer closed the connection")
        data += part
    return bytes(data)


async def write(sock: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def resolve(loop: Loop, host: str, port: int, kind: int) -> list[tuple[int, Any]]:
    """The families and socket addresses of a host. DNS blocks, so it runs on a worker."""
    try:
        found = socket.getaddrinfo(host, port, type=kind, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await loop.socket_work(socket.getaddrinfo, host, port, 0, kind)
    return [(family, address) for family, *_, address in found]


async def _connect(loop: Loop, place: Place, try_unix: bool) -> socket.socket:
    if try_unix or place.port is None:
        # Prefer the name in the peer's `AgentDesc`, because another release may name its socket
        # differently, and we must reach it to report the version mismatch.
        name = place.host if place.host.startswith("\0") else unix_name(place.life)
        try:
            sock = await _connect_to(socket.AF_UNIX, name)
        except OSError as error:
            if place.port is None:
                raise LinkError(f"cannot reach the peer on this host: {error}") from error
        else:
            if not _is_other_user(sock):
                return sock
            sock.close()
            if place.port is None:
                raise RefusedError(_Verdict.USER)
    try:
        *others, last = await resolve(loop, place.host, place.port, socket.SOCK_STREAM)
        for family, address in others:
            with contextlib.suppress(OSError):
                return await _connect_to(family, address)
        return await _connect_to(*last)
    except (OSError, OverflowError, ValueError) as error:
        where = f"{place.host} port {place.port}"
        raise LinkError(f"cannot reach the peer at {where}: {error}") from error


async def _connect_to(family: int, address: Any) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        if family == socket.AF_UNIX:
            sock.connect(address)  # this succeeds or fails at once
        else:
            await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


def _is_other_user(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX and peer_credentials(sock)[1] != os.geteuid()


def _configure(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanishes does not close its connections. Keep-alives detect that within 4 s.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
