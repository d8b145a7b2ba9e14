"""Where memory lives, and how to know that work on it has ended."""

from typing import Literal, Protocol, Self

from msgspec import Struct


class Device(Struct, frozen=True):
    """The host, or one CUDA device. `str(device)` is torch's name for it."""

    kind: Literal["cpu", "cuda"]
    index: int = 0

    @classmethod
    def parse(cls, name: object) -> Self:
        """Read `cpu`, `cuda`, `cuda:N` or a `torch.device`."""
        kind, colon, index = str(name).partition(":")
        if kind == "cpu":
            return cls("cpu")
        if kind == "cuda" and (index.isdecimal() or not colon):
            return cls("cuda", int(index or 0))
        raise ValueError(f"unknown device {str(name)!r}: use cpu, cuda or cuda:N")

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.is_cuda else "cpu"


HOST = Device("cpu")


class Event(Protocol):
    """The end of some asynchronous work. `torch.cuda.Event` is one."""

    def query(self) -> bool:
        """Whether the work has ended."""

    def synchronize(self) -> None:
        """Block until it has."""
