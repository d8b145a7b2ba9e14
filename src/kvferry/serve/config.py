"""A worker's settings. Each field is a flag and a key of the config file, under the same name."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvferry.errors import KVFerryError

__all__ = ["Port", "Role", "Seconds", "WorkerConfig", "check_api_key", "parse_size"]

Role = Literal["prefill", "decode", "both"]

_Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Bytes = Annotated[int, Meta(ge=0, le=2**60)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Port = Annotated[int, Meta(ge=0, le=65_535)]

_SIZE = re.compile(r"(\d{1,19}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Convert a size such as `2GiB`, `1.5 GB` or `4096` to bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise KVFerryError(f"{text!r} is not a size: write it like 512MiB, 2GiB or 1.5GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def check_api_key(key: str | None) -> None:
    """Refuse a key that would not come through an HTTP header unchanged."""
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise KVFerryError("--api-key must be printable ASCII, with no space at either end")


class WorkerConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str
    """A model's name on the Hugging Face hub, or a folder."""
    role: Role = "both"
    served_model_name: str | None = None
    """The model's name in the API. By default, `model`."""
    device: str = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    threads: _Positive | None = None
    """CPU threads for the model. By default, torch's own choice."""

    tokens_per_page: _Positive = 16
    cache_size: _Bytes | None = None
    """The KV cache's bytes. By default, what the GPU has left, or up to 1 GiB on the CPU."""
    cache_tokens: _Positive | None = None
    """The size of the KV cache in tokens, as an alternative to `cache_size`."""
    max_cache_size: _Bytes | None = None
    """The limit for `/cache/resize`. By default, 8 times the cache's size at start-up."""
    host_cache_size: _Bytes = 0
    disk_cache_size: _Bytes = 0
    disk_cache_dir: str | None = None
    """The folder for the disk tier. By default, the system's temporary folder."""
    eviction: Literal["adaptive", "lru"] = "adaptive"
    reuse: Literal["partial", "pages", "off"] = "partial"
    sink_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    """How many leading tokens sliding-window layers always attend to. This changes the output."""
    store: str | None = None
    """A directory or s3://BUCKET/PREFIX where workers share KV, and keep it across restarts."""
    store_size: _Bytes | None = None
    """The size limit of a store in a directory, for all its users together. By default 100 GiB."""
    store_timeout_s: Seconds = 2.0
    """How long a prompt waits for the store before it is computed instead."""
    kv_events: str | None = None
    """A ZeroMQ address to publish cache events on, such as tcp://127.0.0.1:5557."""
    kv_events_topic: str | None = None
    """The topic of those events. By default kv@HOST:PORT@MODEL, as llm-d expects."""

    max_batch_size: _Positive | None = None
    """The most sequences in one step. By default 256 on a GPU, else 64.

    This is also the number of index slots, except that a decode worker has twice as many.
    """
    max_batch_tokens: _Positive | None = None
    """The most tokens in one step or prefill chunk. By default 8,192 on a GPU, else 2,048."""
    max_decode_gap_s: Annotated[float, Meta(ge=0, le=1)] = 0.125
    """How far apart decode steps may be while prompts queue for prefill on the same GPU."""
    max_model_len: _Positive | None = None
    max_queue: _Positive = 4096
    """How many prompts may wait for admission. Further requests get a 429."""

    transport: Literal["auto", "local", "tcp", "nixl"] = "auto"
    on_handoff_failure: Literal["recompute", "fail"] = "recompute"
    key_file: str | None = None
    lease_s: Seconds = 30.0
    """How long a prefill worker keeps a prompt's KV pinned without hearing from decode."""
    handoff_timeout_s: Seconds = 10.0
    """How long a hand-off may make no progress before it fails."""
    checksum: bool = True
    advertised_host: str | None = None
    """The address at which peers reach this worker, if not the one that it listens on."""
    handoff_port: Port = 0
    data_port: Port = 0

    api_key: str | None = None
    drain_timeout_s: Seconds = 300.0

    def __post_init__(self) -> None:
        check_api_key(self.api_key)
        if self.store is None and self.store_size is not None:
            raise KVFerryError("--store-size needs a --store")
        if self.store is not None and self.reuse == "off":
            raise KVFerryError("--store needs prefix reuse: leave out --reuse off")
        if self.cache_size is not None and self.cache_tokens is not None:
            raise KVFerryError("give --cache-size or --cache-tokens, not both")
        if self.cache_tokens is not None and self.cache_tokens < self.tokens_per_page:
            raise KVFerryError(
                f"--cache-tokens {self.cache_tokens} is too small for one page of "
                f"{self.tokens_per_page} tokens"
            )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    def batch_size(self, on_gpu: bool) -> int:
        """`max_batch_size`, or its default."""
        return self.max_batch_size or (256 if on_gpu else 64)

    def step_tokens(self, on_gpu: bool) -> int:
        """`max_batch_tokens`, or its default."""
        return self.max_batch_tokens or (8192 if on_gpu else 2048)
