"""The router's settings. Each field is a flag and a key of the config file, under the same name."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvferry.serve.config import Seconds, check_api_key

PolicyName = Literal["round-robin", "least-loaded", "kv-aware"]


class RouterConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    policy: PolicyName = "kv-aware"
    handoff_order: Literal["auto", "context-first", "generation-first"] = "auto"
    local_prefill_tokens: Annotated[int, Meta(ge=0)] | None = None
    """A decode worker computes a prompt itself if it seems to lack fewer tokens than this.

    By default it does so if the prompt adds only a little to what a decode worker holds.
    """
    max_queue: Annotated[int, Meta(ge=1)] = 4096
    """Prompts that may wait for room on a decode worker. More get a 429."""
    worker_timeout_s: Seconds = 10.0
    """A worker that answers no health check for this long loses the requests that it holds."""
    restart_wait_s: Seconds = 30.0
    """How long requests wait for a worker to come back when none can serve them."""
    on_handoff_failure: Literal["recompute", "fail"] = "recompute"
    """Under `fail`, no decode worker stands in for a missing prefill worker."""
    drain_timeout_s: Seconds = 300.0
    key_file: str | None = None
    api_key: str | None = None

    def __post_init__(self) -> None:
        check_api_key(self.api_key)
