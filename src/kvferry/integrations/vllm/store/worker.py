"""Runs the store's loads and saves on one rank's KV cache, for the worker connector."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.commands import (
    CancelSave,
    StoreCommand,
    StoreLoad,
    StoreReport,
    StoreSave,
)
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.store.prompts import first_tokens
from kvferry.memory import PageLayout, record_event
from kvferry.store import Job, KVStore, StoreStats
from kvferry.store.names import Schema


class StoreLayout(NamedTuple):
    """How an engine's KV is divided between its ranks, and which of them this one is."""

    model_id: str
    """The model's id in the store, from `identify_for_store`."""
    layouts: Sequence[Sequence[PageLayout]]
    """For each rank of the engine, the layouts of its layer groups."""
    rank: int


class StoreWorker:
    def __init__(
        self,
        blocks: Blocks,
        settings: Settings,
        engine: StoreLayout,
        on_progress: Callable[[], object],
    ) -> None:
        assert settings.store is not None
        # Ranks that have the same layers and heads, as with MLA, count as one rank of the store.
        # All of them load, but only the first saves.
        groups = [tuple(layout.group for layout in each) for each in engine.layouts]
        shards, own = list(dict.fromkeys(groups)), groups[engine.rank]
        self._is_writer = groups.index(own) == engine.rank
        all_layouts = [layout for each in engine.layouts for layout in each]
        self.schema = Schema.of(engine.model_id, all_layouts)
        self._blocks = blocks
        self._store = KVStore(
            settings.store,
            blocks.memory,
            engine.model_id,
            size_bytes=settings.store_size_bytes,
            timeout_s=settings.store_timeout_s,
            rank=shards.index(own),
            num_ranks=len(shards),
            all_layouts=all_layouts,
            on_progress=on_progress,
        )
        self._loading: dict[str, tuple[StoreLoad, Job[int] | None]] = {}
        """By request id. The job is None if the command had no hit."""
        self._saving: dict[int, list[Job[bool]]] = {}
        self._report = StoreReport()
        self._has_new_stats = False

    def run(self, command: StoreCommand) -> None:
        match command:
            case StoreLoad():
                self._loading[command.request_id] = command, self._load(command)
            case StoreSave():
                self._saving[command.save_id] = self._save(command) if self._is_writer else []
            case CancelSave(save_id):
                for job in self._saving.get(save_id, ()):
                    job.cancel()

    def is_loading(self, request_id: str) -> bool:
        return request_id in self._loading

    def has_loads(self) -> bool:
        return bool(self._loading)

    def cancel_load(self, request_id: str) -> None:
        if job := self._loading[request_id][1]:
            job.cancel()

    def poll(self) -> list[str]:
        """Return the ids of the requests whose loads have ended, and update the report.

        Call this on the thread that runs the model, because it may zero blocks on that stream.
        """
        loaded = [name for name, (_, job) in self._loading.items() if job is None or job.done()]
        for request_id in loaded:
            load, job = self._loading.pop(request_id)
            num_valid = job.result() if job else 0
            if load.hit is None or num_valid < load.hit.num_tokens:
                # Unverified bytes may read as NaN, which attention's mask does not always hide.
                self._blocks.zero_from(load.blocks, max(num_valid, load.start))
                self._report.fell_short.append((request_id, num_valid))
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
        """Return the store's running totals, or None if no job has ended since the last call."""
        has_news, self._has_new_stats = self._has_new_stats, False
        return self._store.stats() if has_news else None

    def close(self) -> None:
        """Wait for the saves that are under way."""
        self._store.close()

    def _load(self, load: StoreLoad) -> Job[int] | None:
        if load.hit is None:
            return None
        self._blocks.zero(load.to_zero)
        # The copy must wait for the zeroing, and for any earlier step that writes to these blocks.
        after = record_event(self._blocks.memory.device)
        pages = self._blocks.pages(load.blocks)
        return self._store.load(load.prompt, load.hit, pages, load.start, after)

    def _save(self, save: StoreSave) -> list[Job[bool]]:
        after, pages = record_event(self._blocks.memory.device), self._blocks.pages(save.blocks)
        return [self._store.save(first_tokens(save.prompt, end), pages, after) for end in save.ends]
