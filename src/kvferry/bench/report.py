"""The result of a benchmark, and its three forms: text tables, JSON and a plot."""

import json
import math
import os
import platform
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil
from msgspec import Struct

from kvferry import __version__
from kvferry.bench.plot import draw_groups, new_figure

# The label of each figure in tables and plots, by its JSON key.
_HIGHER_IS_BETTER = {
    "gb_per_s": "GB/s",
    "tokens_per_s": "output tokens/s",
    "of_limit": "speed (limit = 1)",
    "of_plain": "speed (plain = 1)",
    "hit_rate": "hit rate (0 to 1)",
    "own_hit_rate": "hit rate without fetches from peers (0 to 1)",
}
_LOWER_IS_BETTER = {
    "ratio": "time (first row = 1)",
    "relative_time": "time (first row = 1)",
    "added_ms": "added to one server's, ms",
    "woken_ms": "time if asleep, ms",
    "their_first_token_ms": "long prompts' first token, ms",
    "bytes_per_page": "bookkeeping, bytes a page",
    "process_mib": "process memory, MiB",
    **{
        f"most_{work}_over_mean": f"busiest worker's {work.replace('_', ' ')} (mean = 1)"
        for work in ("requests", "input_tokens", "computed_tokens")
    },
    **{
        f"{key}_{rank}_ms": f"{label}, {rank}, ms"
        for key, label in (("first_token", "first token"), ("inter_token", "gap between tokens"))
        for rank in ("p50", "p90", "p99", "max")
    },
}
_LABELS = {
    **_HIGHER_IS_BETTER,
    **_LOWER_IS_BETTER,
    "peer_hit_rate": "fetched from peers (0 to 1)",
    "completed": "completed requests",
    "failed": "failed requests",
    "written_gb": "written, GB",
}


class Row(Struct, frozen=True):
    """What one system achieved in one case."""

    case: str
    system: str
    seconds: float
    details: Mapping[str, float] = {}
    """Further figures, by their JSON keys, which include the unit."""

    @property
    def figures(self) -> dict[str, float]:
        return {"seconds": self.seconds, **self.details}

    def plus(self, **details: float) -> "Row":
        return Row(self.case, self.system, self.seconds, {**self.details, **details})


def with_rates(rows: Sequence[Row], **amounts: float) -> list[Row]:
    """Add a figure for each amount of work: that amount divided by the row's time."""
    return [row.plus(**{key: n / row.seconds for key, n in amounts.items()}) for row in rows]


def with_ratios(rows: Sequence[Row], key: str) -> list[Row]:
    """Add each row's time as a multiple of the first row's, which is the baseline."""
    return [row.plus(**{key: row.seconds / rows[0].seconds}) for row in rows]


class Report(Struct, frozen=True):
    title: str
    method: str
    """Says what the times measure. It is shown with the tables and in the plot."""
    rows: list[Row]
    notes: list[str] = []
    """Caveats, such as a peer that was left out."""
    plotted: tuple[str, ...] = ()
    """The figures to plot, a panel for each. A row with none of them is plotted by its time."""
    gpu: str | None = None
    """The name of the GPU that was measured."""

    def show(self, as_json: bool = False, plot: Path | None = None) -> None:
        """Print tables, or one JSON object and nothing else. Then draw the plot, if any."""
        print(self._to_json() if as_json else self._to_text(), flush=True)
        if plot is not None:
            self._draw(plot)

    def _to_json(self) -> str:
        rows = [{"case": row.case, "system": row.system, **row.figures} for row in self.rows]
        notes = [*self.notes, self.method]
        return json.dumps({"machine": self._machine(), "rows": rows, "notes": notes}, indent=2)

    def _to_text(self) -> str:
        lines = [self.title, self.method, ""]
        for case, rows in _by_case(self.rows).items():
            lines += [*_table(case, rows), ""]
        keys = dict.fromkeys(key for row in self.rows for key in row.figures)
        for word, labels in (("Higher", _HIGHER_IS_BETTER), ("Lower", _LOWER_IS_BETTER)):
            if shown := [labels[key] for key in keys if key in labels]:
                lines.append(f"{word} is better: {'; '.join(shown)}.")
        return "\n".join([*lines, *self._footnotes()])

    def _footnotes(self) -> list[str]:
        return [*self.notes, ", ".join(f"{name}: {fact}" for name, fact in self._machine().items())]

    def _machine(self) -> dict[str, object]:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        cpus = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        facts = {
            "cpu": next(cpus, platform.processor() or platform.machine()),
            "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "python": platform.python_version(),
            "kvferry": __version__,
            "torch": getattr(sys.modules.get("torch"), "__version__", None),
            "gpu": self.gpu,
        }
        return {name: fact for name, fact in facts.items() if fact}

    def _draw(self, path: Path) -> None:
        panels = {key: [row for row in self.rows if key in row.details] for key in self.plotted}
        panels["seconds"] = [row for row in self.rows if row.details.keys().isdisjoint(panels)]
        panels = {key: rows for key, rows in panels.items() if rows}
        heights = [len(rows) + len(_by_case(rows)) for rows in panels.values()]
        caption = "\n".join(textwrap.fill(text, 140) for text in (self.method, *self._footnotes()))
        height = 1.2 + 0.6 * len(panels) + 0.22 * sum(heights) + 0.14 * caption.count("\n")
        with new_figure(path, height) as figure:
            figure.suptitle(textwrap.fill(self.title, 90))
            figure.supxlabel(caption, fontsize=8)
            column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
            for axes, (key, rows) in zip(column, panels.items(), strict=True):
                label, values = _column(rows, key)
                groups: dict[str, list[tuple[str, float, str]]] = {}
                for row, value in zip(rows, values, strict=True):
                    groups.setdefault(row.case, []).append((row.system, value, _format(value)))
                draw_groups(axes, groups)
                better = "higher" if key in _HIGHER_IS_BETTER else "lower"
                axes.set_xlabel(f"{label}: {better} is better")


def gpu_name(device: object) -> str | None:
    """Name a device if it is a GPU. Call this after measuring, since it initializes CUDA."""
    if not str(device).startswith("cuda"):
        return None
    import torch

    return torch.cuda.get_device_name(str(device))


def _by_case(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {row.case: [each for each in rows if each.case == row.case] for row in rows}


def _table(case: str, rows: Sequence[Row]) -> list[str]:
    """A line for each system. With many figures, a line for each figure is narrower."""
    keys = dict.fromkeys(key for row in rows for key in row.figures)
    grid = [[case, *(row.system for row in rows)]]
    for label, values in (_column(rows, key) for key in keys):
        grid.append([label, *map(_format, values)])
    if len(keys) <= 4:
        grid = [*map(list, zip(*grid, strict=True))]
    for line in grid[1:]:
        line[0] = f"  {line[0]}"
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in grid]


def _column(rows: Sequence[Row], key: str) -> tuple[str, list[float]]:
    """Return a figure's label with its unit, and each row's value in that unit, or else NaN."""
    values = [row.figures.get(key, math.nan) for row in rows]
    if key != "seconds":
        return _LABELS.get(key, key.replace("_", " ")), values
    unit, scale = ("s", 1.0) if min(values) >= 1 else ("ms", 1e3)
    if max(values) < 1e-3:
        unit, scale = "µs", 1e6
    return f"time, {unit}", [value * scale for value in values]


def _format(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
