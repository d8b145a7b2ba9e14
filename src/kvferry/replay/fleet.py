"""Simulates workers that have real cache managers, behind the real routing policy. No model runs.

A prompt is served whole as it arrives. Time matters only to the policy, which sees each worker's
queue drain at a fixed rate.
"""

import statistics
from collections import deque
from typing import Self

import numpy as np
import psutil
from msgspec import Struct

from kvferry.cache import CacheConfig, KVCacheManager, Sequence, SequenceState, Tier
from kvferry.cache.chain import TOKEN_BYTES
from kvferry.cache.sizing import bytes_for_tokens
from kvferry.errors import KVFerryError
from kvferry.memory import LayerGroup
from kvferry.replay.request import Tokens, TraceRequest
from kvferry.replay.store import StoredPrompt, StoreModel
from kvferry.replay.trace import Trace
from kvferry.serve.router.config import PolicyName
from kvferry.serve.router.policy import Load, Policy, is_worth_a_loan

ORIGINS = ("device", "host", "peer", "store", "computed")
"""Where a prompt token's KV can come from, named as in a worker's `/status`."""

ANY_MODEL: tuple[LayerGroup, ...] = (
    LayerGroup(layers=(0,), num_heads=1, head_dim=1, dtype="uint8", num_buffers=1),
)
"""Any model with full attention alone has the same hits, so one byte a token stands for all."""

_UTILIZATION = 0.8
"""By default, how busy the workers would be in the busiest hour if nothing were ever cached."""
_SNAPSHOTS_PER_REQUEST = 3
"""A request leaves at most three snapshots: where a fetch ends, where its prompt diverges from
another, and at the end of its prompt."""
_USED_PAGE_BYTES, _FREE_PAGE_BYTES, _STORE_BYTES_PER_TOKEN = 400, 48, 2
"""How much of this process's memory the simulation takes for each page or stored token."""


class FleetConfig(Struct, frozen=True, kw_only=True):
    """The fleet to simulate. A size of None is unlimited."""

    tokens_per_page: int
    cache_tokens: int | None = None
    """The size of each worker's device tier."""
    host_cache_tokens: int | None = 0
    """The size of each worker's host tier."""
    store_tokens: int | None = 0
    """The size of the store that all workers share."""
    num_workers: int = 1
    policy: PolicyName = "kv-aware"
    prefill_tokens_per_s: float | None = None
    """One worker's speed. By default it follows from the trace and `_UTILIZATION`."""
    eviction: str = "adaptive"
    groups: tuple[LayerGroup, ...] = ANY_MODEL

    def bytes_for(self, num_tokens: int) -> int:
        """The bytes of a tier of `num_tokens`, rounded down to whole pages."""
        size = self.tokens_per_page
        return bytes_for_tokens(self.groups, size, num_tokens - num_tokens % size)


class Work(Struct):
    """The totals of the requests that were routed to one worker."""

    requests: int = 0
    input_tokens: int = 0
    computed_tokens: int = 0


class Outcome(Struct, frozen=True):
    """The result of playing a trace through one fleet."""

    config: FleetConfig
    prompt_tokens: dict[str, int]
    """For each of `ORIGINS`, the prompt tokens whose KV came from there."""
    workers: list[Work]
    oversized_requests: int
    """Prompts that are too long for a device's whole cache. Their tokens count as computed."""

    @property
    def hit_tokens(self) -> int:
        return sum(self.prompt_tokens.values()) - self.prompt_tokens["computed"]

    @property
    def hit_rate(self) -> float:
        return self.share(self.hit_tokens)

    def share(self, num_tokens: int) -> float:
        return num_tokens / max(sum(self.prompt_tokens.values()), 1)

    def balance(self) -> dict[str, float]:
        """For each field of `Work`, the busiest worker's total divided by the mean."""
        loads = {name: [getattr(w, name) for w in self.workers] for name in Work.__struct_fields__}
        return {
            f"most_{name}_over_mean": max(each) / statistics.mean(each) if any(each) else 1.0
            for name, each in loads.items()
        }


