"""kvferry's hand-off and store as vLLM's KV connector.

This package is the `kv_connector_module_path`. It imports vLLM only when asked for the class.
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
