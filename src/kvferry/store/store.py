"""`KVStore`: the store as one rank of an engine uses it. It inherits `find` from `finder.py`."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvferry.handoff.prompt import Prompt, read_prompt
from kvferry.handoff.ticket import MAX_RANKS
from kvferry.memory import Event, KVMemory, PageLayout, page_lists
from kvferry.memory.arguments import as_int, wrong_type
from kvferry.memory.device import EndedEvent
from kvferry.memory.grid import NoSuchPageError, make_grids, whole_pages, with_num_pages
from kvferry.memory.pool import find_pool
from kvferry.store.directory import Directory
from kvferry.store.finder import DEFAULT_TIMEOUT_S, Finder, Hit
from kvferry.store.jobs import Job
from kvferry.store.loading import Load
from kvferry.store.names import FOLDER_TOKENS, Namer, Schema
from kvferry.store.pages import CallerPages
from kvferry.store.resources import Resources
from kvferry.store.saving import Save
from kvferry.store.staging import StagingBuffers
from kvferry.store.stats import Miss
from kvferry.store.write_tracker import WriteTracker

_MAX_THREADS = 8
# A load times out if the store stays slower than this, even though data keeps arriving.
_MIN_BYTES_PER_S = 50e6
_SAVE_TIMEOUT_FACTOR = 15
"""A save is given up after this many times `timeout_s` in which no save made progress."""


class KVStore(Finder):
    """Saves the KV of prompts in a directory or an S3 bucket, and loads it back, verified.

    Any number of processes may share one location. `find`, `load` and `save` return a `Job` at
    once, and do their work on background threads. They raise only for wrong arguments or a closed
    store. A fault of the directory or the bucket gives a smaller result, and shows in `stats`. Call
    `close` when done, or use the store in a `with` block.

    - `location` is a directory, which is created if it is missing, or `s3://BUCKET/PREFIX`.
    - `memory` says where this rank's pages lie: `cache.memory`, or `KVMemory.from_tensors(...)`.
    - `model_id` is text that changes whenever the weights do, or any setting that changes KV.
    - `size_bytes` is the most that a directory may hold, over all processes. The default is 100
      GiB. It cannot be given for a bucket.
    - `timeout_s` is how long a lookup may take, and how long a load may stall or fall behind
      50 MB/s. A save fails after 15 times as long without progress.
    - `rank` and `num_ranks` name this rank's share of the model. Each rank has a `KVStore` of its
      own. Ranks with the same planes may give the same `rank`, so that those are stored once.
    - `all_layouts` is needed only if the ranks differ in their kinds of layer, as pipeline stages
      may. Give each rank the `memory.layouts` of all ranks.
    - `on_progress` is called, on any thread, whenever a job ends.
    - `clock` gives the time in seconds for deadlines, and is there for tests.

    Raises `KVFerryError` if the location cannot be used. A bucket is not contacted until the first
    job.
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
        if on_progress is not None and not callable(on_progress):
            raise wrong_type("on_progress", "a function or None", on_progress)
        self._shard = as_int(rank, "rank"), as_int(num_ranks, "num_ranks")
        if not 0 <= rank < num_ranks <= MAX_RANKS:
            raise ValueError(f"rank {rank} of {num_ranks}: there can be 1 to {MAX_RANKS} ranks")
        self._memory = memory
        self._grids = make_grids([with_num_pages(layout) for layout in memory.layouts])
        self._pools = [
            find_pool(max(each.bases)) if each.num_pages is None else None
            for each in memory.layouts
        ]
        self._checker = page_lists.PagesInUse(self._grids)
        super().__init__(
            os.fspath(location),
            Schema.of(model_id, [*memory.layouts, *all_layouts]),
            size_bytes=None if size_bytes is None else as_int(size_bytes, "size_bytes"),
            timeout_s=timeout_s,
            on_progress=on_progress,
            clock=clock,
        )
        # With a directory each thread keeps a core busy copying. With a bucket they mostly wait.
        is_local = isinstance(self._medium, Directory)
        count = min(len(os.sched_getaffinity(0)) + 1, _MAX_THREADS) if is_local else _MAX_THREADS
        row_sizes = {grid.row_bytes for grid in self._grids}
        buffers = StagingBuffers(memory.device, 2 * count, row_sizes)
        writes = WriteTracker(clock)
        self._shared = Resources(self._medium, self._schema, buffers, writes, self._counters, clock)
        self._readers = ThreadPoolExecutor(count, "kvferry-store-read")
        self._writers = ThreadPoolExecutor(count, "kvferry-store-write")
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
        """Start to load the KV of the tokens from `start` up to `hit.num_tokens` into `pages`.

        - `hit` is what `find` returned for this prompt, on this rank or another.
        - `pages` has one list of page numbers for each layer group, starting at the prompt's first
          token. Keep the pages until the job is done, or cancel it.
        - `start` is the number of tokens whose KV the pages hold already. With opaque pages it must
          lie on a page boundary.
        - `after` is an event that ends when the pages may be overwritten. None means at once.

        The job's result is the number of the prompt's tokens whose KV the pages then hold,
        verified, counting the first `start`. Commit no more than that, since the rows of later
        tokens may hold anything. With sliding windows or recurrent state, the result is either
        `hit.num_tokens` or 0.

        Raises `ValueError` if the hit or `start` does not fit the prompt, or if pages are missing
        or named twice, and `KVFerryError` if a page lies outside the memory.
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
        load = Load(self._shared, namer, target, hit, start)

        def on_end(was_late: bool) -> int:
            self._loads.discard(job)
            num_tokens, failure = load.num_tokens, load.failure
            if num_tokens > start or num_tokens == hit.num_tokens:
                self._counters.add(hits=1, hit_tokens=num_tokens - start)
            if was_late and num_tokens < hit.num_tokens and not failure:
                failure = Miss.TOO_SLOW, f"a load fell {self._timeout_s:g} s behind"
            if failure:
                self._counters.miss(self._fault(*failure))
            return num_tokens

        def is_late() -> bool:
            # Other loads move the deadline out, so that alone would never end a read that hangs.
            return is_behind() or load.stalled_s > self._timeout_s

        is_behind = self._deadline(
            self._timeout_s, lambda: self._counters.read_bytes / _MIN_BYTES_PER_S
        )
        self._loads.add(job := Job(on_end, self._wake, is_late))
        load.start(job, self._readers.submit)
        return job

    def save(
        self, prompt: Prompt, pages: page_lists.Pages, after: Event | None = None
    ) -> Job[bool]:
        """Start to save the KV of all the prompt's tokens. What is stored already is skipped.

        - `pages` has one list of page numbers for each layer group, starting at the prompt's first
          token. Leave the pages as they are until the job is done, or cancel it. Recurrent state
          must be the state after exactly these tokens.
        - `after` is an event that ends when the KV has been written. None means that it is written
          already.

        The job's result is True if the save ran to its end. It is False if the save failed or was
        cancelled, and for a prompt of fewer than 32 tokens, which is never stored.

        Raises `ValueError` if pages are missing or named twice, and `KVFerryError` if one lies
        outside the memory.
        """
        namer = self._namer(prompt)
        source = self._pages(pages, range(namer.num_tokens), after, is_written=False)
        save = Save(self._shared, namer, source)
        timeout_s = _SAVE_TIMEOUT_FACTOR * self._timeout_s
        is_too_short = namer.num_tokens < FOLDER_TOKENS

        def on_end(was_late: bool) -> bool:
            self._saves.discard(job)
            if save.error or (was_late and not save.is_complete):
                self._counters.add(failed_saves=1)
                self._counters.error(save.error or f"nothing could be written for {timeout_s:g} s")
            elif not (save.is_complete or is_too_short):
                self._counters.add(cancelled_saves=1)
            return save.is_complete

        is_late = self._deadline(timeout_s, lambda: timeout_s * self._shared.writes.num_stored)
        self._saves.add(job := Job(on_end, self._wake, is_late))
        if is_too_short:
            job.finish()
        else:
            self._writers.submit(save.run, job, self._writers.submit)
        return job

    def close(self) -> None:
        """Cancel the loads, wait for the saves, and stop the threads. Closing twice is safe."""
        if not self._lifetime.is_open:
            return
        for job in self._loads.copy():
            job.cancel()
        for job in self._saves.copy():
            job.result()
        for threads in (self._readers, self._writers):
            threads.shutdown(wait=False, cancel_futures=True)
        self._shared.buffers.close()
        super().close()

    def _namer(self, prompt: Prompt) -> Namer:
        self._lifetime.check()
        return Namer(self._schema, read_prompt(prompt), *self._shard)

    def _pages(
        self, pages: page_lists.Pages, tokens: range, after: Event | None, *, is_written: bool
    ) -> CallerPages:
        """Check a caller's page lists. Unlike a transceiver, the store keeps no record of them."""
        if after is not None and not callable(getattr(after, "synchronize", None)):
            raise wrong_type("after", "an event, such as `record_event` gives", after)
        lists = self._checker.read_lists(pages)
        with self._lock:
            self._checker.take(0, lists, tokens.stop, tokens, is_written)
            self._checker.free(0)
        # The checker allows every page that a pool could grow to, but only some have memory now.
        for grid, listed in zip(self._grids, lists, strict=True):
            parts = grid.needed(tokens.stop, 0, tokens.stop, tokens.start)
            if parts and (pool := self._pools[grid.group]):
                page = int(grid.pages_of(listed, parts).max())
                if grid.end_of(page) > pool.base + pool.size_bytes:
                    raise NoSuchPageError(f"page {page} is past the end of its pool")
        return CallerPages(
            self._memory, list(zip(self._grids, lists, strict=True)), after or EndedEvent()
        )

    def _deadline(self, timeout_s: float, earned_s: Callable[[], float]) -> Callable[[], bool]:
        """Return a function that says whether a job is late.

        The job starts with `timeout_s`. Whenever `earned_s` rises, the deadline moves out by as
        much, but never further than `timeout_s` from now. `earned_s` measures the progress of all
        jobs of a kind, so that one does not time out merely because it waits behind others.
        """
        deadline_s, counted_s = self._clock() + timeout_s, earned_s()

        def is_late() -> bool:
            nonlocal deadline_s, counted_s
            now_s, total_s = self._clock(), earned_s()
            deadline_s = min(deadline_s + total_s - counted_s, now_s + timeout_s)
            counted_s = total_s
            return now_s > deadline_s

        return is_late
