"""What each worker has cached, as far as the router knows.

Start with `tracker.py`: each worker has a `PrefixTracker`, which says how much of a prompt the
worker could reuse. It looks the prompt up in a catalog, which is built from the worker's KV
events. Without a catalog it guesses from the prompts that the worker was recently sent.

- `prompts.py` hashes a prompt in the ways that guesses and catalogs need.
- `catalog.py` is the catalog of a kvferry worker.
- `vllm_catalog.py` is that of a vLLM server, and `vllm_events.py` feeds it over ZeroMQ.

A mistake costs time and never changes an answer: the worker's own cache decides what is reused.
"""

from kvferry.serve.router.prefixes.catalog import Catalog
from kvferry.serve.router.prefixes.prompts import PromptSketch, TokenIds
from kvferry.serve.router.prefixes.tracker import PrefixTracker
from kvferry.serve.router.prefixes.vllm_catalog import VllmCatalog
from kvferry.serve.router.prefixes.vllm_events import EventsAddress, Subscription

__all__ = [
    "Catalog",
    "EventsAddress",
    "PrefixTracker",
    "PromptSketch",
    "Subscription",
    "TokenIds",
    "VllmCatalog",
]
