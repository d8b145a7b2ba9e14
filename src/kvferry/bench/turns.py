"""Measure several systems in turns, and report the median of each.

A machine's speed drifts. When the systems alternate, a slow spell affects them all alike.
"""

import logging
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from kvferry.bench.report import Row

logger = logging.getLogger(__name__)

_System = TypeVar("_System")
Reading = float | Mapping[str, float]
"""The result of one turn: its seconds, or several figures of which one is named "seconds"."""


def take_turns(
    case: str,
    systems: Mapping[str, Callable[[], Reading]],
    rounds: int,
    *,
    warm_up: bool = False,
    budget_s: float = math.inf,
) -> list[Row]:
    """Call each system once a round, and return a row for each.

    `warm_up` adds a first round that does not count. A system whose readings add up to `budget_s`
    gets no more turns, so that a very slow one does not prolong the benchmark.
    """
    readings: dict[str, list[Reading]] = {name: [] for name in systems}
    for name, measure in [*systems.items()] * (warm_up + rounds):
        if sum(_figures(each)["seconds"] for each in readings[name][warm_up:]) < budget_s:
            readings[name].append(measure())
    return [median_row(case, name, each[warm_up:]) for name, each in readings.items()]


async def take_turns_async(
    case: str,
    measure: Callable[[_System], Awaitable[Reading]],
    systems: Mapping[str, _System],
    rounds: int,
    *,
    warm_up: bool = False,
) -> list[Row]:
    """`take_turns` for servers: `measure` is applied to each system once a round."""
    readings: dict[str, list[Reading]] = {name: [] for name in systems}
    for name, system in [*systems.items()] * (warm_up + rounds):
        readings[name].append(await measure(system))
    return [median_row(case, name, each[warm_up:]) for name, each in readings.items()]


def time_calls(case: str, calls: Mapping[str, Callable[[], object]], rounds: int) -> list[Row]:
    """`take_turns`, with a warm-up, for functions that do not time themselves."""
    timers = {name: partial(time_call, call) for name, call in calls.items()}
    return take_turns(case, timers, rounds, warm_up=True)


def time_call(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def median_row(case: str, system: str, readings: Sequence[Reading]) -> Row:
    """Take each figure's median separately. It is logged, in case the run is cut short later."""
    rounds = [_figures(reading) for reading in readings]
    medians = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    logger.info("%s, %s: %s", case, system, ", ".join(f"{k} {n:.5g}" for k, n in medians.items()))
    return Row(case, system, medians.pop("seconds"), medians)


def _figures(reading: Reading) -> Mapping[str, float]:
    return reading if isinstance(reading, Mapping) else {"seconds": reading}
