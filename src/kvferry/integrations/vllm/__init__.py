"""kvferry's hand-off and store as a vLLM KV connector. See docs/vllm.md for how to run it.

This package is the `kv_connector_module_path`. It imports vLLM only when `KVFerryConnector` is
accessed. Only `connector`, `ranks` and `stats` need vLLM to be imported, so the rest is tested
without it.

Start with `connector`, which implements vLLM's hooks and forwards them to one of two objects:

- `scheduler` is the scheduler connector. It decides what each request sends and loads.
- `worker` is the worker connector. It moves one rank's KV through a kvferry `Transceiver`.
- `commands` has the messages between the two, and `store` has what each adds for the store.

These files describe vLLM's cache to kvferry:

- `tables` has the arithmetic of block tables, for each kind of KV cache group.
- `blocks` presents the cache's tensors as a `KVMemory`, with `recurrent` for Mamba-like state.
- `sharding` says which heads a rank has, and `ranks` reads that from a running vLLM.
- `identity` derives the model id that two servers must share.

The rest is start-up and reporting: `settings`, `support` (what is refused), `versions` (what
differs between vLLM's releases), `stats`, and for vLLM on the CPU `host_cache` and `cores`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvferry.integrations.vllm.connector import KVFerryConnector

__all__ = ["KVFerryConnector"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvferry.integrations.vllm.versions import checking_version

    with checking_version():
        from kvferry.integrations.vllm.connector import KVFerryConnector

    return KVFerryConnector
