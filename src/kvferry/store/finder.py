"""Looks for the longest stored prefix of a prompt. It needs no memory for KV."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from msgspec import Struct

from kvferry.handoff.ticket import Prompt, read_prompt
from kvferry.memory.arguments import as_int
from kvferry.memory.lifetime import Lifetime, Unique
from kvferry.store.jobs import Job
from kvferry.store.location import open_medium
from kvferry.store.medium import Medium
from kvferry.store.names import FOLDER_TOKENS, Kind, Name, Namer, Schema
from kvferry.store.tally import Miss, StoreStats, Tally

DEFAULT_TIMEOUT_S = 2.0

_NUM_THREADS = 8
_PROBES = 8
"""Chunks that are asked for at once. A bucket answers them side by side."""
LOOK_BACK_TOKENS = 2048
"""How far before the last whole chunks a resume object is sought. A listing covers 32 tokens."""
_REST_S = 5.0
"""After a timeout or an error, lookups miss at once for this long, and delay no request."""


class Hit(Struct, frozen=True):
    """What `find` found. With several ranks, one of them looks and tells the others."""

    num_tokens: int
    saved_at: int
    """The end of the last object, which may hold more tokens than were asked for."""


def list_names(medium: Medium, folders: Iterable[str]) -> list[Name]:
    return [name for path in medium.list(list(folders)) if (name := Name.parse(path))]


class _Search:
    def __init__(self, medium: Medium, schema: Schema, namer: Namer) -> None:
        self._medium, self._schema, self._namer = medium, schema, namer
        self._cause = Miss.ABSENT

    def run(self, start: int, max_tokens: int) -> Hit | Miss:
        """Find the last whole chunk, and then the objects that end near it."""
        size, has_resume = self._schema.chunk_tokens, self._schema.has_resume
        # Of full attention, an object that holds more than is wanted will do.
        spare = 0 if has_resume else -max_tokens % size
        last = min(max_tokens + spare, self._namer.num_tokens)
        frontier = size * self._count_chunks(start // size, last // size)
        least = max(start + 1, FOLDER_TOKENS)
        # A chunk is no place to resume from, so the place may lie in the chunks before.
        first = max(least, frontier - size + 1 if has_resume else frontier + 1)
        end = self._last_end(first, min(last, frontier + size - 1))
        if not end and has_resume:
            end = self._last_end(max(least, first - LOOK_BACK_TOKENS), first - 1)
        elif not end and frontier > start:
            end = frontier
        return Hit(min(end, max_tokens), end) if end else self._cause

    def _last_end(self, first: int, last: int) -> int:
        """The last place in this range where a prompt was saved, or 0. It lists no whole chunk."""
        places = range(first - first % FOLDER_TOKENS, last + 1, FOLDER_TOKENS)
        folders = map(self._namer.folder_of_ends, places if first <= last else ())
        listed = list_names(self._medium, folders)
        for end in sorted({name.end for name in listed if first <= name.end <= last}, reverse=True):
            kinds = [Kind.CHUNK] if end % self._schema.chunk_tokens else []
            kinds += [Kind.RESUME] if self._schema.has_resume else []
            if kinds and all(self._has(self._namer.name(kind, end), listed) for kind in kinds):
                return end
        return 0

    def _count_chunks(self, low: int, high: int) -> int:
        """Later chunks are evicted first, so those that are stored are taken to be a prefix."""
        size, counts = self._schema.chunk_tokens, [low + 1]
        while low < high:
            names = [self._namer.name(Kind.CHUNK, count * size) for count in counts]
            listed = list_names(self._medium, (name.folder for name in names))
            for count, name in zip(counts, names, strict=True):
                if not self._has(name, listed):
                    high = count - 1
                    break
                low = count
            counts = sorted(range(high, low, -max(math.ceil((high - low) / _PROBES), 1)))
        return low

    def _has(self, wanted: Name, listed: list[Name]) -> bool:
        if wanted.shards_among(listed):
            return True
        models = {name.model for name in listed if name.prefix == wanted.prefix}
        if models and wanted.model not in models:
            self._cause = Miss.OTHER_WEIGHTS
        return False


class Finder(Unique):
    """The part of a `KVStore` that an engine's scheduler can use in a process without the KV."""

    def __init__(
        self,
        location: str,
        schema: Schema,
        *,
        size_bytes: int | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        on_progress: Callable[[], object] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not 0 < timeout_s < math.inf:
            raise ValueError(f"timeout_s must be a number above 0, not {timeout_s}")
        self._schema, self._timeout_s, self._clock = schema, timeout_s, clock
        self._wake = on_progress or (lambda: None)
        self._medium = open_medium(location, size_bytes, timeout_s)
        self._tally = Tally(self._medium, schema.model_id)
        self._finders = ThreadPoolExecutor(_NUM_THREADS, "kvferry-store-find")
        self._rest = -math.inf, Miss.TOO_SLOW
        """Until when the store is left alone, and why."""
        self._lifetime = Lifetime("store")

    def find(
        self, prompt: Prompt, start: int = 0, max_tokens: int | None = None
    ) -> Job[Hit | None]:
        """Look for more than the prompt's first `start` tokens, which the caller has already.

        By default the last token is left out, as a model must run it.
        """
        self._lifetime.check()
        prompt, start = read_prompt(prompt), max(as_int(start, "start"), 0)
        length = len(prompt.tokens)
        most = length - 1 if max_tokens is None else min(as_int(max_tokens, "max_tokens"), length)
        found: list[Hit | Miss] = []

        def search() -> None:
            try:
                if not job.done():
                    namer = Namer(self._schema, prompt)
                    found.append(_Search(self._medium, self._schema, namer).run(start, most))
            except OSError as error:
                found.append(self._fault(Miss.UNAVAILABLE, f"a lookup failed: {error}"))
            finally:
                job.cancel()

        def on_end(was_late: bool) -> Hit | None:
            if was_late and not found:
                found.append(self._fault(Miss.TOO_SLOW, f"a lookup took {self._timeout_s:g} s"))
            if found and isinstance(found[0], Miss):
                self._tally.miss(found[0])
            return found[0] if found and isinstance(found[0], Hit) else None

        deadline_s, (rest_until_s, cause) = self._clock() + self._timeout_s, self._rest
        job = Job(on_end, self._wake, lambda: self._clock() > deadline_s)
        if most <= start or length < FOLDER_TOKENS:
            job.cancel()
        elif self._clock() < rest_until_s:
            found.append(cause)
            job.cancel()
        else:
            self._finders.submit(search)
        return job

    def stats(self) -> StoreStats:
        return self._tally.stats()

    def close(self) -> None:
        if self._lifetime.is_open:
            self._lifetime.is_closed = True
            self._finders.shutdown(wait=False, cancel_futures=True)
            self._tally.close(self._timeout_s)
            self._medium.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fault(self, cause: Miss, message: str) -> Miss:
        self._tally.error(message)
        if cause in (Miss.TOO_SLOW, Miss.UNAVAILABLE):
            self._rest = self._clock() + _REST_S, cause
        return cause
