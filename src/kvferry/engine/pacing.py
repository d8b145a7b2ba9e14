"""Slows decoding while prompts are queued for a prefill worker on the same GPU.

A GPU gives each busy process an equal share of its time. A decode step reads all the weights
however few sequences it has. So during a burst of prompts, decoding at full speed takes half of the
GPU from prefill and gains little. Fewer and fuller decode steps serve everyone sooner.
"""

import mmap
import os
import time
from collections.abc import Callable

from msgspec import Struct

from kvferry.memory import host

# Each queued prompt beyond the first few, which are ordinary traffic, adds to the least time
# between two decode steps.
_FREE_PROMPTS = 6
_GAP_PER_PROMPT_S = 0.01
# A backlog that was posted longer ago than this is ignored. No step takes so long, so its worker
# must be dead or stopped.
_STALE_AFTER_S = 2.0
_SEAT_BYTES = 16


class Seat(Struct, frozen=True):
    """One worker's entry in the shared memory where the workers of a GPU post their backlogs."""

    fd: int
    number: int


def make_seats(count: int) -> list[Seat]:
    """Make the shared memory for `count` workers. The caller must close the one `fd` they share."""
    fd = host.memory_file("kvferry-backlogs")
    os.ftruncate(fd, count * _SEAT_BYTES)
    return [Seat(fd, number) for number in range(count)]


class Pacer:
    """Posts this worker's backlog, and tells from the others' whether it may decode now.

    Without a seat, the worker has its device to itself and never waits.
    """

    def __init__(
        self, seat: Seat | None, max_gap_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        memory = mmap.mmap(seat.fd, 0) if seat else bytearray(_SEAT_BYTES)
        words = memoryview(memory).cast("d")
        self._backlogs, self._shown_at_s = words[0::2], words[1::2]
        self._number = seat.number if seat else 0
        self._max_gap_s = max_gap_s
        self._clock = clock
        self._stepped_at_s = clock()

    def show_backlog(self, num_prompts: int) -> None:
        """Post how many context-only requests this worker has yet to finish."""
        self._shown_at_s[self._number] = self._clock()
        self._backlogs[self._number] = num_prompts

    def may_decode(self) -> bool:
        now_s = self._clock()
        backlog = sum(
            num_prompts
            for number, num_prompts in enumerate(self._backlogs)
            if number != self._number and now_s - self._shown_at_s[number] < _STALE_AFTER_S
        )
        gap_s = min((backlog - _FREE_PROMPTS) * _GAP_PER_PROMPT_S, self._max_gap_s)
        return now_s - self._stepped_at_s >= gap_s

    def note_decode_step(self) -> None:
        self._stepped_at_s = self._clock()
