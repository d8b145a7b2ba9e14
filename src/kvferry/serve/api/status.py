"""The body of `GET /status`."""

from typing import Any

from msgspec import Struct


class Pages(Struct, frozen=True, kw_only=True):
    total: int = 0
    free: int = 0
    cached: int = 0
    """Pages that only the prefix cache keeps, and that can be evicted."""
    held: int = 0
    """Pages that sequences or hand-offs are using, including quarantined ones."""


class IndexSlots(Struct, frozen=True, kw_only=True):
    total: int = 0
    used: int = 0


class Handoffs(Struct, frozen=True, kw_only=True):
    open: int = 0
    quarantined: int = 0
    """Hand-offs that have ended, but stay open because a copy may still touch their pages."""
    completed: int = 0
    failed: int = 0
    recomputed: int = 0
    bytes: int = 0
    tokens: int = 0
    seconds: float = 0.0
    failures: dict[str, int] = {}
    """The number of failures for each cause."""


class GroupShape(Struct, frozen=True, kw_only=True):
    """What decides the positions from which a layer group can resume."""

    window: int | None = None
    sink_tokens: int = 0
    is_state: bool = False


class WorkerStatus(Struct, frozen=True, kw_only=True):
    role: str
    url: str
    pid: int = 0
    ready: bool = False
    stage: str = ""
    """What the worker is doing: a step of its start-up, `serving` or `draining`."""
    requests: int = 0
    """Prompts that have arrived and not ended."""
    waiting: int = 0
    """Prompts that wait for the scheduler to admit them, for the first time or after preemption."""
    preemptions: int = 0
    transport: str | None = None
    transport_reason: str | None = None
    endpoint: str | None = None
    """Where its transceiver listens."""
    source: str | None = None
    """A proxy sends this and a label to both workers, so decode need not wait for a ticket."""
    handoff_protocol: int | None = None
    """The version of its messages to other workers. A worker that leaves it out speaks 1."""
    on_handoff_failure: str | None = None
    """Under `fail`, the router does not ask this worker to replace a missing prefill worker."""
    local_prefill_reason: str | None = None
    """Set by the router: why this decode worker computes all its prompts itself."""
    cache_knowledge: str | None = None
    """Set by the router: whether it knows this worker's cache from events, or has to guess."""
    pages: Pages = Pages()
    index_slots: IndexSlots = IndexSlots()
    handoffs: Handoffs = Handoffs()
    cache: dict[str, Any] = {}
    """The cache manager's statistics."""
    prompt_tokens: dict[str, int] = {}
    """The number of prompt tokens so far, by where their KV came from."""
    store: dict[str, Any] | None = None
    """The store's statistics, if the worker has one."""
    model: str = ""
    device: str = ""
    tokenizer: str | None = None
    """A digest of its tokenizer and chat template. Workers with equal ones share token ids."""
    max_model_len: int = 0
    max_queue: int = 0
    tokens_per_page: int = 0
    capacity_tokens: int = 0
    """Tokens that the cache holds on the device, in every layer and over all requests."""
    max_request_tokens: int = 0
    """The limit on one prompt plus its output. With sliding windows it can exceed the capacity."""
    windows: dict[int, float] = {}
    """For each window size (sinks included), the share of a token's KV in its layers."""
    groups: list[GroupShape] = []
    """Its layer groups, in the order in which `/cache/watch` numbers them."""
    state_tokens: int = 0
    """How many tokens' KV takes as much room as one sequence's recurrent state."""


class Status(Struct, frozen=True):
    workers: list[WorkerStatus]
