"""Saves a prompt: writes those of its objects that the store lacks, each on a writer thread."""

import threading
import time
from collections.abc import Callable, Iterator

from kvferry.memory.grid import TokenRuns
from kvferry.store.format import Header, Section, encode_trailer
from kvferry.store.jobs import Job, JobEndedError
from kvferry.store.names import Name, Namer, list_names
from kvferry.store.pages import CallerPages
from kvferry.store.resources import Resources
from kvferry.store.staging import StagingBuffer

GRACE_S = 0.25
"""How long an engine lets a save keep pages that a waiting request needs. Without this delay,
nothing would be saved while the cache is full, which is when the store matters most."""


class Save:
    """One call of `KVStore.save`."""

    def __init__(self, shared: Resources, namer: Namer, pages: CallerPages) -> None:
        self.is_complete = False
        self.error: str | None = None
        self._shared, self._namer, self._pages = shared, namer, pages
        self._started_ns = time.time_ns()
        self._lock = threading.Lock()
        self._num_left = 1

    def run(self, job: Job[bool], submit: Callable[..., object]) -> None:
        """Mark the objects that exist as recently used, and `submit` a write for each other one."""

        def plan() -> None:
            follows_damage = False
            for kind, tokens in self._shared.schema.objects(0, self._namer.num_tokens):
                job.check()
                name = self._namer.name(kind, tokens.stop)
                follows_damage = follows_damage or self._shared.writes.follows_damage(name)
                is_suspect = follows_damage and not self._shared.writes.is_rewritten(name)
                if is_suspect or not self._shared.medium.touch(name.path, self._used_at_ns(name)):
                    with self._lock:
                        self._num_left += 1
                    submit(self._attempt, job, self._store, job, name, tokens, is_suspect)
                else:
                    self._shared.writes.count_stored()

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
        if not self._shared.writes.begin(name, is_suspect=is_suspect):
            return
        is_written = False
        try:
            medium, used_at_ns = self._shared.medium, self._used_at_ns(name)
            shards = name.shards_among([] if is_suspect else list_names(medium, [name.folder]))
            if shards and all(medium.touch(shard.path, used_at_ns) for shard in shards):
                return
            with self._shared.buffers.reserved() as staging:
                self._write(job, name, tokens, staging)
            is_written = True
            self._shared.writes.count_stored()
        finally:
            self._shared.writes.end(name, is_rewritten=is_suspect and is_written)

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
        header = Header(name.path, self._shared.schema.model_id, sections)
        opening = header.encode()

        def contents() -> Iterator[bytes | memoryview]:
            """The object as a stream, since it may be larger than the staging buffer."""
            yield opening
            self._pages.wait()
            checksum = 0
            for section, (grid, parts, pages) in zip(sections, sources, strict=True):
                runs = TokenRuns.of(parts, grid)
                for planes, buffer in staging.batches(section):
                    rows = grid.rows(planes, runs, pages)
                    with self._pages.copying(job):
                        checksum += staging.copy(rows.packed(staging.address), rows)
                        staging.download(len(buffer))
                    yield buffer
            yield encode_trailer(checksum) + header.seal

        size_bytes = len(opening) + header.following_bytes
        self._shared.medium.write(name.path, size_bytes, contents(), self._used_at_ns(name))
        self._shared.counters.add(written_objects=1, written_bytes=size_bytes)

    def _used_at_ns(self, name: Name) -> int:
        """The time of use to record. Later objects get an older one, so they are evicted first."""
        return self._started_ns - name.end
