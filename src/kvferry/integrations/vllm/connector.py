"""`KVFerryConnector`: vLLM's connector hooks, forwarded to the scheduler or worker connector."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt, issue_ticket
from kvferry.integrations.vllm import ranks, versions
from kvferry.integrations.vllm.commands import Command, StoreReport
from kvferry.integrations.vllm.cores import on_all_cores
from kvferry.integrations.vllm.host_cache import MappableCache
from kvferry.integrations.vllm.identity import identify_media
from kvferry.integrations.vllm.scheduler import SchedulerConnector
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.sharding import has_drafter_kv
from kvferry.integrations.vllm.stats import ConnectorMetrics, ConnectorStats
from kvferry.integrations.vllm.store.adapters import Adapters
from kvferry.integrations.vllm.store.lookups import Lookups
from kvferry.integrations.vllm.store.prompts import Prompts
from kvferry.integrations.vllm.store.saves import Saves
from kvferry.integrations.vllm.support import check_config, check_tables, why_no_store
from kvferry.integrations.vllm.worker import WorkerConnector
from kvferry.store import StoreStats
from kvferry.store.names import Schema
from kvferry.transport import load_key

log = logging.getLogger(__name__)

versions.check_hooks(KVConnectorBase_V1)

_IDLE_WAIT_S = 0.003
"""How long a step with no tokens waits for a load to end. Without the wait, vLLM would run empty
steps in a busy loop, and take CPU time from the copy."""


@dataclass
class _StepMetadata(KVConnectorMetadata):  # type: ignore[misc]
    commands: list[Command]
    is_idle: bool
    """True if the step runs no tokens and delays nothing else, so a rank may wait in it."""


@dataclass
class _HandshakeMetadata(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    model_id: str
    endpoint: str
    schema: Schema | None
    """How the store names this model's objects. None if the rank uses no store."""


@dataclass
class _WorkerMetadata(KVConnectorWorkerMetadata):  # type: ignore[misc]
    store: StoreReport

    def aggregate(self, other: Self) -> "_WorkerMetadata":
        ours, theirs = self.store, other.store
        return _WorkerMetadata(
            StoreReport(ours.fell_short + theirs.fell_short, ours.saved + theirs.saved)
        )


class KVFerryConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """A vLLM KV connector that hands KV from a prefill to a decode server, and keeps it in a store.

    vLLM creates it, once in its scheduler process and once in each rank. To select it, pass
    `--kv-transfer-config` with `"kv_connector": "KVFerryConnector"`,
    `"kv_connector_module_path": "kvferry.integrations.vllm"` and a `kv_role`: `kv_producer` for
    prefill, `kv_consumer` for decode, or `kv_both`. Its settings go in `kv_connector_extra_config`.
    With the `store` setting, a server of any role also saves its KV to the store, and loads what it
    or another server has saved there.

    Start-up raises `KVFerryError` if a setting is invalid, or if the connector does not support the
    version of vLLM, the platform, the model's kind of cache or one of the server's flags.
    """

    supports_transfer_polling = True

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = _read_settings(vllm_config)
        self._tables = versions.read_tables(kv_cache_config)
        check_tables(self._tables)
        _log_through_vllm()
        self._worker: WorkerConnector | None = None
        self._lookups: Lookups | None = None
        self._is_idle = False
        self._store_totals = StoreStats()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Ask for head-major blocks. Any layout works, but these are copied in the longest pieces.

        vLLM calls this before it plans its cache, so it is also the first chance to refuse an
        unsupported configuration with a clear error.
        """
        _read_settings(vllm_config)
        return None if vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: object) -> object:
        return versions.cache_access()

    # Scheduler-side hooks

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], _HandshakeMetadata]
    ) -> None:
        """Create the scheduler connector, whose tickets must name every rank's endpoint."""
        workers = [metadata[pp_and_tp_rank] for pp_and_tp_rank in sorted(metadata)]
        key, endpoints = load_key(self._settings.key_file), [each.endpoint for each in workers]
        media_id, saves = identify_media(self._vllm_config), None
        # The ranks have checked this too, but vLLM may change the scheduler's config after that.
        if self._settings.store and (reason := why_no_store(self._vllm_config, self._tables)):
            log.warning("the store is not used with %s", reason)
        elif schema := workers[0].schema:
            config, adapters = self._vllm_config, Adapters(self._settings.store_timeout_s)
            prompts = Prompts(adapters, config.num_prefill_lookahead_tokens, media_id is not None)
            self._lookups = Lookups(self._settings, schema, prompts)
            saves = Saves(self._tables, prompts, self, len(workers))
        self._scheduler = SchedulerConnector(
            key,
            issue_ticket(key, workers[0].model_id, Prompt(()), endpoints),
            self._tables,
            self,
            sends=self._kv_transfer_config.is_kv_producer,
            loads=self._kv_transfer_config.is_kv_consumer,
            draft_lookahead=self._vllm_config.num_prefill_lookahead_tokens,
            needs_zeros=self._kv_cache_config.needs_kv_cache_zeroing,
            media_id=media_id,
            lookups=self._lookups,
            saves=saves,
        )

    def has_pending_push_work(self) -> bool:
        """Keep vLLM stepping during a save, since a rank can report its end only in a step."""
        return self._scheduler.has_pending_saves()

    def has_pending_block_frees(self) -> bool:
        """vLLM calls this before it preempts a request, so it also signals a lack of blocks."""
        return self._scheduler.ask_for_blocks()

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        is_stored = self._scheduler.is_loading_from_store(request.request_id)
        source = CacheHitSource.DISK if is_stored else CacheHitSource.P2P
        return {source: num_external_tokens} if num_external_tokens else {}

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """Name every group: vLLM zeroes the new blocks of the others, perhaps after our copy."""
        return tuple(range(len(self._tables)))

    def on_new_request(self, request: Request) -> None:
        self._scheduler.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_external = self._scheduler.count_external_tokens(request, num_computed_tokens)
        # Every load is asynchronous. Under asynchronous scheduling, vLLM would learn of a failed
        # synchronous load only after it had sampled a token from the bad KV.
        return num_external, bool(num_external)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        block_ids = blocks.get_block_ids() if num_external_tokens else ()
        self._scheduler.update_state_after_alloc(request, block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _StepMetadata:
        # Waiting in an empty step would delay later steps under PP, and other engines under DP.
        parallel = self._vllm_config.parallel_config
        is_alone = parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
        is_idle = is_alone and not scheduler_output.total_num_scheduled_tokens
        state = scheduler_output.kv_connector_block_state
        snapshots = state.boundary_state_offloads if state else None
        commands = self._scheduler.take_commands(scheduler_output.num_scheduled_tokens, snapshots)
        return _StepMetadata(commands, is_idle)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.on_store_report(report.store)
        finished, failed = connector_output.finished_recving, connector_output.failed_recving
        self._scheduler.on_loads_finished(finished or (), failed or ())

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.request_finished(request, block_ids)
        return params is not None, params

    # Not vLLM's hooks: the scheduler connector calls these, as `VllmScheduler` and `BlockPool`.

    def truncate_prompt(self, request: Request, length: int) -> None:
        versions.truncate_prompt(request, length, self._vllm_config, self._kv_cache_config)

    def cache_blocks_except(self, request: Request, blocks: set[int]) -> None:
        self._kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
        self._kv_cache_manager.evict_blocks(blocks)

    def restart_request(self, request: Request, num_valid: int) -> None:
        """Reset the request, as vLLM does after a failed load under `recompute`."""
        if num_valid:
            self._kv_cache_manager.cache_blocks(request, num_valid)
        request.num_computed_tokens = 0
        self._kv_cache_manager.free(request)

    def blocks_of(self, request: Request) -> tuple[list[int], ...]:
        blocks: tuple[list[int], ...] = self._kv_cache_manager.get_block_ids(request.request_id)
        return blocks

    def hold(self, blocks: list[int]) -> Callable[[], None]:
        pool = self._kv_cache_manager.block_pool
        pool.touch(held := [pool.blocks[block] for block in blocks])
        return lambda: pool.free_blocks(reversed(held))  # so that a prompt's end is evicted first

    # Worker-side hooks

    def get_mem_pool_context(self) -> MappableCache | None:
        size_bytes = self._kv_cache_config.kv_cache_tensors[0].size
        return MappableCache(size_bytes) if current_platform.is_cpu() else None

    @on_all_cores()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Create the worker connector, which starts listening for peers."""
        config, settings, rank = self._vllm_config, self._settings, ranks.own_rank()
        blocks = ranks.read_blocks(config, self._tables, kv_caches)
        self._model_id = ranks.share_model_id(config, settings)
        store_layout = None
        if settings.store and not why_no_store(config, self._tables):
            store_layout = ranks.share_store_layout(config, settings, self._model_id, blocks)
        self._worker = WorkerConnector(
            blocks,
            self._model_id,
            settings.across_machines(get_ip()) if ranks.spans_machines(config) else settings,
            rank=rank,
            num_ranks=ranks.count_ranks(),
            engine_index=config.parallel_config.data_parallel_index,
            has_drafter=has_drafter_kv(config),
            store_layout=store_layout,
        )
        log.info("rank %d hands off %s at %s", rank, self._model_id, self._worker.endpoint)

    def unregister_kv_caches(self) -> None:
        """Refuse: vLLM would map new memory at the same addresses, while peers read the old."""
        raise KVFerryError("KVFerryConnector does not support releasing the KV cache's memory")

    def get_handshake_metadata(self) -> _HandshakeMetadata:
        assert self._worker is not None
        store = self._worker.store
        return _HandshakeMetadata(
            self._model_id, self._worker.endpoint, store.schema if store else None
        )

    def bind_connector_metadata(self, connector_metadata: _StepMetadata) -> None:
        """Run the commands now: vLLM calls `start_load_kv` only after the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        assert self._worker is not None
        if connector_metadata.commands:
            with on_all_cores():
                self._worker.run(connector_metadata.commands)
        self._is_idle = connector_metadata.is_idle

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._worker is not None
        finished = self._worker.take_finished(_IDLE_WAIT_S if self._is_idle else 0.0)
        self._is_idle = False  # vLLM also calls this between steps, where it must not block
        return KVConnectorTransferResults(
            finished_sending=finished.sent,
            finished_recving=finished.loaded,
            failed_recving=finished.failed,
        )

    def build_connector_worker_meta(self) -> _WorkerMetadata | None:
        report = self._worker.store.take_report() if self._worker and self._worker.store else None
        return _WorkerMetadata(report) if report else None

    def shutdown(self) -> None:
        if self._lookups is not None:
            self._lookups.close()
        if self._worker is not None:
            self._worker.close()

    # A copy covers all layers and runs beside vLLM's steps, so these hooks have nothing to do.

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None: ...

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, *args: object, **kwargs: object) -> None: ...

    def wait_for_save(self) -> None: ...

    # Statistics

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        outcomes = None if self._worker is None else self._worker.take_outcomes()
        store = self._worker.store if self._worker else self._lookups
        totals = store.take_stats() if store else None
        if not outcomes and totals is None:
            return None
        stats = ConnectorStats.of(outcomes) if outcomes else ConnectorStats()
        if totals is not None:
            stats.add_store(self._store_totals, totals)
            self._store_totals = totals
        return stats

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        stats = ConnectorStats()
        stats.data.update(data or {})
        return stats

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> ConnectorMetrics:
        return ConnectorMetrics(*arguments)


def _read_settings(config: VllmConfig) -> Settings:
    """Raise `KVFerryError` if the configuration is unsupported or a setting is invalid."""
    check_config(config, current_platform.device_name)
    return Settings.read(config.kv_transfer_config.kv_connector_extra_config)


def _log_through_vllm() -> None:
    """Send kvferry's log records to vLLM's logger, because vLLM configures only its own."""
    ours, theirs = logging.getLogger("kvferry"), logging.getLogger("vllm")
    if not ours.handlers:
        ours.parent = theirs
