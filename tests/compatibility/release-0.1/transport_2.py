from kvferry.transport import (
    MemoryDescs,
    MemoryType,
    VmmDescSplitter,
    VramRegionInfo,
    VramRegionMap,
)

splitter = VmmDescSplitter(
    VramRegionMap([VramRegionInfo(0x600000, 0x1200000, 0x600000)]),
    VramRegionMap([VramRegionInfo(0x4200000, 0x1000000, 0x400000)]),
)
local, remote = splitter.split(
    MemoryDescs(MemoryType.VRAM, [(0xB00000, 0x400000, 0)]),
    MemoryDescs(MemoryType.VRAM, [(0x4400000, 0x400000, 0)]),
)
assert [length for _, length, _ in local] == [0x100000, 0x100000, 0x200000]
