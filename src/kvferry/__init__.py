"""A KV cache manager on elastic virtual memory, and a hand-off from prefill to decode."""

__version__ = "0.2.0"
