"""`kvferry bench step`."""

from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Option


def step(
    model: Annotated[
        str | None,
        Argument(help="Whose shape to run. By default Llama-3.1-8B on a GPU, SmolLM2 on the CPU."),
    ] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="Where it runs.")] = "auto",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "bfloat16",
    requests: Annotated[
        int | None, Option(min=1, max=1024, help="By default 64 on a GPU, 8 on the CPU.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Rounds of requests to take the median of.")] = 3,
    context: Annotated[
        int | None,
        Option(
            min=1, help="Tokens before a decode step. By default 2048 on a GPU, 288 on the CPU."
        ),
    ] = None,
    decode_only: Annotated[bool, Option("--decode-only", help="Leave the requests out.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the times.")] = None,
) -> None:
    """Time a decode step beside the memory's limit, and the engine beside transformers'."""
    from kvferry.bench.plot import check_plot_path
    from kvferry.bench.step import CPU_WORKLOAD, GPU_WORKLOAD, run_step_benchmark
    from kvferry.memory.allocate import pick_device

    check_plot_path(plot)
    where = pick_device(device)
    workload = GPU_WORKLOAD if where.is_cuda else CPU_WORKLOAD
    workload = replace(
        workload,
        num_requests=0 if decode_only else requests or workload.num_requests,
        context_tokens=context or workload.context_tokens,
    )
    run_step_benchmark(model, where, dtype, workload, repeats).show(as_json, plot)
