"""Writing a plot to a file, with matplotlib from the `plot` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvferry.errors import KVFerryError, import_extra

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_plot_path(path: Path | None) -> None:
    """Refuse, before minutes of measuring, a plot that could not be written afterwards."""
    if path is None:
        return
    if path.suffix.lower() not in _SUFFIXES:
        raise KVFerryError(f"cannot plot to {path}: end its name in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise KVFerryError(f"cannot plot to {path}: there is no folder {path.parent}")
    import_extra("matplotlib", "plot")


@contextmanager
def new_figure(path: Path, height: float = 4.5) -> Iterator[Any]:
    """Yields matplotlib axes, and saves them on leaving. Dollar signs in text stay as they are."""
    check_plot_path(path)
    with import_extra("matplotlib", "plot").rc_context({"text.parse_math": False}):
        figure = import_extra("matplotlib.figure", "plot").Figure((9, height), layout="constrained")
        axes = figure.add_subplot()
        yield axes
        # The default labels of a logarithmic axis are written in that math.
        ticker = import_extra("matplotlib.ticker", "plot")
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
                axis.set_minor_formatter(ticker.NullFormatter())
        try:
            figure.savefig(path, dpi=140)
        except OSError as error:
            raise KVFerryError(f"cannot plot to {path}: {error.strerror}") from error
