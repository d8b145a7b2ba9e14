"""One save: whichever of a prompt's objects the store lacks."""

import threading
import time
from collections.abc import Callable, Iterator

from kvferry.memory.grid import Runs
from kvferry.store.finder import list_names
from kvferry.store.format import Header, Section, encode_trailer
from kvferry.store.jobs import Job, JobEndedError
from kvferry.store.loading import Pages, objects_of
from kvferry.store.medium import Medium
from kvferry.store.names import Name, Namer, Schema
from kvferry.store.staging import Staging, Stagings
from kvferry.store.tally import Tally

GRACE_S = 0.25
"""How long engines let a save keep pages that a waiting request needs. Without that, nothing would
be saved while the cache is full, which is when the store matters most."""

_SUSPECT_S = 600.0
_MAX_SUSPECTS = 4096


class Claims:
    """Which objects this process is writing, and which it should write although they exist."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.num_settled = 0
        """How many objects saves have written or have found stored."""
        self._clock = clock
        self._lock = threading.Lock()
        self._writing: set[str] = set()
        self._damaged: dict[str, float] = {}
        """The prefixes at which damage was found, each with the time."""
        self._rewritten: set[str] = set()

    def note_damage(self, name: Name) -> None:
        """A load stops at the first damaged object, so those after it are suspect too."""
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

    def take(self, name: Name, *, is_suspect: bool) -> bool:
        """False if another save has it, or has just replaced it."""
        with self._lock:
            if name.path in self._writing or (is_suspect and self.is_rewritten(name)):
                return False
            self._writing.add(name.path)
            return True

    def release(self, name: Name, *, is_rewritten: bool) -> None:
        with self._lock:
            self._writing.remove(name.path)
            if is_rewritten and len(self._rewritten) <= _MAX_SUSPECTS:
                self._rewritten.add(name.path)


class Save:
    def __init__(
        self,
        medium: Medium,
        schema: Schema,
        namer: Namer,
        pages: Pages,
        stagings: Stagings,
        claims: Claims,
        tally: Tally,
    ) -> None:
        self.is_complete = False
        self.error: str | None = None
        self._medium, self._schema, self._namer, self._pages = medium, schema, namer, pages
        self._stagings, self._claims, self._tally = stagings, claims, tally
        self._started_ns = time.time_ns()
        self._lock = threading.Lock()
        self._num_left = 1

    def run(self, job: Job[bool], submit: Callable[..., object]) -> None:
        """Mark what is stored as used, and `submit` a task for each other object."""

        def plan() -> None:
            follows_damage = False
            for kind, tokens in objects_of(self._schema, 0, self._namer.num_tokens):
                job.check()
                name = self._namer.name(kind, tokens.stop)
                follows_damage = follows_damage or self._claims.follows_damage(name)
                is_suspect = follows_damage and not self._claims.is_rewritten(name)
                if is_suspect or not self._medium.touch(name.path, self._used_at_ns(name)):
                    with self._lock:
                        self._num_left += 1
                    submit(self._attempt, job, self._store, job, name, tokens, is_suspect)
                else:
                    self._claims.num_settled += 1

        self._attempt(job, plan)

    def _attempt(self, job: Job[bool], task: Callable[..., None], *arguments: object) -> None:
        """The first task that fails ends the job, and so does the last that succeeds."""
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
            job.cancel()

    def _store(self, job: Job[bool], name: Name, tokens: range, is_suspect: bool) -> None:
        if not self._claims.take(name, is_suspect=is_suspect):
            return
        is_written = False
        try:
            listed = [] if is_suspect else list_names(self._medium, [name.folder])
            shards = name.shards_among(listed)
            if shards and all(self._medium.touch(s.path, self._used_at_ns(name)) for s in shards):
                return
            with self._stagings.borrowed() as staging:
                self._write(job, name, tokens, staging)
            is_written = True
            self._claims.num_settled += 1
        finally:
            self._claims.release(name, is_rewritten=is_suspect and is_written)

    def _write(self, job: Job[bool], name: Name, tokens: range, staging: Staging) -> None:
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
            total = 0
            for section, (grid, parts, pages) in zip(sections, sources, strict=True):
                runs = Runs.of(parts, grid)
                for planes, buffer in staging.pieces(section):
                    rows = grid.rows(planes, runs, pages)
                    with job.copying():
                        self._pages.memory.check()
                        total += staging.copy(rows.packed(staging.address), rows)
                        staging.download(len(buffer))
                    yield buffer
            yield encode_trailer(total) + header.seal

        size_bytes = len(opening) + header.rest_bytes
        self._medium.write(name.path, size_bytes, contents(), self._used_at_ns(name))
        self._tally.add(written_objects=1, written_bytes=size_bytes)

    def _used_at_ns(self, name: Name) -> int:
        """Later objects count as a little older, so that a prefix outlasts what extends it."""
        return self._started_ns - name.end
