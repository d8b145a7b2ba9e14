"""Asks the store how much of each waiting request's prompt it has, for the scheduler connector.

A lookup runs in the background. Until it ends, `get_num_new_matched_tokens` returns None for its
request, and vLLM schedules the others.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvferry.handoff import Prompt
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.store.prompts import Prompts
from kvferry.store import Hit, Job, StoreStats
from kvferry.store.finder import Finder
from kvferry.store.names import Schema

if TYPE_CHECKING:
    from vllm.v1.request import Request

MIN_TOKENS = 32
"""A shorter hit is computed instead, because a load delays its request by a scheduler step."""

_WAIT_S = 0.002
"""How long one step may block on lookups in a directory, in total. Leaving a request for the next
step would delay it by more. A step never blocks on a bucket."""


@dataclass
class Lookup:
    prompt: Prompt
    job: Job[Hit | None]
    start: int
    """How many tokens vLLM had in its prefix cache when it last asked."""

    def hit_at(self, end: int) -> Hit | None:
        """Return the finished lookup's hit, if that ends at exactly `end` tokens."""
        hit = self.job.result()
        return hit if hit and hit.num_tokens == end else None


class Lookups:
    """The lookups of the requests that are waiting for blocks. `in` takes a request's id."""

    def __init__(self, settings: Settings, schema: Schema, prompts: Prompts) -> None:
        assert settings.store is not None
        self._prompts = prompts
        self._has_progress = threading.Event()
        self._finder = Finder(
            settings.store,
            schema,
            size_bytes=settings.store_size_bytes,
            timeout_s=settings.store_timeout_s,
            on_progress=self._has_progress.set,
        )
        self._wait_s = self._wait_left_s = 0.0 if settings.store.startswith("s3://") else _WAIT_S
        self._pending: dict[str, Lookup] = {}
        self._given_up: set[str] = set()
        self._has_new_stats = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._pending

    def count_external_tokens(self, request: Request, num_cached: int) -> int | None:
        """Return how many tokens the store has beyond `num_cached`, or None until that is known."""
        if (lookup := self._pending.get(request.request_id)) is None:
            max_tokens = request.num_tokens - 1  # vLLM must run the last token to get its logits
            if max_tokens - num_cached < MIN_TOKENS or not self._may_load(request):
                return 0
            if not self._prompts.is_ready(request):
                return None
            if (prompt := self._prompts.of(request, request.num_tokens)) is None:
                return 0
            job = self._finder.find(prompt, num_cached, max_tokens)
            lookup = self._pending[request.request_id] = Lookup(prompt, job, num_cached)
            self._wait(job)
        if not lookup.job.done():
            return None
        self._has_new_stats = True
        lookup.start, hit = num_cached, lookup.job.result()
        num_external = hit.num_tokens - num_cached if hit else 0
        return num_external if num_external >= MIN_TOKENS else 0

    def take(self, request_id: str) -> Lookup | None:
        """Remove and return a request's lookup. After a preemption it is looked up again."""
        return self._pending.pop(request_id, None)

    def give_up(self, request_id: str) -> None:
        """Load nothing more for a request whose load fell short, or it might retry for ever."""
        self._given_up.add(request_id)

    def request_finished(self, request_id: str) -> None:
        self._given_up.discard(request_id)
        if lookup := self.take(request_id):
            lookup.job.cancel()

    def end_step(self) -> None:
        self._wait_left_s = self._wait_s

    def take_stats(self) -> StoreStats | None:
        """Return the running totals, or None if no lookup has ended since the last call."""
        has_news, self._has_new_stats = self._has_new_stats, False
        return self._finder.stats() if has_news else None

    def close(self) -> None:
        self._finder.close()

    def _may_load(self, request: Request) -> bool:
        """A request for the prompt's logprobs may not load, since only computing gives those."""
        sampling = request.sampling_params
        return not (
            request.request_id in self._given_up
            or sampling is None
            or sampling.skip_reading_prefix_cache
            or sampling.prompt_logprobs is not None
        )

    def _wait(self, job: Job[Hit | None]) -> None:
        deadline_s = time.monotonic() + self._wait_left_s
        while not job.done() and self._has_progress.wait(deadline_s - time.monotonic()):
            self._has_progress.clear()
        self._wait_left_s = max(deadline_s - time.monotonic(), 0.0)
