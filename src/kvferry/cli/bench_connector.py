"""`kvferry bench connector`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from kvferry.errors import KVFerryError

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def connector(
    vllm_python: Annotated[
        str | None, Option(help="A Python that has vLLM and kvferry: time real servers on the CPU.")
    ] = None,
    model: Annotated[str, Option(help="With --vllm-python: what they serve.")] = _MODEL,
    device: Annotated[
        str, Option(metavar="auto|cpu|cuda[:N]", help="Without it: where the tensors are.")
    ] = "auto",
    tokens: Annotated[
        list[int] | None,
        Option(min=16, max=2**20, help="Prompt length. [default: 8192 on a GPU, else 256, 2048]"),
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Rounds to take the median of.")] = 9,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the times.")] = None,
) -> None:
    """Time the vLLM connector beside NIXL: on tensors in vLLM's layouts, or in vLLM itself."""
    from kvferry.bench.plot import check_plot_path

    check_plot_path(plot)
    if vllm_python is None:
        from kvferry.bench.connector_blocks import bench_blocks
        from kvferry.memory.allocate import pick_device

        place = pick_device(device)
        report = bench_blocks(place, tokens or ([8192] if place.is_cuda else [256, 2048]), repeats)
    elif device in ("auto", "cpu"):
        from kvferry.bench.connector import bench_connectors

        report = asyncio.run(bench_connectors(vllm_python, model, tokens or [256, 2048], repeats))
    else:
        raise KVFerryError("--vllm-python runs vLLM on the CPU: leave out --device")
    report.show(as_json, plot)
