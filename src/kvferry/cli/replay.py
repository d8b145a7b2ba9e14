"""`kvferry replay`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvferry.errors import KVFerryError


def replay(
    trace: Annotated[
        Path, typer.Argument(help="Mooncake's JSON lines or Azure's CSV, gzipped or not.")
    ],
    cache_tokens: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N|unlimited",
            help="A cache size to try; repeat it for several. By default, a sweep.",
        ),
    ] = None,
    tokens_per_page: Annotated[int, typer.Option(min=1, help="Tokens in a page.")] = 512,
    eviction: Annotated[str, typer.Option(metavar="NAME", help="adaptive or lru.")] = "adaptive",
    model: Annotated[
        str | None,
        typer.Option(help="A hub name or a folder: use its layers, and give sizes in GiB too."),
    ] = None,
    make_sample: Annotated[
        bool, typer.Option("--make-sample", help="First write a made-up trace to TRACE.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot hit rate against size.")
    ] = None,
) -> None:
    """Find how much cache a request trace needs."""
    from kvferry.bench.plot import check_plot_path
    from kvferry.bench.replay import Replay, model_groups
    from kvferry.bench.trace import read_trace, write_sample_trace

    sizes = [_parse_size(text) for text in cache_tokens or ()]
    check_plot_path(plot)
    groups = model_groups(model) if model else None
    if make_sample:
        write_sample_trace(trace)
    session = Replay(read_trace(trace, timed=False), tokens_per_page, eviction, groups)
    outcomes = session.sweep(sizes or session.default_sizes())
    for warning in session.warnings(outcomes):
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print(session.to_json(outcomes))
    else:
        session.print_table(outcomes)
    if plot is not None:
        session.plot(outcomes, plot)


def _parse_size(text: str) -> int | None:
    if text.strip().lower() == "unlimited":
        return None
    if not re.fullmatch(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}", text.strip()):
        raise KVFerryError(f"--cache-tokens takes a number of tokens or 'unlimited', not {text!r}")
    return int(text.replace(",", ""))
