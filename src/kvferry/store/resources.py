"""What the loads and saves of one `KVStore` share."""

from collections.abc import Callable

from msgspec import Struct

from kvferry.store.medium import Medium
from kvferry.store.names import Schema
from kvferry.store.staging import StagingBuffers
from kvferry.store.stats import Counters
from kvferry.store.write_tracker import WriteTracker


class Resources(Struct, frozen=True):
    medium: Medium
    schema: Schema
    buffers: StagingBuffers
    writes: WriteTracker
    counters: Counters
    clock: Callable[[], float]
