"""The outcomes of a sweep as a table, as JSON or as a plot."""

import json
import textwrap
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table

from kvferry.replay.fleet import Outcome
from kvferry.replay.trace import Trace

_ROOM_NOTE = (
    "These sizes hold prompts, served one at a time. Running requests need room on top: "
    "about concurrent requests x (prompt + output) tokens."
)
_TABLE_COLUMNS, _CAPTION_COLUMNS = 200, 110


class Report:
    """Presents a sweep. If it used the layers of a `model`, sizes are in bytes too."""

    def __init__(self, trace: Trace, outcomes: list[Outcome], model: str | None) -> None:
        self._trace, self._outcomes, self._model = trace, outcomes, model
        self._config = outcomes[-1].config
        self.warnings = [
            f"{outcome.oversized_requests:,} of the prompts would not fit in a cache of "
            f"{outcome.config.cache_tokens:,} tokens: those count as misses"
            for outcome in outcomes
            if outcome.oversized_requests
        ]
        if not trace.has_prefixes:
            self.warnings.insert(
                0, "this trace carries no prefixes (no hash_ids), so no size can show a hit"
            )

    def to_json(self) -> str:
        """Every size is listed under `sizes`, and the largest is repeated at the top level."""
        config = self._config
        sizes = [
            {
                "cache_tokens": outcome.config.cache_tokens,
                "cache_bytes": self._size_bytes(outcome.config.cache_tokens),
                "hit_tokens": outcome.hit_tokens,
                "hit_rate": outcome.hit_rate,
                "oversized_requests": outcome.oversized_requests,
                "prompt_tokens": outcome.prompt_tokens,
                "balance": outcome.balance(),
                "by_worker": msgspec.to_builtins(outcome.workers),
            }
            for outcome in self._outcomes
        ]
        summary = {
            "requests": self._trace.num_requests,
            "input_tokens": self._trace.input_tokens,
            "output_tokens": self._trace.output_tokens,
            "tokens_per_page": config.tokens_per_page,
            "eviction": config.eviction,
            "workers": config.num_workers,
            "policy": config.policy,
            "host_cache_tokens": config.host_cache_tokens,
            "host_cache_bytes": self._size_bytes(config.host_cache_tokens),
            "store_tokens": config.store_tokens,
            "store_bytes": self._size_bytes(config.store_tokens),
        }
        notes = [*self.warnings, _ROOM_NOTE]
        return json.dumps({**summary, **sizes[-1], "sizes": sizes, "notes": notes}, indent=2)

    def print_table(self) -> None:
        rows = [self._cells(outcome) for outcome in self._outcomes]
        table = Table(box=None, pad_edge=False) if len(rows[0]) > 4 else Table()
        for name in rows[0]:
            table.add_column(name, justify="right")
        for row in rows:
            table.add_row(*row.values())
        print(*self._heading(), sep="\n")
        # To fit a terminal, or the 80 columns that it assumes for a pipe, rich would split numbers.
        Console(highlight=False, width=_TABLE_COLUMNS).print(table)
        print(_ROOM_NOTE)

    def draw(self, axes: Any) -> None:
        """Plot the hit rate against the size of a device's cache, on matplotlib axes.

        A plot gets passed around without the table, so it carries the settings and the warnings.
        """
        hit_rates = [outcome.hit_rate for outcome in self._outcomes]
        if others := self._other_sources():
            self._draw_curve(axes, hit_rates, " + ".join(["device", *others]), "C0")
            on_device = [each.share(each.prompt_tokens["device"]) for each in self._outcomes]
            self._draw_curve(axes, on_device, "of which device", "C1")
        else:
            self._draw_curve(axes, hit_rates, "device", "C0")
        whose = " of each worker" if self._config.num_workers > 1 else ""
        label = f"device cache{whose}, {'GiB' if self._model else 'tokens'} (log scale)"
        if not self._outcomes[0].config.cache_tokens:
            label = f"device cache{whose}: only an unlimited one was tried"
            axes.set_xticks([])
        axes.set(xlabel=label, ylabel="prefix hit rate, % of prompt tokens", ylim=(0, 100))
        caption = [*self._heading(), *(f"Warning: {each}" for each in self.warnings), _ROOM_NOTE]
        lines = [line for text in caption for line in textwrap.wrap(text, _CAPTION_COLUMNS)]
        axes.set_title("\n".join(lines), loc="left", fontsize="small")
        axes.grid(alpha=0.3)
        axes.legend(title="hits from")

    def _draw_curve(self, axes: Any, shares: list[float], label: str, color: str) -> None:
        """Draw one share per outcome: a point for each size, and a dashed line for unlimited."""
        points = {}
        for outcome, share in zip(self._outcomes, shares, strict=True):
            if size := outcome.config.cache_tokens:
                points[self._config.bytes_for(size) / 2**30 if self._model else size] = 100 * share
        if points:
            axes.plot(list(points), list(points.values()), "o-", color=color, label=label)
            axes.set_xscale("log", base=2)
            if max(points) < 4 * min(points):  # The axis may span fewer than two powers of two.
                axes.set_xticks(list(points))
        if self._config.cache_tokens is None:
            label += ", with an unlimited device cache"
            axes.axhline(100 * shares[-1], color=color, linestyle="--", label=label)

    def _other_sources(self) -> list[str]:
        """The origins, besides a worker's own device, from which this fleet can get a hit."""
        config = self._config
        exists = {
            "host": config.host_cache_tokens != 0,
            "peer": config.num_workers > 1,
            "store": config.store_tokens != 0,
        }
        return [origin for origin in exists if exists[origin]]

    def _heading(self) -> list[str]:
        trace, config = self._trace, self._config
        lines = [
            f"{trace.num_requests:,} requests, {trace.input_tokens:,} input tokens, "
            f"{config.tokens_per_page} tokens a page, {config.eviction} eviction"
        ]
        if self._model:
            lines.append(f"Model: {self._model}")
        if config.num_workers > 1:
            lines.append(
                f"{config.num_workers} workers, each with a cache, {config.policy} routing"
            )
        if config.host_cache_tokens != 0:
            lines.append(f"Host cache of each worker: {self._size(config.host_cache_tokens)}")
        if config.store_tokens != 0:
            lines.append(f"Store: {self._size(config.store_tokens)}")
        return lines

    def _cells(self, outcome: Outcome) -> dict[str, str]:
        config = outcome.config
        cells = {"cache, tokens": f"{size:,}" if (size := config.cache_tokens) else "unlimited"}
        if self._model:
            cells["GiB"] = f"{config.bytes_for(size) / 2**30:,.2f}" if size else "unlimited"
        if not (others := self._other_sources()):
            cells["hit tokens"] = f"{outcome.hit_tokens:,}"
            return cells | {"hit rate": f"{outcome.hit_rate:.2%}"}
        cells["hit rate"] = f"{outcome.hit_rate:.2%}"
        for origin in ("device", *others, "computed"):
            cells[origin] = f"{outcome.share(outcome.prompt_tokens[origin]):.1%}"
        if config.num_workers > 1:
            cells["busiest"] = f"{outcome.balance()['most_computed_tokens_over_mean']:.2f}x"
        return cells

    def _size(self, num_tokens: int | None) -> str:
        if num_tokens is None:
            return "unlimited"
        size_bytes = self._size_bytes(num_tokens)
        return f"{num_tokens:,} tokens" + (f", {size_bytes / 2**30:,.2f} GiB" if size_bytes else "")

    def _size_bytes(self, num_tokens: int | None) -> int | None:
        return self._config.bytes_for(num_tokens) if self._model and num_tokens else None
