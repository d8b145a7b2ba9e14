"""Write plots to files, with matplotlib from the `plot` extra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvferry.errors import KVFerryError, import_extra

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_plot_path(path: Path | None) -> None:
    """Raise if the plot could not be written, so that no time is spent on measuring first."""
    if path is None:
        return
    if path.suffix.lower() not in _SUFFIXES:
        raise KVFerryError(f"cannot plot to {path}: end its name in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise KVFerryError(f"cannot plot to {path}: there is no folder {path.parent}")
    import_extra("matplotlib", "plot")


@contextmanager
def new_figure(path: Path, height: float = 4.5) -> Iterator[Any]:
    """Yield a matplotlib figure. On leaving, mark its logarithmic axes as such, and save it."""
    check_plot_path(path)
    # Names may have dollar signs, which matplotlib would otherwise read as math.
    with import_extra("matplotlib", "plot").rc_context({"text.parse_math": False}):
        figure = import_extra("matplotlib.figure", "plot").Figure((9, height), layout="constrained")
        yield figure
        for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() == "log":
                axis.set_major_formatter("{x:,.10g}")  # The default tick labels are math.
                axis.set_minor_formatter("")
                if "log scale" not in axis.get_label_text():
                    axis.set_label_text(f"{axis.get_label_text()} (log scale)")
        try:
            figure.savefig(path, dpi=140)
        except OSError as error:
            raise KVFerryError(f"cannot plot to {path}: {error.strerror}") from error


def draw_groups(axes: Any, groups: Mapping[str, Sequence[tuple[str, float, str]]]) -> None:
    """Draw each group's title, and under it a bar for each (name, value, value as text).

    Values that are far apart get dots on a logarithmic axis, where a bar's length means nothing.
    """
    values = [value for group in groups.values() for _, value, _ in group]
    is_log = 0 < 50 * min(values) < max(values)
    labels: list[str] = []
    for title, group in groups.items():
        axes.text(0.01, len(labels), title, transform=axes.get_yaxis_transform(), va="center")
        labels.append("")
        for name, value, text in group:
            y = len(labels)
            axes.plot(value, y, "oC0") if is_log else axes.barh(y, value, color="C0")
            axes.annotate(text, (value, y), (6, -3), textcoords="offset points", fontsize=8)
            labels.append(name)
    axes.set_yticks([y for y, name in enumerate(labels) if name], [*filter(None, labels)])
    axes.set(xscale="log" if is_log else "linear", ylim=(len(labels) - 0.3, -0.7), xmargin=0.15)
    axes.grid(is_log, axis="y")
