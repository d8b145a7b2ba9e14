"""Where memory lives, and how to know that work on it has ended."""

from typing import Literal, Protocol, Self

from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import set_int


class OutOfMemoryError(KVFerryError):
    """A device or the host has no room for an allocation."""


class Device(Struct, frozen=True):
    """The host, or one CUDA device. `str(device)` is torch's name for it."""

    kind: Literal["cpu", "cuda"]
    index: int = 0

    def __post_init__(self) -> None:
        if self.kind not in ("cpu", "cuda"):
            raise ValueError(
                f"a device's kind is 'cpu' or 'cuda', not {self.kind!r}: "
                "Device.parse reads a name such as 'cuda:1'"
            )
        if self.index is None:  # as in a torch.device that has no number
            force_setattr(self, "index", 0)
        set_int(self, "index", 0)

    @classmethod
    def parse(cls, name: object) -> Self:
        """Read `cpu`, `cuda`, `cuda:N` or a `torch.device`. A bare `cuda` is `cuda:0`."""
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


class EndedEvent:
    """The event of work that was done synchronously."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return


def record_event(device: Device | str) -> Event:
    """An event that ends with all the work now queued on the device's current stream."""
    if not isinstance(device, Device):
        device = Device.parse(device)
    if not device.is_cuda:
        return EndedEvent()
    import torch

    from kvferry.memory import cuda

    # On a thread that never chose a device, the CUDA runtime would make a context on GPU 0.
    with cuda.context(device.index):
        event: Event = torch.cuda.current_stream(device.index).record_event()
    return event
