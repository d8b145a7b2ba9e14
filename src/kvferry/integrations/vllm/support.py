"""Start-up checks, which name any configuration that the connector cannot handle correctly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvferry.errors import KVFerryError
from kvferry.integrations.vllm.tables import BlockTable

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def check_config(config: VllmConfig, platform: str) -> None:
    model, parallel = config.model_config, config.parallel_config
    refusals = {
        f"the {platform} platform (it runs on cuda and cpu)": platform not in ("cuda", "cpu"),
        f"{model.architecture}, an encoder-decoder model": model.is_encoder_decoder,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-sleep-mode or --enable-cumem-allocator, which remap the cache": (
            model.enable_sleep_mode or model.enable_cumem_allocator
        ),
        "--use-replayssm, which keeps a part of the state outside the cache": (
            config.cache_config.use_replayssm
        ),
    }
    for what, is_refused in refusals.items():
        if is_refused:
            raise _unsupported(what)


def why_no_store(config: VllmConfig, tables: Sequence[BlockTable]) -> str | None:
    """Return why this server cannot use the store, or None. It can still run and hand off."""
    model, has_state = config.model_config, any(each.lifetime == "state" for each in tables)
    reasons = {
        "a model that does not generate token by token": (
            model.runner_type != "generate" or model.is_diffusion
        ),
        # vLLM turns both off for models that cannot prefill after a prefix, as with MLA on a CPU.
        "neither chunked prefill nor prefix caching": not (
            config.scheduler_config.enable_chunked_prefill
            or config.cache_config.enable_prefix_caching
        ),
        "recurrent state under speculative decoding": has_state and config.speculative_config,
        "--weight-transfer-config, which changes the weights": config.weight_transfer_config,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def check_tables(tables: Sequence[BlockTable]) -> None:
    if not tables:
        raise _unsupported("a model without a KV cache")
    for table in tables:
        if table.lifetime.startswith("ChunkedLocal"):
            raise _unsupported("chunked attention: pass --disable-hybrid-kv-cache-manager")
        if table.lifetime not in ("full", "window", "state"):
            raise _unsupported(f"a KV cache group of {table.lifetime}")
        for name, spec in () if table.lifetime == "state" else table.specs.items():
            if spec.tokens_per_state != 1:
                raise _unsupported(f"a cache that compresses several tokens into one ({name})")


def _unsupported(what: str) -> KVFerryError:
    return KVFerryError(f"KVFerryConnector does not support {what}")
