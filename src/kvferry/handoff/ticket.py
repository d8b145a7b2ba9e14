"""Tickets: signed claims to the KV of one prompt, held by one life of each source rank."""

import base64
import hashlib
import hmac
import secrets
from collections.abc import Sequence
from operator import length_hint
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct

from kvferry.handoff.outcome import Cause, HandoffError
from kvferry.memory.arguments import as_int_array, wrong_type
from kvferry.memory.content import Content, read_contents
from kvferry.transport.key import sign, use_key

TICKET_VERSION = 1
MAX_RANKS = 256
MAX_TICKET_CHARS = 1 << 17
MAX_TOKENS = 1 << 28

_SIGNATURE_BYTES = 32

Id = Annotated[bytes, Meta(min_length=16, max_length=16)]


class Prompt(Struct, frozen=True):
    """The tokens whose KV travels, and all else that the KV depends on."""

    tokens: Sequence[int]
    salt: str | None = None
    adapter: str | int | None = None
    contents: Sequence[Content] = ()

    def digest(self) -> bytes:
        """Internal: what a ticket holds of the prompt."""
        scope = [str(part).encode(errors="surrogatepass") for part in (self.salt, self.adapter)]
        fields = self.salt is None, self.adapter is None, *scope, *self.contents
        header = msgspec.msgpack.encode(fields)
        return hashlib.sha256(header + np.asarray(self.tokens, "<i8").data).digest()


def read_prompt(prompt: Prompt) -> Prompt:
    """The same prompt with an array for its tokens. Raises unless they are a list of integers."""
    if not isinstance(prompt, Prompt):
        raise wrong_type("prompt", "a Prompt", prompt)
    if length_hint(prompt.tokens) >= MAX_TOKENS:
        raise ValueError(f"a prompt has fewer than {MAX_TOKENS} tokens, not {len(prompt.tokens)}")
    tokens: Any = as_int_array(prompt.tokens, "a prompt's tokens")
    contents = read_contents(prompt.contents, len(tokens)) if prompt.contents != () else ()
    return Prompt(tokens, prompt.salt, prompt.adapter, contents)


class Endpoint(Struct, frozen=True, array_like=True):
    """One life of one transceiver. As text it is `host:port/life`."""

    host: str
    port: int
    life: Id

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
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.place}/{self.life.hex()}"


class Ticket(Struct, frozen=True, array_like=True):
    """As text: a version byte, these fields in MessagePack, and their HMAC, in URL-safe base64."""

    id: Id
    model_digest: Id
    prompt_digest: bytes
    num_tokens: Annotated[int, Meta(ge=0, lt=MAX_TOKENS)]
    sources: Annotated[tuple[Endpoint, ...], Meta(min_length=1, max_length=MAX_RANKS)]

    @classmethod
    def new(cls, model_id: str, prompt: Prompt, sources: tuple[Endpoint, ...]) -> Self:
        prompt = read_prompt(prompt)
        identity = secrets.token_bytes(16), model_digest(model_id), prompt.digest()
        return cls(*identity, len(prompt.tokens), sources)

    def seal(self, key: bytes) -> str:
        body = bytes([TICKET_VERSION]) + msgspec.msgpack.encode(self)
        return base64.urlsafe_b64encode(body + sign(key, "ticket", body)).decode()

    @classmethod
    def open(cls, text: object, key: bytes) -> "Ticket":
        """Nothing in a ticket is read, let alone dialled, before its signature is verified."""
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
            raise _bad(f"unknown ticket version {body[0]}: we read {TICKET_VERSION}")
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
    """A new ticket for KV that the transceivers at `endpoints`, one per rank, hold between them.

    This needs no transceiver, so a scheduler may run in a process that has none.
    """
    if isinstance(endpoints, str):
        raise wrong_type("endpoints", "a list with one endpoint for each source rank", endpoints)
    sources = tuple(map(Endpoint.parse, endpoints))
    if not 0 < len(sources) <= MAX_RANKS or len({each.life for each in sources}) < len(sources):
        raise ValueError(f"a ticket needs 1 to {MAX_RANKS} distinct endpoints")
    return Ticket.new(model_id, prompt, sources).seal(use_key(key))


def labelled_ticket(key: bytes, source: str, label: str, prompt: Prompt) -> str:
    """See `Transceiver.labelled`. A damaged `source` is returned, for `expect` to refuse."""
    try:
        earlier = Ticket.open(source, key)
    except HandoffError:
        return source
    prompt = read_prompt(prompt)
    ticket_id = sign(key, "label", label.encode(errors="surrogatepass"))[:16]
    fields = earlier.model_digest, prompt.digest(), len(prompt.tokens), earlier.sources
    return Ticket(ticket_id, *fields).seal(key)


def _bad(detail: str) -> HandoffError:
    return HandoffError(Cause.BAD_TICKET, detail)
