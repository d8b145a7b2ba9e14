"""vLLM's connector interface. vLLM makes one in its scheduler process, and one in each rank."""

import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import vllm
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
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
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
from kvferry.integrations.vllm import versions
from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.commands import Command, StoreReport
from kvferry.integrations.vllm.cores import on_all_cores
from kvferry.integrations.vllm.host_cache import MappableCache
from kvferry.integrations.vllm.identity import identify_for_store, identify_model
from kvferry.integrations.vllm.scheduler import SchedulerHalf
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.sharding import Sharding, has_drafter_kv, has_one_group, total_heads
from kvferry.integrations.vllm.stats import ConnectorMetrics, ConnectorStats
from kvferry.integrations.vllm.store.adapters import Adapters
from kvferry.integrations.vllm.store.lookups import Lookups
from kvferry.integrations.vllm.store.prompts import Prompts
from kvferry.integrations.vllm.store.rank import Place
from kvferry.integrations.vllm.store.saves import Saves
from kvferry.integrations.vllm.support import check_config, check_tables, why_no_store
from kvferry.integrations.vllm.worker import WorkerHalf
from kvferry.store import StoreStats
from kvferry.store.names import Schema
from kvferry.transport import load_key

log = logging.getLogger(__name__)

versions.check_hooks(KVConnectorBase_V1)

_IDLE_WAIT_S = 0.003
"""A step with nothing to compute waits this long for a load, where vLLM would spin against it."""


@dataclass
class _Step(KVConnectorMetadata):  # type: ignore[misc]
    commands: list[Command]
    is_idle: bool


