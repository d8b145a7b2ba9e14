"""The router's settings. Each field is a flag and a key of the config file, under the same name."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvferry.serve.config import Seconds, check_api_key

PolicyName = Literal["round-robin", "least-loaded", "kv-aware"]
HandoffOrder = Literal["auto", "context-first", "generation-first"]


class RouterConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    policy: PolicyName = "kv-aware"
    handoff_order: HandoffOrder = "auto"
    """When decode is called.

    `context-first` waits until prefill has ended. `auto` calls both workers at once if prefill is
    idle. `generation-first` does too, and otherwise waits only until prefill admits the prompt.
    """
    local_prefill_tokens: Annotated[int, Meta(ge=0)] | None = None
    """A decode worker computes a prompt itself if it seems to lack fewer tokens than this.

    By default it does so if the prompt adds only a little to what a decode worker has cached.
    """
    max_queue: Annotated[int, Meta(ge=1)] = 4096
    """How many prompts may wait for room on a decode worker. Further requests get a 429."""
    worker_timeout_s: Seconds = 10.0
    """If a worker sends nothing at all for this long, its requests are retried or fail."""
    restart_wait_s: Seconds = 30.0
    """How long requests wait for a worker to come back, counted from the loss of the last one."""
    on_handoff_failure: Literal["recompute", "fail"] = "recompute"
    """Under `fail`, decode workers do not compute prompts for a missing prefill worker."""
    drain_timeout_s: Seconds = 300.0
    key_file: str | None = None
    api_key: str | None = None

    def __post_init__(self) -> None:
        check_api_key(self.api_key)
