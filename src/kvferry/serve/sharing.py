"""What the launcher gives to each of the workers that it puts on one device."""

from msgspec import Struct

from kvferry.engine.pacing import Seat
from kvferry.memory.shared import SharedTensors


class Sharing(Struct, frozen=True):
    weights: SharedTensors
    seat: Seat
