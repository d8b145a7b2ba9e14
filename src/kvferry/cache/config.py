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
    HOST = "host"
    DISK = "disk"


class CacheConfig(Struct, frozen=True, kw_only=True):
    """Give the device tier's quota as either `size_bytes` or `num_tokens`."""

    size_bytes: int | None = None
    num_tokens: int | None = None
    """Room for this many tokens in every layer group, rounded up to whole pages and chunks.
    A state group gets two pages, and one more for every 1,024 tokens."""
    max_size_bytes: int | None = None
    """How far `resize` may raise the device quota; 8 times by default. It costs only addresses."""
    host_size_bytes: int = 0
    disk_size_bytes: int = 0
    disk_dir: str | None = None
    """Where the disk tier keeps its nameless files; the temporary directory by default."""
    tokens_per_page: int = 16
    index_slots: int = 256
    """Rows of the page table, and so the most sequences that can run at once."""
    eviction: str | EvictionPolicy = "adaptive"
    reuse: Reuse = "partial"
    """Match prefixes to the token (copying the last page), in whole pages only, or not at all."""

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


def check_arguments(
    groups: tuple[object, ...], config: object, on_events: object, clock: object
) -> None:
    """Those of a `KVCacheManager`."""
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
