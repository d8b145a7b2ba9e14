"""The KV cache manager: sequences, prefix reuse, eviction, tiers and index slots.

Start with `manager.py`, which has every public method. A call runs down these layers, and never
back up:

| Layer | Files | Job |
|---|---|---|
| Admission | `admission` | choose a prefix match, and admit a sequence with it |
| All sequences | `registry` | states, pins and index slots |
| One sequence | `sequence_pages`, `match`, `snapshots`, `retention` | find, hold, release pages |
| All pages | `page_cache` | who holds each page, and which pages are reusable |
| One tier | `tier`, `quota` | make room: `quota` plans each action, and `tier` takes it |
| One pool | `allocator`, `eviction` | free page numbers, and the order of eviction |
| Bytes | `mover`, `storage`, `disk` | memory, files and the copies between them |

For example, `PageCache.hold` asks the device's `CacheTier` for room. That tier evicts a page to the
host tier, which may in turn evict one to disk, and each move queues a copy with the `Mover`. On a
later hit, `PageCache.hold` moves the page straight back to the device, and its sequence is LOADING
until `poll` sees the copy end.

The layers share these parts:

- `sequence`, `page`, `config` and `stats` are records; `sizing` and `window` are arithmetic.
- `chain` hashes tokens, `prefix` finds pages by those hashes, and `table` is the page table.
- `usage`, `policy` and `expiry` decide each page's *retention*. The lowest is evicted first.
- `events`, `publisher` and `journal` report changes; `sealed` lets a transceiver keep checksums.
"""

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
