"""`kvferry bench cache`."""

from pathlib import Path
from typing import Annotated

import typer


def cache(
    vllm_python: Annotated[
        Path | None, typer.Option(help="An interpreter that has vLLM, to measure it too.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Also time the start of this trace.")] = None,
    pages: Annotated[int, typer.Option(min=128, max=1 << 18, help="The cache's size.")] = 32_768,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds to take the median of.")] = 5,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda[:N]", help="Where a prompt is reloaded to.")
    ] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the times.")] = None,
) -> None:
    """Time the cache's bookkeeping, its growth with size, and a reload from the host tier."""
    from kvferry.bench.cache import run_cache_benchmark
    from kvferry.bench.plot import check_plot_path

    check_plot_path(plot)
    run_cache_benchmark(device, vllm_python, trace, pages, repeats).show(as_json, plot)
