"""Where a process listens, and where its peers should dial."""

import ipaddress
import socket

from msgspec import Struct

from kvferry.errors import KVFerryError


class Address(Struct, frozen=True):
    """Where a transceiver or a transfer agent listens, and what its peers are told to dial.

    The default is loopback, on ports that the system chooses. Set `host` to accept peers from other
    machines.
    """

    host: str = "127.0.0.1"
    """The IP address or host name to listen on. `0.0.0.0` means every interface."""
    port: int = 0
    """The port on which a transceiver accepts links over TCP. 0 lets the system choose."""
    advertised_host: str | None = None
    """The name that peers should dial, if it is not `host`: for example in a container, or when
    `host` is `0.0.0.0`."""
    data_port: int = 0
    """The port on which the `tcp` transport moves KV. If it is 0, a transceiver uses `port`.

    A stand-alone agent ignores `port`. A `tcp` agent listens on `data_port`, and a `nixl` agent on
    the port after it. If it is 0, the system chooses the agent's port.
    """

    @classmethod
    def or_default(cls, address: object) -> "Address":
        """Internal: check a caller's `address` argument, and replace None with the default."""
        if address is not None and not isinstance(address, Address):
            raise TypeError(f"address must be an Address, not {type(address).__name__}")
        return address or cls()

    @property
    def reachable_host(self) -> str:
        """The name that peers are told to dial.

        This is `advertised_host` if it is set. Otherwise it is `host`, or this machine's host name
        if `host` means every interface.
        """
        if self.advertised_host:
            return self.advertised_host
        return socket.gethostname() if self.host in ("", "0.0.0.0", "::") else self.host

    @property
    def is_loopback(self) -> bool:
        """Internal: whether `host` can be reached only from this machine."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def listen(self, port: int) -> socket.socket:
        """Internal: open a listening TCP socket on `host`."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, port), family=family, backlog=512)
        except (OSError, OverflowError, TypeError) as error:
            raise KVFerryError(f"cannot listen on {self.host} port {port}: {error}") from error
