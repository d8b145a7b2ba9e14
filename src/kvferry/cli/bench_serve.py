"""`kvferry bench serve` and `kvferry bench routing`."""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kvferry.errors import KVFerryError
from kvferry.serve.logs import configure_logging

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
_Plot = Annotated[Path | None, Option(metavar="FILE", help="Also draw the results.")]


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
        str | None, Option(help=f"By default the server's first, or {_DEFAULT_MODEL}.")
    ] = None,
    input_tokens: Annotated[int, Option(min=1, max=2**24, help="In each prompt.")] = 256,
    output_tokens: Annotated[int, Option(min=1, help="In each answer.")] = 64,
    clients: Annotated[
        list[int] | None, Option(min=1, max=4096, help="Requests at once. By default 1, then 8.")
    ] = None,
    requests: Annotated[int | None, Option(min=1, help="With --url: how many to send.")] = None,
    rate: Annotated[
        float | None, Option(min=1e-3, help="With --url: requests a second, in place of --clients.")
    ] = None,
    trace: Annotated[Path | None, Option(help="With --url: send this trace's requests.")] = None,
    speed: Annotated[float, Option(min=1e-3, help="Play the trace this many times faster.")] = 1.0,
    api_key: Annotated[str | None, Option(envvar="KVFERRY_API_KEY", help="With --url.")] = None,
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
    dtype: Annotated[str, Option(help="Without --url: the model's.")] = "bfloat16",
    rounds: Annotated[int, Option(min=1, help="Without --url: turns for each server.")] = 3,
    device: Annotated[
        Device,
        Option(help="Without --url. With cuda the cases are fixed, on Llama-3.1-8B's shape."),
    ] = Device.cpu,
    as_json: _Json = False,
    plot: _Plot = None,
) -> None:
    """Throughput and latency of a server at --url, or of servers that it starts here."""
    from kvferry.bench import serve as bench
    from kvferry.bench.plot import check_plot_path
    from kvferry.replay.trace import Trace

    check_plot_path(plot)
    configure_logging("bench")
    if url is None and (requests or rate or trace):
        raise KVFerryError("--requests, --rate and --trace need the --url of a running server")
    if url is not None and (case or vllm_python):
        raise KVFerryError("--case and --vllm-python start servers of their own: leave out --url")
    if sum(map(bool, (clients, rate, trace))) > 1:
        raise KVFerryError("give only one of --clients, --rate and --trace")

    if device is Device.cuda and (url or case or clients or chunk_tokens):
        raise KVFerryError("--device cuda has its own cases: leave out --url, --case and --clients")

    workload, clients = bench.Workload(input_tokens, output_tokens), clients or [1, 8]
    if device is Device.cuda:
        from kvferry.bench.serve_table import compare_on_gpu

        report = asyncio.run(compare_on_gpu(model, dtype, vllm_python, rounds))
    elif url is None:
        comparison = bench.Comparison(
            model or _DEFAULT_MODEL,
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
    bench.show(report, as_json, plot)


def routing(
    trace: Annotated[Path, typer.Argument(help="A trace with prefixes, as for `kvferry replay`.")],
    workers: Annotated[int, Option(min=1, max=1024, help="Prefill workers.")] = 4,
    cache_tokens: Annotated[int, Option(min=512, max=2**30, help="For each.")] = 2**21,
    as_json: _Json = False,
    plot: _Plot = None,
) -> None:
    """Hit rate and balance of each routing policy on a trace, with real cache managers."""
    from kvferry.bench.plot import check_plot_path
    from kvferry.bench.routing import compare_policies
    from kvferry.replay.trace import Trace

    check_plot_path(plot)
    with Trace(trace) as recorded:
        compare_policies(recorded, workers, cache_tokens).show(as_json, plot)
