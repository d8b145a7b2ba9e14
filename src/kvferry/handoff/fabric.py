"""All that the hand-off's logic asks of the world: a clock, connections, and work on memory.

No call here blocks, and none calls back before it returns. Results come later, from any thread,
as callbacks and events made inside the `turn` given to `start`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvferry.handoff.messages import ToReceiver, ToSource
from kvferry.handoff.outcome import Failure, Link
from kvferry.handoff.ticket import Endpoint
from kvferry.memory import Event
from kvferry.memory.spans import Rows
from kvferry.transport.transfer import Copy

Turn: TypeAlias = AbstractContextManager[object]
RunningSums: TypeAlias = NDArray[np.uint32]


class Inbound(Protocol):
    """A receiver's connection, at the source."""

    def send(self, message: ToReceiver) -> None: ...


class Outbound(Protocol):
    """A connection to a source. It may be used at once: messages wait until it is up."""

    def send(self, message: ToSource) -> None: ...

    def choose_transport(self) -> None:
        """Leads to `linked`, or to `lost`."""

    def copy(
        self, plan: Sequence[Copy], after: Event | None, ended: Callable[[int | Failure], None]
    ) -> Callable[[], None]:
        """Read a plan once `after` has ended. Returns a function that asks it to stop.

        `ended` gets the checksum or the failure, exactly once, even after `close`, and only when
        nothing can write to the local side any more.
        """

    def close(self) -> None: ...


class SourceEvents(Protocol):
    def accepted(self, connection: Inbound) -> None: ...

    def heard(self, connection: Inbound, message: ToSource) -> None: ...

    def lost(self, connection: Inbound) -> None: ...

    def tick(self) -> None: ...


class ReceiverEvents(Protocol):
    def heard(self, connection: Outbound, message: ToReceiver) -> None: ...

    def linked(self, connection: Outbound, link: Link) -> None: ...

    def lost(self, connection: Outbound, failure: Failure) -> None: ...

    def tick(self) -> None: ...


class Fabric(Protocol):
    @property
    def endpoint(self) -> Endpoint: ...

    def start(self, turn: Turn, source: SourceEvents, receiver: ReceiverEvents) -> None:
        """Begin to report events, and to `tick` both sides many times a lease."""

    def now(self) -> float:
        """Seconds on a clock that never steps. No peer ever sees its readings."""

    def dial(self, endpoint: Endpoint) -> Outbound: ...

    def take_sums(
        self,
        rows: Sequence[Rows],
        after: Event | None,
        ended: Callable[[list[RunningSums] | Failure], None],
    ) -> None:
        """Once `after` has ended, take `Copier.running_sums` of each. Calls end in order."""
