"""Says which of the model's KV heads one rank's cache has, where that is known for certain.

Nothing here may guess. If a head were given the wrong index, its bytes would still pass the
checksum, and decode would silently use the wrong KV.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from kvferry.integrations.vllm.tables import BlockTable

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_KV_HEADS = re.compile(r"(kv|key_value)_(n_)?heads|(attention|query)_groups|heads_in_group")
_MAMBA_GROUPS = ("n_groups", "mamba_n_groups", "mamba_ngroups")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


class Sharding(Struct, frozen=True, kw_only=True):
    """What `Blocks` must know about this rank, beyond the shapes of its tensors."""

    tp_rank: int = 0
    tp_size: int = 1
    total_heads: int | None = None
    """The number of KV heads in the whole model, or None if its layers may differ in that."""
    has_one_group: bool = False
    """Whether all of Mamba-2's heads share one B and C, which every rank then replicates."""
    is_conv_dim_first: bool = False
    """Whether a convolution's state has its channels first (`VLLM_SSM_CONV_STATE_LAYOUT=DS`)."""
    classes: Mapping[str, str] = {}
    """The name of each layer's class in vLLM, by the layer's name."""
    packings: Mapping[str, str] = {}
    """For each layer whose blocks are in an order that only vLLM's kernels know, a name for it."""


def total_heads(config: VllmConfig, tables: Sequence[BlockTable]) -> int | None:
    """Return the model's number of KV heads, or None if its layers may differ in that.

    A rank's tensors cannot show a difference: any layer with at most as many heads as there are
    ranks has exactly one head on each. So the model's config is searched for other counts too.
    """
    specs = [spec for each in tables if each.lifetime != "state" for spec in each.specs.values()]
    shapes = {(spec.num_kv_heads, spec.head_size) for spec in specs}
    total: int = config.model_config.get_total_num_kv_heads()
    stated = _head_counts(config.model_config.hf_text_config.to_dict())
    return None if len(shapes) > 1 or has_drafter_kv(config) or set(stated) - {total} else total


def has_drafter_kv(config: VllmConfig) -> bool:
    drafter = config.speculative_config
    return drafter is not None and drafter.method not in _DRAFTERS_WITHOUT_KV


def has_one_group(config: VllmConfig) -> bool:
    return any(getattr(config.model_config.hf_text_config, name, 0) == 1 for name in _MAMBA_GROUPS)


def _head_counts(value: object, name: str = "") -> Iterator[int]:
    """Yield every number of KV heads that a config states, at any depth and for any layer."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _head_counts(each, str(key))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _head_counts(each, name)
    elif isinstance(value, int) and _KV_HEADS.search(name):
        yield value
