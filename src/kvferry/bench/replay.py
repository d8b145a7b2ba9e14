"""How much cache a workload needs: a trace's prompts through the real manager, without tensors."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from msgspec import Struct
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvferry import cache
from kvferry.bench.plot import new_figure
from kvferry.bench.trace import TOKENS_PER_ID, Trace
from kvferry.cache.sizing import bytes_for_tokens
from kvferry.errors import KVFerryError
from kvferry.memory import HOST, LayerGroup

_ANY_MODEL = (LayerGroup(layers=(0,), num_heads=1, head_dim=1, dtype="uint8", num_buffers=1),)
_SWEEP_SIZES = 8
_STATES_PER_REQUEST = 4
"""Its own, the snapshot that it resumes from, and the two that it may leave."""
_BOOKS_BYTES_PER_PAGE = 400
_ROOM_NOTE = (
    "These sizes hold prompts, served one at a time. Running requests need room on top: "
    "about concurrent requests x (prompt + output) tokens."
)


class Outcome(Struct, frozen=True):
    cache_tokens: int | None
    """None is unlimited."""
    hit_tokens: int
    oversized_requests: int
    """Longer than the whole cache, and so counted as misses."""


class Replay:
    """One request at a time, prompts only, whole pages only; a last token is never a hit."""

    def __init__(
        self,
        trace: Trace,
        tokens_per_page: int = TOKENS_PER_ID,
        eviction: str = "adaptive",
        groups: Sequence[LayerGroup] | None = None,
    ) -> None:
        self._trace = trace
        self._tokens_per_page = tokens_per_page
        self._eviction = eviction
        self._groups = groups or _ANY_MODEL
        self._token_bytes = sum(group.token_bytes for group in self._groups)
        self._state_bytes = sum(group.page_bytes(1) for group in self._groups if group.state)
        self._has_model = groups is not None
        self._input_tokens = sum(request.input_tokens for request in trace.requests)
        ids = {each for request in trace.requests for each in request.prefix_ids}
        self._distinct_tokens = len(ids) * TOKENS_PER_ID
        self._longest = max(request.input_tokens for request in trace.requests)

    def default_sizes(self) -> list[int | None]:
        """Powers of two between the longest prompt and all that the trace holds, then unlimited."""
        least = max(self._longest, self._tokens_per_page)
        powers = range((least - 1).bit_length(), self._distinct_tokens.bit_length())
        return [*(2**power for power in powers[-_SWEEP_SIZES:]), None]

    def sweep(self, sizes: Sequence[int | None]) -> list[Outcome]:
        """Run each size, smallest first, with a progress bar on standard error."""
        ordered = sorted(set(sizes), key=lambda size: (size is None, size))
        for size in ordered:
            self._check(size)
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Replaying", total=len(ordered) * len(self._trace.requests))
            return [self.run(size, lambda: progress.advance(task)) for size in ordered]

    def run(
        self, cache_tokens: int | None, on_request: Callable[[], None] = lambda: None
    ) -> Outcome:
        size, num_requests = self._tokens_per_page, len(self._trace.requests)
        # No cache needs more than every prompt's pages and snapshots, and it is grown to its size
        # only as it fills, so that a size far above the trace's costs no memory.
        most_pages = self._input_tokens // size + num_requests + 1
        state_bytes = self._state_bytes * _STATES_PER_REQUEST * num_requests
        limit = self._bytes_for(most_pages * size) + state_bytes
        if cache_tokens:
            limit = min(limit, self._bytes_for(cache_tokens - cache_tokens % size))
        quota = min(limit, self._bytes_for(self._distinct_tokens + size) + state_bytes)
        config = cache.CacheConfig(
            size_bytes=quota,
            max_size_bytes=limit,
            tokens_per_page=size,
            index_slots=1,
            eviction=self._eviction,
            reuse="pages",
        )
        oversized = 0
        with cache.KVCacheManager(self._groups, config) as manager:
            for request in self._trace.requests:
                if quota < limit and self._is_short(manager, request.input_tokens):
                    quota = min(limit, 2 * quota + self._bytes_for(request.input_tokens))
                    manager.resize(quota)
                if request.input_tokens:
                    oversized += not _serve(manager, cache.Sequence(request.prompt()))
                on_request()
            return Outcome(cache_tokens, manager.stats().hit_tokens, oversized)

    def warnings(self, outcomes: list[Outcome]) -> list[str]:
        warnings = []
        if not self._trace.has_prefixes:
            warnings.append(
                "this trace carries no prefixes (no hash_ids), so no size can show a hit"
            )
        warnings += [
            f"{outcome.oversized_requests:,} of the prompts would not fit in a cache of "
            f"{outcome.cache_tokens:,} tokens: those count as misses"
            for outcome in outcomes
            if outcome.oversized_requests
        ]
        return warnings

    def to_json(self, outcomes: list[Outcome]) -> str:
        """The largest size stands at the top level, and every size under `sizes`."""
        sizes = [
            {
                "cache_tokens": outcome.cache_tokens,
                "cache_bytes": self._size_bytes(outcome),
                "hit_tokens": outcome.hit_tokens,
                "hit_rate": self._hit_rate(outcome),
                "oversized_requests": outcome.oversized_requests,
            }
            for outcome in outcomes
        ]
        summary = {
            "requests": len(self._trace.requests),
            "input_tokens": self._input_tokens,
            "output_tokens": sum(request.output_tokens for request in self._trace.requests),
            "tokens_per_page": self._tokens_per_page,
            "eviction": self._eviction,
        }
        notes = [*self.warnings(outcomes), _ROOM_NOTE]
        return json.dumps({**summary, **sizes[-1], "sizes": sizes, "notes": notes}, indent=2)

    def print_table(self, outcomes: list[Outcome]) -> None:
        table = Table()
        for name in ("cache, tokens", *["GiB"] * self._has_model, "hit tokens", "hit rate"):
            table.add_column(name, justify="right")
        for outcome in outcomes:
            size_bytes = self._size_bytes(outcome)
            table.add_row(
                f"{outcome.cache_tokens:,}" if outcome.cache_tokens else "unlimited",
                *[f"{size_bytes / 2**30:,.2f}" if size_bytes else ""] * self._has_model,
                f"{outcome.hit_tokens:,}",
                f"{self._hit_rate(outcome):.2%}",
            )
        console = Console(highlight=False)
        console.print(
            f"{len(self._trace.requests):,} requests, {self._input_tokens:,} input tokens, "
            f"{self._tokens_per_page} tokens a page, {self._eviction} eviction",
            table,
            _ROOM_NOTE,
        )

    def plot(self, outcomes: list[Outcome], path: Path) -> None:
        unit = "GiB" if self._has_model else "tokens"
        points = {
            (self._size_bytes(each) or 0) / 2**30 or each.cache_tokens: self._hit_rate(each)
            for each in outcomes
            if each.cache_tokens
        }
        with new_figure(path) as axes:
            if points:
                rates = [100 * rate for rate in points.values()]
                axes.plot(list(points), rates, marker="o", label=self._eviction)
                axes.set_xscale("log", base=2)
            if outcomes[-1].cache_tokens is None:
                limit = 100 * self._hit_rate(outcomes[-1])
                axes.axhline(limit, color="gray", linestyle="--", label="unlimited")
            axes.set(xlabel=f"cache size, {unit}", ylabel="prefix hit rate, %", ylim=(0, None))
            axes.grid(alpha=0.3)
            axes.legend()

    def _check(self, cache_tokens: int | None) -> None:
        size = self._tokens_per_page
        if cache_tokens is not None and cache_tokens < size:
            raise KVFerryError(
                f"a cache of {cache_tokens:,} tokens is too small for one page of {size:,} tokens"
            )
        num_pages = min(cache_tokens or self._distinct_tokens, self._distinct_tokens) // size
        needed = num_pages * (_BOOKS_BYTES_PER_PAGE * len(self._groups) + 4 * size)
        if needed > psutil.virtual_memory().available:
            raise KVFerryError(
                f"keeping the books for {num_pages:,} pages takes about {needed / 2**30:.0f} GiB, "
                "more than is free: raise --tokens-per-page or lower --cache-tokens"
            )

    def _is_short(self, manager: cache.KVCacheManager, num_tokens: int) -> bool:
        needed = num_tokens // self._tokens_per_page + 1
        return manager.stats().pages.free < needed * len(self._groups)

    def _bytes_for(self, num_tokens: int) -> int:
        return bytes_for_tokens(tuple(self._groups), self._tokens_per_page, num_tokens)

    def _size_bytes(self, outcome: Outcome) -> int | None:
        if self._has_model and outcome.cache_tokens:
            return self._bytes_for(outcome.cache_tokens)
        return None

    def _hit_rate(self, outcome: Outcome) -> float:
        return outcome.hit_tokens / max(self._input_tokens, 1)


def _serve(manager: cache.KVCacheManager, sequence: cache.Sequence) -> bool:
    if not manager.prepare_context(sequence):
        return False
    while (position := manager.next_snapshot(sequence)) is not None:
        manager.commit(sequence, position)
    manager.commit(sequence, len(sequence))
    manager.free_resources(sequence)
    return True


def model_groups(model: str) -> tuple[LayerGroup, ...]:
    """A model's layer groups, from its config alone."""
    from kvferry.engine.model import inspect_model

    return inspect_model(model, HOST).groups
