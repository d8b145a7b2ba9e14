"""Implements `kvferry store info`, `verify` and `prune`, which may run while workers use the store.

Reading an object here does not count as a use, so it does not change what is evicted next.
"""

import contextlib
import heapq
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Literal

import msgspec
from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from kvferry.store.directory import Directory
from kvferry.store.format import check_end, read_exactly, read_header
from kvferry.store.location import open_medium
from kvferry.store.medium import ROOT, DamagedError, Entry, Medium
from kvferry.store.names import Name
from kvferry.store.quota import UNFINISHED, charged_bytes
from kvferry.store.reading import read_batches
from kvferry.store.staging import StagingBuffers
from kvferry.store.stats import REPORTS, Miss, Report

REPORT_LIFE_DAYS = 7

_TIMEOUT_S = 5.0
_NUM_THREADS = 8
_REPORT = re.compile(REPORTS + "/[0-9a-f]{32}")
_MAX_REPORT_BYTES = 1 << 20
_MAX_MODELS, _MAX_TEXT_CHARS = 1000, 500
_MAX_CANDIDATES = 65_536
_COUNTERS = "hits", "hit_tokens", "written_objects", "failed_saves"


class Model(Struct):
    """The objects of one set of weights, with one set of the settings that change KV."""

    model_id: str | None = None
    """None if none of the objects' headers could be read."""
    objects: int = 0
    size_bytes: int = 0


class Info(Struct):
    """What `kvferry store info` prints. The field names are the keys of its JSON."""

    objects: int = 0
    size_bytes: int = 0
    oldest_use_s: float | None = None
    newest_use_s: float | None = None
    models: dict[str, Model] = {}
    """Keyed by the digest that the model's object names begin with."""
    foreign_files: int = 0
    reports: int = 0
    """One for each time that a process has used the store. The counts below are their totals."""
    hits: int = 0
    hit_tokens: int = 0
    written_objects: int = 0
    failed_saves: int = 0
    misses: dict[str, int] = msgspec.field(default_factory=lambda: {m.value: 0 for m in Miss})
    last_error: str | None = None


class Problem(Struct, frozen=True):
    path: str
    kind: Literal["damaged", "foreign"]
    cause: str


@contextlib.contextmanager
def open_existing(location: str) -> Iterator[Medium]:
    """Open a store without creating one. In the block, an `OSError` becomes a `KVFerryError`."""
    absent = KVFerryError(f"there is no store in {location!r}: no worker has written one there")
    root = os.path.join(os.path.expanduser(location), ROOT)
    try:
        if "://" not in location:
            try:
                os.stat(root)
            except (FileNotFoundError, NotADirectoryError):
                raise absent from None
        with contextlib.closing(open_medium(location, None, _TIMEOUT_S)) as medium:
            if not isinstance(medium, Directory) and next(medium.walk(), None) is None:
                raise absent
            yield medium
    except BrokenPipeError:
        raise
    except OSError as error:
        raise KVFerryError(f"cannot use the store: {error}") from None


def read_info(medium: Medium) -> Info:
    info, last_error_at_ns = Info(), -1
    for entry in _finished(medium):
        if name := Name.parse(entry.path):
            _add_object(info, medium, entry, name)
        elif not _REPORT.fullmatch(entry.path):
            info.foreign_files += 1
        else:
            with contextlib.suppress(FileNotFoundError, DamagedError):
                stats = _read_report(medium, entry.path).stats
                info.reports += 1
                for counter in _COUNTERS:
                    setattr(info, counter, getattr(info, counter) + getattr(stats, counter))
                for cause in info.misses:
                    info.misses[cause] += stats.misses.get(cause, 0)
                if stats.last_error and entry.used_at_ns > last_error_at_ns:
                    info.last_error = stats.last_error[:_MAX_TEXT_CHARS]
                    last_error_at_ns = entry.used_at_ns
    return info


def _add_object(info: Info, medium: Medium, entry: Entry, name: Name) -> None:
    used_at_s = entry.used_at_ns / 1e9
    info.oldest_use_s = min(used_at_s, info.oldest_use_s or used_at_s)
    info.newest_use_s = max(used_at_s, info.newest_use_s or used_at_s)
    is_listed = name.model in info.models or len(info.models) < _MAX_MODELS
    model = info.models.setdefault(name.model if is_listed else "others", Model())
    for totals in (info, model):
        totals.objects += 1
        totals.size_bytes += entry.size_bytes
    if is_listed and model.model_id is None:  # the digest covers the id, so one header will do
        with contextlib.suppress(FileNotFoundError, DamagedError), medium.open(name.path) as reader:
            model.model_id = read_header(reader, name.path).model_id[:_MAX_TEXT_CHARS]


