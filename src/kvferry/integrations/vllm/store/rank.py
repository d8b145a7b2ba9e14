"""The store's loads and saves in one of vLLM's ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.commands import Abandon, Fetch, Save, StoreReport
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.store.prompts import first_tokens
from kvferry.memory import PageLayout, record_event
from kvferry.store import Job, KVStore, StoreStats
from kvferry.store.names import Schema


class Place(NamedTuple):
    """Which part of which model's KV a rank holds."""

    model_id: str
    layouts: Sequence[Sequence[PageLayout]]
    """Those of every rank of the engine."""
    rank: int


class StoreRank:
    def __init__(
        self, blocks: Blocks, settings: Settings, place: Place, on_progress: Callable[[], object]
    ) -> None:
        assert settings.store is not None
        # Ranks that hold the same planes, as with MLA, are one shard. The first of them writes it.
        planes = [tuple(layout.group for layout in each) for each in place.layouts]
        shards, own = list(dict.fromkeys(planes)), planes[place.rank]
        self._is_writer = planes.index(own) == place.rank
        all_layouts = [layout for each in place.layouts for layout in each]
        self.schema = Schema.of(place.model_id, all_layouts)
        self._blocks = blocks
        self._store = KVStore(
            settings.store,
            blocks.memory,
            place.model_id,
            size_bytes=settings.store_size_bytes,
            timeout_s=settings.store_timeout_s,
            rank=shards.index(own),
            num_ranks=len(shards),
            all_layouts=all_layouts,
            on_progress=on_progress,
        )
        self.loading: dict[str, tuple[Fetch, Job[int] | None]] = {}
        self._saving: dict[int, list[Job[bool]]] = {}
        self._report = StoreReport()
        self._has_new_stats = False

    def run(self, command: Fetch | Save | Abandon) -> None:
        match command:
            case Fetch():
                self.loading[command.request_id] = command, self._load(command)
            case Save():
                self._saving[command.save_id] = self._save(command) if self._is_writer else []
            case Abandon(save_id):
                for job in self._saving.get(save_id, ()):
                    job.cancel()

    def cancel(self, request_id: str) -> None:
        if job := self.loading[request_id][1]:
            job.cancel()

    def poll(self) -> list[str]:
        """Return the requests whose loads have ended. Call it on the thread that runs the model."""
        loaded = [name for name, (_, job) in self.loading.items() if job is None or job.done()]
        for request_id in loaded:
            fetch, job = self.loading.pop(request_id)
            num_good = job.result() if job else 0
            if fetch.hit is None or num_good < fetch.hit.num_tokens:
                # Bytes that were not verified may read as NaN, which a mask does not always hide.
                self._blocks.zero_from(fetch.blocks, max(num_good, fetch.start))
                self._report.fell_short.append((request_id, num_good))
        saved = [name for name, jobs in self._saving.items() if all(job.done() for job in jobs)]
        for save_id in saved:
            del self._saving[save_id]
            self._report.saved.append(save_id)
        self._has_new_stats |= bool(loaded or saved)
        return loaded

    def take_report(self) -> StoreReport | None:
        if not (self._report.fell_short or self._report.saved):
            return None
        report, self._report = self._report, StoreReport()
        return report

    def take_stats(self) -> StoreStats | None:
        """The totals, if they may have changed since the last call."""
        has_news, self._has_new_stats = self._has_new_stats, False
        return self._store.stats() if has_news else None

    def close(self) -> None:
        """Wait for the saves that are under way."""
        self._store.close()

    def _load(self, fetch: Fetch) -> Job[int] | None:
        if fetch.hit is None:
            return None
        self._blocks.zero(fetch.to_zero)
        # An earlier step, too, may still be writing to these blocks.
        after = record_event(self._blocks.memory.device)
        pages = self._blocks.pages(fetch.blocks)
        return self._store.load(fetch.prompt, fetch.hit, pages, fetch.start, after)

    def _save(self, save: Save) -> list[Job[bool]]:
        after, pages = record_event(self._blocks.memory.device), self._blocks.pages(save.blocks)
        return [self._store.save(first_tokens(save.prompt, end), pages, after) for end in save.ends]
