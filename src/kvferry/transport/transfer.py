"""A transfer as its caller sees it: the request, and the status to wait on."""

import enum
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from kvferry.memory import Device
from kvferry.memory.checksum import MASK, Sums
from kvferry.memory.spans import Pieces, Rows, Span
from kvferry.transport.descs import MemoryDescs, survey
from kvferry.transport.messages import MAX_PIECES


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
    local: Span
    remote_device: Device
    remote: Span

    def parts(self, max_bytes: int) -> Iterator[tuple[Span, Span]]:
        """(local, remote) pairs of bounded size, each of which also fits in one message."""
        return zip(_parts(self.local, max_bytes), _parts(self.remote, max_bytes), strict=True)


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
        found = survey(self.local, self.remote)
        if not len(self.local):
            return []
        local, remote = self.local.pieces(found.local_hull), self.remote.pieces(found.remote_hull)
        if found.is_one_device_each:
            return [self._copy(0, local, remote)]
        devices = np.column_stack((self.local.array[:, 2], self.remote.array[:, 2]))
        _, firsts, groups = np.unique(devices, axis=0, return_index=True, return_inverse=True)
        return [
            self._copy(
                first,
                Pieces(local.addresses[members], local.lengths[members]),
                Pieces(remote.addresses[members], remote.lengths[members]),
            )
            for group, first in enumerate(firsts)
            for members in [groups.ravel() == group]
        ]

    def _copy(self, example: int, local: Pieces, remote: Pieces) -> Copy:
        local_device = self.local.device(int(self.local.array[example, 2]))
        return Copy(
            local_device, local, self.remote.device(int(self.remote.array[example, 2])), remote
        )


class TransferStatus:
    """Once a transfer has ended, in success or failure, it no longer touches local memory.

    A wait that times out, or a cancel, proves nothing of the kind.
    """

    def __init__(self) -> None:
        self.error: str | None = None
        """Why it failed."""
        self.is_cancelled = False
        self._sums: Sequence[Sums] = ()
        self._issued = threading.Event()
        self._interrupt: Callable[[], None] | None = None
        self._lock = threading.Lock()

    def wait(self, timeout_s: float | None = None) -> TransferState:
        """Wait for the end, or with a timeout of 0 just look. IN_PROGRESS means time ran out."""
        started = time.monotonic()
        if not self._issued.wait(timeout_s):
            return TransferState.IN_PROGRESS
        for sums in self._sums:
            if timeout_s is None:
                sums.event.synchronize()  # unlike polling, this leaves the GIL alone
            elif not poll_until(sums.event.query, started, timeout_s):
                return TransferState.IN_PROGRESS
        return TransferState.SUCCESS if self.error is None else TransferState.FAILURE

    @property
    def checksum(self) -> int:
        """Internal: after the success of a plan made of rows, the checksum of what was copied."""
        return sum(int(sums.wait()[0]) for sums in self._sums) & MASK

    def cancel(self) -> None:
        """End as soon as that can be done for certain. A transfer may still succeed."""
        with self._lock:
            self.is_cancelled = True
            if self._interrupt is not None:
                self._interrupt()
                return
        self.finish(error="the transfer was cancelled")

    def begin(self, interrupt: Callable[[], None]) -> bool:
        """Internal: claim the transfer, unless it was cancelled while it waited its turn."""
        with self._lock:
            if not self.is_cancelled:
                self._interrupt = interrupt
            return not self.is_cancelled

    def finish(self, sums: Sequence[Sums] = (), error: str | None = None) -> None:
        """Internal: nothing more will be issued, and the transfer ends when these kernels do."""
        with self._lock:
            if not self._issued.is_set():
                self._sums, self.error, self._interrupt = sums, error, None
                self._issued.set()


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