def _read_report(medium: Medium, path: str) -> Report:
    with medium.open(path) as reader:
        if reader.size_bytes > _MAX_REPORT_BYTES:
            raise DamagedError(f"a report has at most {_MAX_REPORT_BYTES} bytes")
        read_exactly(reader, memoryview(data := bytearray(reader.size_bytes)))
    try:
        report = msgspec.json.decode(data, type=Report)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise DamagedError("it is not a worker's report") from None
    counts = [*(getattr(report.stats, name) for name in _COUNTERS), *report.stats.misses.values()]
    if not all(0 <= count < 1 << 63 for count in counts):
        raise DamagedError("a count in it is out of range")
    return report


def find_problems(medium: Medium, totals: Counter[str]) -> Iterator[Problem]:
    """Read every file, and yield those that are damaged or are not kvferry's.

    `totals` is updated with the objects and bytes that were read, and with the problems by kind.
    """
    buffers, entries = StagingBuffers(HOST, _NUM_THREADS, set()), _finished(medium)

    def read(path: str) -> None:
        if _REPORT.fullmatch(path):
            _read_report(medium, path)
            return
        with buffers.reserved() as staging, medium.open(path) as reader:
            header = read_header(reader, path)
            batches = read_batches(reader, header, staging)
            check_end(reader, header, sum(batch.copy() for batch in batches))

    def check(entry: Entry) -> Problem | None:
        if not (Name.parse(entry.path) or _REPORT.fullmatch(entry.path)):
            return Problem(entry.path, "foreign", "its name is not one that kvferry writes")
        try:
            try:
                read(entry.path)
            except (DamagedError, OSError):
                # NFS and S3 may break off the read of an object that is evicted or replaced.
                read(entry.path)
        except FileNotFoundError:
            return None
        except DamagedError as error:
            return Problem(entry.path, "damaged", str(error)[:_MAX_TEXT_CHARS])
        return None

    with ThreadPoolExecutor(_NUM_THREADS) as threads:
        while batch := list(islice(entries, 16 * _NUM_THREADS)):
            for entry, problem in zip(batch, threads.map(check, batch), strict=True):
                if Name.parse(entry.path):
                    totals.update(objects=1, size_bytes=entry.size_bytes)
                if problem:
                    totals[problem.kind] += 1
                    yield problem


def prune(medium: Medium, size_bytes: int | None) -> dict[str, int]:
    """Delete bad and stale files, and evict down to `size_bytes`. Returns the counts by reason."""
    deleted = dict.fromkeys(("damaged", "foreign", "abandoned", "old_reports", "evicted"), 0)
    for problem in find_problems(medium, Counter()):
        medium.delete(problem.path)
        deleted[problem.kind] += 1
    too_old_ns = time.time_ns() - REPORT_LIFE_DAYS * 86_400 * 10**9
    for entry in medium.walk():
        if _REPORT.fullmatch(entry.path) and entry.used_at_ns < too_old_ns:
            medium.delete(entry.path)
            deleted["old_reports"] += 1
    if isinstance(medium, Directory):
        deleted["abandoned"] = medium.remove_abandoned()
    if size_bytes is not None:
        deleted["evicted"] = _evict(medium, size_bytes)
    if isinstance(medium, Directory):
        medium.recount()
    return deleted


def _evict(medium: Medium, size_bytes: int) -> int:
    """Delete the least recently used files down to `size_bytes`, and return how many that was.

    In a directory, sizes are counted as the quota counts them.
    """
    cost = charged_bytes if isinstance(medium, Directory) else int
    used_bytes = num_evicted = 0

    def counted() -> Iterator[Entry]:
        nonlocal used_bytes
        used_bytes = cost(0)
        for entry in _finished(medium):
            used_bytes += cost(entry.size_bytes)
            yield entry

    def age(entry: Entry) -> tuple[int, int]:
        """S3's times are whole seconds. Break ties so that a prompt's end is evicted first."""
        return entry.used_at_ns, -name.end if (name := Name.parse(entry.path)) else 0

    while True:
        for entry in (oldest := heapq.nsmallest(_MAX_CANDIDATES, counted(), age)):
            if used_bytes <= size_bytes:
                return num_evicted
            medium.delete(entry.path)
            used_bytes -= cost(entry.size_bytes)
            num_evicted += 1
        if len(oldest) < _MAX_CANDIDATES:
            return num_evicted


def _finished(medium: Medium) -> Iterator[Entry]:
    return (entry for entry in medium.walk() if not entry.path.startswith(UNFINISHED + "/"))
