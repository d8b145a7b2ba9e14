"""Counts one process's hits, misses and writes.

The counts are also written to the store as a *report*, which `kvferry store info` reads.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections import Counter
from enum import StrEnum

import msgspec
from msgspec import Struct

from kvferry.store.medium import Medium

log = logging.getLogger(__name__)

REPORTS = "reports"

_REPORT_DELAY_S = 2.0
_LOG_EVERY_S = 10.0


class Miss(StrEnum):
    """Why a lookup found nothing, or a load brought fewer tokens than its hit promised."""

    ABSENT = "absent"
    """Nobody has stored this prefix with this salt and adapter, or it has been evicted."""
    OTHER_WEIGHTS = "other_weights"
    """The prefix is stored only for other weights, or for settings that give other KV."""
    DAMAGED = "damaged"
    """An object failed a check. It has been deleted, and the next save replaces it."""
    TOO_SLOW = "too_slow"
    """The lookup or the load ran out of time."""
    UNAVAILABLE = "unavailable"
    """The directory or the bucket gave an error, which is in `StoreStats.last_error`."""


class StoreStats(Struct, frozen=True, kw_only=True):
    """What one `KVStore` has done since it was opened."""

    hits: int = 0
    """The number of loads that brought any tokens."""
    hit_tokens: int = 0
    """The number of tokens that those loads brought."""
    misses: dict[str, int] = {}
    """The number of lookups that found nothing and loads that fell short, for each `Miss` value."""
    read_bytes: int = 0
    """The bytes of KV that loads have read."""
    written_objects: int = 0
    """The number of objects that saves have written."""
    written_bytes: int = 0
    """The total size of those objects."""
    failed_saves: int = 0
    """The number of saves that ended in an error or a timeout."""
    cancelled_saves: int = 0
    """The number of saves that the engine cancelled before they were complete."""
    last_error: str | None = None
    """A description of the latest fault, or None if there has been none."""


class Report(Struct, frozen=True):
    model_id: str
    stats: StoreStats


class Counters:
    """The counts behind `StoreStats`. Any thread may call any method."""

    def __init__(self, medium: Medium, model_id: str) -> None:
        self._medium, self._model_id = medium, model_id
        self._path = f"{REPORTS}/{secrets.token_hex(16)}"
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._last_error: str | None = None
        self._log_again_at_s = 0.0
        self._report: threading.Timer | None = None
        self._writing = threading.Lock()

    @property
    def read_bytes(self) -> int:
        return self._counts["read_bytes"]

    def add(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)
            self._report_soon()

    def miss(self, cause: Miss) -> None:
        with self._lock:
            self._misses[cause.value] += 1
            self._report_soon()

    def error(self, message: str) -> None:
        self._last_error = message
        if (now_s := time.monotonic()) >= self._log_again_at_s:
            self._log_again_at_s = now_s + _LOG_EVERY_S
            log.warning("the KV store: %s", message)

    def stats(self) -> StoreStats:
        with self._lock:
            misses = {cause.value: self._misses[cause.value] for cause in Miss}
            return StoreStats(**self._counts, misses=misses, last_error=self._last_error)

    def close(self, timeout_s: float) -> None:
        """Write the pending report now, and wait up to `timeout_s` for that."""
        if report := self._report:
            report.cancel()
            writer = threading.Thread(target=self._write_report, daemon=True)
            writer.start()
            writer.join(timeout_s)

    def _report_soon(self) -> None:
        if self._report is None:
            self._report = report = threading.Timer(_REPORT_DELAY_S, self._write_report)
            report.daemon = True
            report.start()

    def _write_report(self) -> None:
        """Write the report, after any earlier write has ended.

        `_report` stays set during that wait, so no further timer starts, and a medium that hangs
        blocks at most two threads.
        """
        with self._writing, contextlib.suppress(OSError):
            self._report = None
            data = msgspec.json.encode(Report(self._model_id, self.stats()))
            self._medium.write(self._path, len(data), [data], time.time_ns())
