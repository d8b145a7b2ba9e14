import struct
import tracemalloc
from contextlib import suppress

import pytest

from kvferry.transport import AgentDesc, VramRegionInfo, VramRegionMap
from tests.fuzz import damaged


def u64(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


DESC = AgentDesc(b"blob", VramRegionMap([VramRegionInfo(900, 50, 0), VramRegionInfo(100, 60, 20)]))
BYTES = u64(4) + b"blob" + u64(2, 100, 60, 20, 900, 50, 0)


def test_the_bytes_are_those_of_tensorrt_llm():
    assert DESC.serialize() == BYTES
    assert AgentDesc.deserialize(BYTES) == DESC
    assert AgentDesc.deserialize(BYTES + u64(5) + b"newer") == DESC
    assert AgentDesc.deserialize(u64(0, 0)) == AgentDesc(b"") == AgentDesc(b"", None)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (u64(2**40) + b"x", "blob length"),
        (u64(0, 10**7, 1, 2, 3), "region count"),
        (u64(0, 2**64 // 24 + 1, 1, 2, 3), "region count"),
        (u64(0), "truncated"),
        (BYTES + u64(9), "trailing blob"),
        (BYTES + u64(0) + b"x", "after its last field"),
        (u64(0, 2, 0, 10, 0, 9, 10, 0), "overlaps"),
        (u64(0, 1, 2**64 - 5, 10, 0), "wraps"),
    ],
)
def test_what_the_data_cannot_hold_is_refused_before_anything_is_allocated(data, named):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=named):
            AgentDesc.deserialize(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_damaged_bytes_are_refused_or_read_consistently():
    read = []
    for data in damaged(BYTES, 2000):
        with suppress(ValueError):
            read.append(AgentDesc.deserialize(data))
    assert 0 < len(read) < 2000
    assert all(AgentDesc.deserialize(desc.serialize()) == desc for desc in read)
