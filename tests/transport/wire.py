"""A peer that is driven byte by byte, written apart from the code that it talks to."""

import hmac
import socket
import struct

import msgspec

from kvferry.transport import load_key, messages
from kvferry.transport.agent import Card
from kvferry.transport.handshake import PROTOCOL_VERSION

LINK, STREAM = 0, 1


def card_of(agent):
    return msgspec.msgpack.decode(agent.get_local_agent_desc().backend_agent_desc, type=Card)


def framed(body, call=0, num_fds=0):
    return struct.pack("<IiH", len(body), call, num_fds) + body


class Wire:
    """A connection to an agent of this test."""

    def __init__(self, agent):
        self.card = card = card_of(agent)
        self.socket = socket.socket(socket.AF_UNIX if card.port is None else socket.AF_INET)
        self.socket.settimeout(30)
        self.socket.connect(card.host if card.port is None else (card.host, card.port))

    def greeting(self, purpose=LINK, version=PROTOCOL_VERSION):
        return b"KVFY" + struct.pack("<H", version) + self.card.life + bytes(16) + bytes([purpose])

    def shake_hands(self, purpose=LINK):
        self.socket.sendall(greeting := self.greeting(purpose))
        transcript = greeting[6:] + self.read(19)[3:]
        self.socket.sendall(hmac.digest(load_key(), b"dialler\0" + transcript, "sha256"))
        assert self.read(33) == b"\0" + hmac.digest(
            load_key(), b"listener\0" + transcript, "sha256"
        )
        return self

    def read(self, size):
        data = b""
        while len(data) < size:
            if not (part := self.socket.recv(size - len(data))):
                raise ConnectionError("the agent hung up")
            data += part
        return data

    def receive(self):
        while True:
            length, _, _ = struct.unpack("<IiH", self.read(10))
            message = msgspec.msgpack.decode(self.read(length), type=messages.OnLink)
            if not isinstance(message, messages.Changed):
                return message

    def ask(self, request):
        body = request if isinstance(request, bytes) else msgspec.msgpack.encode(request)
        self.socket.sendall(framed(body, call=1))
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