class Worker:
    """A cache manager without a device, and a queue of prompts that the policy sees as load."""

    def __init__(self, cache: KVCacheManager, tokens_per_s: float) -> None:
        self.cache, self.work, self.load = cache, Work(), Load(self)
        self._tokens_per_s = tokens_per_s
        self._queue: deque[tuple[float, int]] = deque()
        """When each prompt will be done, and what it adds to the load until then."""

    def uncached_tokens(self, prompt: Sequence) -> int:
        return len(prompt) - self.cache.probe(prompt)

    def add(self, prompt: Sequence) -> None:
        """The policy reports each routed prompt here. The cache itself is the record."""

    def advance(self, now_s: float) -> None:
        while self._queue and self._queue[0][0] <= now_s:
            self.load.num_tokens -= self._queue.popleft()[1]

    def enqueue(self, now_s: float, expected_tokens: int, computed_tokens: int) -> None:
        start_s = self._queue[-1][0] if self._queue else now_s
        self._queue.append((start_s + computed_tokens / self._tokens_per_s, expected_tokens))
        self.load.num_tokens += expected_tokens

    def lend(self, prompt: Sequence) -> bool:
        """Lend the prompt's cached prefix to a peer. Returns False if nothing could be lent.

        A loan counts as a use: it brings the pages to the device, and delays their eviction.
        """
        if is_lent := self.cache.pin_prefix(loan := prompt.branch(), len(prompt) - 1):
            self._await_pages(loan)
            self.cache.free_resources(loan)
        return is_lent

    def prefill(self, prompt: Sequence, incoming_tokens: int) -> bool:
        """Admit and commit a prompt. Its first `incoming_tokens` are fetched. False if no room."""
        cache, handoff_tokens = self.cache, incoming_tokens or None
        if not cache.prepare_context(
            prompt, handoff=bool(incoming_tokens), handoff_tokens=handoff_tokens
        ):
            return False
        self._await_pages(prompt)
        if incoming_tokens:
            cache.commit(prompt, incoming_tokens)
            cache.unpin(prompt)
        while (position := cache.next_snapshot(prompt)) is not None:
            cache.commit(prompt, position)
        cache.commit(prompt, len(prompt))
        return True

    def _await_pages(self, sequence: Sequence) -> None:
        while sequence.state is SequenceState.LOADING:
            self.cache.poll()


