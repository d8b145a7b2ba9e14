"""`kvferry bench restart`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from kvferry.serve.logs import configure_logging


def restart(
    vllm_python: Annotated[str, Option(help="A Python that has vLLM for the CPU, and kvferry.")],
    lmcache_python: Annotated[
        str | None, Option(help="A Python that has the same vLLM, and LMCache.")
    ] = None,
    model: Annotated[str, Option(help="What they serve.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: Annotated[
        list[int] | None, Option(min=512, max=2**20, help="Prompt length. [default: 2048, 8000]")
    ] = None,
    directory: Annotated[
        Path | None, Option(help="Keep the caches in temporary folders here. By default in TMPDIR.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Rounds to take the median of.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the times.")] = None,
) -> None:
    """Time vLLM's first token after a restart: from the store, from LMCache, and computed."""
    from kvferry.bench.plot import check_plot_path
    from kvferry.bench.restart import RestartBench

    check_plot_path(plot)
    configure_logging("bench")
    bench = RestartBench(tokens or [2048, 8000], repeats, directory)
    asyncio.run(bench.run(vllm_python, lmcache_python, model)).show(as_json, plot)
