"""Devices, and the events that tell when asynchronous work on a device has ended."""

from typing import Literal, Protocol, Self

from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import set_int


class OutOfMemoryError(KVFerryError):
    """A GPU or the host has too little free memory for an allocation."""


class Device(Struct, frozen=True):
    """The host, or one CUDA device. `str(device)` is torch's name for it, such as `cuda:1`.

    Use `Device.parse` to make one from a name or from a `torch.device`.
    """

    kind: Literal["cpu", "cuda"]
    """`"cpu"` for host memory, or `"cuda"` for a GPU."""
    index: int = 0
    """The GPU's number in this process, as torch counts it. Leave it at 0 for the host."""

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
        """Read `cpu`, `cuda`, `cuda:N` or a `torch.device`. A bare `cuda` means `cuda:0`.

        Raises `ValueError` for any other name. It does not check that the GPU exists.
        """
        kind, colon, index = str(name).partition(":")
        if kind == "cpu":
            return cls("cpu")
        if kind == "cuda" and (index.isdecimal() or not colon):
            return cls("cuda", int(index or 0))
        raise ValueError(f"unknown device {str(name)!r}: use cpu, cuda or cuda:N")

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a GPU."""
        return self.kind == "cuda"

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.is_cuda else "cpu"


HOST = Device("cpu")
"""The `Device` of host memory. It equals `Device("cpu")`."""


class Event(Protocol):
    """Marks the end of some asynchronous work. A `torch.cuda.Event` satisfies this protocol."""

    def query(self) -> bool:
        """Return whether the work has ended, without blocking."""

    def synchronize(self) -> None:
        """Block until the work has ended."""


class EndedEvent:
    """The event of work that was done synchronously."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return


def record_event(device: Device | str) -> Event:
    """Return an event that ends when the work now queued on the device's current stream has ended.

    Record one after the kernels that write KV, and pass it as `after` to a call that will copy that
    KV. Work on the host is synchronous, so there the event has already ended.
    """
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
