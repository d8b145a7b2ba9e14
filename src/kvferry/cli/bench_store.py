"""`kvferry bench store`."""

import asyncio
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvferry.errors import KVFerryError
from kvferry.serve.logs import configure_logging


def store(
    directory: Annotated[
        Path | None,
        Argument(help="Measure this one's disk, in a temporary folder. By default TMPDIR's."),
    ] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="Where the KV is.")] = "auto",
    tokens: Annotated[int, Option(min=256, max=2**20, help="To load, at 128 KiB each.")] = 8192,
    lookups: Annotated[bool, Option(help="Also time lookups, in 22,000 tiny objects.")] = True,
    serve: Annotated[
        bool, Option("--serve", help="Instead, time servers on a GPU. They write up to 32 GiB.")
    ] = False,
    repeats: Annotated[int, Option(min=1, help="Rounds to take the median of.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the times.")] = None,
) -> None:
    """Time the store in a directory: loads beside a plain read, lookups, or whole servers."""
    from kvferry.bench.plot import check_plot_path
    from kvferry.bench.report import Report
    from kvferry.bench.store import time_loads, time_lookups
    from kvferry.bench.store_serving import time_serving
    from kvferry.memory.allocate import pick_device

    check_plot_path(plot)
    configure_logging("bench")
    try:
        scratch = tempfile.TemporaryDirectory(dir=directory)
    except OSError as error:
        raise KVFerryError(f"cannot write in {directory}: {error.strerror}") from None
    with scratch as folder:
        if serve:
            rows = asyncio.run(time_serving(Path(folder), repeats))
        else:
            rows = time_lookups(Path(folder, "lookups")) if lookups else []
            rows += time_loads(Path(folder, "loads"), pick_device(device), tokens, repeats)
    Report("The store, with KV in the shape of Llama-3.1-8B", rows).show(as_json, plot)
