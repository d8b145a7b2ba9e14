"""The KV cache manager: sequences, prefix reuse, eviction, tiers and index slots."""

from kvferry.cache.config import CacheConfig, Tier
from kvferry.cache.events import CacheEvent, Cleared, PageMoved, PageRemoved, PageStored
from kvferry.cache.manager import KVCacheManager
from kvferry.cache.policy import EvictionPolicy
from kvferry.cache.publisher import EventPublisher
from kvferry.cache.sequence import Priority, Sequence, SequenceState
from kvferry.cache.stats import CacheStats

__all__ = [
    "CacheConfig",
    "CacheEvent",
    "CacheStats",
    "Cleared",
    "EventPublisher",
    "EvictionPolicy",
    "KVCacheManager",
    "PageMoved",
    "PageRemoved",
    "PageStored",
    "Priority",
    "Sequence",
    "SequenceState",
    "Tier",
]
