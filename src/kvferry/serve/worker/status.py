"""Builds a worker's entry in `GET /status` from the statistics of its engine and transceiver."""

import os
from collections.abc import Sequence

import msgspec

from kvferry.memory import LayerGroup
from kvferry.serve.api import Handoffs, IndexSlots, Pages, WorkerStatus
from kvferry.serve.api.status import GroupShape
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.loading import Parts
from kvferry.transport.handshake import PROTOCOL_VERSION

SERVING, DRAINING = "serving", "draining"


def read_status(config: WorkerConfig, url: str, stage: str, parts: Parts | None) -> WorkerStatus:
    """`parts` is None during loading. This may wait for the engine's lock, so use a thread."""
    status = WorkerStatus(
        role=config.role,
        url=url,
        pid=os.getpid(),
        stage=stage,
        model=config.name,
        handoff_protocol=PROTOCOL_VERSION,
        on_handoff_failure=config.on_handoff_failure,
    )
    if parts is None:
        return status
    stats, links = parts.engine.stats(), parts.transceiver.links()
    totals = stats.handoffs
    named = None if config.transport == "auto" else config.transport
    return msgspec.structs.replace(
        status,
        ready=stage == SERVING,
        requests=stats.requests,
        waiting=stats.waiting,
        preemptions=stats.preemptions,
        transport=",".join(sorted({link.transport for link in links})) or named,
        transport_reason="; ".join(sorted({link.reason for link in links})) or None,
        endpoint=parts.transceiver.endpoint,
        source=parts.engine.source,
        pages=msgspec.convert(stats.cache.pages, Pages, from_attributes=True),
        index_slots=msgspec.convert(stats.cache.index_slots, IndexSlots, from_attributes=True),
        handoffs=Handoffs(
            open=stats.open_handoffs,
            quarantined=stats.quarantined_handoffs,
            completed=totals.completed,
            failed=totals.failures.total(),
            recomputed=totals.recomputed,
            bytes=totals.size_bytes,
            tokens=totals.num_tokens,
            seconds=totals.seconds,
            failures=dict(totals.failures),
        ),
        cache=msgspec.to_builtins(stats.cache),
        prompt_tokens=stats.prompt_tokens,
        store=msgspec.to_builtins(stats.store),
        device=str(parts.device),
        tokenizer=parts.tokenizer.digest,
        max_model_len=parts.max_model_len,
        max_queue=config.max_queue,
        tokens_per_page=config.tokens_per_page,
        capacity_tokens=stats.capacity_tokens,
        max_request_tokens=stats.max_request_tokens,
        windows=_windows(parts.groups),
        groups=list(map(_shape, parts.groups)),
        state_tokens=_state_tokens(parts.groups),
    )


def _shape(group: LayerGroup) -> GroupShape:
    return GroupShape(
        window=group.window, sink_tokens=group.sink_tokens, is_state=bool(group.state)
    )


def _windows(groups: Sequence[LayerGroup]) -> dict[int, float]:
    token_bytes = sum(group.token_bytes for group in groups)
    shares: dict[int, float] = {}
    for group in groups:
        if group.window is not None:
            size = group.window + group.sink_tokens
            shares[size] = shares.get(size, 0) + group.token_bytes / token_bytes
    return shares


def _state_tokens(groups: Sequence[LayerGroup]) -> int:
    token_bytes = sum(group.token_bytes for group in groups)
    state_bytes = sum(group.page_bytes(1) for group in groups if group.state)
    return state_bytes // token_bytes if token_bytes else 0
