"""The messages between the scheduler connector and the worker connectors.

Each step's connector metadata carries a list of commands, which every rank runs in order.

    prefill     Offer, then Publish or Cancel
    decode      Expect, then Load, Skip or Cancel; or only Decline
    the store   StoreLoad; StoreSave, and perhaps CancelSave

Ranks answer through vLLM's `finished_sending` and `finished_recving`, and with a `StoreReport`.
In every command, `blocks` has one list of block ids for each KV cache group.
"""

from typing import TypeAlias

from msgspec import Struct

from kvferry.handoff import Prompt
from kvferry.store import Hit


class Offer(Struct, frozen=True):
    """Start the lease of a prefill request's ticket. Exactly one `Publish` or `Cancel` follows."""

    request_id: str
    ticket: str


class Publish(Struct, frozen=True):
    """Let decode read the first `num_tokens` of a request whose prefill has ended.

    vLLM keeps the blocks until every rank reports the request in `finished_sending`.
    """

    request_id: str
    blocks: list[list[int]]
    num_tokens: int


class Expect(Struct, frozen=True):
    """Claim a new request's ticket. Exactly one `Load`, `Skip` or `Cancel` ends the wait."""

    request_id: str
    ticket: str
    prompt: Prompt


class Load(Struct, frozen=True):
    """Copy an expected request's KV from the prefill server, from token `start` on.

    vLLM keeps the blocks until every rank reports the request in `finished_recving`, even if the
    request is aborted.
    """

    request_id: str
    blocks: list[list[int]]
    start: int
    to_zero: list[list[int]] = []
    """The blocks to zero first, because the copy fills them only in part."""


class Skip(Struct, frozen=True):
    """End a hand-off without a copy, because the prefix cache has all its `num_tokens`.

    vLLM is not waiting for a load, so the request must not appear in `finished_recving`.
    """

    request_id: str
    num_tokens: int


class Cancel(Struct, frozen=True):
    """Stop a request's hand-off, or its load from the store."""

    request_id: str


class Decline(Struct, frozen=True):
    """Tell the prefill server that this ticket will not be used, so that it frees the blocks."""

    ticket: str


class StoreLoad(Struct, frozen=True):
    """Load a request's KV from the store, from token `start` on.

    However the load ends, the request is reported in `finished_recving` and never in
    `failed_recving`. A load that falls short says so in the rank's `StoreReport`.
    """

    request_id: str
    prompt: Prompt
    hit: Hit | None
    """None if vLLM wants another number of tokens than the lookup found. Nothing is loaded then."""
    blocks: list[list[int]]
    start: int
    to_zero: list[list[int]] = []
    """As in `Load`."""


class StoreSave(Struct, frozen=True):
    """Save the prompt's KV up to each position in `ends`.

    The scheduler connector holds the blocks until every rank has reported `save_id`.
    """

    save_id: int
    prompt: Prompt
    ends: list[int]
    blocks: list[list[int]]


class CancelSave(Struct, frozen=True):
    """End a save now, because a request needs its blocks."""

    save_id: int


StoreCommand: TypeAlias = StoreLoad | StoreSave | CancelSave
Command: TypeAlias = Offer | Publish | Expect | Load | Skip | Cancel | Decline | StoreCommand


class StoreReport(Struct, frozen=True):
    """News of the store's loads and saves, from one rank or aggregated over several."""

    fell_short: list[tuple[str, int]] = []
    """For each load that ended early: the request's id, and how many of its tokens are valid."""
    saved: list[int] = []
    """The ids of the saves that have ended, successfully or not, once for each rank."""
