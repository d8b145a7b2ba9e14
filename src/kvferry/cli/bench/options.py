"""The flags that several benchmarks share."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from kvferry.bench.plot import check_plot_path
from kvferry.cli.flags import HELP
from kvferry.errors import KVFerryError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _checked(plot: Path | None) -> Path | None:
    check_plot_path(plot)
    return plot


DeviceName = Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="The device to measure.")]
Repeats = Annotated[int, Option(min=1, help="Rounds to take the median of.")]
Json = Annotated[bool, Option("--json", help=HELP["json"])]
Plot = Annotated[
    Path | None, Option(metavar="FILE", callback=_checked, help="Also plot the results.")
]


def scratch_folder(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(dir=parent)
    except OSError as error:
        raise KVFerryError(f"cannot write in {parent}: {error.strerror}") from None
