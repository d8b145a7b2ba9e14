"""The record of one page, and the scale of retention, which orders pages for eviction."""

from msgspec import Struct

PRIORITY_STEP = 1 << 52
"""A page's *retention* is `priority level * PRIORITY_STEP + time of release + the policy's grace`.
The page with the lowest retention is evicted first."""
LOWEST_RETENTION = -(1 << 62)
SUSPENDED_RETENTION = 1 << 62
GONE = -1
"""The `tier_index` of a page that has been dropped from the cache."""


# There can be millions of pages, and none can be part of a reference cycle, so the garbage
# collector does not track them.
class Page(Struct, eq=False, gc=False):
    """The KV of up to `tokens_per_page` tokens in one layer group, or one recurrent state."""

    number: int
    """The page's position in its tier's pool. It changes when the page moves."""
    tier_index: int = 0
    """The tier that the page is in, as an index into the cache's tiers. The device is 0."""
    holders: int = 1
    """How many ACTIVE or LOADING sequences use the page. While any does, it stays on the device."""
    suspensions: int = 0
    """How many SUSPENDED sequences will need the page again."""
    retention: int = LOWEST_RETENTION
    batch_id: int = 0
    """The page's batch in an eviction queue. Its entries in any other batch are stale."""
    parent: bytes | None = None
    """The hash of the prefix before the page, or None if the page is not in the prefix tree."""
    tokens: bytes = b""
    """The page's own token ids, packed. They are set when the page is made reusable."""
    hash: bytes | None = None
    """The hash that names the page in events. It is set only if the cache has an event log."""
    sums: dict[int, bytes] | None = None
    """The checksums of a full page, once a transceiver has taken them."""
