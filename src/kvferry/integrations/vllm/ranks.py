"""Reads from vLLM's process groups and layers which part of the model this rank has.

These functions run in each rank at start-up. Those that say so are collectives: every rank of the
engine must call them, in the same order.
"""

import logging
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.identity import identify_for_store, identify_model
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.sharding import Sharding, has_one_group, total_heads
from kvferry.integrations.vllm.store.worker import StoreLayout
from kvferry.integrations.vllm.tables import BlockTable

log = logging.getLogger(__name__)


def own_rank() -> int:
    """Return this rank's index within its engine, counting by PP stage and then by TP rank."""
    tp, pp = get_tp_group(), get_pp_group()
    return int(pp.rank_in_group * tp.world_size + tp.rank_in_group)


def count_ranks() -> int:
    return int(get_pp_group().world_size * get_tp_group().world_size)


def spans_machines(config: VllmConfig) -> bool:
    """Return whether the server's ranks may be on several machines, as with `--nnodes` or Ray."""
    parallel = config.parallel_config
    is_on_ray = "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    return bool(parallel.nnodes > 1 or is_on_ray)


def read_blocks(
    config: VllmConfig, tables: Sequence[BlockTable], kv_caches: Mapping[str, torch.Tensor]
) -> Blocks:
    """Describe the tensors that vLLM passes to `register_kv_caches`."""
    modules, caches = config.compilation_config.static_forward_context, dict(kv_caches)
    for table in tables:
        # `kv_caches` has a recurrent layer's state as raw bytes. The layer has the typed tensors.
        if table.lifetime == "state":
            caches |= {name: modules[name].kv_cache for name in table.specs}
    return Blocks(tables, caches, _read_sharding(config, tables))


def share_model_id(config: VllmConfig, settings: Settings) -> str:
    """A collective. Only rank 0 hashes the weight files, and it tells the others the result."""
    model_id = identify_model(config, settings.weights_id) if own_rank() == 0 else None
    return str(get_pp_group().broadcast_object(get_tp_group().broadcast_object(model_id)))


def share_store_layout(
    config: VllmConfig, settings: Settings, model_id: str, blocks: Blocks
) -> StoreLayout:
    """A collective. Every rank learns the model's id in the store, and all the ranks' layouts."""
    rank, store_id = own_rank(), None
    if rank == 0:
        store_id = identify_for_store(config, model_id, settings.weights_id, vllm.__version__)
        log.info("KV is kept in the store %s, as %s", settings.store, store_id)
    own = store_id, blocks.memory.layouts
    stages = _all_gather(get_pp_group(), _all_gather(get_tp_group(), own))
    ids, layouts = zip(*(each for stage in stages for each in stage), strict=True)
    return StoreLayout(ids[0], layouts, rank)


def _all_gather(group: Any, own: object) -> list[Any]:
    gathered = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group.cpu_group)
    return gathered


def _read_sharding(config: VllmConfig, tables: Sequence[BlockTable]) -> Sharding:
    modules, tp = config.compilation_config.static_forward_context, get_tp_group()
    lifetimes = {name: table.lifetime for table in tables for name in table.specs}
    attention = [name for name in lifetimes if lifetimes[name] != "state"]
    return Sharding(
        tp_rank=tp.rank_in_group,
        tp_size=tp.world_size,
        total_heads=total_heads(config, tables),
        has_one_group=has_one_group(config),
        is_conv_dim_first=is_conv_state_dim_first(),
        classes={name: type(modules[name]).__name__ for name in lifetimes},
        packings={name: _packing(modules[name]) for name in attention if current_platform.is_cpu()},
    )


def _packing(layer: Any) -> str:
    """Name a block's byte order, which vLLM's CPU kernels choose to suit the instruction set."""
    kernel = getattr(layer, "isa", None) or layer.get_attn_backend().get_name()
    return f"vLLM's {kernel} blocks on {platform.machine()}"
