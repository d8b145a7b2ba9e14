"""What a transfer agent tells its peers about itself."""

import struct
from typing import Self

from msgspec import Struct, field
from msgspec.structs import force_setattr

from kvferry.transport.regions import VramRegionInfo, VramRegionMap

_COUNT = struct.Struct("<Q")
_REGION = struct.Struct("<QQQ")


class AgentDesc(Struct, frozen=True):
    """What a peer needs in order to connect to a transfer agent.

    Get one from `TransferAgent.get_local_agent_desc`, and send it to the peer with `serialize` and
    `deserialize`.
    """

    backend_agent_desc: bytes
    """An opaque blob that says how to reach the agent."""
    vram_regions: VramRegionMap = field(default_factory=VramRegionMap)
    """How the agent's registered GPU memory is divided into physical chunks."""

    def __post_init__(self) -> None:
        regions = () if self.vram_regions is None else self.vram_regions
        force_setattr(self, "vram_regions", VramRegionMap(regions))

    def serialize(self) -> bytes:
        """Encode the description in TensorRT-LLM's format.

        The fields are the blob's length, the blob, the number of regions, and then each region's
        base, total length and chunk size, in ascending order of base. Numbers are little-endian
        u64.
        """
        blob, regions = self.backend_agent_desc, self.vram_regions
        packed = (_REGION.pack(each.base, each.total_len, each.chunk_size) for each in regions)
        return b"".join((_COUNT.pack(len(blob)), blob, _COUNT.pack(len(regions)), *packed))

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        """Decode the result of `serialize`. Raises `ValueError` if the bytes are malformed."""
        blob, rest = _take(memoryview(data), 1, "blob length")
        regions, rest = _take(rest, _REGION.size, "region count")
        if rest:  # newer versions of TensorRT-LLM append a blob that we have no use for
            _, rest = _take(rest, 1, "trailing blob length")
        if rest:
            raise ValueError(f"AgentDesc has {len(rest)} bytes after its last field")
        infos = (VramRegionInfo(*numbers) for numbers in _REGION.iter_unpack(regions))
        return cls(bytes(blob), VramRegionMap(infos))


def _take(data: memoryview, item_bytes: int, name: str) -> tuple[memoryview, memoryview]:
    """Split off a field that starts with its count, and return it and the remaining data.

    The count is untrusted, so nothing is allocated according to it.
    """
    if len(data) < _COUNT.size:
        raise ValueError(f"AgentDesc is truncated before its {name}")
    (count,) = _COUNT.unpack_from(data)
    end = _COUNT.size + count * item_bytes
    if end > len(data):
        left = len(data) - _COUNT.size
        raise ValueError(f"AgentDesc's {name} is {count}, but only {left} bytes follow it")
    return data[_COUNT.size : end], data[end:]
