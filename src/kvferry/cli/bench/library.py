"""The benchmarks of the library's parts: transport, hand-off, cache, routing, model and store."""

import asyncio
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Option

from kvferry.cli.bench.options import SMALL_MODEL, DeviceName, Json, Plot, Repeats, scratch_folder
from kvferry.errors import KVFerryError


def transfer(
    device: DeviceName = "auto",
    size: Annotated[
        str | None, Option(help="Bytes to move. [default: 1GiB on a GPU, else 256MiB]")
    ] = None,
    system: Annotated[
        list[str] | None, Option(help="Measure only this system. Repeat for several.")
    ] = None,
    repeats: Repeats = 9,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time the transfer agents beside one contiguous copy, NIXL and Mooncake."""
    from kvferry.bench.transfer import bench_transfer
    from kvferry.memory.allocate import pick_device
    from kvferry.serve.config import parse_size

    size_bytes = None if size is None else parse_size(size)
    bench_transfer(pick_device(device), size_bytes, system or (), repeats).show(as_json, plot)


def handoff(
    device: DeviceName = "auto",
    tokens: Annotated[
        int | None, Option(min=32, help="Prompt length. [default: 8192 on a GPU, else 2048]")
    ] = None,
    prefill_tokens_per_s: Annotated[
        float | None,
        Option(min=1, help="The prefill speed to imitate. [default: 30000 on a GPU, else 5000]"),
    ] = None,
    repeats: Repeats = 15,
    as_json: Json = False,
    plot: Plot = None,
    quick: Annotated[
        bool, Option("--quick", help="Only one rank a side, equal layouts and no peers.")
    ] = False,
) -> None:
    """Time whole hand-offs in Llama-3.1-8B's shape, between equal and unequal layouts."""
    from kvferry.bench.handoff import bench_handoff
    from kvferry.memory.allocate import pick_device

    report = bench_handoff(pick_device(device), tokens, prefill_tokens_per_s, repeats, quick)
    report.show(as_json, plot)


def cache(
    vllm_python: Annotated[
        Path | None, Option(help="A Python that has vLLM, to measure it too.")
    ] = None,
    trace: Annotated[Path | None, Option(help="Also time the start of this trace.")] = None,
    pages: Annotated[int, Option(min=128, max=1 << 18, help="The cache's size.")] = 32_768,
    repeats: Repeats = 5,
    device: DeviceName = "auto",
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time the cache's bookkeeping, its growth with size, and a reload from the host tier."""
    from kvferry.bench.cache import bench_cache
    from kvferry.memory.allocate import pick_device

    bench_cache(pick_device(device), vllm_python, trace, pages, repeats).show(as_json, plot)


def routing(
    trace: Annotated[Path, Argument(help="A trace with prefixes, as for `kvferry replay`.")],
    workers: Annotated[int, Option(min=1, max=1024, help="Prefill workers.")] = 4,
    cache_tokens: Annotated[int, Option(min=512, max=2**30, help="Each worker's cache.")] = 2**21,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Simulate each routing policy on a trace, and give its hit rate and balance."""
    from kvferry.bench.routing import compare_policies
    from kvferry.replay.trace import Trace

    with Trace(trace) as recorded:
        compare_policies(recorded, workers, cache_tokens).show(as_json, plot)


def step(
    model: Annotated[
        str | None,
        Argument(help="Whose shape to run. By default Llama-3.1-8B on a GPU, SmolLM2 on the CPU."),
    ] = None,
    device: DeviceName = "auto",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "bfloat16",
    requests: Annotated[
        int | None, Option(min=1, max=1024, help="Requests at once. [default: 64 on a GPU, else 8]")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Rounds of requests to take the median of.")] = 3,
    context: Annotated[
        int | None,
        Option(min=1, help="Tokens before a decode step. [default: 2048 on a GPU, else 288]"),
    ] = None,
    decode_only: Annotated[bool, Option("--decode-only", help="Leave the requests out.")] = False,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time a decode step beside memory bandwidth, and the engine beside transformers'."""
    from kvferry.bench.step import CPU_WORKLOAD, GPU_WORKLOAD, bench_step
    from kvferry.memory.allocate import pick_device

    where = pick_device(device)
    workload = GPU_WORKLOAD if where.is_cuda else CPU_WORKLOAD
    workload = replace(
        workload,
        num_requests=0 if decode_only else requests or workload.num_requests,
        context_tokens=context or workload.context_tokens,
    )
    model = model or (None if where.is_cuda else SMALL_MODEL)
    bench_step(model, where, dtype, workload, repeats).show(as_json, plot)


def store(
    directory: Annotated[
        Path | None, Argument(help="Work in a temporary folder here. By default in TMPDIR.")
    ] = None,
    device: DeviceName = "auto",
    tokens: Annotated[
        int, Option(min=256, max=2**20, help="Without --serve: tokens to load, of 128 KiB.")
    ] = 8192,
    lookups: Annotated[bool, Option(help="Also time lookups, in 22,000 tiny objects.")] = True,
    serve: Annotated[
        bool, Option("--serve", help="Instead, time servers on a GPU. They write up to 32 GiB.")
    ] = False,
    repeats: Repeats = 5,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time the store in a directory: loads beside a plain read, lookups, or whole servers."""
    from kvferry.bench.store import bench_store
    from kvferry.bench.store_serving import bench_store_serving
    from kvferry.memory.allocate import pick_device

    place = pick_device(device)
    if serve and not place.is_cuda:
        raise KVFerryError("--serve needs a GPU")
    with scratch_folder(directory) as folder:
        if serve:
            report = asyncio.run(bench_store_serving(Path(folder), str(place), repeats))
        else:
            report = bench_store(Path(folder), place, tokens, lookups, repeats)
        report.show(as_json, plot)
