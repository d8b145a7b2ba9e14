"""A transfer as its caller sees it: the request, and the status to wait on."""

import enum
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy

import numpy as np
from msgspec import Struct

from kvferry.memory import Device
from kvferry.memory.arguments import wrong_type
from kvferry.memory.checksum import Sums
from kvferry.memory.lifetime import Lifetime
from kvferry.memory.spans import Pieces, Rows, Span
from kvferry.transport.descs import MemoryDescs, survey
from kvferry.transport.messages import MAX_PIECES

CANCELLED = "the transfer was cancelled"


class TransferOp(enum.Enum):
    READ = "READ"
    """From the remote memory into the local."""
    WRITE = "WRITE"


class TransferState(enum.Enum):
    IN_PROGRESS = "IN_PROGRESS"
    SUCCESS = "SUCCESS"
    FAILURE = "FAILURE"


class Copy(Struct, frozen=True, eq=False):
    """Two spans of one shape, each on one device. A copy plan is a list of these."""

    local_device: Device
    local: Span | None
    """None to read rows only for their checksum."""
    remote_device: Device
    remote: Span

    def parts(self, max_bytes: int) -> Iterator["Copy"]:
        """Copies of bounded size, each of which also fits in one message."""
        ours = itertools.repeat(None) if self.local is None else _parts(self.local, max_bytes)
        for local, remote in zip(ours, _parts(self.remote, max_bytes), strict=False):
            yield Copy(self.local_device, local, self.remote_device, remote)

    def snapshot(self) -> "Copy":
        """The same copy, proof against a caller who refills its descriptor arrays meanwhile."""
        return Copy(
            self.local_device, deepcopy(self.local), self.remote_device, deepcopy(self.remote)
        )


def _parts(span: Span, max_bytes: int) -> Iterator[Span]:
    for part in span.parts(max_bytes):
        if isinstance(part, Rows):
            yield part
            continue
        for first in range(0, len(part.lengths), MAX_PIECES):
            end = first + MAX_PIECES
            yield Pieces(part.addresses[first:end], part.lengths[first:end], part.hull)


class TransferRequest(Struct, frozen=True):
    op: TransferOp
    local: MemoryDescs
    remote: MemoryDescs
    remote_name: str
    notification: bytes | None = None
    """Reaches the remote agent's `get_notifications` once all the bytes have landed."""

    def plan(self) -> list[Copy]:
        """Internal: one copy for each pair of devices."""
        local_hull, remote_hull, is_one_device_each = survey(self.local, self.remote)
        if not len(self.local):
            return []
        local, remote = self.local.pieces(local_hull), self.remote.pieces(remote_hull)
        if is_one_device_each:
            return [self._copy(0, local, remote)]
        devices = np.column_stack((self.local.array[:, 2], self.remote.array[:, 2]))
        _, firsts, groups = np.unique(devices, axis=0, return_index=True, return_inverse=True)
        masks = (groups.ravel() == group for group in range(len(firsts)))
        return [
            self._copy(
                first, *(Pieces(p.addresses[mask], p.lengths[mask]) for p in (local, remote))
            )
            for first, mask in zip(firsts, masks, strict=True)
        ]

    def _copy(self, example: int, local: Pieces, remote: Pieces) -> Copy:
        here, there = (
            side.device(int(side.array[example, 2])) for side in (self.local, self.remote)
        )
        return Copy(here, local, there, remote)


class TransferStatus:
    """Once a transfer has ended, in success or failure, it no longer touches local memory.

    A wait that times out, or a cancel, proves nothing of the kind.
    """

    def __init__(self) -> None:
        self.error: str | None = None
        """Why it failed."""
        self.is_cancelled = False
        self._sums: Sequence[Sums] = ()
        self._outcome: Future[None] = Future()
        """Done once nothing more will be issued. The transfer ends when the kernels have."""
        self._interrupt: Callable[[], object] | None = None
        self._lock = threading.Lock()
        self._lifetime = Lifetime("transfer")

    def wait(self, timeout_s: float | None = None) -> TransferState:
        """Wait for the end, or with a timeout of 0 just look. IN_PROGRESS means time ran out."""
        started, timeout_s = time.monotonic(), as_seconds(timeout_s)
        if timeout_s >= threading.TIMEOUT_MAX:
            timeout_s = None
        try:
            # A forked child has no thread that could end it.
            self._outcome.result(0 if self._lifetime.is_inherited else timeout_s)
        except TimeoutError:
            self._lifetime.check_process()
            return TransferState.IN_PROGRESS
        for sums in self._sums:
            if timeout_s is None:
                sums.event.synchronize()  # unlike polling, this leaves the GIL alone
            elif not poll_until(sums.event.query, started, timeout_s):
                return TransferState.IN_PROGRESS
        return TransferState.SUCCESS if self.error is None else TransferState.FAILURE

    def cancel(self) -> None:
        """End as soon as that can be done for certain. A transfer may still succeed."""
        self._lifetime.check_process()
        with self._lock:
            self.is_cancelled, interrupt = True, self._interrupt
        if interrupt is None:
            self.finish(error=CANCELLED)
        else:
            interrupt()

    def begin(self, interrupt: Callable[[], object]) -> bool:
        """Internal: start the transfer, unless it was cancelled while it waited its turn."""
        with self._lock:
            if not self.is_cancelled:
                self._interrupt = interrupt
            return not self.is_cancelled

    def finish(self, sums: Sequence[Sums] = (), error: str | None = None) -> None:
        """Internal: nothing more will be issued, and the transfer ends when these kernels do."""
        with self._lock:
            if not self._outcome.done():
                self._sums, self.error, self._interrupt = sums, error, None
                self._outcome.set_result(None)


def as_seconds(timeout_s: float | None) -> float:
    """A caller's timeout, of which None means no limit."""
    with suppress(TypeError, ValueError, RuntimeError):  # torch raises the last two
        if timeout_s is None or not math.isnan(timeout_s):
            return math.inf if timeout_s is None else float(timeout_s)
    raise wrong_type("timeout_s", "a number of seconds or None", timeout_s)


def poll_until(is_done: Callable[[], bool], started: float, timeout_s: float | None) -> bool:
    """Poll at a fiftieth of the time waited so far, which adds as much to the wait at most."""
    while not is_done():
        waited = time.monotonic() - started
        if timeout_s is not None and waited >= timeout_s:
            return False
        # The shortest sleep takes 50 us, too long for a copy that ends within a millisecond.
        if waited < 0.002:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, 0.05))
    return True
