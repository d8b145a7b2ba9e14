"""A cache's settings."""

import numbers
import os
from enum import StrEnum
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.cache.policy import POLICIES, EvictionPolicy
from kvferry.errors import KVFerryError
from kvferry.memory import LayerGroup
from kvferry.memory.arguments import as_size, set_int, wrong_type

Reuse = Literal["partial", "pages", "off"]
_SIZES = ("size_bytes", "num_tokens", "max_size_bytes", "host_size_bytes", "disk_size_bytes")


class Tier(StrEnum):
    """Where a page can be, fastest first. The model reads only `DEVICE`, even if that is a CPU."""

    DEVICE = "device"
    """The memory of the manager's device. Every page that a sequence holds is here."""
    HOST = "host"
    """Host memory, for pages evicted from the device. It is pinned if the device is a GPU."""
    DISK = "disk"
    """Scratch files, for pages evicted from the tiers above. They end with the process."""


class CacheConfig(Struct, frozen=True, kw_only=True):
    """The settings of a `KVCacheManager`. Give exactly one of `size_bytes` and `num_tokens`.

    A wrong value raises `TypeError` or `ValueError`, and an unknown policy `KVFerryError`.
    """

    size_bytes: int | None = None
    """The device tier's quota, which all layer groups share."""
    num_tokens: int | None = None
    """The device tier's quota, as room for this many tokens in every layer group, rounded up to
    whole pages and chunks. A state group gets two pages, and one more for every 1,024 tokens."""
    max_size_bytes: int | None = None
    """The most that `resize` can raise the device quota to: by default, 8 times its first size.
    This reserves addresses, and no memory."""
    host_size_bytes: int = 0
    """The host tier's quota, or 0 for no such tier. `resize` can raise it to 8 times this."""
    disk_size_bytes: int = 0
    """The disk tier's quota, or 0 for no such tier. `resize` can raise it to 8 times this."""
    disk_dir: str | None = None
    """The directory for the disk tier's unnamed files. By default, the temporary directory."""
    tokens_per_page: int = 16
    """The tokens in one page, like vLLM's block size."""
    index_slots: int = 256
    """Rows of the page table, and so the most sequences that can run at once."""
    eviction: str | EvictionPolicy = "adaptive"
    """`"adaptive"` keeps often used pages longer than `"lru"` does. Or give an `EvictionPolicy`."""
    reuse: Reuse = "partial"
    """How prefixes are matched: `"partial"` to the token, by copying a partly matched last page;
    `"pages"` in whole pages only; or `"off"` not at all."""

    def __post_init__(self) -> None:
        if (self.size_bytes is None) == (self.num_tokens is None):
            raise ValueError("give the cache's size as either size_bytes or num_tokens")
        for field in _SIZES:
            if (value := getattr(self, field)) is not None:
                if (size := as_size(value, field)) < 0:
                    raise ValueError(f"{field} cannot be negative: {value}")
                force_setattr(self, field, size)
        for field in ("tokens_per_page", "index_slots"):
            set_int(self, field, 1)
        if not isinstance(self.reuse, str) or self.reuse not in get_args(Reuse):
            raise ValueError(f"reuse must be one of {get_args(Reuse)}, not {self.reuse!r}")
        if not isinstance(self.disk_dir, str | bytes | os.PathLike | None):
            raise wrong_type("disk_dir", "a path", self.disk_dir)
        if not (isinstance(self.eviction, str) or callable(getattr(self.eviction, "grace", None))):
            raise wrong_type("eviction", "a policy's name or an EvictionPolicy", self.eviction)
        if isinstance(self.eviction, str) and self.eviction not in POLICIES:
            raise KVFerryError(
                f"unknown eviction policy {self.eviction!r}: use {' or '.join(POLICIES)}"
            )


def check_manager_arguments(
    groups: tuple[object, ...], config: object, on_events: object, clock: object
) -> None:
    """Check the arguments of `KVCacheManager`, so that a wrong one fails now and not later."""
    if not groups:
        raise ValueError("a cache needs at least one layer group")
    for group in groups:
        if not isinstance(group, LayerGroup):
            raise wrong_type("each of groups", "a LayerGroup", group)
    if not isinstance(config, CacheConfig):
        raise wrong_type("config", "a CacheConfig", config)
    is_unset = isinstance(on_events, int | str | list | tuple | None) and not on_events
    if not (is_unset or callable(on_events)):
        raise wrong_type("on_events", "a function that takes a list of events", on_events)
    if not (callable(clock) and isinstance(clock(), numbers.Real)):
        raise wrong_type("clock", "a function that gives the time in seconds", clock)
