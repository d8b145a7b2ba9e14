"""Looks for the longest stored prefix of a prompt, by listing folders. No KV is read."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from msgspec import Struct

from kvferry.handoff.prompt import Prompt, read_prompt
from kvferry.memory.arguments import as_int
from kvferry.memory.lifetime import Lifetime, Unique
from kvferry.store.jobs import Job
from kvferry.store.location import open_medium
from kvferry.store.medium import Medium
from kvferry.store.names import FOLDER_TOKENS, Kind, Name, Namer, Schema, list_names
from kvferry.store.stats import Counters, Miss, StoreStats

DEFAULT_TIMEOUT_S = 2.0

_NUM_THREADS = 8
_CHUNKS_PER_ROUND = 8
"""How many chunk objects one round of a search looks for. A bucket lists them in parallel."""
LOOK_BACK_TOKENS = 2048
"""How far a search goes back for a resume object, from the last whole chunk object that it found.
Every 32 tokens of that cost one listing."""
_BACK_OFF_S = 5.0
"""After a timeout or an error, lookups miss at once for this long, so that they delay no request.
"""


class Hit(Struct, frozen=True):
    """A stored prefix that `find` has found. Pass it to `load`.

    With several ranks, one of them calls `find` and sends the hit to the others.
    """

    num_tokens: int
    """The length of the prefix that can be loaded, counted from the prompt's first token."""
    saved_at: int
    """Where the prefix's last object ends. This is past `num_tokens` if `max_tokens` cut it short.
    """


class _Search:
    """One lookup. It runs on a thread of the store."""

    def __init__(self, medium: Medium, schema: Schema, namer: Namer) -> None:
        self._medium, self._schema, self._namer = medium, schema, namer
        self._cause = Miss.ABSENT

    def run(self, start: int, max_tokens: int) -> Hit | Miss:
        """Find the last whole chunk object, and then the longest save that ends near it."""
        size, has_resume = self._schema.chunk_tokens, self._schema.has_resume
        # With full attention alone, an object that ends past `max_tokens` can be loaded in part.
        spare = 0 if has_resume else -max_tokens % size
        last = min(max_tokens + spare, self._namer.num_tokens)
        chunks_end = size * self._count_chunks(start // size, last // size)
        least = max(start + 1, FOLDER_TOKENS)
        # Windows and state need a resume object, and the nearest may lie before `chunks_end`.
        first = max(least, chunks_end - size + 1 if has_resume else chunks_end + 1)
        end = self._last_end(first, min(last, chunks_end + size - 1))
        if not end and has_resume:
            end = self._last_end(max(least, first - LOOK_BACK_TOKENS), first - 1)
        elif not end and chunks_end > start:
            end = chunks_end
        return Hit(min(end, max_tokens), end) if end else self._cause

    def _last_end(self, first: int, last: int) -> int:
        """The last position from `first` to `last` at which a save ended, or 0 if there is none.

        This checks only the objects in the `-ends` folders, and not the whole chunk objects before
        them.
        """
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
        """How many whole chunk objects are stored, given that it is from `low` to `high`.

        A prompt's later objects are evicted first, so the stored ones are assumed to form a prefix,
        and can be found by bisection. The first round asks only for the next object, which settles
        most misses.
        """
        size, counts = self._schema.chunk_tokens, [low + 1]
        while low < high:
            names = [self._namer.name(Kind.CHUNK, count * size) for count in counts]
            listed = list_names(self._medium, (name.folder for name in names))
            for count, name in zip(counts, names, strict=True):
                if not self._has(name, listed):
                    high = count - 1
                    break
                low = count
            counts = sorted(range(high, low, -max(math.ceil((high - low) / _CHUNKS_PER_ROUND), 1)))
        return low

    def _has(self, wanted: Name, listed: list[Name]) -> bool:
        """Whether all shards of an object are listed. If only another model's are, note that."""
        if wanted.shards_among(listed):
            return True
        models = {name.model for name in listed if name.prefix == wanted.prefix}
        if models and wanted.model not in models:
            self._cause = Miss.OTHER_WEIGHTS
        return False


class Finder(Unique):
    """The lookup half of `KVStore`, for an engine whose scheduler runs in a process without KV."""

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
        if not (hasattr(timeout_s, "__float__") and 0 < timeout_s < math.inf):
            raise ValueError(f"timeout_s must be a number above 0, not {timeout_s!r}")
        if size_bytes is not None and size_bytes < 0:
            raise ValueError(f"size_bytes must be at least 0, not {size_bytes}")
        self._schema, self._timeout_s, self._clock = schema, float(timeout_s), clock
        self._wake = on_progress or (lambda: None)
        self._medium = open_medium(location, size_bytes, self._timeout_s)
        self._counters = Counters(self._medium, schema.model_id)
        self._finders = ThreadPoolExecutor(_NUM_THREADS, "kvferry-store-find")
        self._back_off = -math.inf, Miss.TOO_SLOW
        """Until when lookups miss at once, and the cause that they are counted under."""
        self._lifetime = Lifetime("store")

    def find(
        self, prompt: Prompt, start: int = 0, max_tokens: int | None = None
    ) -> Job[Hit | None]:
        """Start to look for the longest stored prefix of `prompt`.

        `start` is the number of tokens that the caller has already: only a longer prefix counts.
        `max_tokens` is the most that it can use. By default that is all but the last token, which a
        model must run to get logits.

        The job's result is a `Hit` to pass to `load`, or None. For 5 s after the store has timed
        out or given an error, the result is None at once.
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
                job.finish()

        def on_end(was_late: bool) -> Hit | None:
            if was_late and not found:
                found.append(
                    self._fault(Miss.TOO_SLOW, f"a lookup took over {self._timeout_s:g} s")
                )
            if found and isinstance(found[0], Miss):
                self._counters.miss(found[0])
            return found[0] if found and isinstance(found[0], Hit) else None

        deadline_s, (back_off_until_s, cause) = self._clock() + self._timeout_s, self._back_off
        job = Job(on_end, self._wake, lambda: self._clock() > deadline_s)
        if most <= start or length < FOLDER_TOKENS:
            job.finish()
        elif self._clock() < back_off_until_s:
            found.append(cause)
            job.finish()
        else:
            self._finders.submit(search)
        return job

    def stats(self) -> StoreStats:
        """Return the counts of this instance's hits, misses and writes so far."""
        return self._counters.stats()

    def close(self) -> None:
        if self._lifetime.is_open:
            self._lifetime.is_closed = True
            self._finders.shutdown(wait=False, cancel_futures=True)
            self._counters.close(self._timeout_s)
            self._medium.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fault(self, cause: Miss, message: str) -> Miss:
        """Record an error, and stop lookups for a while if the medium is slow or unavailable."""
        self._counters.error(message)
        if cause in (Miss.TOO_SLOW, Miss.UNAVAILABLE):
            self._back_off = self._clock() + _BACK_OFF_S, cause
        return cause
