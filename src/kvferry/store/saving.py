"""Saves a prompt: writes those of its objects that the store lacks, each on a writer thread."""

import threading
import time
from collections.abc import Callable, Iterator

from kvferry.memory.grid import Runs
from kvferry.store.format import Header, Section, encode_trailer
from kvferry.store.jobs import Job, JobEndedError
from kvferry.store.medium import Medium
from kvferry.store.names import Name, Namer, Schema, list_names
from kvferry.store.pages import CallerPages
from kvferry.store.staging import StagingBuffer, StagingBuffers
from kvferry.store.stats import Counters

GRACE_S = 0.25
"""How long an engine lets a save keep pages that a waiting request needs. Without this delay,
nothing would be saved while the cache is full, which is when the store matters most."""

_SUSPECT_S = 600.0
_MAX_SUSPECTS = 4096


class WriteTracker:
    """Shared by the saves of one `KVStore`: which objects are being written or are suspect.

    A load stops at the first damaged object, so nobody has checked those after it. They are
    *suspect* for `_SUSPECT_S`: the next save writes them again although they exist.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.num_stored = 0
        """How many objects saves have written or found stored. Deadlines take this as progress."""
        self._clock = clock
        self._lock = threading.Lock()
        self._writing: set[str] = set()
        self._damaged: dict[str, float] = {}
        """The prefix hash of each damaged object, and when the damage was found."""
        self._rewritten: set[str] = set()
        """The paths of suspect objects that have been written again since the latest damage."""

    def count_stored(self) -> None:
        self.num_stored += 1

    def note_damage(self, name: Name) -> None:
        """Make this object, and those after it in any prompt, suspect."""
        with self._lock:
            if len(self._damaged) + len(self._rewritten) > _MAX_SUSPECTS:
                self._damaged.clear()
            self._rewritten.clear()
            self._damaged[name.prefix] = self._clock()

    def follows_damage(self, name: Name) -> bool:
        found_at_s = self._damaged.get(name.prefix)
        return found_at_s is not None and self._clock() - found_at_s < _SUSPECT_S

    def is_rewritten(self, name: Name) -> bool:
        return name.path in self._rewritten

    def begin(self, name: Name, *, is_suspect: bool) -> bool:
        """Reserve an object for writing. False if another save is writing it or has replaced it."""
        with self._lock:
            if name.path in self._writing or (is_suspect and self.is_rewritten(name)):
                return False
            self._writing.add(name.path)
            return True

    def end(self, name: Name, *, is_rewritten: bool) -> None:
        with self._lock:
            self._writing.remove(name.path)
            if is_rewritten and len(self._rewritten) <= _MAX_SUSPECTS:
                self._rewritten.add(name.path)


class Save:
    """One call of `KVStore.save`."""

    def __init__(
        self,
        medium: Medium,
        schema: Schema,
        namer: Namer,
        pages: CallerPages,
        buffers: StagingBuffers,
        writes: WriteTracker,
        counters: Counters,
    ) -> None:
        self.is_complete = False
        self.error: str | None = None
        self._medium, self._schema, self._namer, self._pages = medium, schema, namer, pages
        self._buffers, self._writes, self._counters = buffers, writes, counters
        self._started_ns = time.time_ns()
        self._lock = threading.Lock()
        self._num_left = 1

    def run(self, job: Job[bool], submit: Callable[..., object]) -> None:
        """Mark the objects that exist as recently used, and `submit` a write for each other one."""

        def plan() -> None:
            follows_damage = False
            for kind, tokens in self._schema.objects(0, self._namer.num_tokens):
                job.check()
                name = self._namer.name(kind, tokens.stop)
                follows_damage = follows_damage or self._writes.follows_damage(name)
                is_suspect = follows_damage and not self._writes.is_rewritten(name)
                if is_suspect or not self._medium.touch(name.path, self._used_at_ns(name)):
                    with self._lock:
                        self._num_left += 1
                    submit(self._attempt, job, self._store, job, name, tokens, is_suspect)
                else:
                    self._writes.count_stored()

        self._attempt(job, plan)

    def _attempt(self, job: Job[bool], task: Callable[..., None], *arguments: object) -> None:
        """Run one task. The job ends when any task fails, or when the last one succeeds."""
        try:
            job.check()
            task(*arguments)
        except JobEndedError:
            return
        except Exception as error:
            self.error = f"a write failed: {error}"
        with self._lock:
            self._num_left -= 1
            self.is_complete = not (self._num_left or self.error)
        if self.is_complete or self.error:
            job.finish()

    def _store(self, job: Job[bool], name: Name, tokens: range, is_suspect: bool) -> None:
        """Write one object, unless it is stored already, perhaps by another number of ranks."""
        if not self._writes.begin(name, is_suspect=is_suspect):
            return
        is_written = False
        try:
            listed = [] if is_suspect else list_names(self._medium, [name.folder])
            shards = name.shards_among(listed)
            if shards and all(self._medium.touch(s.path, self._used_at_ns(name)) for s in shards):
                return
            with self._buffers.borrowed() as staging:
                self._write(job, name, tokens, staging)
            is_written = True
            self._writes.count_stored()
        finally:
            self._writes.end(name, is_rewritten=is_suspect and is_written)

    def _write(self, job: Job[bool], name: Name, tokens: range, staging: StagingBuffer) -> None:
        sources = list(self._pages.rows(name.kind, self._namer.num_tokens, tokens))
        sections = tuple(
            Section(
                grid.ids.astype("<i8").tobytes(),
                grid.row_bytes,
                tuple((part.start, part.stop) for part in parts),
            )
            for grid, parts, _ in sources
        )
        header = Header(name.path, self._schema.model_id, sections)
        opening = header.encode()

        def contents() -> Iterator[bytes | memoryview]:
            yield opening
            self._pages.wait()
            checksum = 0
            for section, (grid, parts, pages) in zip(sections, sources, strict=True):
                runs = Runs.of(parts, grid)
                for planes, buffer in staging.batches(section):
                    rows = grid.rows(planes, runs, pages)
                    with job.copying():
                        self._pages.memory.check()
                        checksum += staging.copy(rows.packed(staging.address), rows)
                        staging.download(len(buffer))
                    yield buffer
            yield encode_trailer(checksum) + header.seal

        size_bytes = len(opening) + header.following_bytes
        self._medium.write(name.path, size_bytes, contents(), self._used_at_ns(name))
        self._counters.add(written_objects=1, written_bytes=size_bytes)

    def _used_at_ns(self, name: Name) -> int:
        """The time of use to record. Later objects get an older one, so they are evicted first."""
        return self._started_ns - name.end
