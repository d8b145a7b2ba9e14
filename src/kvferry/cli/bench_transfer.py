"""`kvferry bench transfer` and `kvferry bench handoff`."""

from pathlib import Path
from typing import Annotated

import typer

_Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="Where the memory is.")]
_Repeats = Annotated[int, typer.Option(min=1, help="Rounds to take the median of.")]
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the times.")]


def transfer(
    device: _Device = "auto",
    size: Annotated[
        str | None, typer.Option(help="Bytes to move. [default: 1GiB on a GPU, else 256MiB]")
    ] = None,
    system: Annotated[
        list[str] | None, typer.Option(help="Measure only this system; may be repeated.")
    ] = None,
    repeats: _Repeats = 9,
    as_json: _Json = False,
    plot: _Plot = None,
) -> None:
    """Time our transfer agents beside one contiguous copy, NIXL and Mooncake."""
    from kvferry.bench.plot import check_plot_path
    from kvferry.bench.transfer import bench_transfer
    from kvferry.memory.allocate import pick_device
    from kvferry.serve.config import parse_size

    check_plot_path(plot)
    size_bytes = None if size is None else parse_size(size)
    bench_transfer(pick_device(device), size_bytes, system or (), repeats).show(as_json, plot)


def handoff(
    device: _Device = "auto",
    tokens: Annotated[
        int | None, typer.Option(min=32, help="Prompt length. [default: 8192 on a GPU, else 2048]")
    ] = None,
    prefill_tokens_per_s: Annotated[
        float | None,
        typer.Option(min=1, help="The pace of chunks. [default: 30000 on a GPU, else 5000]"),
    ] = None,
    repeats: _Repeats = 15,
    as_json: _Json = False,
    plot: _Plot = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only one rank a side, equal layouts and no peers.")
    ] = False,
) -> None:
    """Time whole hand-offs in Llama-3.1-8B's shape, between equal and unequal layouts."""
    from kvferry.bench.handoff import bench_handoff
    from kvferry.bench.plot import check_plot_path
    from kvferry.memory.allocate import pick_device

    check_plot_path(plot)
    report = bench_handoff(pick_device(device), tokens, prefill_tokens_per_s, repeats, quick)
    report.show(as_json, plot)
