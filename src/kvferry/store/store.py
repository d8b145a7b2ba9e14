"""The store as one rank of an engine uses it: find, load and save."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvferry.handoff.ticket import MAX_RANKS, Prompt, read_prompt
from kvferry.memory import Event, KVMemory, PageLayout, page_lists
from kvferry.memory.arguments import as_int, wrong_type
from kvferry.memory.device import EndedEvent
from kvferry.memory.grid import make_grids, whole_pages, with_num_pages
from kvferry.store.directory import Directory
from kvferry.store.finder import DEFAULT_TIMEOUT_S, Finder, Hit
from kvferry.store.jobs import Job
from kvferry.store.loading import Load, Pages
from kvferry.store.names import FOLDER_TOKENS, Name, Namer, Schema
from kvferry.store.saving import Claims, Save
from kvferry.store.staging import Stagings
from kvferry.store.tally import Miss

_MAX_THREADS = 8
# A store that stays slower than this runs out of time, however steadily it delivers.
_MIN_BYTES_PER_S = 50e6
_SAVE_PATIENCE = 15
"""A save is given up after this many times `timeout_s` in which no save made progress."""


class KVStore(Finder):
    """KV in a directory or an S3 bucket that any number of processes share, verified when read.

    `location` is a path or `s3://BUCKET/PREFIX`. `model_id` is text that changes whenever the
    weights do, or any setting that changes KV. A directory holds at most `size_bytes`.

    Each rank has a store of its own. Ranks that hold the same planes may give the same `rank`, so
    that those are stored once. If ranks differ in their kinds of layer, give each `all_layouts`.

    No verb waits: each returns a `Job`. `on_progress` is called, on any thread, when one ends.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        memory: KVMemory,
        model_id: str,
        *,
        size_bytes: int | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        rank: int = 0,
        num_ranks: int = 1,
        all_layouts: Iterable[PageLayout] = (),
        on_progress: Callable[[], object] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not isinstance(memory, KVMemory):
            raise wrong_type("memory", "a KVMemory", memory)
        if not isinstance(model_id, str):
            raise wrong_type("model_id", "a string", model_id)
        self._shard = as_int(rank, "rank"), as_int(num_ranks, "num_ranks")
        if not 0 <= rank < num_ranks <= MAX_RANKS:
            raise ValueError(f"rank {rank} of {num_ranks}: there are from 1 to {MAX_RANKS} ranks")
        self._memory = memory
        self._grids = make_grids([with_num_pages(layout) for layout in memory.layouts])
        self._checker = page_lists.PagesInUse(self._grids)
        super().__init__(
            os.fspath(location),
            Schema.of(model_id, [*memory.layouts, *all_layouts]),
            size_bytes=None if size_bytes is None else as_int(size_bytes, "size_bytes"),
            timeout_s=timeout_s,
            on_progress=on_progress,
            clock=clock,
        )
        # A directory's threads copy, and need a core each. A bucket's mostly wait.
        is_local = isinstance(self._medium, Directory)
        count = min(len(os.sched_getaffinity(0)) + 1, _MAX_THREADS) if is_local else _MAX_THREADS
        row_sizes = {grid.row_bytes for grid in self._grids}
        self._stagings = Stagings(memory.device, 2 * count, row_sizes)
        self._readers = ThreadPoolExecutor(count, "kvferry-store-read")
        self._writers = ThreadPoolExecutor(count, "kvferry-store-write")
        self._claims = Claims(clock)
        self._lock = threading.Lock()
        self._loads: set[Job[Any]] = set()
        self._saves: set[Job[Any]] = set()
        if isinstance(self._medium, Directory):
            self._writers.submit(self._medium.remove_abandoned)

    def load(
        self,
        prompt: Prompt,
        hit: Hit,
        pages: page_lists.Pages,
        start: int = 0,
        after: Event | None = None,
    ) -> Job[int]:
        """Fill the pages from token `start` up to the hit's end, once `after` has ended.

        The result is the number of the prompt's tokens whose KV the pages then hold, verified.
        If that is fewer than the hit's, the rows of later tokens may hold anything. With windows
        or recurrent state it is the whole hit or 0.
        """
        namer, start = self._namer(prompt), as_int(start, "start")
        if not isinstance(hit, Hit):
            raise wrong_type("hit", "a Hit from find", hit)
        if not 0 <= start <= hit.num_tokens <= hit.saved_at <= namer.num_tokens:
            raise ValueError(f"cannot load {hit} from {start} in a prompt of {namer.num_tokens}")
        if self._schema.has_resume and hit.num_tokens != hit.saved_at:
            raise ValueError(f"windows and state load only where they were saved, not at {hit}")
        if start < hit.num_tokens and start % whole_pages(self._grids):
            raise ValueError(f"opaque pages are loaded whole, so a load cannot start at {start}")
        target = self._pages(pages, range(start, hit.num_tokens), after, is_written=True)
        load = Load(self._medium, self._schema, namer, hit, target, start)

        def on_end(was_late: bool) -> int:
            self._loads.discard(job)
            num_tokens, failure = load.num_tokens, load.failure
            if num_tokens > start or num_tokens == hit.num_tokens:
                self._tally.add(hits=1, hit_tokens=num_tokens - start)
            if was_late and num_tokens < hit.num_tokens and not failure:
                failure = Miss.TOO_SLOW, f"a load fell {self._timeout_s:g} s behind"
            if failure:
                self._tally.miss(self._fault(*failure))
            return num_tokens

        is_late = self._deadline(self._timeout_s, lambda: self._tally.read_bytes / _MIN_BYTES_PER_S)
        self._loads.add(job := Job(on_end, self._wake, is_late))
        for index in range(len(load.objects)):
            self._readers.submit(load.run, index, job, self._stagings, self._tally, self._discard)
        if not load.objects:
            job.cancel()
        return job

    def save(
        self, prompt: Prompt, pages: page_lists.Pages, after: Event | None = None
    ) -> Job[bool]:
        """Store the KV of all the prompt's tokens, once `after` has ended, unless it is there.

        Leave the pages as they are until the job is done, or cancel it. The result says whether
        it ran to its end. Recurrent state must be that after exactly these tokens.
        """
        namer = self._namer(prompt)
        source = self._pages(pages, range(namer.num_tokens), after, is_written=False)
        parts = self._stagings, self._claims, self._tally
        save = Save(self._medium, self._schema, namer, source, *parts)
        patience_s, is_too_short = (
            _SAVE_PATIENCE * self._timeout_s,
            namer.num_tokens < FOLDER_TOKENS,
        )

        def on_end(was_late: bool) -> bool:
            self._saves.discard(job)
            if save.error or (was_late and not save.is_complete):
                self._tally.add(failed_saves=1)
                self._tally.error(save.error or f"nothing could be written for {patience_s:g} s")
            elif not (save.is_complete or is_too_short):
                self._tally.add(cancelled_saves=1)
            return save.is_complete

        is_late = self._deadline(patience_s, lambda: patience_s * self._claims.num_settled)
        self._saves.add(job := Job(on_end, self._wake, is_late))
        if is_too_short:
            job.cancel()
        else:
            self._writers.submit(save.run, job, self._writers.submit)
        return job

    def close(self) -> None:
        """Cancel the loads, and wait for the saves. Idempotent."""
        if not self._lifetime.is_open:
            return
        for job in self._loads.copy():
            job.cancel()
        for job in self._saves.copy():
            job.result()
        for threads in (self._readers, self._writers):
            threads.shutdown(wait=False, cancel_futures=True)
        self._stagings.close()
        super().close()

    def _namer(self, prompt: Prompt) -> Namer:
        self._lifetime.check()
        return Namer(self._schema, read_prompt(prompt), *self._shard)

    def _pages(
        self, pages: page_lists.Pages, tokens: range, after: Event | None, *, is_written: bool
    ) -> Pages:
        lists = self._checker.read_lists(pages)
        with self._lock:
            self._checker.take(0, lists, tokens.stop, tokens, is_written)
            self._checker.free(0)
        return Pages(
            self._memory, list(zip(self._grids, lists, strict=True)), after or EndedEvent()
        )

    def _deadline(self, timeout_s: float, earned_s: Callable[[], float]) -> Callable[[], bool]:
        """Whether a job is late. Progress earns it time, even that of the jobs ahead of it."""
        deadline_s, counted_s = self._clock() + timeout_s, earned_s()

        def is_late() -> bool:
            nonlocal deadline_s, counted_s
            now_s, total_s = self._clock(), earned_s()
            deadline_s = min(deadline_s + total_s - counted_s, now_s + timeout_s)
            counted_s = total_s
            return now_s > deadline_s

        return is_late

    def _discard(self, name: Name) -> None:
        """At once, and not on the writers' threads, where it could delete the replacement."""
        self._claims.note_damage(name)
        with contextlib.suppress(OSError):
            self._medium.delete(name.path)
