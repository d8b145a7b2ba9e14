"""A cache's settings."""

from enum import StrEnum
from typing import Literal, get_args

from msgspec import Struct

from kvferry.cache.policy import POLICIES, EvictionPolicy
from kvferry.errors import KVFerryError

Reuse = Literal["partial", "pages", "off"]


class Tier(StrEnum):
    """Where a page can be, fastest first. The model reads only `DEVICE`, even if that is a CPU."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


class CacheConfig(Struct, frozen=True, kw_only=True):
    """Give the device tier's quota as either `size_bytes` or `num_tokens`."""

    size_bytes: int | None = None
    num_tokens: int | None = None
    """Room for this many tokens in every layer group, rounded up to whole pages and chunks."""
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
        for field in ("size_bytes", "num_tokens", "host_size_bytes", "disk_size_bytes"):
            if (getattr(self, field) or 0) < 0:
                raise ValueError(f"{field} cannot be negative: {getattr(self, field)}")
        for field in ("tokens_per_page", "index_slots"):
            if getattr(self, field) < 1:
                raise ValueError(f"{field} must be at least 1, not {getattr(self, field)}")
        if self.reuse not in get_args(Reuse):
            raise ValueError(f"reuse must be one of {get_args(Reuse)}, not {self.reuse!r}")
        if isinstance(self.eviction, str) and self.eviction not in POLICIES:
            raise KVFerryError(
                f"unknown eviction policy {self.eviction!r}: use {' or '.join(POLICIES)}"
            )
