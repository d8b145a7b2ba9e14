"""What the launcher gives to each of the workers that it puts on one device."""

from msgspec import Struct

from kvferry.engine.pacing import Seat
from kvferry.memory.shared import SharedTensors


class Sharing(Struct, frozen=True):
    weights: SharedTensors
    """The one copy of the model's weights, which every worker on the device maps."""
    seat: Seat
    """This worker's entry in the shared table of prefill backlogs, which paces decode steps."""
