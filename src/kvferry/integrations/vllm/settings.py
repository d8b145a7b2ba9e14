"""What a user may put in `kv_connector_extra_config`."""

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


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    key_file: _Text | None = None
    transport: Literal["auto", "local", "tcp", "nixl"] = "auto"
    host: _Text = "127.0.0.1"
    advertised_host: _Text | None = None
    port: Port = 0
    """The first of three ports for each rank. With 0, the system chooses them."""
    lease_s: Seconds = 30.0
    handoff_timeout_s: Seconds = 10.0
    checksum: bool = True
    weights_id: _Text | None = None
    """Stands for the hash of the checkpoint's files."""
    store: _Text | None = None
    """A directory, or `s3://BUCKET/PREFIX`."""
    store_size: int | str | None = None
    store_timeout_s: Seconds = DEFAULT_TIMEOUT_S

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
            raise KVFerryError(f"kv_connector_extra_config: {error}; it takes {known}") from None

    def across_machines(self, own_address: str) -> Self:
        """All of a server's ranks may get the same settings, whichever machine they are on."""
        return (
            self if _is_here(self.host) else replace(self, host=own_address, advertised_host=None)
        )

    def address(self, rank: int) -> Address:
        """`rank` counts through the whole server, data-parallel engines included."""
        port = self.port and self.port + _PORTS_PER_RANK * rank
        return Address(self.host, port, self.advertised_host, data_port=port and port + 1)


def _is_here(host: str) -> bool:
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True
