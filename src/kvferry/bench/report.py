"""What every benchmark returns: rows of median times, and the machine that they were taken on."""

import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvferry import __version__
from kvferry.bench.plot import new_figure

Value = int | float | str | bool | None


class Row(Struct, frozen=True):
    """The median time that one system took for the work of one case."""

    case: str
    system: str
    seconds: float
    details: Mapping[str, Value] = {}
    """Further columns, with units in their names."""


class Report(Struct, frozen=True):
    title: str
    rows: list[Row]
    notes: list[str] = []
    """What was left out, and why."""

    def show(self, as_json: bool = False, plot: Path | None = None) -> None:
        """Print a table, or one JSON object and nothing else; and draw the times into `plot`."""
        if as_json:
            print(json.dumps(self._to_json(), indent=2))
        else:
            console = Console(markup=False, highlight=False)
            if not console.is_terminal:
                console.width = 200
            console.print(self._to_table())
            console.print(", ".join(f"{name}: {fact}" for name, fact in machine_facts().items()))
            for note in self.notes:
                console.print(note)
        if plot is not None:
            self._draw(plot)

    def _to_json(self) -> dict[str, Any]:
        rows = [
            {"case": row.case, "system": row.system, "seconds": row.seconds, **row.details}
            for row in self.rows
        ]
        return {"machine": machine_facts(), "rows": rows, "notes": self.notes}

    def _to_table(self) -> Table:
        names = list(dict.fromkeys(name for row in self.rows for name in row.details))
        table = Table("case", "system", title=Text(self.title))
        for name in ("time", *names):
            table.add_column(Text(name), justify="right")
        for case in dict.fromkeys(row.case for row in self.rows):
            for index, row in enumerate(row for row in self.rows if row.case == case):
                details = [_format(row.details.get(name)) for name in names]
                cells = ["" if index else case, row.system, _format_time(row.seconds), *details]
                table.add_row(*map(Text, cells))
            table.add_section()
        return table

    def _draw(self, path: Path) -> None:
        cases = list(dict.fromkeys(row.case for row in self.rows))
        systems = list(dict.fromkeys(row.system for row in self.rows))
        places: dict[int, int] = {}
        labels = {}
        for number, case in enumerate(cases):
            first = len(places) + number
            own = [row for row in self.rows if row.case == case]
            places.update({id(row): first + index for index, row in enumerate(own)})
            labels[first + (len(own) - 1) / 2] = case
        with new_figure(path, height=1.5 + 0.22 * (len(places) + len(cases))) as axes:
            for system in systems:
                own = [row for row in self.rows if row.system == system]
                seconds = [row.seconds for row in own]
                bars = axes.barh([places[id(row)] for row in own], seconds, label=system)
                axes.bar_label(bars, map(_format_time, seconds), padding=3, fontsize=8)
            axes.set_yticks(list(labels), list(labels.values()))
            axes.invert_yaxis()
            axes.set(title=self.title, xscale="log", xlabel="median seconds (less is better)")
            axes.margins(x=0.15)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def machine_facts() -> dict[str, Value]:
    """The GPU is named if the benchmark used one."""
    facts: dict[str, Value] = {
        "cpu": _cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "kvferry": __version__,
    }
    if torch := sys.modules.get("torch"):
        facts["torch"] = str(torch.__version__)
        if torch.cuda.is_initialized():
            facts["gpu"] = torch.cuda.get_device_name()
    return facts


def median_seconds(systems: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Time each system after one warm-up, in turns, so that a busy spell slows them all alike."""
    times: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(repeats + 1):
        for name, work in systems.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines: Iterable[str] = info.read_text().splitlines() if info.exists() else ()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _format(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else str(value)


def _format_time(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_format(seconds * scale)} {unit}"
