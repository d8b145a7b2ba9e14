"""The benchmarks that put load on whole servers, kvferry's or vLLM's."""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from kvferry.cli.bench.options import SMALL_MODEL, DeviceName, Json, Plot, Repeats, scratch_folder
from kvferry.errors import KVFerryError


class Case(StrEnum):
    colocated = "colocated"
    disaggregated = "disaggregated"
    interference = "interference"
    overload = "overload"
    startup = "startup"


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def serve(
    url: Annotated[str | None, Option(help="A running OpenAI-style server to put load on.")] = None,
    model: Annotated[
        str | None, Option(help=f"By default the server's first, or {SMALL_MODEL}.")
    ] = None,
    input_tokens: Annotated[int, Option(min=1, max=2**24, help="Tokens in each prompt.")] = 256,
    output_tokens: Annotated[int, Option(min=1, help="Tokens in each answer.")] = 64,
    clients: Annotated[
        list[int] | None, Option(min=1, max=4096, help="Requests at once. By default 1, then 8.")
    ] = None,
    requests: Annotated[int | None, Option(min=1, help="With --url: how many to send.")] = None,
    rate: Annotated[
        float | None, Option(min=1e-3, help="With --url: requests a second, in place of --clients.")
    ] = None,
    trace: Annotated[Path | None, Option(help="With --url: send this trace's requests.")] = None,
    speed: Annotated[float, Option(min=1e-3, help="Play the trace this many times faster.")] = 1.0,
    api_key: Annotated[
        str | None, Option(envvar="KVFERRY_API_KEY", help="With --url: its bearer token.")
    ] = None,
    case: Annotated[
        list[Case] | None, Option(help="Without --url: what to compare. By default the first two.")
    ] = None,
    vllm_python: Annotated[
        str | None, Option(help="Without --url: a Python that has vLLM, to compare with.")
    ] = None,
    chunk_tokens: Annotated[
        list[int] | None,
        Option(
            min=1, help="For interference: colocated chunk sizes to try. By default 256 and 32."
        ),
    ] = None,
    dtype: Annotated[str, Option(help="Without --url: the model's dtype.")] = "bfloat16",
    rounds: Annotated[int, Option(min=1, help="Without --url: rounds to take the median of.")] = 3,
    device: Annotated[
        Device,
        Option(help="Without --url. With cuda the cases are fixed, on Llama-3.1-8B's shape."),
    ] = Device.cpu,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Measure the throughput and latency of a server at --url, or of servers started here."""
    from kvferry.bench import serve as bench
    from kvferry.replay.trace import Trace

    if url is None and (requests or rate or trace):
        raise KVFerryError("--requests, --rate and --trace need the --url of a running server")
    if url is not None and (case or vllm_python):
        raise KVFerryError("--case and --vllm-python start servers of their own: leave out --url")
    if sum(map(bool, (clients, rate, trace))) > 1:
        raise KVFerryError("give only one of --clients, --rate and --trace")

    if device is Device.cuda and (url or case or clients or chunk_tokens):
        raise KVFerryError(
            "--device cuda has its own cases: leave out --url, --case, --clients and --chunk-tokens"
        )

    workload, clients = bench.Workload(input_tokens, output_tokens), clients or [1, 8]
    if device is Device.cuda:
        from kvferry.bench.serve_gpu import compare_on_gpu

        report = asyncio.run(compare_on_gpu(model, dtype, vllm_python, rounds))
    elif url is None:
        comparison = bench.Comparison(
            model or SMALL_MODEL,
            dtype,
            workload,
            clients,
            chunk_tokens or [256, 32],
            rounds,
            vllm_python,
        )
        report = asyncio.run(comparison.run(case or [Case.colocated, Case.disaggregated]))
    else:
        if trace:
            with Trace(trace) as recorded:
                loads = bench.trace_load(recorded, requests, speed)
        elif rate:
            loads = workload.at_rate(rate, requests)
        else:
            loads = workload.from_clients(clients, requests)
        report = asyncio.run(bench.drive(url, api_key, model, loads))
    report.show(as_json, plot)


def connector(
    vllm_python: Annotated[
        str | None, Option(help="A Python that has vLLM and kvferry: time real servers.")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help=f"What they serve. By default {SMALL_MODEL}, or on a GPU Llama-3.1-8B's shape."
        ),
    ] = None,
    device: DeviceName = "auto",
    tokens: Annotated[
        list[int] | None,
        Option(min=16, max=2**20, help="Prompt length. [default: 256, 2048, 8192 on a GPU]"),
    ] = None,
    repeats: Repeats = 9,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time the vLLM connector on tensors in vLLM's layouts, or in vLLM beside NixlConnector."""

    if vllm_python is None:
        from kvferry.bench.connector_blocks import bench_blocks
        from kvferry.memory.allocate import pick_device

        place = pick_device(device)
        report = bench_blocks(place, tokens or ([8192] if place.is_cuda else [256, 2048]), repeats)
    elif device in ("auto", "cpu", "cuda", "cuda:0"):
        from kvferry.bench.connector import ConnectorBench
        from kvferry.bench.vllm_systems import find_gpu

        gpu = None if device == "cpu" else find_gpu(vllm_python)
        if gpu is None and device.startswith("cuda"):
            raise KVFerryError(f"the torch of {vllm_python} finds no GPU")
        bench = ConnectorBench(tokens or [256, 2048, 8192][: 3 if gpu else 2], repeats, gpu)
        report = asyncio.run(bench.run(vllm_python, model or (None if gpu else SMALL_MODEL)))
    else:
        raise KVFerryError("give --device cpu or cuda, and choose a card by CUDA_VISIBLE_DEVICES")
    report.show(as_json, plot)


def restart(
    vllm_python: Annotated[str, Option(help="A Python that has vLLM for the CPU, and kvferry.")],
    lmcache_python: Annotated[
        str | None, Option(help="A Python that has the same vLLM, and LMCache.")
    ] = None,
    model: Annotated[str, Option(help="What they serve.")] = SMALL_MODEL,
    tokens: Annotated[
        list[int] | None, Option(min=512, max=2**20, help="Prompt length. [default: 2048, 8000]")
    ] = None,
    directory: Annotated[
        Path | None, Option(help="Keep the caches in temporary folders here. By default in TMPDIR.")
    ] = None,
    repeats: Repeats = 5,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time vLLM's first token after a restart: from the store, from LMCache, and computed."""
    from kvferry.bench.restart import RestartBench

    with scratch_folder(directory) as folder:
        bench = RestartBench(tokens or [2048, 8000], repeats, Path(folder))
        asyncio.run(bench.run(vllm_python, lmcache_python, model)).show(as_json, plot)


def api(
    model: Annotated[
        str | None, Option(help="By default Llama-3.1-8B's shape, with random weights.")
    ] = None,
    device: DeviceName = "auto",
    clients: Annotated[int, Option(min=1, max=256, help="Requests at once.")] = 64,
    colocated: Annotated[bool, Option(help="One worker in place of a pair.")] = False,
    rounds: Repeats = 5,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Measure throughput under a JSON schema, and with tracing on, beside plain requests."""
    from kvferry.bench.api import compare_features

    comparison = compare_features(model, device, clients, rounds, colocated=colocated)
    asyncio.run(comparison).show(as_json, plot)
