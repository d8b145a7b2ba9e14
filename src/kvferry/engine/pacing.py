"""Spaces out decode steps while prompts queue for a prefill worker on the same GPU.

A GPU gives each busy process an equal share of its time. A decode step reads all the weights
however few sequences it has, so during a burst of prompts, decoding as fast as it can takes half
of the card from prefill, for little. Fewer and fuller steps serve everyone sooner.
"""

import mmap
import os
import time
from collections.abc import Callable

from msgspec import Struct

from kvferry.memory import host

# The least time between two decode steps. A few prompts are ordinary traffic, and cause none.
_FREE_PROMPTS = 6
_GAP_PER_PROMPT_S = 0.01
# Longer than any step, so that only the word of a dead or stopped worker runs out.
_TRUSTED_S = 2.0
_SEAT_BYTES = 16


class Seat(Struct, frozen=True):
    """A worker's place in the memory through which one GPU's workers show their backlogs."""

    fd: int
    number: int


def make_seats(count: int) -> list[Seat]:
    """They share one descriptor, which the caller owns."""
    fd = host.memory_file("kvferry-backlogs")
    os.ftruncate(fd, count * _SEAT_BYTES)
    return [Seat(fd, number) for number in range(count)]


class Pacer:
    """Without a seat, the worker has its device to itself and never waits."""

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
        """How many prompts this worker is computing, or is about to, for other workers."""
        self._shown_at_s[self._number] = self._clock()
        self._backlogs[self._number] = num_prompts

    def may_decode(self) -> bool:
        now_s = self._clock()
        backlog = sum(
            num_prompts
            for number, num_prompts in enumerate(self._backlogs)
            if number != self._number and now_s - self._shown_at_s[number] < _TRUSTED_S
        )
        gap_s = min((backlog - _FREE_PROMPTS) * _GAP_PER_PROMPT_S, self._max_gap_s)
        return now_s - self._stepped_at_s >= gap_s

    def note_decode_step(self) -> None:
        self._stepped_at_s = self._clock()
