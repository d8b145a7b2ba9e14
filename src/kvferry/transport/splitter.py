"""Keeps each piece of a transfer inside one physical chunk on both sides."""

from kvferry.transport.cutting import cut_pairs
from kvferry.transport.descs import MemoryDescs, survey
from kvferry.transport.regions import VramRegionMap


class VmmDescSplitter:
    """Cuts pairs of descriptors by the region maps of both peers.

    Libraries register VMM memory one chunk at a time, and a piece that crosses a chunk edge
    belongs to no registration.
    """

    def __init__(self, local_regions: VramRegionMap, remote_regions: VramRegionMap) -> None:
        if not all(isinstance(each, VramRegionMap) for each in (local_regions, remote_regions)):
            raise TypeError("a splitter takes two VramRegionMaps")
        self._local_regions = local_regions
        self._remote_regions = remote_regions

    def split(
        self, local: MemoryDescs, remote: MemoryDescs, coalesce: bool = False
    ) -> tuple[MemoryDescs, MemoryDescs]:
        """Cut each pair at every chunk and region edge of each side that is VRAM.

        Empty pairs are dropped. With `coalesce`, pairs are sorted by local device and address,
        and merged where they are adjacent on both sides and no edge lies between them.
        """
        survey(local, remote)
        cut_local, cut_remote = cut_pairs(
            local.array,
            remote.array,
            self._local_regions.edges_for(local),
            self._remote_regions.edges_for(remote),
            coalesce,
        )
        return MemoryDescs(local.type, cut_local), MemoryDescs(remote.type, cut_remote)
