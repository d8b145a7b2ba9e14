"""`kvferry bench api`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from kvferry.serve.logs import configure_logging


def api(
    model: Annotated[
        str | None, Option(help="By default Llama-3.1-8B's shape, with random weights.")
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "auto",
    clients: Annotated[int, Option(min=1, max=256, help="Requests at once.")] = 64,
    colocated: Annotated[bool, Option(help="One worker in place of a pair.")] = False,
    rounds: Annotated[int, Option(min=1, help="Turns to take the median of.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the times.")] = None,
) -> None:
    """Tokens a second under a JSON schema, and with tracing on, beside plain requests."""
    from kvferry.bench.api import compare_features
    from kvferry.bench.plot import check_plot_path

    check_plot_path(plot)
    configure_logging("bench")
    comparison = compare_features(model, device, clients, rounds, colocated=colocated)
    asyncio.run(comparison).show(as_json, plot)
