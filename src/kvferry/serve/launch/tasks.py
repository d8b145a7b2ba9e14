"""The task that a child process reads from stdin, and the outcome that it writes to stdout."""

from msgspec import Struct

from kvferry.memory.shared import SharedTensors
from kvferry.serve.config import WorkerConfig
from kvferry.serve.sharing import Sharing


class Serve(Struct, frozen=True, tag=True):
    """Run a worker on a socket that the parent has opened."""

    config: WorkerConfig
    listener_fd: int
    cores: tuple[int, ...] | None
    """The CPUs to bind the worker to, or None to leave its affinity as it is."""
    sharing: Sharing | None

    @property
    def fds(self) -> list[int]:
        """The descriptors that the child inherits."""
        shared = [self.sharing.weights.fd, self.sharing.seat.fd] if self.sharing else []
        return [self.listener_fd, *shared]


class Prepare(Struct, frozen=True, tag=True):
    """Give each worker a device and a cache size, and load the weights that workers will share."""

    configs: list[WorkerConfig]
    share_on_cpu: bool
    reply_fd: int
    """A Unix socket, through which the descriptors of the outcome's `weights` are sent."""


class Outcome(Struct, frozen=True):
    """How a task ended. Only `Prepare` returns `configs` and `weights`."""

    error: str | None = None
    configs: list[WorkerConfig] = []
    weights: list[SharedTensors] = []
