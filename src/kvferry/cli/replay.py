"""`kvferry replay`."""

import re
import sys
from pathlib import Path
from typing import Annotated, get_args

import typer

from kvferry.errors import KVFerryError

_FLEET = "A fleet"


def replay(
    trace: Annotated[
        Path,
        typer.Argument(
            help="A Mooncake, Bailian, WEKA, Azure or BurstGPT file, gzipped or not, or a folder "
            "of WEKA conversations."
        ),
    ],
    cache_tokens: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N|unlimited",
            help="A size to try for a worker's cache; repeat it for several. By default, a sweep.",
        ),
    ] = None,
    tokens_per_page: Annotated[
        int | None,
        typer.Option(
            min=1, max=2**24, help="Tokens in a page. By default, those of one id in the trace."
        ),
    ] = None,
    eviction: Annotated[str, typer.Option(metavar="NAME", help="adaptive or lru.")] = "adaptive",
    model: Annotated[
        str | None,
        typer.Option(help="A hub name or a folder: use its layers, and give sizes in GiB too."),
    ] = None,
    workers: Annotated[
        int,
        typer.Option(
            min=1, max=1024, help="Workers, which fetch from each other.", rich_help_panel=_FLEET
        ),
    ] = 1,
    host_cache_tokens: Annotated[
        str,
        typer.Option(
            metavar="N|unlimited", help="The host tier of each worker.", rich_help_panel=_FLEET
        ),
    ] = "0",
    store_tokens: Annotated[
        str,
        typer.Option(
            metavar="N|unlimited", help="The store that all workers share.", rich_help_panel=_FLEET
        ),
    ] = "0",
    policy: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="kv-aware, least-loaded or round-robin.", rich_help_panel=_FLEET
        ),
    ] = "kv-aware",
    prefill_tokens_per_s: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**12,
            help="A worker's speed, which sets the queues that routing sees. By default, enough "
            "for the busiest hour with no cache.",
            rich_help_panel=_FLEET,
        ),
    ] = None,
    make_sample: Annotated[
        bool, typer.Option("--make-sample", help="First write a made-up trace to TRACE.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot hit rate against size.")
    ] = None,
) -> None:
    """Find how much cache a request trace needs, on one worker or a fleet."""
    from kvferry.bench.plot import check_plot_path, new_figure
    from kvferry.replay.fleet import ANY_MODEL, FleetConfig
    from kvferry.replay.report import Report
    from kvferry.replay.sample import write_sample_trace
    from kvferry.replay.sweep import default_sizes, sweep
    from kvferry.replay.trace import Trace
    from kvferry.serve.router.config import PolicyName

    sizes = [_parse_size(text, "--cache-tokens") for text in cache_tokens or ()]
    host_size = _parse_size(host_cache_tokens, "--host-cache-tokens")
    store_size = _parse_size(store_tokens, "--store-tokens")
    policies: dict[str, PolicyName] = {name: name for name in get_args(PolicyName)}
    if policy not in policies:
        raise KVFerryError(f"unknown routing policy {policy!r}: use {', '.join(policies)}")
    check_plot_path(plot)
    groups, caveat = ANY_MODEL, None
    if model:
        from kvferry.replay.models import read_shape

        groups, caveat = read_shape(model)
    if make_sample:
        write_sample_trace(trace)
    with Trace(trace, timed=workers > 1) as requests:
        config = FleetConfig(
            tokens_per_page=tokens_per_page or requests.tokens_per_id,
            host_cache_tokens=host_size,
            store_tokens=store_size,
            num_workers=workers,
            policy=policies[policy],
            prefill_tokens_per_s=prefill_tokens_per_s,
            eviction=eviction,
            groups=groups,
        )
        outcomes = sweep(requests, config, sizes or default_sizes(requests, config))
    report = Report(requests, outcomes, model)
    report.warnings += [caveat] if caveat else []
    for warning in report.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print(report.to_json())
    else:
        report.print_table()
    if plot is not None:
        with new_figure(plot) as figure:
            figure.suptitle(f"Prefix hits in a simulated replay of {trace.name}")
            report.draw(figure.add_subplot())


def _parse_size(text: str, flag: str) -> int | None:
    if text.strip().lower() == "unlimited":
        return None
    if not re.fullmatch(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}", text.strip()):
        raise KVFerryError(f"{flag} takes a number of tokens or 'unlimited', not {text!r}")
    return int(text.replace(",", ""))
