"""The record of one page, and the scale on which pages are ranked for eviction."""

from msgspec import Struct

PRIORITY_STEP = 1 << 52
"""A rank is `priority level * PRIORITY_STEP + time of release + the policy's grace`."""
LOWEST_RANK = -(1 << 62)
SUSPENDED_RANK = 1 << 62
GONE = -1
"""The `level` of a page that is in no tier any more."""


# There are millions of these and they refer to no other object that could form a cycle, so the
# garbage collector is spared them.
class Page(Struct, eq=False, gc=False):
    """The KV of up to `tokens_per_page` tokens in one layer group, or one recurrent state."""

    number: int
    """Its place in its tier's pool."""
    level: int = 0
    """Which tier, counting from the device."""
    holders: int = 1
    """Active and loading sequences that use it. Such a page is on the device, and stays there."""
    suspensions: int = 0
    """Suspended sequences that will need it."""
    rank: int = LOWEST_RANK
    run: int = 0
    """The run of an eviction queue that it belongs to; its entries in other runs are stale."""
    parent: bytes | None = None
    """The hash of all that precedes it, or None unless it is in the prefix tree."""
    tokens: bytes = b""
    hash: bytes | None = None
    """Its name in events, once one has announced it."""
    sums: dict[int, bytes] | None = None
    """The checksums of a full page, once a transceiver has taken them."""
