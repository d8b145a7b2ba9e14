"""What goes into the engine, and what comes out."""

from enum import StrEnum
from typing import Literal, NewType

from msgspec import Struct

from kvferry.cache import Priority
from kvferry.engine.constraints import Constraint
from kvferry.engine.prompt_scores import Scores
from kvferry.engine.step import Logprobs, SamplingParams
from kvferry.engine.trail import Trail
from kvferry.errors import KVFerryError
from kvferry.handoff import Failure, Receipt

RequestId = NewType("RequestId", int)
"""Minted by the scheduler, in order of arrival."""

FinishReason = Literal["stop", "length"]


class Order(StrEnum):
    """When the ticket of a context-only request is issued."""

    CONTEXT_FIRST = "context_first"
    """When prefill ends."""
    GENERATION_FIRST = "generation_first"
    """At admission, so that the receiver can copy each chunk as it is finished."""


class Prefix(Struct, frozen=True):
    """The start of a prompt, which a worker has pinned in its cache and offers under a ticket."""

    ticket: str
    num_tokens: int


class Request(Struct, frozen=True, kw_only=True):
    """One prompt. With `send` it is context-only, with `ticket` generation-init."""

    prompt: list[int]
    max_tokens: int | None = None
    """None is as many as the model and the cache can hold."""
    min_tokens: int = 0
    n: int = 1
    sampling: SamplingParams = SamplingParams()
    """Choice `i` draws with `seed + i`."""
    stop_tokens: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    prompt_logprobs: int | None = None
    """Score the prompt's tokens, each beside this many of the likeliest. No cache has scores."""
    salt: str | None = None
    priorities: tuple[Priority, ...] = ()
    send: Order | None = None
    """Compute the prompt's KV, and offer it under a ticket."""
    ticket: str | None = None
    """Fetch that KV instead of computing it."""
    label: str | None = None
    """Makes the ticket known ahead: to the sender, and to a receiver that also has `source`."""
    source: str | None = None
    """The sending engine's `source`. With `label`, it stands for the ticket."""
    prefix: Prefix | None = None
    """From another engine's `lend`. It is fetched if that is worth it, and otherwise declined."""
    trail: Trail | None = None

    @property
    def receives(self) -> bool:
        """A prompt of one token gets no ticket, so there is none to wait for under its label."""
        is_foretold = self.source is not None and self.label is not None and len(self.prompt) > 1
        return self.ticket is not None or is_foretold


class RefusedError(KVFerryError):
    """The request can never be served here, because of `field`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class QueueFullError(KVFerryError):
    """The request can be served later."""


class Token(Struct, frozen=True):
    request_id: RequestId
    choice: int
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    cached_tokens: int
    """How many of the prompt's tokens no worker computed for this request."""
    is_first: bool


class Scored(Struct, frozen=True):
    """Comes before the first token of a request that has `prompt_logprobs`."""

    request_id: RequestId
    scores: Scores


class Issued(Struct, frozen=True):
    """The answer to a context-only request.

    It has no ticket if the prompt is a single token, or has more scores than a hand-off carries.
    """

    request_id: RequestId
    ticket: str | None
    cached_tokens: int


class Failed(Struct, frozen=True):
    """The request has ended, with all its choices."""

    request_id: RequestId
    cause: Literal[
        "handoff_failed", "cache_too_small", "step_failed", "not_finite", "constraint_failed"
    ]
    message: str


class HandoffEnded(Struct, frozen=True):
    """For accounting. It may come after the request's last output, or its cancellation."""

    request_id: RequestId
    direction: Literal["sent", "received"]
    outcome: Receipt | Failure
    trail: Trail | None = None


Output = Token | Scored | Issued | Failed | HandoffEnded
