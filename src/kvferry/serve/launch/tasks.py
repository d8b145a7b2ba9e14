"""What a child process reads from its standard input, and writes to its standard output."""

from msgspec import Struct

from kvferry.serve.config import WorkerConfig


class Serve(Struct, frozen=True, tag=True):
    config: WorkerConfig
    listener_fd: int
    cores: tuple[int, ...] | None


class Budget(Struct, frozen=True, tag=True):
    configs: list[WorkerConfig]


class Outcome(Struct, frozen=True):
    error: str | None = None
    configs: list[WorkerConfig] = []
