"""What vLLM's scheduler process tells every rank in a step: the transceiver's verbs, by request."""

from typing import TypeAlias

from msgspec import Struct

from kvferry.handoff import Prompt


class Offer(Struct, frozen=True):
    """Start a ticket's lease. Exactly one `Publish` or `Cancel` follows."""

    request_id: str
    ticket: str


class Publish(Struct, frozen=True):
    """Prefill has ended. vLLM keeps the blocks until every rank reports the request as sent."""

    request_id: str
    blocks: list[list[int]]
    """For each of vLLM's block tables."""
    num_tokens: int


class Expect(Struct, frozen=True):
    """A request has arrived. Exactly one `Load`, `Skip` or `Cancel` ends its wait."""

    request_id: str
    ticket: str
    prompt: Prompt


class Load(Struct, frozen=True):
    """vLLM keeps the blocks, aborted or not, until every rank reports the request as received."""

    request_id: str
    blocks: list[list[int]]
    start: int
    to_zero: list[list[int]] = []


class Skip(Struct, frozen=True):
    """The request needs none of its `num_tokens`, and vLLM must hear no more of it."""

    request_id: str
    num_tokens: int


class Cancel(Struct, frozen=True):
    request_id: str


class Decline(Struct, frozen=True):
    ticket: str


Command: TypeAlias = Offer | Publish | Expect | Load | Skip | Cancel | Decline
