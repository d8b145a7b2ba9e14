"""What vLLM's scheduler process tells every rank in a step, and what the ranks answer."""

from typing import TypeAlias

from msgspec import Struct

from kvferry.handoff import Prompt
from kvferry.store import Hit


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


class Fetch(Struct, frozen=True):
    """A load from the store. It is reported as received, and never as failed, however it ends."""

    request_id: str
    prompt: Prompt
    hit: Hit | None
    """None if vLLM wants another position than the one that was found. Nothing is loaded then."""
    blocks: list[list[int]]
    start: int
    to_zero: list[list[int]] = []


class Save(Struct, frozen=True):
    """Store the prompt up to each of `ends`. The blocks are kept until every rank reports it."""

    save_id: int
    prompt: Prompt
    ends: list[int]
    blocks: list[list[int]]


class Abandon(Struct, frozen=True):
    """End a save now, because a request needs its blocks."""

    save_id: int


Command: TypeAlias = (
    Offer | Publish | Expect | Load | Skip | Cancel | Decline | Fetch | Save | Abandon
)


class StoreReport(Struct, frozen=True):
    """What one rank, or several together, have finished in the store."""

    fell_short: list[tuple[str, int]] = []
    """Each request whose load did so, with the number of tokens that its blocks do hold."""
    saved: list[int] = []
    """The ids of saves that have ended, in whichever way."""
