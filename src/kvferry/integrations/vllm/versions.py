"""Checks vLLM's version, and contains all the code that differs between its releases."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from kvferry.errors import KVFerryError
from kvferry.integrations.vllm.tables import BlockTable

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

_OLDEST, _NEWEST = (0, 32), (0, 35)
_KNOWN = "vLLM {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
# If a release dropped or renamed one of these hooks, our override would silently never be called.
_HOOKS = (
    "bind_connector_metadata",
    "bind_kv_cache_manager",
    "build_connector_worker_meta",
    "get_handshake_metadata",
    "get_loaded_kv_cache_group_ids",
    "get_transfer_results",
    "has_pending_push_work",
    "on_new_request",
    "register_kv_caches",
    "set_xfer_handshake_metadata_pp_aware",
    "update_connector_output",
)
# A KV cache group's kind is the class of its spec up to vLLM 0.34, and of its manager from 0.35.
_LIFETIMES = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "FullAttentionManager": "full",
    "SlidingWindowSpec": "window",
    "SlidingWindowManager": "window",
    "MambaSpec": "state",
    "MambaManager": "state",
}


@contextmanager
def checking_version() -> Iterator[None]:
    """Refuse a vLLM that is too old, and warn of one that is newer than those tested.

    An `ImportError` or `AttributeError` in this context means that vLLM's interface has changed. It
    becomes a `KVFerryError` that names the version.
    """
    try:
        import vllm
    except ImportError as error:
        raise KVFerryError(f"KVFerryConnector runs inside {_KNOWN}: {error}") from error
    refusal = f"KVFerryConnector does not support vLLM {vllm.__version__}"
    series = Version(vllm.__version__).release[:2]
    if series < _OLDEST:
        raise KVFerryError(f"{refusal}: install {_KNOWN}")
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise KVFerryError(f"{refusal} ({error}): install {_KNOWN}") from error
    if series > _NEWEST:
        _warn_once_of_version(vllm.__version__)


@cache
def _warn_once_of_version(version: str) -> None:
    log = logging.getLogger("vllm").getChild(__name__)
    log.warning("KVFerryConnector was written for %s, and is untested in %s", _KNOWN, version)


def check_hooks(base_class: type) -> None:
    """Raise `AttributeError` if vLLM's base class lacks a hook. Call it in `checking_version`."""
    for name in _HOOKS:
        getattr(base_class, name)


def read_tables(cache: KVCacheConfig) -> list[BlockTable]:
    """Describe each KV cache group.

    Call this before the cache is allocated. At that point vLLM adds to the groups those layers that
    share another layer's KV, and these must not be copied a second time.
    """
    with checking_version():
        return [_read_table(group) for group in cache.kv_cache_groups]


def _read_table(group: Any) -> BlockTable:
    if hasattr(group, "manager_config"):  # from 0.35
        specs, block_size = dict(group.kv_cache_specs), group.block_size
        kind, settings = group.manager_cls.__name__, group.manager_config.params
    else:
        spec = group.kv_cache_spec
        per_layer = getattr(spec, "kv_cache_specs", {})
        specs = {name: per_layer.get(name, spec) for name in group.layer_names}
        settings, block_size = next(iter(per_layer.values()), spec), spec.block_size
        kind = type(settings).__name__
    lifetime = _LIFETIMES.get(kind, kind) if group.enable_kv_transfer else f"untransferable {kind}"
    window = settings.sliding_window if lifetime == "window" else None
    return BlockTable(lifetime, block_size, window, specs)


def cache_access() -> Any:
    """Return the answer to `kv_cache_access`, a hook that vLLM has from 0.34.

    Those versions build the cache from CUDA virtual memory by default, which a peer maps through
    exported file descriptors. vLLM refuses to start if a connector asks for these and the cache is
    ordinary memory, as with `--kv-cache-memory-bytes`. So ask only if it has chosen virtual memory.
    """
    from vllm.config import get_current_vllm_config_or_none
    from vllm.config.kv_transfer import KVCacheAccess

    config = get_current_vllm_config_or_none()
    is_virtual = config is not None and config.cache_config.enable_extensible_kv_cache
    return KVCacheAccess.EXPORTS_FD if is_virtual else KVCacheAccess.REGISTERS


def truncate_prompt(
    request: Request, length: int, config: VllmConfig, cache: KVCacheConfig
) -> None:
    """Make a new request run only its first `length` tokens."""
    del request.prompt_token_ids[length:], request._all_token_ids[length:]
    request.num_prompt_tokens, request.max_tokens = length, 1
    if hasattr(request, "truncate_block_hashes"):  # from 0.34
        request.truncate_block_hashes(cache.hash_block_size, config.num_hash_lookahead_tokens)
