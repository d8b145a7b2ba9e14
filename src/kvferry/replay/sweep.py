"""Plays one trace through a fleet at each of several cache sizes."""

from collections.abc import Iterable

from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress

from kvferry.replay.fleet import Fleet, FleetConfig, Outcome, check_sizes
from kvferry.replay.trace import Trace

_MAX_DEFAULT_SIZES = 8


def default_sizes(trace: Trace, config: FleetConfig) -> list[int | None]:
    """Powers of two from the longest prompt to a worker's share of the trace, then unlimited."""
    least = max(trace.longest_tokens, config.tokens_per_page)
    most = trace.distinct_tokens // config.num_workers
    powers = range((least - 1).bit_length(), most.bit_length())
    return [*(2**power for power in powers[-_MAX_DEFAULT_SIZES:]), None]


def sweep(trace: Trace, config: FleetConfig, sizes: Iterable[int | None]) -> list[Outcome]:
    """Play the trace at each device cache size, smallest first. A terminal shows progress."""
    ordered = sorted(set(sizes), key=lambda size: (size is None, size))
    configs = [replace(config, cache_tokens=size) for size in ordered]
    for each in configs:
        check_sizes(trace, each)
    console, outcomes = Console(stderr=True), []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(configs) * trace.num_requests)
        for each in configs:
            with Fleet(trace, each) as fleet:
                for request in trace:
                    fleet.serve(request)
                    progress.advance(task)
                outcomes.append(fleet.outcome())
    return outcomes
