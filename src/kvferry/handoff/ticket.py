"""Tickets, and the endpoints that they name.

A ticket entitles its bearer to fetch one prompt's KV once. It is signed, so it can pass through a
client, and it holds no page numbers, so a stale one cannot lead to another prompt's KV.
"""

import base64
import hashlib
import hmac
import secrets
from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from kvferry.handoff.outcome import Cause, HandoffError
from kvferry.handoff.prompt import MAX_TOKENS, Prompt, read_prompt
from kvferry.memory.arguments import wrong_type
from kvferry.transport.key import sign, use_key

TICKET_VERSION = 1
MAX_RANKS = 256
MAX_TICKET_CHARS = 1 << 17

_SIGNATURE_BYTES = 32

Id = Annotated[bytes, Meta(min_length=16, max_length=16)]


class Endpoint(Struct, frozen=True, array_like=True):
    """Where a transceiver listens. As text it is `host:port/life`."""

    host: str
    port: int
    life: Id
    """Random for each transceiver, so that a restarted process is not mistaken for the old one."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not isinstance(text, str):
            raise wrong_type("an endpoint", "the text of a transceiver's `endpoint`", text)
        place, _, life = text.rpartition("/")
        host, _, port = place.rpartition(":")
        try:
            endpoint = cls(host.strip("[]"), int(port), bytes.fromhex(life))
        except ValueError:
            endpoint = None
        if (
            endpoint is None
            or not host
            or not 0 < endpoint.port < 65536
            or len(endpoint.life) != 16
        ):
            raise ValueError(f"{text[:100]!r} is not a transceiver's endpoint, host:port/life")
        return endpoint

    @property
    def place(self) -> str:
        """`host:port`, for messages."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.place}/{self.life.hex()}"


class Ticket(Struct, frozen=True, array_like=True):
    """A ticket's fields. Its text is a version byte, their MessagePack and an HMAC, in base64."""

    id: Id
    model_digest: Id
    prompt_digest: bytes
    num_tokens: Annotated[int, Meta(ge=0, lt=MAX_TOKENS)]
    sources: Annotated[tuple[Endpoint, ...], Meta(min_length=1, max_length=MAX_RANKS)]
    """One endpoint for each source rank."""

    @classmethod
    def new(cls, model_id: str, prompt: Prompt, sources: tuple[Endpoint, ...]) -> Self:
        prompt = read_prompt(prompt)
        identity = secrets.token_bytes(16), model_digest(model_id), prompt.digest()
        return cls(*identity, len(prompt.tokens), sources)

    def encode(self, key: bytes) -> str:
        """Sign the ticket, and return its URL-safe text."""
        body = bytes([TICKET_VERSION]) + msgspec.msgpack.encode(self)
        return base64.urlsafe_b64encode(body + sign(key, "ticket", body)).decode()

    @classmethod
    def open(cls, text: object, key: bytes) -> "Ticket":
        """Decode a ticket's text, or raise `HandoffError`.

        The signature is verified before any field is read, so a forged ticket cannot make a worker
        dial an address.
        """
        if not isinstance(text, str) or len(text) > MAX_TICKET_CHARS:
            raise _bad(f"a ticket is text of at most {MAX_TICKET_CHARS} characters")
        try:
            data = base64.b64decode(text, b"-_", validate=True)
        except ValueError:
            raise _bad("the ticket is not base64") from None
        body, signature = data[:-_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:]
        if not body or not hmac.compare_digest(signature, sign(key, "ticket", body)):
            raise _bad("the ticket is damaged, or was signed with another key")
        if body[0] != TICKET_VERSION:
            raise _bad(f"unknown ticket version {body[0]}: this release reads {TICKET_VERSION}")
        try:
            return _DECODER.decode(body[1:])
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise _bad(f"the ticket is malformed: {error}") from error


_DECODER = msgspec.msgpack.Decoder(Ticket)


def model_digest(model_id: str) -> bytes:
    if not isinstance(model_id, str):
        raise wrong_type("model_id", "text", model_id)
    return hashlib.sha256(model_id.encode()).digest()[:16]


def issue_ticket(key: bytes, model_id: str, prompt: Prompt, endpoints: Sequence[str]) -> str:
    """Return a new ticket for the KV of `prompt`, which several source ranks hold between them.

    `endpoints` has the `endpoint` of each source rank's transceiver, and `key` and `model_id` are
    those that the transceivers were given. Pass the ticket to `offer` on each of them. This
    function needs no transceiver itself, so a scheduler can call it in a process that has no KV.

    Raises `ValueError` unless there are 1 to 256 distinct, well-formed endpoints.
    """
    if isinstance(endpoints, str):
        raise wrong_type("endpoints", "a list with one endpoint for each source rank", endpoints)
    sources = tuple(map(Endpoint.parse, endpoints))
    if not 0 < len(sources) <= MAX_RANKS or len({each.life for each in sources}) < len(sources):
        raise ValueError(f"a ticket needs 1 to {MAX_RANKS} distinct endpoints")
    return Ticket.new(model_id, prompt, sources).encode(use_key(key))


def labelled_ticket(key: bytes, source: str, label: str, prompt: Prompt) -> str:
    """Implements `Transceiver.labelled`, for callers that have no transceiver."""
    if not isinstance(label, str):
        raise wrong_type("label", "text", label)
    try:
        earlier = Ticket.open(source, key)
    except HandoffError:
        return source
    prompt = read_prompt(prompt)
    ticket_id = sign(key, "label", label.encode(errors="surrogatepass"))[:16]
    fields = earlier.model_digest, prompt.digest(), len(prompt.tokens), earlier.sources
    return Ticket(ticket_id, *fields).encode(key)


def _bad(detail: str) -> HandoffError:
    return HandoffError(Cause.BAD_TICKET, detail)
