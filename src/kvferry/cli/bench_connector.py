"""`kvferry bench connector`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from kvferry.errors import KVFerryError
from kvferry.serve.logs import configure_logging

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def connector(
    vllm_python: Annotated[
        str | None, Option(help="A Python that has vLLM and kvferry: time real servers.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help=f"What they serve. By default {_MODEL}, or on a GPU Llama-3.1-8B's shape."),
    ] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="Where the KV is.")] = "auto",
    tokens: Annotated[
        list[int] | None,
        Option(min=16, max=2**20, help="Prompt length. [default: 256, 2048, 8192 on a GPU]"),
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
    elif device in ("auto", "cpu", "cuda", "cuda:0"):
        from kvferry.bench.connector import ConnectorBench
        from kvferry.bench.vllm_systems import find_gpu

        configure_logging("bench")
        gpu = None if device == "cpu" else find_gpu(vllm_python)
        if gpu is None and device.startswith("cuda"):
            raise KVFerryError(f"the torch of {vllm_python} finds no GPU")
        bench = ConnectorBench(tokens or [256, 2048, 8192][: 3 if gpu else 2], repeats, gpu)
        report = asyncio.run(bench.run(vllm_python, model or (None if gpu else _MODEL)))
    else:
        raise KVFerryError("give --device cpu or cuda, and choose a card by CUDA_VISIBLE_DEVICES")
    report.show(as_json, plot)