class Fleet:
    """Serves requests one at a time, and counts where each prompt token's KV came from.

    Only prompts are cached, in whole pages. A prompt's last token is never a hit.
    """

    def __init__(self, trace: Trace, config: FleetConfig) -> None:
        check_sizes(trace, config)
        self._config, self._policy = config, Policy(config.policy)
        self._prompt_tokens, self._oversized_requests = dict.fromkeys(ORIGINS, 0), 0
        self._store = None
        if config.store_tokens != 0 and trace.has_prefixes:
            size_bytes = config.store_tokens and config.bytes_for(config.store_tokens)
            self._store = StoreModel(config.groups, size_bytes)
        tokens_per_s = config.prefill_tokens_per_s or (
            trace.peak_tokens_per_s() / config.num_workers / _UTILIZATION
        )
        cache_config = _cache_config(trace, config)
        self._workers = [
            Worker(KVCacheManager(config.groups, cache_config), tokens_per_s)
            for _ in range(config.num_workers)
        ]

    def serve(self, request: TraceRequest) -> None:
        if not request.input_tokens:
            return
        prompt = Sequence(tokens := request.prompt())
        worker, uncached_tokens = self.route(prompt, request.arrival_s)
        cached_tokens = len(prompt) - uncached_tokens
        origin, incoming_tokens = self._plan_fetch(worker, prompt, tokens, cached_tokens)
        computed_tokens = len(prompt)
        if worker.prefill(prompt, incoming_tokens):
            own_tokens, host_tokens = prompt.num_cached, prompt.num_loaded.get(Tier.HOST, 0)
            worker.cache.free_resources(prompt)
            fetched_tokens = max(incoming_tokens - own_tokens, 0)
            computed_tokens -= own_tokens + fetched_tokens
            self._prompt_tokens["device"] += own_tokens - host_tokens
            self._prompt_tokens["host"] += host_tokens
            self._prompt_tokens[origin] += fetched_tokens
            self._save(tokens, request, own_tokens + fetched_tokens)
        else:
            self._oversized_requests += 1
        self._prompt_tokens["computed"] += computed_tokens
        worker.work.requests += 1
        worker.work.input_tokens += len(prompt)
        worker.work.computed_tokens += computed_tokens
        if len(self._workers) > 1:
            worker.enqueue(request.arrival_s, uncached_tokens, computed_tokens)

    def route(self, prompt: Sequence, now_s: float) -> tuple[Worker, int]:
        """Return the worker that the policy picks, and how many tokens that worker lacks."""
        for worker in self._workers:
            worker.advance(now_s)
        return self._policy.assign(self._workers, prompt)

    def outcome(self) -> Outcome:
        work = [worker.work for worker in self._workers]
        return Outcome(self._config, self._prompt_tokens, work, self._oversized_requests)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.cache.close()

    def _plan_fetch(
        self, worker: Worker, prompt: Sequence, tokens: Tokens, cached_tokens: int
    ) -> tuple[str, int]:
        """Return where to fetch a prefix from, and its length, which is 0 if no fetch would help.

        The source is the peer with the longest cached prefix, unless the store has a longer one.
        """
        peers = {peer: peer.cache.probe(prompt) for peer in self._workers if peer is not worker}
        best = max(peers, key=peers.__getitem__, default=None)
        lent_tokens = 0
        if best and is_worth_a_loan(len(prompt), cached_tokens, peers[best]) and best.lend(prompt):
            lent_tokens = peers[best]
        if self._store:
            start, most = max(cached_tokens, lent_tokens), self._whole_pages(len(prompt) - 1)
            found = self._whole_pages(self._store.find(StoredPrompt(tokens), start, most))
            if found > start:
                return "store", found
        return "peer", lent_tokens

    def _save(self, tokens: Tokens, request: TraceRequest, hit_tokens: int) -> None:
        """Save to the store where a worker would: at the ends of the hit, prompt and answer."""
        if not self._store:
            return
        # An answer's last token is never run, so it has no KV.
        whole = StoredPrompt(np.concatenate([tokens, request.answer()[:-1]]))
        prompt_end = len(tokens)
        if self._store.has_windows_or_state:
            prompt_end = self._whole_pages(prompt_end - 1)
        for position in sorted({hit_tokens, prompt_end, len(whole.tokens)}):
            self._store.save(whole, position)

    def _whole_pages(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self._config.tokens_per_page


def check_sizes(trace: Trace, config: FleetConfig) -> None:
    """Refuse a tier smaller than a page, and a fleet too large for this machine's memory."""
    size, most_tokens = config.tokens_per_page, _most_tokens(trace, config.tokens_per_page)
    for name, num_tokens in (
        ("cache", config.cache_tokens),
        ("host cache", config.host_cache_tokens or None),
        ("store", config.store_tokens or None),
    ):
        if num_tokens is not None and num_tokens < size:
            raise KVFerryError(
                f"a {name} of {num_tokens:,} tokens is too small for one page of {size:,} tokens"
            )
    device, host, store = (
        most_tokens if each is None else min(each, most_tokens)
        for each in (config.cache_tokens, config.host_cache_tokens, config.store_tokens)
    )
    num_pages = config.num_workers * (device + host) // size
    used_pages = min(num_pages, trace.distinct_tokens // size * min(config.num_workers, 2))
    needed = len(config.groups) * (num_pages * _FREE_PAGE_BYTES + used_pages * _USED_PAGE_BYTES)
    needed += used_pages * size * TOKEN_BYTES + store * _STORE_BYTES_PER_TOKEN
    if needed > psutil.virtual_memory().available:
        raise KVFerryError(
            f"keeping track of {num_pages:,} pages takes about {needed / 2**30:.0f} GiB, "
            "more than is free: raise --tokens-per-page or lower --cache-tokens"
        )


def _most_tokens(trace: Trace, tokens_per_page: int) -> int:
    """An upper bound on any tier's tokens, with a margin, as `distinct_tokens` is inexact."""
    running = trace.longest_tokens + 2 * tokens_per_page
    if not trace.has_prefixes:
        return running
    # Prompts that diverge in the middle of a page each keep a copy of its start.
    copied = trace.num_requests * tokens_per_page if trace.tokens_per_id % tokens_per_page else 0
    return running + trace.distinct_tokens * 5 // 4 + copied


def _cache_config(trace: Trace, config: FleetConfig) -> CacheConfig:
    """Even free pages take memory here, so no tier is made larger than the trace can fill."""
    size = config.tokens_per_page
    most_tokens = _most_tokens(trace, size)
    num_states = min(_SNAPSHOTS_PER_REQUEST * trace.num_requests, most_tokens // size)
    state_bytes = sum(group.page_bytes(size) for group in config.groups if group.state)
    most_bytes = config.bytes_for(most_tokens) + num_states * state_bytes

    def tier_bytes(num_tokens: int | None) -> int:
        if num_tokens is None:
            return most_bytes
        return num_tokens and min(config.bytes_for(num_tokens), most_bytes)

    return CacheConfig(
        size_bytes=tier_bytes(config.cache_tokens),
        host_size_bytes=tier_bytes(config.host_cache_tokens),
        tokens_per_page=size,
        index_slots=1,
        eviction=config.eviction,
        reuse="pages" if trace.has_prefixes else "off",
    )
