"""A timeout that does not count time in which this process was stopped or stalled."""

import asyncio
from collections.abc import Callable

_TICK_S = 0.1


class Countdown:
    """Calls `on_zero` after `seconds`, unless it is cancelled.

    Time is counted in short ticks, and a late tick still counts as one. So after the process or its
    event loop has stalled, the answers that came meanwhile are read before the time runs out.
    """

    def __init__(self, seconds: float, on_zero: Callable[[], object]) -> None:
        self._left_s = seconds
        self._on_zero = on_zero
        self._timer = self._next_tick()

    def cancel(self) -> None:
        self._timer.cancel()

    def _next_tick(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(min(self._left_s, _TICK_S), self._tick)

    def _tick(self) -> None:
        self._left_s -= _TICK_S
        if self._left_s > 0:
            self._timer = self._next_tick()
        else:
            self._on_zero()
