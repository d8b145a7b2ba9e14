"""Asks the store for each request's prompt, without holding up vLLM's scheduler."""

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
"""Fewer are computed, because a load costs the request a round of vLLM's scheduler."""

_WAIT_S = 0.002
"""How long one step may wait for a directory, over all its lookups. Another round takes longer."""


@dataclass
class Lookup:
    prompt: Prompt
    job: Job[Hit | None]
    start: int
    """How many tokens vLLM had in its prefix cache when it last asked."""


class Lookups:
    def __init__(self, settings: Settings, schema: Schema, prompts: Prompts) -> None:
        assert settings.store is not None
        self._prompts = prompts
        self._news = threading.Event()
        self._finder = Finder(
            settings.store,
            schema,
            size_bytes=settings.store_size_bytes,
            timeout_s=settings.store_timeout_s,
            on_progress=self._news.set,
        )
        self._wait_s = self._wait_left_s = 0.0 if settings.store.startswith("s3://") else _WAIT_S
        self._open: dict[str, Lookup] = {}
        self._given_up: set[str] = set()
        self._has_new_stats = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    def count_missing(self, request: Request, num_cached: int) -> int | None:
        """The tokens that the store has beyond `num_cached`, or None while that is not known."""
        if (lookup := self._open.get(request.request_id)) is None:
            most = request.num_tokens - 1
            if most - num_cached < MIN_TOKENS or not self._may_load(request):
                return 0
            if not self._prompts.is_ready(request):
                return None
            if (prompt := self._prompts.of(request, request.num_tokens)) is None:
                return 0
            job = self._finder.find(prompt, num_cached, most)
            lookup = self._open[request.request_id] = Lookup(prompt, job, num_cached)
            self._wait(job)
        if not lookup.job.done():
            return None
        self._has_new_stats, lookup.start, hit = True, num_cached, lookup.job.result()
        num_missing = hit.num_tokens - num_cached if hit else 0
        return num_missing if num_missing >= MIN_TOKENS else 0

    def take(self, request_id: str) -> Lookup | None:
        """The request has its blocks. If it is preempted later, it is looked up again."""
        return self._open.pop(request_id, None)

    def give_up(self, request_id: str) -> None:
        """Its load fell short, and a second one might do so too."""
        self._given_up.add(request_id)

    def finish(self, request_id: str) -> None:
        self._given_up.discard(request_id)
        if lookup := self.take(request_id):
            lookup.job.cancel()

    def end_step(self) -> None:
        self._wait_left_s = self._wait_s

    def take_stats(self) -> StoreStats | None:
        """The totals, if they may have changed since the last call."""
        has_news, self._has_new_stats = self._has_new_stats, False
        return self._finder.stats() if has_news else None

    def close(self) -> None:
        self._finder.close()

    def _may_load(self, request: Request) -> bool:
        """Not if the reply needs the prompt's logprobs, which only computing it gives."""
        sampling = request.sampling_params
        return not (
            request.request_id in self._given_up
            or sampling is None
            or sampling.skip_reading_prefix_cache
            or sampling.prompt_logprobs is not None
        )

    def _wait(self, job: Job[Hit | None]) -> None:
        deadline_s = time.monotonic() + self._wait_left_s
        while not job.done() and self._news.wait(deadline_s - time.monotonic()):
            self._news.clear()
        self._wait_left_s = max(deadline_s - time.monotonic(), 0.0)
