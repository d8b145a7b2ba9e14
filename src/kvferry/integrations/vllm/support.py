"""Refuses, at start-up and by name, what the connector cannot hand off correctly."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvferry.errors import KVFerryError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

VLLM_SERIES = "0.32"
"""vLLM's connector interface and cache layouts change from one series to the next."""

_PLAIN_SPECS = ("FullAttentionSpec", "MLAAttentionSpec")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


def installed_version() -> str:
    try:
        import vllm
    except ImportError as error:
        raise KVFerryError(f"KVFerryConnector runs inside vLLM {VLLM_SERIES}: {error}") from error
    return str(vllm.__version__)


def check_version(version: str) -> None:
    if not version.startswith(f"{VLLM_SERIES}."):
        raise _unsupported(f"vLLM {version}: install vLLM {VLLM_SERIES}")


def check_config(config: VllmConfig, platform: str) -> None:
    model, parallel = config.model_config, config.parallel_config
    drafter = config.speculative_config and config.speculative_config.method
    refusals = {
        f"the {platform} platform, only cuda and cpu": platform not in ("cuda", "cpu"),
        f"{model.architecture}, a hybrid or state-space model": (
            model.is_hybrid or model.is_attention_free
        ),
        f"{model.architecture}, an encoder-decoder model": model.is_encoder_decoder,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-sleep-mode or --enable-cumem-allocator, whose memory peers cannot map": (
            model.enable_sleep_mode or model.enable_cumem_allocator
        ),
        f"speculative decoding by {drafter}, only by {', '.join(_DRAFTERS_WITHOUT_KV)}": (
            drafter not in (None, *_DRAFTERS_WITHOUT_KV)
        ),
    }
    for what, is_refused in refusals.items():
        if is_refused:
            raise _unsupported(what)


def check_cache(cache: KVCacheConfig) -> None:
    """There must be one block table, with a block for every token and a row for every head."""
    kinds = [type(group.kv_cache_spec).__name__ for group in cache.kv_cache_groups]
    if kinds == ["SlidingWindowSpec"]:
        raise _unsupported("a sliding window on every layer: pass --disable-sliding-window")
    if len(kinds) != 1 or kinds[0] not in _PLAIN_SPECS:
        raise _unsupported(f"a KV cache of {' and '.join(kinds) or 'no layers'}")
    spec = cache.kv_cache_groups[0].kv_cache_spec
    if spec.num_head_slots is not None or spec.tokens_per_state != 1:
        raise _unsupported(
            "a cache that packs heads or tokens together: "
            "choose another --kv-cache-dtype or --attention-backend"
        )
    if spec.kv_quant_mode.name not in ("NONE", "FP8_PER_TENSOR"):
        raise _unsupported(f"a cache quantized as {spec.kv_quant_mode.name}")


def _unsupported(what: str) -> KVFerryError:
    return KVFerryError(f"KVFerryConnector does not support {what}")
