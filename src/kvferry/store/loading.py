"""One load: the objects of a prefix, each read by whichever thread is free."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from kvferry.memory import Event, KVMemory, cuda
from kvferry.memory.grid import Grid
from kvferry.memory.spans import Ints
from kvferry.store.finder import Hit, list_names
from kvferry.store.format import DamagedError, read_header
from kvferry.store.jobs import Job, JobEndedError
from kvferry.store.medium import Medium
from kvferry.store.names import Kind, Name, Namer, Schema, kind_of
from kvferry.store.reading import Destination, has_any, read_rows
from kvferry.store.staging import Staging, Stagings
from kvferry.store.tally import Miss, Tally


class Pages(Struct, frozen=True):
    """A caller's pages, which may be touched once `after` has ended."""

    memory: KVMemory
    lists: Sequence[tuple[Grid, Ints]]
    after: Event

    def wait(self) -> None:
        """On a thread that never chose a GPU, an event would open a context on GPU 0."""
        with cuda.context_for(self.memory.device):
            self.after.synchronize()

    def rows(
        self, kind: Kind, total: int, tokens: range, held: int = 0
    ) -> Iterator[tuple[Grid, list[range], Ints]]:
        """What such an object has of a prefix of `total` tokens, beyond the first `held`."""
        for grid, pages in self.lists:
            end = min(tokens.stop, total)
            if kind_of(grid.layout) is kind and (
                parts := grid.needed(total, tokens.start, end, held)
            ):
                yield grid, parts, pages


def objects_of(schema: Schema, start: int, end: int) -> list[tuple[Kind, range]]:
    """Those of a prompt that was saved at `end`, for a reader that has `start` tokens."""
    chunks = [(Kind.CHUNK, tokens) for tokens in schema.chunks(start, end)]
    return [*chunks, (Kind.RESUME, range(end))] if schema.has_resume else chunks


class Load:
    def __init__(
        self, medium: Medium, schema: Schema, namer: Namer, hit: Hit, pages: Pages, start: int
    ) -> None:
        self.objects = objects_of(schema, start, hit.saved_at)
        self.failure: tuple[Miss, str] | None = None
        self._medium, self._schema, self._namer = medium, schema, namer
        self._total, self._pages, self._start = hit.num_tokens, pages, start
        self._started_ns = time.time_ns()
        self._lock = threading.Lock()
        self._is_loaded = [False] * len(self.objects)
        self._num_left = self._first_failed = len(self.objects)

    @property
    def num_tokens(self) -> int:
        """How many of the prompt's tokens the pages are known to hold."""
        if all(self._is_loaded):
            return self._total
        if self._schema.has_resume:
            return 0
        _, tokens = self.objects[self._is_loaded.index(False)]
        return min(max(tokens.start, self._start), self._total)

    def run(
        self,
        index: int,
        job: Job[int],
        stagings: Stagings,
        tally: Tally,
        on_damage: Callable[[Name], None],
    ) -> None:
        """Read one object. The last of these calls to return ends the job."""

        @contextlib.contextmanager
        def copying(size_bytes: int) -> Iterator[None]:
            tally.add(read_bytes=size_bytes)
            self._pages.wait()
            with job.copying():
                self._pages.memory.check()
                yield

        read: list[Name] = []
        try:
            job.check()
            if index < self._first_failed:
                with stagings.borrowed() as staging:
                    self._read(*self.objects[index], staging, copying, read)
                self._is_loaded[index] = True
        except JobEndedError:
            pass
        except FileNotFoundError:
            self._fail(index, Miss.ABSENT, "an object was evicted before it could be read")
        except DamagedError as error:
            self._fail(index, Miss.DAMAGED, f"{read[-1].path} is damaged: {error}")
            on_damage(read[-1])
        except Exception as error:
            self._fail(index, Miss.UNAVAILABLE, f"a read failed: {error}")
        with self._lock:
            self._num_left -= 1
            is_last = not self._num_left
        if is_last:
            job.cancel()

    def _read(
        self,
        kind: Kind,
        tokens: range,
        staging: Staging,
        copying: Callable[[int], contextlib.AbstractContextManager[None]],
        read: list[Name],
    ) -> None:
        """Notes in `read` each object that it opens."""
        wanted = self._pages.rows(kind, self._total, tokens, self._start)
        if not (destinations := [Destination(*each) for each in wanted]):
            return
        for name in self._shards(self._namer.name(kind, tokens.stop)):
            read.append(name)
            with self._medium.open(name.path) as reader:
                header = read_header(reader, name.path)
                if header.model_id != self._schema.model_id:
                    raise DamagedError("it is of another model")
                if has_any(header, destinations):
                    read_rows(reader, header, staging, destinations, copying)
            if not any(each.is_missing.any() for each in destinations):
                return
        raise DamagedError("with its siblings it lacks some of the model's heads or layers")

    def _shards(self, own: Name) -> Iterator[Name]:
        """First the object that this rank would have written, which saves listing the folder."""
        used_at_ns = self._started_ns - own.end
        if has_own := self._medium.touch(own.path, used_at_ns):
            yield own
        if not (shards := own.shards_among(list_names(self._medium, [own.folder]))):
            raise FileNotFoundError
        first = own.rank * len(shards) // own.num_ranks
        for offset in range(len(shards)):
            name = replace(shards[0], rank=(first + offset) % len(shards))
            if not (has_own and name == own):
                self._medium.touch(name.path, used_at_ns)
                yield name

    def _fail(self, index: int, cause: Miss, message: str) -> None:
        with self._lock:
            if index < self._first_failed:
                self._first_failed, self.failure = index, (cause, message)
