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
from kvferry.transport.descs import MemoryDescs, check_pairs
from kvferry.transport.messages import MAX_PIECES

CANCELLED = "the transfer was cancelled"


class TransferOp(enum.Enum):
    """The direction of a transfer."""

    READ = "READ"
    """Copy from the remote memory to the local memory."""
    WRITE = "WRITE"
    """Copy from the local memory to the remote memory."""


class TransferState(enum.Enum):
    """The result of `TransferStatus.wait`."""

    IN_PROGRESS = "IN_PROGRESS"
    """The wait timed out. The transfer may still be reading or writing memory."""
    SUCCESS = "SUCCESS"
    """All the bytes have arrived."""
    FAILURE = "FAILURE"
    """The transfer failed or was cancelled, and may have moved some bytes. `TransferStatus.error`
    says why."""


class Copy(Struct, frozen=True, eq=False):
    """Two spans of one shape, each on one device. A copy plan is a list of these."""

    local_device: Device
    local: Span | None
    """None if the remote rows are only read to compute their checksum."""
    remote_device: Device
    remote: Span

    def parts(self, max_bytes: int) -> Iterator["Copy"]:
        """Cut into copies of at most `max_bytes`, with few enough pieces to fit in one message."""
        ours = itertools.repeat(None) if self.local is None else _parts(self.local, max_bytes)
        for local, remote in zip(ours, _parts(self.remote, max_bytes), strict=False):
            yield Copy(self.local_device, local, self.remote_device, remote)

    def snapshot(self) -> "Copy":
        """A deep copy, which stays valid if the caller refills its descriptor arrays."""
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
    """A transfer to pass to `TransferAgent.submit_transfer_requests`.

    Descriptor `i` of `local` is paired with descriptor `i` of `remote`, and must have its length.
    """

    op: TransferOp
    """Whether to read from the peer or write to it."""
    local: MemoryDescs
    """Ranges in the submitting agent's registered memory."""
    remote: MemoryDescs
    """Ranges in the peer's registered memory, at the peer's own addresses."""
    remote_name: str
    """The name that the peer was given in `load_remote_agent`."""
    notification: bytes | None = None
    """Up to 64 KiB that the peer gets from `get_notifications`, once all the bytes have arrived."""

    def plan(self) -> list[Copy]:
        """Internal: one copy for each pair of devices."""
        local_hull, remote_hull, is_one_device_each = check_pairs(self.local, self.remote)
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
    """The handle of a submitted transfer, which `submit_transfer_requests` returns.

    Once `wait` has returned `SUCCESS` or `FAILURE`, the transfer no longer touches local memory.
    Until then it may, even after a `cancel` or a wait that timed out.
    """

    def __init__(self) -> None:
        self.error: str | None = None
        """Why the transfer failed, or None if it has not."""
        self.is_cancelled = False
        """Whether `cancel` has been called."""
        self._sums: Sequence[Sums] = ()
        self._outcome: Future[None] = Future()
        """Done once no more work will be started. The kernels in `_sums` may still be running."""
        self._interrupt: Callable[[], object] | None = None
        self._lock = threading.Lock()
        self._lifetime = Lifetime("transfer")

    def wait(self, timeout_s: float | None = None) -> TransferState:
        """Wait for the transfer to end, and return its state.

        Returns `IN_PROGRESS` if `timeout_s` passes first. A timeout of 0 only checks, and None
        waits without a limit.
        """
        started, timeout_s = time.monotonic(), as_seconds(timeout_s)
        if timeout_s >= threading.TIMEOUT_MAX:
            timeout_s = None
        try:
            # A forked child has no thread that could finish the transfer, so it must not wait.
            self._outcome.result(0 if self._lifetime.is_inherited else timeout_s)
        except TimeoutError:
            self._lifetime.check_process()
            return TransferState.IN_PROGRESS
        for sums in self._sums:
            if timeout_s is None:
                sums.event.synchronize()  # unlike polling, this does not compete for the GIL
            elif not poll_until(sums.event.query, started, timeout_s):
                return TransferState.IN_PROGRESS
        return TransferState.SUCCESS if self.error is None else TransferState.FAILURE

    def cancel(self) -> None:
        """Ask the transfer to stop as soon as it safely can. It may still succeed.

        This does not wait. Call `wait` before you reuse the memory.
        """
        self._lifetime.check_process()
        with self._lock:
            self.is_cancelled, interrupt = True, self._interrupt
        if interrupt is None:
            self.finish(error=CANCELLED)
        else:
            interrupt()

    def begin(self, interrupt: Callable[[], object]) -> bool:
        """Internal: register how to interrupt the transfer. Returns False if already cancelled."""
        with self._lock:
            if not self.is_cancelled:
                self._interrupt = interrupt
            return not self.is_cancelled

    def finish(self, sums: Sequence[Sums] = (), error: str | None = None) -> None:
        """Internal: no more work will be started. The transfer ends when these kernels do."""
        with self._lock:
            if not self._outcome.done():
                self._sums, self.error, self._interrupt = sums, error, None
                self._outcome.set_result(None)


def as_seconds(timeout_s: float | None) -> float:
    """Check a caller's timeout, and convert it to a float. None becomes infinity."""
    with suppress(TypeError, ValueError, RuntimeError):  # torch raises the last two
        if timeout_s is None or not math.isnan(timeout_s):
            return math.inf if timeout_s is None else float(timeout_s)
    raise wrong_type("timeout_s", "a number of seconds or None", timeout_s)


def poll_until(is_done: Callable[[], bool], started: float, timeout_s: float | None) -> bool:
    """Poll until `is_done()`, or return False once `timeout_s` has passed since `started`.

    Each pause is a fiftieth of the time waited so far, so pausing adds at most 2% to the wait.
    """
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
