"""What goes into the engine, and what comes out."""

from enum import StrEnum
from typing import Literal, NewType

from msgspec import Struct

from kvferry.cache import Priority
from kvferry.engine.constraints import Constraint
from kvferry.engine.prompt_scores import Scores
from kvferry.engine.step import Logprobs, SamplingParams
from kvferry.engine.timeline import Timeline
from kvferry.errors import KVFerryError
from kvferry.handoff import Failure, Receipt

RequestId = NewType("RequestId", int)
"""Assigned by the scheduler, in order of arrival."""

FinishReason = Literal["stop", "length"]


class Order(StrEnum):
    """When a context-only request gets its ticket."""

    CONTEXT_FIRST = "context_first"
    """When prefill ends."""
    GENERATION_FIRST = "generation_first"
    """At admission, so that the receiver can copy each prefill chunk as it is finished."""


class Prefix(Struct, frozen=True):
    """A loan: the start of a prompt, which another worker has pinned and offers under a ticket."""

    ticket: str
    num_tokens: int


class Request(Struct, frozen=True, kw_only=True):
    """One prompt, and what to do with it.

    With `send` the request is context-only: it computes KV for another worker. With `ticket`, or
    `source` and `label`, it is generation-init: it receives that KV and generates from it.
    """

    prompt: list[int]
    max_tokens: int | None = None
    """None means as many as the context length and the cache allow."""
    min_tokens: int = 0
    n: int = 1
    sampling: SamplingParams = SamplingParams()
    """Choice `i` draws with `seed + i`."""
    stop_tokens: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    prompt_logprobs: int | None = None
    """If set, report each prompt token's logprob, and this many of the likeliest alternatives.

    Scores are not cached, so the whole prompt is computed.
    """
    salt: str | None = None
    priorities: tuple[Priority, ...] = ()
    send: Order | None = None
    """Compute the prompt's KV, and offer it under a ticket."""
    ticket: str | None = None
    """Receive the prompt's KV under this ticket, instead of computing it."""
    label: str | None = None
    """A random string from which both sides derive the ticket, before prefill has answered."""
    source: str | None = None
    """The sending engine's `Engine.source`. Together with `label`, it replaces `ticket`."""
    prefix: Prefix | None = None
    """A loan from another engine's `lend`. It is declined unless fetching it saves time."""
    timeline: Timeline | None = None
    """Where the engine records when each stage of the request begins."""

    @property
    def receives(self) -> bool:
        """Whether the request is generation-init."""
        # Prefill issues no ticket for a prompt of one token, so there is none to derive.
        is_labelled = self.source is not None and self.label is not None and len(self.prompt) > 1
        return self.ticket is not None or is_labelled


class RefusedError(KVFerryError):
    """The request can never be served here, because of `field`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class QueueFullError(KVFerryError):
    """The queue is full. The same request may be accepted later."""


class Token(Struct, frozen=True):
    """One generated token of one choice."""

    request_id: RequestId
    choice: int
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    cached_tokens: int
    """How many of the prompt's tokens were cached, here or elsewhere, and so were not computed."""
    is_first: bool


class Scored(Struct, frozen=True):
    """The prompt's scores. If `prompt_logprobs` is set, they come before the first token."""

    request_id: RequestId
    scores: Scores


class Issued(Struct, frozen=True):
    """The ticket of a context-only request.

    `ticket` is None if the prompt is a single token, or has more scores than fit in a hand-off's
    payload. The decode worker then computes the prompt itself.
    """

    request_id: RequestId
    ticket: str | None
    cached_tokens: int


class Failed(Struct, frozen=True):
    """The request has failed, and all its choices have ended."""

    request_id: RequestId
    cause: Literal[
        "handoff_failed", "cache_too_small", "step_failed", "not_finite", "constraint_failed"
    ]
    message: str


class HandoffEnded(Struct, frozen=True):
    """The outcome of a hand-off, for metrics and logs. It may come after the request has ended."""

    request_id: RequestId
    direction: Literal["sent", "received"]
    outcome: Receipt | Failure
    timeline: Timeline | None = None


Output = Token | Scored | Issued | Failed | HandoffEnded
