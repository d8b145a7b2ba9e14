"""Loads a stored prefix: reads each of its objects on whichever reader thread is free."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from kvferry.store.finder import Hit
from kvferry.store.format import check_end, read_header
from kvferry.store.jobs import Job, JobEndedError
from kvferry.store.medium import DamagedError
from kvferry.store.names import Kind, Name, Namer, list_names
from kvferry.store.pages import CallerPages
from kvferry.store.reading import Destination, has_any, read_batches
from kvferry.store.resources import Resources
from kvferry.store.staging import StagingBuffer
from kvferry.store.stats import Miss


class Load:
    """One call of `KVStore.load`."""

    def __init__(
        self, shared: Resources, namer: Namer, pages: CallerPages, hit: Hit, start: int
    ) -> None:
        self.failure: tuple[Miss, str] | None = None
        self._shared, self._namer, self._pages = shared, namer, pages
        self._start, self._total = start, hit.num_tokens
        self._objects = shared.schema.objects(start, hit.saved_at)
        self._started_ns = time.time_ns()
        self._lock = threading.Lock()
        self._is_loaded = [False] * len(self._objects)
        self._num_left = self._first_failed = self._num_queued = len(self._objects)
        self._active_at_s = shared.clock()

    @property
    def num_tokens(self) -> int:
        """How many of the prompt's tokens the pages are known to hold: all up to the first gap."""
        if all(self._is_loaded):
            return self._total
        if self._shared.schema.has_resume:
            return 0
        _, tokens = self._objects[self._is_loaded.index(False)]
        return min(max(tokens.start, self._start), self._total)

    @property
    def stalled_s(self) -> float:
        """How long its reads have brought nothing, or 0 while some still wait for a thread."""
        return 0 if self._num_queued else self._shared.clock() - self._active_at_s

    def start(self, job: Job[int], submit: Callable[..., object]) -> None:
        """Submit one task for each object to the reader threads."""
        for index in range(len(self._objects)):
            submit(self._load_object, index, job)
        if not self._objects:
            job.finish()

    def _load_object(self, index: int, job: Job[int]) -> None:
        """Read one object, unless an earlier one has failed. The last of these ends the job."""
        read: list[Name] = []
        with self._lock:
            self._active_at_s = self._shared.clock()
            self._num_queued -= 1
        try:
            job.check()
            if index < self._first_failed:
                with self._shared.buffers.reserved() as staging:
                    self._read(job, *self._objects[index], staging, read)
                self._is_loaded[index] = True
        except JobEndedError:
            pass
        except FileNotFoundError:
            self._fail(index, Miss.ABSENT, "an object was evicted before it could be read")
        except DamagedError as error:
            self._fail(index, Miss.DAMAGED, f"{read[-1].path} is damaged: {error}")
            self._discard(read[-1])
        except Exception as error:
            self._fail(index, Miss.UNAVAILABLE, f"a read failed: {error}")
        with self._lock:
            self._num_left -= 1
            is_last = not self._num_left
        if is_last:
            job.finish()

    def _read(
        self, job: Job[int], kind: Kind, tokens: range, staging: StagingBuffer, read: list[Name]
    ) -> None:
        """Read shards of one object until every plane of ours is filled.

        Each shard's name is appended to `read` before it is opened, so that the caller knows which
        one an error is about.
        """
        wanted = self._pages.rows(kind, self._total, tokens, self._start)
        if not (destinations := [Destination(*each) for each in wanted]):
            return
        for name in self._shards(self._namer.name(kind, tokens.stop)):
            read.append(name)
            self._read_shard(job, name, staging, destinations)
            if not any(each.is_missing.any() for each in destinations):
                return
        raise DamagedError("its shards together lack some of the model's heads or layers")

    def _read_shard(
        self, job: Job[int], name: Name, staging: StagingBuffer, destinations: list[Destination]
    ) -> None:
        """Copy the missing planes that a shard has. If this raises, their rows hold anything."""
        with self._shared.medium.open(name.path) as reader:
            header = read_header(reader, name.path)
            if header.model_id != self._shared.schema.model_id:
                raise DamagedError("it belongs to another model")
            if not has_any(header, destinations):
                return
            checksum = 0
            for batch in read_batches(reader, header, staging, destinations):
                self._shared.counters.add(read_bytes=batch.size_bytes)
                self._pages.wait()
                self._active_at_s = self._shared.clock()
                with self._pages.copying(job):
                    checksum += batch.copy()
            check_end(reader, header, checksum)

    def _shards(self, own: Name) -> Iterator[Name]:
        """Yield an object's shards, the likeliest to have our planes first, and mark them used.

        The first is the shard that this rank would have written. If that is enough, the folder is
        never listed.
        """
        used_at_ns = self._started_ns - own.end
        if has_own := self._shared.medium.touch(own.path, used_at_ns):
            yield own
        if not (shards := own.shards_among(list_names(self._shared.medium, [own.folder]))):
            raise FileNotFoundError
        first = own.rank * len(shards) // own.num_ranks
        for offset in range(len(shards)):
            name = replace(shards[0], rank=(first + offset) % len(shards))
            if not (has_own and name == own):
                self._shared.medium.touch(name.path, used_at_ns)
                yield name

    def _discard(self, name: Name) -> None:
        """Delete a damaged object now. If this were queued, it could delete the replacement."""
        self._shared.writes.note_damage(name)
        with contextlib.suppress(OSError):
            self._shared.medium.delete(name.path)

    def _fail(self, index: int, cause: Miss, message: str) -> None:
        with self._lock:
            if index < self._first_failed:
                self._first_failed, self.failure = index, (cause, message)
