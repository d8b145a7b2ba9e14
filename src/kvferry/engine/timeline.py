"""A request's timeline: when each of its stages began, for its log line and its trace."""

from enum import StrEnum

# Bounds the timeline of a request that is preempted over and over. Later stages are not recorded,
# so their time counts towards the last one that is.
_MAX_STAGES = 64


class Stage(StrEnum):
    QUEUE = "queue"
    TIER_LOAD = "tier_load"
    STORE_FETCH = "store_fetch"
    PEER_FETCH = "peer_fetch"
    PREFILL = "prefill"
    HANDOFF = "handoff"
    DECODE = "decode"


class Timeline:
    """The stages of one request, each of which lasts until the next begins.

    Only the scheduler appends to `stages`. Any thread may read it.
    """

    def __init__(self, client_id: str) -> None:
        self.client_id = client_id
        """The id by which the client knows the request. It is only a label for the log."""
        self.stages: list[tuple[Stage, float]] = []

    def begin(self, stage: Stage, now_s: float) -> None:
        if not self.stages or (self.stages[-1][0] is not stage and len(self.stages) < _MAX_STAGES):
            self.stages.append((stage, now_s))
