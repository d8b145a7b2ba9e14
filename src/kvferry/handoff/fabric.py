"""The interface between the hand-off's protocol and the outside: a clock, links and copy kernels.

`Network` is the real implementation, and the tests have a simulated one. No method blocks, and none
calls back before it returns. Results arrive later, on any thread, as callbacks and `Events`. The
fabric holds the `lock` that was given to `start` while it delivers them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from kvferry.handoff.messages import OnLink, Probe, Profile, Standing
from kvferry.handoff.outcome import Failure, Link
from kvferry.handoff.ticket import Endpoint
from kvferry.memory import Device, Event
from kvferry.memory.checksum import Words
from kvferry.memory.route import Stretch
from kvferry.memory.spans import Rows

Stop: TypeAlias = Callable[[], object]
"""Cancels a wait, or asks a copy to stop."""


class Connection(Protocol):
    """Our end of a link. It may be used at once, since messages are queued until the link is up."""

    def send(self, message: OnLink) -> None: ...

    def close(self, reason: str) -> None: ...


class Events(Protocol):
    """What the fabric tells the protocol, other than the results of its own requests."""

    def opened(self, connection: Connection) -> None:
        """A peer has dialled us."""

    def heard(self, connection: Connection, message: object) -> None: ...

    def lost(self, connection: Connection, reason: str) -> None: ...

    def heard_standing(self, standing: Standing) -> None: ...

    def tick(self) -> None:
        """Called many times per lease, so that the protocol can check its deadlines."""


class Fabric(Protocol):
    def start(self, lock: AbstractContextManager[Any], events: Events) -> tuple[Endpoint, Probe]:
        """Begin to accept peers. Returns our endpoint, and the probe that they may read."""

    def now(self) -> float:
        """Seconds on a monotonic clock. Its readings are never sent to a peer."""

    def catch_up(self) -> None:
        """Deliver pending events and callbacks on this thread. Call it without the lock."""

    def dial(self, endpoint: Endpoint) -> Connection: ...

    def send_standing(self, endpoint: Endpoint, standing: Standing) -> None:
        """Send a datagram to another source rank. It may be lost."""

    def choose_transport(
        self, connection: Any, peer: Profile, chosen: Callable[[Link | Failure], None]
    ) -> None: ...

    def watch(self, event: Event, ended: Callable[[Exception | None], None]) -> Stop:
        """Call `ended` when the event has ended, with the error if querying it raised."""

    def compute_checksums(
        self, rows: Sequence[Rows], ended: Callable[[list[Words] | Exception], None]
    ) -> None:
        """Call `ended` with `Copier.run_sums` of each of `rows`, or with the error."""

    def copy(
        self,
        connection: Any,
        theirs: Device,
        plan: Sequence[Stretch],
        ended: Callable[[int | Exception], None],
    ) -> Stop:
        """Copy the tokens in `plan` from the peer, whose KV is on the device `theirs`.

        `ended` is called exactly once, with the checksum or the error, even if the link is lost. By
        then nothing can write to our pages any more. The function that is returned only asks the
        copy to stop early.
        """

    def prepare_to_copy(self) -> None:
        """Hint that a grant is on its way and a copy will follow, so the GPU can be woken."""

    def show_lease(self) -> int:
        """Put a new number in memory that peers on this host can read. Returns it, or 0 if none."""

    def end_lease(self, lease: int) -> None:
        """Remove a number that `show_lease` returned from shared memory."""

    def has_lease(self, connection: Any, lease: int) -> bool:
        """Whether we can read the peer's shared memory, and it still shows this number."""


def when_ended(
    fabric: Fabric, event: Event | None, ended: Callable[[Exception | None], None]
) -> Stop | None:
    """Call `ended` once the event has ended, which may be before this returns.

    If it has to wait, this returns a function that cancels the wait.
    """
    error = None
    try:
        if event is not None and not event.query():
            return fabric.watch(event, ended)
    except Exception as raised:
        error = raised
    ended(error)
    return None
