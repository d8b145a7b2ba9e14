"""Where a process listens, and where its peers should dial."""

import ipaddress
import socket

from msgspec import Struct

from kvferry.errors import KVFerryError


class Address(Struct, frozen=True):
    """A port of 0 is chosen by the system."""

    host: str = "127.0.0.1"
    port: int = 0
    """Where a transceiver accepts links from other hosts."""
    advertised_host: str | None = None
    """The name that peers dial, if not `host`: for containers, or a `host` of 0.0.0.0."""
    data_port: int = 0
    """Where `tcp` moves KV. If it is 0, a transceiver uses `port` for that too.

    A stand-alone `tcp` agent listens here alone, and a stand-alone `nixl` agent on the next port.
    """

    @classmethod
    def or_default(cls, address: object) -> "Address":
        """Internal."""
        if address is not None and not isinstance(address, Address):
            raise TypeError(f"address must be an Address, not {type(address).__name__}")
        return address or cls()

    @property
    def reachable_host(self) -> str:
        """What peers are told to dial."""
        if self.advertised_host:
            return self.advertised_host
        return socket.gethostname() if self.host in ("", "0.0.0.0", "::") else self.host

    @property
    def is_loopback(self) -> bool:
        """Internal."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def listen(self, port: int) -> socket.socket:
        """Internal."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, port), family=family, backlog=512)
        except (OSError, OverflowError, TypeError) as error:
            raise KVFerryError(f"cannot listen on {self.host} port {port}: {error}") from error