@dataclass
class _Rank(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    model_id: str
    endpoint: str
    schema: Schema | None
    """None if the server uses no store."""


@dataclass
class _Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    store: StoreReport

    def aggregate(self, other: Self) -> "_Report":
        ours, theirs = self.store, other.store
        return _Report(StoreReport(ours.fell_short + theirs.fell_short, ours.saved + theirs.saved))


class KVFerryConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Hands a prompt's KV from the vLLM server that prefills it to the one that decodes.

    With a store, it also keeps KV there for any server that uses the same one, now or later.
    """

    supports_transfer_polling = True

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = _check(vllm_config)
        self._tables = versions.read_tables(kv_cache_config)
        check_tables(self._tables)
        _log_through_vllm()
        self._worker: WorkerHalf | None = None
        self._lookups: Lookups | None = None
        self._is_idle = False
        self._store_totals = StoreStats()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Any layout works, but head-major blocks move in the longest pieces.

        vLLM asks before it plans its cache, which is the first chance to refuse a model by name.
        """
        _check(vllm_config)
        return None if vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: object) -> object:
        return versions.cache_access()

    # In the scheduler's process

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], _Rank]) -> None:
        ranks = [metadata[place] for place in sorted(metadata)]
        key, endpoints = load_key(self._settings.key_file), [rank.endpoint for rank in ranks]
        saves = None
        # The ranks cannot decide this alone: vLLM may change our config after they start.
        if self._settings.store and (reason := why_no_store(self._vllm_config, self._tables)):
            log.warning("the store is not used with %s", reason)
        elif schema := ranks[0].schema:
            config, adapters = self._vllm_config, Adapters(self._settings.store_timeout_s)
            prompts = Prompts(adapters, config.num_prefill_lookahead_tokens, _hashes_media(config))
            self._lookups = Lookups(self._settings, schema, prompts)
            saves = Saves(self._tables, prompts, self, len(ranks))
        self._scheduler = SchedulerHalf(
            key,
            issue_ticket(key, ranks[0].model_id, Prompt(()), endpoints),
            self._tables,
            self,
            sends=self._kv_transfer_config.is_kv_producer,
            loads=self._kv_transfer_config.is_kv_consumer,
            draft_lookahead=self._vllm_config.num_prefill_lookahead_tokens,
            needs_zeros=self._kv_cache_config.needs_kv_cache_zeroing,
            lookups=self._lookups,
            saves=saves,
        )

    def cut_prompt(self, request: Request, length: int) -> None:
        versions.cut_prompt(request, length, self._vllm_config, self._kv_cache_config)

    def cache_all_but(self, request: Request, blocks: set[int]) -> None:
        self._kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
        self._kv_cache_manager.evict_blocks(blocks)

    def start_over(self, request: Request, num_good: int) -> None:
        """As vLLM does for a failed load under `recompute`. It then admits the request afresh."""
        if num_good:
            self._kv_cache_manager.cache_blocks(request, num_good)
        request.num_computed_tokens = 0
        self._kv_cache_manager.free(request)

    def blocks_of(self, request: Request) -> tuple[list[int], ...]:
        blocks: tuple[list[int], ...] = self._kv_cache_manager.get_block_ids(request.request_id)
        return blocks

    def hold(self, blocks: list[int]) -> Callable[[], None]:
        pool = self._kv_cache_manager.block_pool
        pool.touch(held := [pool.blocks[block] for block in blocks])
        return lambda: pool.free_blocks(reversed(held))  # so that a prefix outlasts its tail

    def has_pending_push_work(self) -> bool:
        """The ranks can report that a save has ended only while vLLM takes steps."""
        return self._scheduler.has_saves()

    def has_pending_block_frees(self) -> bool:
        """vLLM asks before it preempts a request."""
        return self._scheduler.ask_for_blocks()

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        is_stored = self._scheduler.is_fetching(request.request_id)
        source = CacheHitSource.DISK if is_stored else CacheHitSource.P2P
        return {source: num_external_tokens} if num_external_tokens else {}

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """vLLM zeroes the new blocks of any other group, and might do so after our copy."""
        return tuple(range(len(self._tables)))

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_missing = self._scheduler.count_missing(request, num_computed_tokens)
        return num_missing, bool(num_missing)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        block_ids = blocks.get_block_ids() if num_external_tokens else ()
        self._scheduler.allocated(request, block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _Step:
        # An empty step may hold up others: those behind it in a pipeline, or other engines' steps.
        parallel = self._vllm_config.parallel_config
        is_alone = parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
        is_idle = is_alone and not scheduler_output.total_num_scheduled_tokens
        state = scheduler_output.kv_connector_block_state
        snapshots = state.boundary_state_offloads if state else None
        commands = self._scheduler.take_commands(scheduler_output.num_scheduled_tokens, snapshots)
        return _Step(commands, is_idle)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.hear(report.store)
        finished, failed = connector_output.finished_recving, connector_output.failed_recving
        self._scheduler.loaded(finished or (), failed or ())

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish(request, block_ids)
        return params is not None, params

    # In each rank

    def get_mem_pool_context(self) -> MappableCache | None:
        size_bytes = self._kv_cache_config.kv_cache_tensors[0].size
        return MappableCache(size_bytes) if current_platform.is_cpu() else None

    @on_all_cores()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, tp, pp = self._vllm_config, get_tp_group(), get_pp_group()
        rank = pp.rank_in_group * tp.world_size + tp.rank_in_group
        modules, caches = config.compilation_config.static_forward_context, dict(kv_caches)
        for table in self._tables:
            if table.lifetime == "state":  # the layer has cut its raw block into tensors
                caches |= {name: modules[name].kv_cache for name in table.specs}
        blocks = Blocks(self._tables, caches, self._sharding())
        model_id = identify_model(config, self._settings.weights_id) if rank == 0 else None
        self._model_id: str = pp.broadcast_object(tp.broadcast_object(model_id))
        self._worker = WorkerHalf(
            blocks,
            self._model_id,
            self._settings.across_machines(get_ip()) if _spans_machines(config) else self._settings,
            rank=rank,
            num_ranks=pp.world_size * tp.world_size,
            engine_index=config.parallel_config.data_parallel_index,
            has_drafter=has_drafter_kv(config),
            place=self._place_in_store(blocks, rank),
        )
        log.info("rank %d hands off %s at %s", rank, self._model_id, self._worker.endpoint)

    def unregister_kv_caches(self) -> None:
        """vLLM would put new memory at the same addresses, while peers went on reading the old."""
        raise KVFerryError("KVFerryConnector does not support releasing the KV cache's memory")

    def get_handshake_metadata(self) -> _Rank:
        assert self._worker is not None
        store = self._worker.store
        return _Rank(self._model_id, self._worker.endpoint, store.schema if store else None)

    def bind_connector_metadata(self, connector_metadata: _Step) -> None:
        """Act here, before the forward pass: vLLM calls `start_load_kv` only after it."""
        super().bind_connector_metadata(connector_metadata)
        assert self._worker is not None
        if connector_metadata.commands:
            with on_all_cores():
                self._worker.run(connector_metadata.commands)
        self._is_idle = connector_metadata.is_idle

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._worker is not None
        finished = self._worker.take_finished(_IDLE_WAIT_S if self._is_idle else 0.0)
        self._is_idle = False  # vLLM also asks between steps, and must not be kept waiting then
        return KVConnectorTransferResults(
            finished_sending=finished.sent,
            finished_recving=finished.loaded,
            failed_recving=finished.failed,
        )

    def build_connector_worker_meta(self) -> _Report | None:
        report = self._worker.store.take_report() if self._worker and self._worker.store else None
        return _Report(report) if report else None

    def shutdown(self) -> None:
        if self._lookups is not None:
            self._lookups.close()
        if self._worker is not None:
            self._worker.close()

    def _place_in_store(self, blocks: Blocks, rank: int) -> Place | None:
        """Every rank must call this, since they exchange their layouts."""
        config, settings = self._vllm_config, self._settings
        if settings.store is None or why_no_store(config, self._tables):
            return None
        store_id = None
        if rank == 0:
            named = self._model_id, settings.weights_id, vllm.__version__
            store_id = identify_for_store(config, *named)
            log.info("KV is kept in the store %s, as %s", settings.store, store_id)
        own = store_id, blocks.memory.layouts
        stages = _gather(get_pp_group(), _gather(get_tp_group(), own))
        ids, layouts = zip(*(each for stage in stages for each in stage), strict=True)
        return Place(ids[0], layouts, rank)

    def _sharding(self) -> Sharding:
        config, tp = self._vllm_config, get_tp_group()
        modules = config.compilation_config.static_forward_context
        lifetimes = {name: table.lifetime for table in self._tables for name in table.specs}
        packed = [name for name in lifetimes if lifetimes[name] != "state"]
        return Sharding(
            tp_rank=tp.rank_in_group,
            tp_size=tp.world_size,
            total_heads=total_heads(config, self._tables),
            has_one_group=has_one_group(config),
            is_conv_dim_first=is_conv_state_dim_first(),
            classes={name: type(modules[name]).__name__ for name in lifetimes},
            packings={
                name: _packing(modules[name]) for name in packed if current_platform.is_cpu()
            },
        )

    # Whole prompts move between steps, so there is nothing to do layer by layer.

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


def _check(config: VllmConfig) -> Settings:
    check_config(config, current_platform.device_name)
    return Settings.read(config.kv_transfer_config.kv_connector_extra_config)


def _gather(group: Any, own: object) -> list[Any]:
    """What each rank of one of vLLM's groups passes, in their order."""
    gathered = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group.cpu_group)
    return gathered


def _hashes_media(config: VllmConfig) -> bool:
    """vLLM saves itself the hashing if none of its own caches would use the result."""
    media = config.model_config.multimodal_config
    return bool(
        config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)
    )


def _spans_machines(config: VllmConfig) -> bool:
    """Whether the server's ranks may be on several machines, as with `--nnodes` or Ray."""
    parallel = config.parallel_config
    is_on_ray = "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    return bool(parallel.nnodes > 1 or is_on_ray)


def _packing(layer: Any) -> str:
    """vLLM's CPU kernels reorder each block to suit the instruction set that they use."""
    kernel = getattr(layer, "isa", None) or layer.get_attn_backend().get_name()
    return f"vLLM's {kernel} blocks on {platform.machine()}"


def _log_through_vllm() -> None:
    """Or nobody would learn which transport is in use: vLLM shows only its own loggers."""
    ours, theirs = logging.getLogger("kvferry"), logging.getLogger("vllm")
    if not ours.handlers:
        ours.parent = theirs
