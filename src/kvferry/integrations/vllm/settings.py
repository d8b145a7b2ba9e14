"""The connector's settings, which a user passes in `kv_connector_extra_config`."""

import socket
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.serve.config import Port, Seconds, parse_size
from kvferry.store.finder import DEFAULT_TIMEOUT_S
from kvferry.transport import Address

_Text = Annotated[str, Meta(min_length=1)]

_PORTS_PER_RANK = 3
"""A rank listens on only two. Changing this would move ports that users' firewalls name."""


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of `kv_connector_extra_config`. Any other key is refused at start-up."""

    key_file: _Text | None = None
    """The file with the key that authenticates peers and signs tickets. By default it is this
    user's key, which is created on first use. Both servers of a pair need the same key."""
    transport: Literal["auto", "local", "tcp", "nixl"] = "auto"
    """How KV moves between servers. `auto` chooses for each peer. A named transport is used, or
    the hand-off fails."""
    host: _Text = "127.0.0.1"
    """The address on which each rank listens. With `0.0.0.0`, peers dial the rank's host name."""
    advertised_host: _Text | None = None
    """The name that peers dial, if it is not `host`."""
    port: Port = 0
    """Rank `r` listens on `port + 3r` and `port + 3r + 1`. With 0, the system chooses."""
    lease_s: Seconds = 30.0
    """How long prefill keeps a request's blocks after it last heard from decode."""
    handoff_timeout_s: Seconds = 10.0
    """How long decode waits for a prefill server that makes no progress."""
    checksum: bool = True
    """Whether decode verifies the KV that arrives. Prefill must have it on if decode does."""
    weights_id: _Text | None = None
    """Text that changes whenever the weights do, a drafter's included. If it is set, the weight
    files are not hashed at start-up."""
    store: _Text | None = None
    """A directory, or `s3://BUCKET/PREFIX`, in which KV is kept. By default there is no store."""
    store_size: int | str | None = None
    """The most that the store's directory may contain, in bytes or as text such as `"500GiB"`.
    By default it is 100 GiB."""
    store_timeout_s: Seconds = DEFAULT_TIMEOUT_S
    """How long a lookup in the store may take, and how far a load may fall behind, before the
    tokens are computed instead."""

    def __post_init__(self) -> None:
        if self.store_size is not None and self.store is None:
            raise ValueError("store_size is set, but store is not")
        try:
            size_bytes = self.store_size_bytes
        except KVFerryError as error:
            raise ValueError(f"store_size: {error}") from None
        if size_bytes is not None and not 0 < size_bytes <= 2**60:
            raise ValueError(f"store_size must be from 1 to 2^60 bytes, not {self.store_size!r}")

    @property
    def store_size_bytes(self) -> int | None:
        return parse_size(self.store_size) if isinstance(self.store_size, str) else self.store_size

    @classmethod
    def read(cls, extra_config: Mapping[str, object]) -> Self:
        try:
            return msgspec.convert(extra_config, cls)
        except msgspec.ValidationError as error:
            known = ", ".join(cls.__struct_fields__)
            raise KVFerryError(
                f"kv_connector_extra_config: {error}; the settings are {known}"
            ) from None

    def across_machines(self, own_address: str) -> Self:
        """Return the settings for one rank of a server that spans machines.

        All ranks get the same `host`. On a machine that lacks it, the rank uses `own_address`.
        """
        if _can_bind(self.host):
            return self
        return replace(self, host=own_address, advertised_host=None)

    def address(self, rank: int) -> Address:
        """Return where a rank listens. `rank` counts across all the data-parallel engines."""
        port = self.port and self.port + _PORTS_PER_RANK * rank
        return Address(self.host, port, self.advertised_host, data_port=port and port + 1)


def _can_bind(host: str) -> bool:
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True
