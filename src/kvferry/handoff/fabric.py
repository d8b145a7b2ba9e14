"""All that the hand-off's logic asks of the world: a clock, links, and work on memory.

No call here blocks, and none calls back before it returns. Results come later, from any thread,
as callbacks and events that are made with the `lock` given to `start` held.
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


class Connection(Protocol):
    """Our end of a link. It may be used at once: messages wait until it is up."""

    def send(self, message: OnLink) -> None: ...

    def close(self, reason: str) -> None: ...


class Events(Protocol):
    def opened(self, connection: Connection) -> None:
        """A peer has dialled us."""

    def heard(self, connection: Connection, message: object) -> None: ...

    def lost(self, connection: Connection, reason: str) -> None: ...

    def told(self, standing: Standing) -> None: ...

    def tick(self) -> None:
        """Comes many times a lease."""


class Fabric(Protocol):
    def start(
        self, lock: AbstractContextManager[Any], events: Events
    ) -> tuple[Endpoint, Probe]: ...

    def now(self) -> float:
        """Seconds on a clock that never steps. No peer ever sees its readings."""

    def catch_up(self) -> None:
        """Deliver on this thread what has happened already. Call it without the lock."""

    def dial(self, endpoint: Endpoint) -> Connection: ...

    def tell(self, endpoint: Endpoint, standing: Standing) -> None:
        """Send a datagram, which may be lost."""

    def choose_transport(
        self, connection: Any, peer: Profile, chosen: Callable[[Link | Failure], None]
    ) -> None: ...

    def watch(self, event: Event, ended: Callable[[Exception | None], None]) -> Stop: ...

    def take_sums(
        self, rows: Sequence[Rows], ended: Callable[[list[Words] | Exception], None]
    ) -> None:
        """Take `Copier.run_sums` of each."""

    def copy(
        self,
        connection: Any,
        theirs: Device,
        plan: Sequence[Stretch],
        ended: Callable[[int | Exception], None],
    ) -> Stop:
        """Read a plan. Returns a function that asks it to stop.

        `ended` gets the checksum or the error, exactly once, even if the link is lost, and only
        when nothing can write to the local side any more.
        """

    def prepare_to_copy(self) -> None:
        """A hint that a grant is on its way, and that its copy will follow at once."""

    def show_lease(self) -> int:
        """Put a new number where the peers on this host can read it. Returns 0 if we cannot."""

    def end_lease(self, lease: int) -> None: ...

    def has_lease(self, connection: Any, lease: int) -> bool:
        """Whether the peer can be seen to show that number still."""


def when_ended(
    fabric: Fabric, event: Event | None, ended: Callable[[Exception | None], None]
) -> Stop | None:
    """Call `ended` now if the event has ended. If not, return a function that gives up on it."""
    error = None
    try:
        if event is not None and not event.query():
            return fabric.watch(event, ended)
    except Exception as raised:
        error = raised
    ended(error)
    return None
